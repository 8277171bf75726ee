//! The handshake of a client that has a credential: Noise `NKpsk2`.
//!
//! The hello is sealed to the server's public key. It carries the credential's claims, from which the server derives
//! the pre-shared key. The welcome is Noise's second message, and then the server's reply under a key that follows
//! from it. So one job does all the key agreement, before the server has decided anything about the client.

use alloc::boxed::Box;

use pacer_abi::{Claims, ClientName, MILLIS, Name, Nanos};
use pacer_plan::{Instant, KeyId};
use snow::HandshakeState;

use super::job::TaskResult;
use super::message::{Hello, Tag, Welcome, tag, unpad};
use super::noise;
use super::session::{Bearer, BoxedSession, Protection, Session};
use super::terms::{NEWEST_VERSION, Parameters, Reply, Request};
use crate::directory::Issuer;
use crate::keys::{Chains, Generations, OneTimeKey, Secret};
use crate::wire::{Reader, TAG, Writer, kind};

const PATTERN: &str = "Noise_NKpsk2_25519_ChaChaPoly_SHA256";
const PSK_AT: u8 = 2;

/// It is the prologue too.
const HELLO_HEADER: [u8; 4] = [kind::CREDENTIAL_HELLO, NEWEST_VERSION, 0, 0];
/// Where a hello has its MAC, and its cookie after that.
const MAC_AT: usize = HELLO_HEADER.len() + noise::OVERHEAD + Greeting::SIZE + TAG;
const COOKIE_AT: usize = MAC_AT + TAG;
pub(super) const HELLO: usize = COOKIE_AT + TAG;

const WELCOME_HEADER: usize = 4 + TAG;
const REPLY_AT: usize = WELCOME_HEADER + noise::OVERHEAD;
pub(super) const WELCOME: usize = REPLY_AT + Reply::SIZE + size_of::<u128>() + size_of::<Generations>() + TAG;

/// A credential without its secret.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) server: [u8; 32],
    pub(crate) claims: Claims,
    pub(crate) service: u8,
}

/// Says that a handshake is to give new keys to a tunnel that is up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Renewal {
    /// From 1. A server takes each number once, and in order.
    pub(super) number: u64,
    /// The server's wire ID for the tunnel.
    pub(super) wire_id: u32,
    /// As in [`Protection`].
    pub(super) token: Tag,
}

/// What a hello says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    pub(super) claims: Claims,
    service: u8,
    /// In seconds since 1970.
    time: u64,
    request: Request,
    wire_id: u32,
    header_key: u128,
    /// In milliseconds.
    renewal_period: u32,
    renewal: Option<Renewal>,
}

impl Greeting {
    pub(super) const SIZE: usize = 80 + 1 + 8 + Request::SIZE + 4 + 16 + 4 + 28;

    pub(super) fn emit(&self) -> [u8; Self::SIZE] {
        let (mut bytes, renewal) = ([0; Self::SIZE], self.renewal.unwrap_or_default());
        Writer(&mut bytes)
            .put(&self.claims.name.to_bytes())
            .put(&self.claims.issued.to_le_bytes())
            .put(&self.claims.expires.to_le_bytes())
            .put(&[self.service])
            .put(&self.time.to_le_bytes())
            .put(&self.request.emit())
            .put(&self.wire_id.to_le_bytes())
            .put(&self.header_key.to_le_bytes())
            .put(&self.renewal_period.to_le_bytes())
            .put(&renewal.number.to_le_bytes())
            .put(&renewal.wire_id.to_le_bytes())
            .put(&renewal.token.to_le_bytes());
        bytes
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let r = &mut Reader(bytes);
        Some(Self {
            claims: Claims { name: ClientName::from_bytes(r.bytes()?)?, issued: r.u64()?, expires: r.u64()? },
            service: r.u8()?,
            time: r.u64()?,
            request: Request::parse(r)?,
            wire_id: r.u32()?,
            header_key: r.u128()?,
            renewal_period: r.u32()?,
            renewal: Some(Renewal { number: r.u64()?, wire_id: r.u32()?, token: r.u128()? })
                .filter(|renewal| renewal.number > 0),
        })
    }
}

