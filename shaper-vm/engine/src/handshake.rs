//! Key agreement: Noise `NNpsk0`, in jobs that the shell runs away from the transmitter.

use alloc::boxed::Box;
use alloc::sync::Arc;

use pacer_abi::{Class, DialError, Key, Name, Nanos, SECONDS};
use pacer_plan::{KeyId, Terms};
use snow::HandshakeState;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};

use crate::TenantId;
use crate::config::HEARTBEATS;
use crate::directory::{Directory, key_id};
use crate::keys::{Keys, Secret};
use crate::wire::{HANDSHAKE_SIZE, MAX_CELL_SIZE, MIN_CELL_SIZE, Reader, Writer, kind};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const PROTOCOL_VERSION: u8 = 1;
/// An ephemeral key and a tag.
const NOISE_OVERHEAD: usize = 32 + 16;

const HELLO_HEADER: usize = 16;
const HELLO_BODY: usize = 32 + 4 + 8;
const WELCOME_HEADER: usize = 8;
const WELCOME_BODY: usize = 16 + 16 + 8 * Class::WORDS;

/// A client's first message, without the zeros that pad it on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hello(pub(crate) [u8; HELLO_HEADER + NOISE_OVERHEAD + HELLO_BODY]);

/// The server's reply, without its padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Welcome(pub(crate) [u8; WELCOME_HEADER + NOISE_OVERHEAD + WELCOME_BODY]);

/// The message at the front of a handshake packet, and the tunnel that its header names.
fn unpad<const N: usize>(packet: &[u8], kind: u8) -> Option<([u8; N], u32)> {
    let mut r = Reader(packet);
    let (message, padding) = packet.split_first_chunk()?;
    // Noise does not cover the padding, so only one value of it is valid.
    let valid = packet.len() == HANDSHAKE_SIZE
        && r.bytes()? == [kind, PROTOCOL_VERSION, 0, 0]
        && padding.iter().all(|&byte| byte == 0);
    valid.then_some((*message, r.u32()?))
}

impl Hello {
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, KeyId)> {
        let (hello, _) = unpad(packet, kind::HELLO)?;
        Some((Self(hello), KeyId(Reader(&packet[8..]).u64()?)))
    }
}

impl Welcome {
    /// The message, and the client's name for the tunnel.
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, u32)> {
        unpad(packet, kind::WELCOME).map(|(welcome, tunnel)| (Self(welcome), tunnel))
    }
}

/// What one end brings to a handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    /// Its name for the tunnel.
    pub(crate) tunnel: u32,
    /// The server's cell size, or the client's largest.
    pub(crate) cell_size: usize,
    /// The longest that it holds an acknowledgement.
    pub(crate) ack_delay: Nanos,
    /// The server's heartbeat.
    pub(crate) heartbeat: Nanos,
    /// How many exchanges the server lets the tunnel run at once.
    pub(crate) exchanges: u32,
}

/// A finished handshake.
pub(crate) struct Agreement {
    pub(crate) terms: Terms,
    pub(crate) keys: Keys,
    /// The peer's name for the tunnel.
    pub(crate) remote: u32,
    /// Makes path challenges. The peer does not know it.
    challenges: Secret,
}

impl Agreement {
    pub(crate) fn next_challenge(&mut self) -> u64 {
        self.challenges = self.challenges.derive(b"state");
        self.challenges.derive(b"output").word()
    }
}

/// Identifies a job's tunnel when the outcome comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) index: u32,
    pub(crate) serial: u64,
}

pub(crate) enum Task {
    /// Write a first message.
    Greet { key: Key, class: Name, offer: Offer },
    /// Read a first message and answer it. `room` says whether the tenant can take the tunnel.
    Answer { hello: Hello, key: Key, directory: Arc<Directory>, offer: Offer, room: bool },
    /// Read the answer.
    Finish { state: Box<HandshakeState>, welcome: Welcome, offer: Offer },
}

pub(crate) enum Done {
    Greeted(Hello, Box<HandshakeState>),
    /// With no agreement, the welcome is a refusal.
    Answered(Welcome, Option<Box<Agreement>>),
    Finished(Result<Box<Agreement>, DialError>),
    /// The message was not authentic. A client gets its state back, to wait for the real one.
    Failed(Option<Box<HandshakeState>>),
}

/// A step of key agreement, which takes up to a few hundred microseconds.
pub struct Job {
    pub(crate) tenant: TenantId,
    pub(crate) ticket: Ticket,
    pub(crate) task: Task,
}

/// The result of a [`Job`], for [`Engine::finish`](crate::Engine::finish).
pub struct Outcome {
    pub(crate) tenant: TenantId,
    pub(crate) ticket: Ticket,
    pub(crate) done: Done,
}

impl Job {
    /// Does the work. `entropy` must be fresh from the operating system or the processor.
    pub fn run(self, entropy: [u8; 32]) -> Outcome {
        let entropy = Secret(entropy);
        let done = match self.task {
            Task::Greet { key, class, offer } => greet(&key, class, &offer, entropy),
            Task::Answer { hello, key, directory, offer, room } => {
                answer(&hello, &key, &directory, &offer, room, entropy)
            }
            Task::Finish { state, welcome, offer } => Some(finish(state, &welcome, &offer, entropy)),
        };
        Outcome { tenant: self.tenant, ticket: self.ticket, done: done.unwrap_or(Done::Failed(None)) }
    }
}

