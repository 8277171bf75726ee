//! Key agreement: Noise `NNpsk0`, in jobs that the caller runs away from the transmitter.

use alloc::boxed::Box;
use alloc::sync::Arc;

use pacer_abi::{Class, ClassOptions, DialError, Name, Nanos, SECONDS, Schedule};
use pacer_plan::{KeyId, Room, Terms};
use snow::HandshakeState;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};

use super::{Destination, EntryId};
use crate::TenantId;
use crate::config::HEARTBEATS;
use crate::directory::{Directory, key_id};
use crate::keys::{Keys, Secret};
use crate::wire::{HANDSHAKE_SIZE, MAX_CELL_SIZE, Reader, Writer, kind};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// A hello's header always has this version, since a server drops any other. Its body says which the client prefers.
const FIRST_VERSION: u8 = 1;
const NEWEST_VERSION: u8 = 2;
/// An ephemeral key and a tag.
const NOISE_OVERHEAD: usize = 32 + 16;

/// More stack than a job uses.
const JOB_STACK: usize = 32 << 10;

const HELLO_HEADER: usize = 16;
const HELLO_BODY: usize = 32 + 4 + 8;
const WELCOME_HEADER: usize = 8;
/// The bytes of a welcome's body before its class.
const WELCOME_TERMS: usize = 16 + 16;
const WELCOME_BODY: usize = welcome_body(NEWEST_VERSION);

const fn welcome_body(version: u8) -> usize {
    WELCOME_TERMS + 8 * Class::WORDS + if version > FIRST_VERSION { 8 * ClassOptions::WORDS } else { 0 }
}

/// A client's first message, without the zeros that pad it on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hello(pub(crate) [u8; HELLO_HEADER + NOISE_OVERHEAD + HELLO_BODY]);

/// The server's reply, with no more padding than makes it as long as one of the newest version.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Welcome(pub(crate) [u8; WELCOME_HEADER + NOISE_OVERHEAD + WELCOME_BODY]);

/// The first `N` bytes of a handshake packet whose message has `len`, and the wire ID in its header.
fn unpad<const N: usize>(packet: &[u8], kind: u8, version: u8, len: usize) -> Option<([u8; N], u32)> {
    let mut r = Reader(packet);
    // Noise does not cover the padding, so only one value of it is valid.
    let valid = packet.len() == HANDSHAKE_SIZE
        && r.bytes()? == [kind, version, 0, 0]
        && packet[len..].iter().all(|&byte| byte == 0);
    valid.then_some((*packet.first_chunk()?, r.u32()?))
}

impl Hello {
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, KeyId)> {
        let (hello, _) = unpad(packet, kind::HELLO, FIRST_VERSION, size_of::<Self>())?;
        Some((Self(hello), KeyId(Reader(&packet[8..]).u64()?)))
    }
}

impl Welcome {
    /// The message, and the client's wire ID for the tunnel.
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, u32)> {
        let version = *packet.get(1).filter(|version| (FIRST_VERSION..=NEWEST_VERSION).contains(version))?;
        let (welcome, tunnel) = unpad(packet, kind::WELCOME, version, Self::len(version))?;
        Some((Self(welcome), tunnel))
    }

    fn len(version: u8) -> usize {
        WELCOME_HEADER + NOISE_OVERHEAD + welcome_body(version)
    }
}

/// The parameters that one end announces in a handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parameters {
    /// Its wire ID for the tunnel.
    pub(crate) wire_id: u32,
    /// The server's cell size, or the client's largest. A probe has 0, so that every server refuses it.
    pub(crate) cell_size: usize,
    /// The longest that it delays an acknowledgement.
    pub(crate) ack_delay: Nanos,
    /// The server's heartbeat.
    pub(crate) heartbeat: Nanos,
    /// For how long the server will have run when its welcome leaves.
    pub(crate) uptime: Nanos,
}

/// What a finished handshake gives a tunnel.
pub(crate) struct Session {
    pub(crate) terms: Terms,
    pub(crate) keys: Keys,
    /// The peer's wire ID for the tunnel.
    pub(crate) peer_wire_id: u32,
    /// The seed of path challenges. The peer does not know it.
    challenges: Secret,
}

impl Session {
    pub(crate) fn next_challenge(&mut self) -> u64 {
        self.challenges = self.challenges.derive(b"state");
        self.challenges.derive(b"output").word()
    }
}

/// The work of a [`Job`].
#[expect(
    clippy::large_enum_variant,
    reason = "a box would be one more allocation for each packet of a flood"
)]
pub(crate) enum Task {
    /// Write a hello.
    WriteHello { to: Arc<Destination>, parameters: Parameters },
    /// Read a hello and answer it.
    AnswerHello { hello: Hello, key: KeyId, directory: Arc<Directory>, parameters: Parameters, room: Room },
    /// Read the welcome.
    ReadWelcome { state: Box<HandshakeState>, welcome: Welcome, parameters: Parameters },
}