/// Shows that the writer of a greeting has the secret of its claims. Noise mixes that in only with the welcome.
fn proof(secret: &Secret, greeting: &[u8]) -> Tag {
    tag(&secret.derive(b"pacer proof").0, &[greeting])
}

impl Hello {
    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        unpad(packet, kind::CREDENTIAL_HELLO, NEWEST_VERSION, HELLO).map(Self)
    }

    /// Shows that the sender knows the server's public key, as WireGuard's `mac1` does. It also names the hello.
    pub(super) fn mac(&self) -> Tag {
        Tag::from_le_bytes(self.0[MAC_AT..].as_chunks().0[0])
    }

    pub(super) fn expected_mac(&self, server: &[u8; 32]) -> Tag {
        tag(server, &[b"pacer hello", &self.0[..MAC_AT]])
    }

    /// 0 if it has none.
    pub(super) fn cookie(&self) -> Tag {
        Tag::from_le_bytes(self.0[COOKIE_AT..].as_chunks().0[0])
    }

    pub(super) fn set_cookie(&mut self, cookie: Tag) {
        self.0[COOKIE_AT..].copy_from_slice(&cookie.to_le_bytes());
    }
}

/// The message, and the MAC of the hello that it answers.
pub(super) fn parse_welcome(packet: &[u8]) -> Option<(Welcome, Tag)> {
    Some((
        Welcome(unpad(packet, kind::CREDENTIAL_WELCOME, NEWEST_VERSION, WELCOME)?),
        Reader(&packet[4..]).u128()?,
    ))
}

pub(super) fn greeting(
    &Identity { claims, service, .. }: &Identity,
    class: Name,
    parameters: &Parameters,
    renewal: Option<Renewal>,
    time: u64,
) -> [u8; Greeting::SIZE] {
    let (request, &Parameters { wire_id, header_key, .. }) = (Request::new(class, parameters), parameters);
    let renewal_period = (parameters.renewal_period / MILLIS).try_into().unwrap_or(u32::MAX);
    Greeting { claims, service, time, request, wire_id, header_key, renewal_period, renewal }.emit()
}

pub(super) fn write_hello(
    server: &[u8; 32],
    secret: &Secret,
    greeting: &[u8; Greeting::SIZE],
    entropy: &Secret,
) -> Option<TaskResult> {
    let mut body = [0; Greeting::SIZE + TAG];
    Writer(&mut body).put(greeting).put(&proof(secret, greeting).to_le_bytes());
    let builder = noise::builder(PATTERN, &HELLO_HEADER, entropy)?.remote_public_key(server).ok()?;
    let mut state = builder.psk(PSK_AT, &secret.0).ok()?.build_initiator().ok()?;
    let mut hello = Hello([0; _]);
    state.write_message(&body, Writer(&mut hello.0).put(&HELLO_HEADER).0).ok()?;
    let mac = hello.expected_mac(server);
    Writer(&mut hello.0[MAC_AT..]).put(&mac.to_le_bytes());
    Some(TaskResult::HelloWritten(hello, Box::new(state)))
}

/// An authentic hello, and all of its answer but the reply.
pub(crate) struct Proved {
    pub(super) bearer: Bearer,
    pub(super) request: Request,
    /// When the client wrote the hello, and when the server read it, each by its own clock in seconds since 1970.
    pub(super) written: u64,
    pub(super) read: u64,
    pub(super) purpose: Purpose,
    pub(super) welcome: OpenWelcome,
}

pub(super) enum Purpose {
    /// The session lacks its cell size and its bearer.
    Start(BoxedSession),
    Renew(Renewal, Box<Chains>),
}

/// A welcome that waits for its reply.
pub(super) struct OpenWelcome {
    welcome: Welcome,
    key: Box<OneTimeKey>,
}