fn greet(key: &Key, class: Name, offer: &Offer, entropy: Secret) -> Option<Done> {
    let mut hello = Hello([0; _]);
    let (header, message) = hello.0.split_at_mut(HELLO_HEADER);
    Writer(header)
        .put(&[kind::HELLO, PROTOCOL_VERSION, 0, 0])
        .put(&offer.tunnel.to_le_bytes())
        .put(&key_id(key).0.to_le_bytes());
    let mut body = [0; HELLO_BODY];
    Writer(&mut body)
        .put(&class.to_bytes())
        .put(&u32::try_from(offer.cell_size).ok()?.to_le_bytes())
        .put(&offer.ack_delay.to_le_bytes());
    let mut state = builder(key, header, entropy)?.build_initiator().ok()?;
    state.write_message(&body, message).ok()?;
    Some(Done::Greeted(hello, Box::new(state)))
}

fn answer(
    hello: &Hello,
    key: &Key,
    directory: &Directory,
    offer: &Offer,
    room: bool,
    entropy: Secret,
) -> Option<Done> {
    let (header, message) = hello.0.split_at(HELLO_HEADER);
    let mut state = builder(key, header, entropy)?.build_responder().ok()?;
    let mut body = [0; HELLO_BODY];
    state.read_message(message, &mut body).ok()?;
    let remote = Reader(&header[4..]).u32()?;
    let mut r = Reader(&body);
    let (name, largest_cell, peer_ack_delay) = (Name::from_bytes(r.bytes()?)?, r.u32()?, r.u64()?);
    let class = match directory.class_named(&name) {
        None => Err(DialError::UnknownClass),
        Some(_) if (largest_cell as usize) < offer.cell_size => Err(DialError::CellSize),
        Some(_) if !room => Err(DialError::Full),
        Some(class) => Ok(*class),
    };

    let mut body = [0; WELCOME_BODY];
    Writer(&mut body)
        .put(&class.err().map_or(0, |error| error as u32).to_le_bytes())
        .put(&offer.tunnel.to_le_bytes())
        .put(&u32::try_from(offer.cell_size).ok()?.to_le_bytes())
        .put(&offer.exchanges.to_le_bytes())
        .put(&offer.heartbeat.to_le_bytes())
        .put(&offer.ack_delay.to_le_bytes())
        .put(class.map_or([0; _], |class| class.encode()).map(u64::to_le_bytes).as_flattened());
    let mut welcome = Welcome([0; _]);
    let (header, message) = welcome.0.split_at_mut(WELCOME_HEADER);
    Writer(header).put(&[kind::WELCOME, PROTOCOL_VERSION, 0, 0]).put(&remote.to_le_bytes());
    state.write_message(&body, message).ok()?;

    let Offer { cell_size, heartbeat, exchanges, .. } = *offer;
    let terms = class.ok().map(|class| Terms { class, cell_size, heartbeat, exchanges, peer_ack_delay });
    Some(Done::Answered(welcome, terms.map(|terms| agree(&mut state, terms, remote, entropy))))
}

fn finish(mut state: Box<HandshakeState>, welcome: &Welcome, offer: &Offer, entropy: Secret) -> Done {
    let mut body = [0; WELCOME_BODY];
    if state.read_message(&welcome.0[WELCOME_HEADER..], &mut body).is_err() {
        return Done::Failed(Some(state));
    }
    // An authentic reply that makes no sense is as good as none.
    let terms = read_terms(&body, offer).unwrap_or(Err(DialError::Silence));
    Done::Finished(terms.map(|(terms, remote)| agree(&mut state, terms, remote, entropy)))
}

fn read_terms(body: &[u8], offer: &Offer) -> Option<Result<(Terms, u32), DialError>> {
    let mut r = Reader(body);
    let status = r.u32()?;
    if status != 0 {
        return DialError::from_code(status.into()).map(Err);
    }
    let (remote, cell_size, exchanges) = (r.u32()?, r.u32()? as usize, r.u32()?);
    let (heartbeat, peer_ack_delay) = (r.u64()?, r.u64()?);
    let mut words = [0; Class::WORDS];
    for word in &mut words {
        *word = r.u64()?;
    }
    let terms = Terms { class: Class::decode(words)?, cell_size, heartbeat, exchanges, peer_ack_delay };
    let valid = (MIN_CELL_SIZE..=offer.cell_size.min(MAX_CELL_SIZE)).contains(&cell_size)
        && HEARTBEATS.contains(&heartbeat)
        && exchanges > 0;
    valid.then_some(Ok((terms, remote)))
}

fn agree(state: &mut HandshakeState, mut terms: Terms, remote: u32, entropy: Secret) -> Box<Agreement> {
    terms.peer_ack_delay = terms.peer_ack_delay.min(60 * SECONDS);
    let (up, down) = state.dangerously_get_raw_split();
    let (sending, receiving) = if state.is_initiator() { (up, down) } else { (down, up) };
    let keys = Keys::new(Secret(sending), Secret(receiving));
    Box::new(Agreement { terms, keys, remote, challenges: entropy.derive(b"pacer challenges") })
}

/// The first message's header is the prologue, which authenticates it.
fn builder<'a>(key: &'a Key, header: &'a [u8], entropy: Secret) -> Option<snow::Builder<'a>> {
    let resolver = Box::new(Seeded(entropy.derive(b"pacer ephemeral")));
    snow::Builder::with_resolver(PATTERN.parse().ok()?, resolver).psk(0, &key.0).ok()?.prologue(header).ok()
}

/// The library's own primitives, with randomness from the job's caller.
struct Seeded(Secret);

impl Random for Seeded {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        for chunk in bytes.chunks_mut(32) {
            chunk.copy_from_slice(&self.0.derive(b"output").0[..chunk.len()]);
            self.0 = self.0.derive(b"state");
        }
        Ok(())
    }
}

impl CryptoResolver for Seeded {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0)))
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