#[expect(clippy::large_enum_variant, reason = "as for `Task`")]
pub(crate) enum TaskResult {
    HelloWritten(Hello, Box<HandshakeState>),
    /// With an error, the welcome is a refusal.
    HelloAnswered(Welcome, Result<Box<Session>, DialError>),
    WelcomeRead(Box<Session>),
    /// With the server's uptime, if it gave that.
    RefusalRead(DialError, Option<Nanos>),
    /// The message was not authentic. A client gets its state back, to wait for the real one.
    Failed(Option<Box<HandshakeState>>),
}

/// A step of key agreement, which takes up to a few hundred microseconds.
pub struct Job {
    pub(crate) tenant: TenantId,
    pub(crate) entry: EntryId,
    pub(crate) task: Task,
}

/// The result of a [`Job`], for [`Engine::finish`](crate::Engine::finish).
pub struct Outcome {
    pub(crate) tenant: TenantId,
    pub(crate) entry: EntryId,
    pub(crate) result: TaskResult,
}

impl Job {
    /// Does the work. `entropy` must be fresh from the operating system or the processor.
    pub fn run(self, entropy: [u8; 32]) -> Outcome {
        let outcome = self.run_unwiped(&Secret(entropy));
        zeroize::zeroize_stack::<JOB_STACK>();
        outcome
    }

    #[inline(never)]
    fn run_unwiped(self, entropy: &Secret) -> Outcome {
        let result = match self.task {
            Task::WriteHello { to, parameters } => write_hello(&to.key, to.class, &parameters, entropy),
            Task::AnswerHello { hello, key, directory, parameters, room } => {
                answer_hello(&hello, key, &directory, &parameters, room, entropy)
            }
            Task::ReadWelcome { state, welcome, parameters } => {
                Some(read_welcome(state, &welcome, &parameters, entropy))
            }
        };
        Outcome { tenant: self.tenant, entry: self.entry, result: result.unwrap_or(TaskResult::Failed(None)) }
    }
}

fn write_hello(key: &Secret, class: Name, parameters: &Parameters, entropy: &Secret) -> Option<TaskResult> {
    let mut hello = Hello([0; _]);
    let (header, message) = hello.0.split_at_mut(HELLO_HEADER);
    Writer(header)
        .put(&[kind::HELLO, FIRST_VERSION, 0, 0])
        .put(&parameters.wire_id.to_le_bytes())
        .put(&key_id(key).0.to_le_bytes());
    // A server of version 1 reads the version as part of the cell size, and it must refuse a probe.
    let version = if parameters.cell_size == 0 { 0 } else { NEWEST_VERSION };
    let mut body = [0; HELLO_BODY];
    Writer(&mut body)
        .put(&class.to_bytes())
        .put(&u16::try_from(parameters.cell_size).ok()?.to_le_bytes())
        .put(&[version, 0])
        .put(&parameters.ack_delay.to_le_bytes());
    let mut state = builder(key, header, entropy)?.build_initiator().ok()?;
    state.write_message(&body, message).ok()?;
    Some(TaskResult::HelloWritten(hello, Box::new(state)))
}

fn answer_hello(
    hello: &Hello,
    key: KeyId,
    directory: &Directory,
    parameters: &Parameters,
    room: Room,
    entropy: &Secret,
) -> Option<TaskResult> {
    let (header, message) = hello.0.split_at(HELLO_HEADER);
    let mut state = builder(directory.key(key)?, header, entropy)?.build_responder().ok()?;
    let mut body = [0; HELLO_BODY];
    state.read_message(message, &mut body).ok()?;
    let peer_wire_id = Reader(&header[4..]).u32()?;
    let mut r = Reader(&body);
    let (name, largest_cell) = (Name::from_bytes(r.bytes()?)?, usize::from(r.u16()?));
    let ([version, _], peer_ack_delay) = (r.bytes()?, r.u64()?);
    let version = version.clamp(FIRST_VERSION, NEWEST_VERSION);

    let offer = directory.class_named(&name);
    let own_size = offer.and_then(|(_, options)| options.cell_size).filter(|_| version > FIRST_VERSION);
    let cell_size = own_size.map_or(parameters.cell_size, usize::from);
    let needs_lane = |class: &Class| matches!(class.schedule, Schedule::Steady(steady) if steady.lease.is_none() || room.leases_need_lane);
    let terms = match offer {
        None => Err(DialError::UnknownClass),
        Some(_) if largest_cell < cell_size => Err(DialError::CellSize),
        Some((class, _)) if room.tunnel.is_err() || needs_lane(class) && room.lane.is_err() => {
            Err(DialError::Full)
        }
        Some(&(class, options)) => {
            let (heartbeat, exchanges) = (parameters.heartbeat, room.exchanges);
            Ok(Terms { version, class, options, cell_size, heartbeat, exchanges, peer_ack_delay })
        }
    };

    // A refusal has the uptime in place of the class.
    let mut refusal = [0; Class::WORDS];
    refusal[0] = parameters.uptime;
    let (class, options) = match terms {
        Err(_) => (refusal, ClassOptions::NONE),
        Ok(Terms { class, options, .. }) if version > FIRST_VERSION => (class.encode(), options),
        Ok(Terms { class, options, .. }) => (options.flatten(class).encode(), ClassOptions::NONE),
    };
    let mut body = [0; WELCOME_BODY];
    Writer(&mut body)
        .put(&terms.err().map_or(0, |error| error as u32).to_le_bytes())
        .put(&parameters.wire_id.to_le_bytes())
        .put(&u32::try_from(cell_size).ok()?.to_le_bytes())
        .put(&room.exchanges.to_le_bytes())
        .put(&parameters.heartbeat.to_le_bytes())
        .put(&parameters.ack_delay.to_le_bytes())
        .put(class.map(u64::to_le_bytes).as_flattened())
        .put(options.encode().map(u64::to_le_bytes).as_flattened());
    let mut welcome = Welcome([0; _]);
    let (header, message) = welcome.0.split_at_mut(WELCOME_HEADER);
    Writer(header).put(&[kind::WELCOME, version, 0, 0]).put(&peer_wire_id.to_le_bytes());
    state.write_message(&body[..welcome_body(version)], message).ok()?;
    Some(TaskResult::HelloAnswered(
        welcome,
        terms.map(|terms| derive_session(&mut state, terms, peer_wire_id, entropy)),
    ))
}

