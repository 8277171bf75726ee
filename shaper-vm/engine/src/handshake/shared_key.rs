//! The handshake of a client whose key the server holds too: Noise `NNpsk0`.
//!
//! Its hello names the key in clear, which is how a server of any release finds it.

use alloc::boxed::Box;

use pacer_abi::Name;
use pacer_plan::{KeyId, Room};
use snow::HandshakeState;

use super::job::TaskResult;
use super::message::{Hello, Tag, Welcome, unpad};
use super::noise;
use super::session::Session;
use super::terms::{FIRST_VERSION, NEWEST_VERSION, Parameters, Reply, Request};
use crate::directory::{Directory, key_id};
use crate::keys::Secret;
use crate::wire::{Reader, Writer, kind};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";

const HELLO_HEADER: usize = 16;
const HELLO: usize = HELLO_HEADER + noise::OVERHEAD + Request::SIZE;
const WELCOME_HEADER: usize = 8;

const fn welcome_len(version: u8) -> usize {
    WELCOME_HEADER + noise::OVERHEAD + Reply::len(version)
}

/// The message, and the key that it names. Its header always has version 1, since a server drops any other.
pub(super) fn parse_hello(packet: &[u8]) -> Option<(Hello, KeyId)> {
    Some((Hello(unpad(packet, kind::HELLO, FIRST_VERSION, HELLO)?), KeyId(Reader(&packet[8..]).u64()?)))
}

/// Tells a hello from any other.
pub(super) fn digest(hello: &Hello) -> Tag {
    Tag::from_le_bytes(pacer_credential::digest(&hello.0[..HELLO]))
}

/// The message, and the client's wire ID for the tunnel.
pub(super) fn parse_welcome(packet: &[u8]) -> Option<(Welcome, u32)> {
    let version = *packet.get(1).filter(|version| (FIRST_VERSION..=NEWEST_VERSION).contains(version))?;
    Some((Welcome(unpad(packet, kind::WELCOME, version, welcome_len(version))?), Reader(&packet[4..]).u32()?))
}

pub(super) fn write_hello(
    key: &Secret,
    class: Name,
    parameters: &Parameters,
    entropy: &Secret,
) -> Option<TaskResult> {
    let mut hello = Hello([0; _]);
    let (header, message) = hello.0.split_at_mut(HELLO_HEADER);
    Writer(header)
        .put(&[kind::HELLO, FIRST_VERSION, 0, 0])
        .put(&parameters.wire_id.to_le_bytes())
        .put(&key_id(key).0.to_le_bytes());
    let mut state = builder(key, header, entropy)?.build_initiator().ok()?;
    state.write_message(&Request::new(class, parameters).emit(), message).ok()?;
    Some(TaskResult::HelloWritten(hello, Box::new(state)))
}

pub(super) fn answer_hello(
    hello: &Hello,
    key: KeyId,
    directory: &Directory,
    parameters: &Parameters,
    room: Room,
    entropy: &Secret,
) -> Option<TaskResult> {
    let (header, message) = hello.0[..HELLO].split_at(HELLO_HEADER);
    let mut state = builder(directory.key(key)?, header, entropy)?.build_responder().ok()?;
    let mut body = [0; Request::SIZE];
    state.read_message(message, &mut body).ok()?;
    let (request, peer_wire_id) = (Request::parse(&mut Reader(&body))?, Reader(&header[4..]).u32()?);
    let decision = request.answer(directory, parameters, room);

    let mut welcome = Welcome([0; _]);
    let (header, message) = welcome.0.split_at_mut(WELCOME_HEADER);
    Writer(header).put(&[kind::WELCOME, request.version, 0, 0]).put(&peer_wire_id.to_le_bytes());
    state.write_message(&Reply::new(&decision, parameters).0[..Reply::len(request.version)], message).ok()?;
    let mut session = |cell_size| Session::new(noise::split(&mut state), cell_size, peer_wire_id, entropy);
    Some(TaskResult::HelloAnswered(welcome, decision.map(|terms| (terms, session(terms.cell_size)))))
}

pub(super) fn read_welcome(
    mut state: Box<HandshakeState>,
    welcome: &Welcome,
    parameters: &Parameters,
    entropy: &Secret,
) -> TaskResult {
    // The version sets the length, so Noise vouches for it too. A shorter reply leaves the options 0.
    let (version, mut reply) = (welcome.0[1], Reply::BLANK);
    if state.read_message(&welcome.0[WELCOME_HEADER..welcome_len(version)], &mut reply.0).is_err() {
        return TaskResult::Failed(Some(state));
    }
    reply.terms(version, parameters).map_or_else(TaskResult::RefusalRead, |(terms, peer_wire_id)| {
        let session = Session::new(noise::split(&mut state), terms.cell_size, peer_wire_id, entropy);
        TaskResult::WelcomeRead(terms, session)
    })
}

/// The hello's header is the prologue, which authenticates it.
fn builder<'a>(key: &'a Secret, header: &'a [u8], entropy: &Secret) -> Option<snow::Builder<'a>> {
    noise::builder(PATTERN, header, entropy)?.psk(0, &key.0).ok()
}