impl OpenWelcome {
    pub(super) fn close(&self, reply: &Reply, header_key: u128, generations: Generations) -> Welcome {
        let mut welcome = self.welcome;
        Writer(&mut welcome.0[REPLY_AT..]).put(&reply.0).put(&header_key.to_le_bytes()).put(&generations);
        self.key.seal(&mut welcome.0[REPLY_AT..]);
        welcome
    }
}

pub(super) fn read_hello(hello: &Hello, issuer: &Issuer, now: u64, entropy: &Secret) -> Option<TaskResult> {
    let private_key = Secret(pacer_credential::private_key(&issuer.secret.0));
    let builder = noise::builder(PATTERN, &HELLO_HEADER, entropy)?.local_private_key(&private_key.0).ok()?;
    let (mut state, mut body) = (builder.build_responder().ok()?, [0; Greeting::SIZE + TAG]);
    state.read_message(&hello.0[HELLO_HEADER.len()..MAC_AT], &mut body).ok()?;
    let (greeting, claimed_proof) = body.split_at(Greeting::SIZE);
    let Greeting { claims, service, time, request, wire_id, header_key, renewal_period, renewal } =
        Greeting::parse(greeting)?;
    let secret = Secret(pacer_credential::client_secret(&issuer.secret.0, &claims));
    if Reader(claimed_proof).u128()? != proof(&secret, greeting) {
        return None;
    }

    let mut welcome = Welcome([0; _]);
    let header = [kind::CREDENTIAL_WELCOME, NEWEST_VERSION, 0, 0];
    state.set_psk(PSK_AT.into(), &secret.0).ok()?;
    state.write_message(&[], Writer(&mut welcome.0).put(&header).put(&hello.mac().to_le_bytes()).0).ok()?;
    let chains = noise::split(&mut state);
    let (key, token) = reply_key_and_token(&chains.sending);
    let purpose = match renewal {
        Some(renewal) => Purpose::Renew(renewal, Box::new(chains)),
        None => {
            let mut session = Session::new(chains, 0, wire_id, entropy);
            session.get_mut().protection =
                Some(Protection::new(header_key, token, Nanos::from(renewal_period) * MILLIS));
            Purpose::Start(session)
        }
    };
    let id = KeyId(pacer_credential::client_id(&claims.name));
    let bearer = Bearer { id, claims, service, issuer: issuer.public, expiry: Instant(0) };
    let welcome = OpenWelcome { welcome, key: Box::new(key) };
    Some(TaskResult::HelloProved(Proved { bearer, request, written: time, read: now, purpose, welcome }))
}

pub(super) fn read_welcome(
    mut state: Box<HandshakeState>,
    mut welcome: Welcome,
    is_renewal: bool,
    parameters: &Parameters,
    entropy: &Secret,
) -> Option<TaskResult> {
    if state.read_message(&welcome.0[WELCOME_HEADER..REPLY_AT], &mut []).is_err() {
        return Some(TaskResult::Failed(Some(state)));
    }
    let chains = noise::split(&mut state);
    let (key, token) = reply_key_and_token(&chains.receiving);
    let mut r = Reader(key.open(&mut welcome.0[REPLY_AT..])?);
    let (reply, header_key, generations) = (Reply(r.bytes()?), r.u128()?, r.bytes()?);
    let result = if is_renewal {
        reply.check().map(|()| TaskResult::Renewed(Box::new(chains), generations))
    } else {
        reply.terms(NEWEST_VERSION, parameters).map(|(terms, peer_wire_id)| {
            let mut session = Session::new(chains, terms.cell_size, peer_wire_id, entropy);
            session.get_mut().protection =
                Some(Protection::new(header_key, token, parameters.renewal_period));
            TaskResult::WelcomeRead(terms, session)
        })
    };
    Some(result.unwrap_or_else(TaskResult::RefusalRead))
}

/// Both follow from the server's sending chain.
fn reply_key_and_token(chain: &Secret) -> (OneTimeKey, Tag) {
    (OneTimeKey::new(chain.derive(b"pacer reply")), chain.derive(b"pacer token").half())
}