fn read_welcome(
    mut state: Box<HandshakeState>,
    welcome: &Welcome,
    parameters: &Parameters,
    entropy: &Secret,
) -> TaskResult {
    // The version sets the length, so Noise vouches for it too. A shorter body leaves the options 0.
    let (version, mut body) = (welcome.0[1], [0; WELCOME_BODY]);
    if state.read_message(&welcome.0[WELCOME_HEADER..Welcome::len(version)], &mut body).is_err() {
        return TaskResult::Failed(Some(state));
    }
    // An authentic reply with invalid terms is treated as no reply.
    match read_terms(version, &body, parameters).unwrap_or(Err(DialError::Silence)) {
        Ok((terms, peer_wire_id)) => {
            TaskResult::WelcomeRead(derive_session(&mut state, terms, peer_wire_id, entropy))
        }
        Err(error) => {
            let uptime = Reader(&body[WELCOME_TERMS..]).u64();
            TaskResult::RefusalRead(error, uptime.filter(|&uptime| uptime > 0 && error != DialError::Silence))
        }
    }
}

fn read_terms(version: u8, body: &[u8], parameters: &Parameters) -> Option<Result<(Terms, u32), DialError>> {
    let mut r = Reader(body);
    let status = r.u32()?;
    if status != 0 {
        return DialError::from_code(status.into()).map(Err);
    }
    let (peer_wire_id, cell_size, exchanges) = (r.u32()?, r.u32()? as usize, r.u32()?);
    let (heartbeat, peer_ack_delay) = (r.u64()?, r.u64()?);
    let (class, options) = (Class::decode(r.words()?)?, ClassOptions::decode(r.words()?)?);
    let valid = (ClassOptions::MIN_CELL_SIZE.into()..=MAX_CELL_SIZE).contains(&cell_size)
        && options.validate(&class).is_ok()
        && HEARTBEATS.contains(&heartbeat)
        && exchanges > 0;
    let terms = Terms { version, class, options, cell_size, heartbeat, exchanges, peer_ack_delay };
    // A server of version 1 cannot read this client's largest cell, and so does not refuse it.
    valid.then_some(if cell_size > parameters.cell_size {
        Err(DialError::CellSize)
    } else {
        Ok((terms, peer_wire_id))
    })
}

fn derive_session(
    state: &mut HandshakeState,
    mut terms: Terms,
    peer_wire_id: u32,
    entropy: &Secret,
) -> Box<Session> {
    terms.peer_ack_delay = terms.peer_ack_delay.min(60 * SECONDS);
    let (up, down) = state.dangerously_get_raw_split();
    let (sending, receiving) = if state.is_initiator() { (up, down) } else { (down, up) };
    let keys = Keys::new(Secret(sending), Secret(receiving));
    Box::new(Session { terms, keys, peer_wire_id, challenges: entropy.derive(b"pacer challenges") })
}

/// The hello's header is the prologue, which authenticates it.
fn builder<'a>(key: &'a Secret, header: &'a [u8], entropy: &Secret) -> Option<snow::Builder<'a>> {
    let resolver = Box::new(SeededResolver(entropy.derive(b"pacer ephemeral")));
    snow::Builder::with_resolver(PATTERN.parse().ok()?, resolver).psk(0, &key.0).ok()?.prologue(header).ok()
}

/// The library's own primitives, with randomness from the job's caller.
struct SeededResolver(Secret);

impl Random for SeededResolver {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        for chunk in bytes.chunks_mut(32) {
            chunk.copy_from_slice(&self.0.derive(b"output").0[..chunk.len()]);
            self.0 = self.0.derive(b"state");
        }
        Ok(())
    }
}

impl CryptoResolver for SeededResolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0.clone())))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}
