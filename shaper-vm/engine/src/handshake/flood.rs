//! Which hellos get key agreement, when more come than there is time for.
//!
//! Under load, a hello with a credential must show a *cookie*, and so that its sender can be reached at its address.
//! Each address then has only a share of the queue. A cookie is a MAC, so a sender without one costs no memory.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use pacer_abi::{Nanos, SECONDS, share_left};
use pacer_plan::Instant;
use pacer_plan::footprint::vector;

use super::EntryId;
use super::message::{Hello, Tag, tag};
use super::terms::NEWEST_VERSION;
use crate::keys::Secret;
use crate::wire::{Reader, Writer, kind};

/// Hellos that may wait for key agreement. More are dropped, and their senders repeat them.
pub(super) const MAX_UNREAD: usize = 64;
/// Those under shared keys can show no cookie, so they leave this many places to a server's credentials.
const RESERVED: usize = 16;
/// With this many waiting, the server is under load.
const LOAD: usize = 8;
/// How long it then asks for cookies.
const LOAD_LINGERS: Nanos = SECONDS;
/// A cookie is good until the end of the period after its own.
const COOKIE_PERIOD: Nanos = 60 * SECONDS;
/// Cookies that may wait to be sent, in all and to one port.
const MAX_COOKIES: usize = 128;
const MAX_COOKIES_TO_ONE: usize = 4;

/// The packet that carries a cookie. It is far smaller than the hello that it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CookieReply {
    /// That of the hello.
    pub(super) mac: Tag,
    pub(super) cookie: Tag,
}

impl CookieReply {
    const HEADER: [u8; 4] = [kind::COOKIE, NEWEST_VERSION, 0, 0];

    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        let mut r = Reader(packet.strip_prefix(&Self::HEADER)?);
        Some(Self { mac: r.u128()?, cookie: r.u128()? }).filter(|_| r.0.is_empty())
    }

    pub(super) fn emit(&self) -> [u8; 36] {
        let mut bytes = [0; _];
        Writer(&mut bytes).put(&Self::HEADER).put(&self.mac.to_le_bytes()).put(&self.cookie.to_le_bytes());
        bytes
    }
}

/// The hellos that wait for key agreement, and the cookies that wait to be sent.
#[derive(Default)]
pub(super) struct Backlog {
    /// Each with its sender's [`network`].
    unread: Vec<(EntryId, u128)>,
    loaded_until: Instant,
    pub(super) cookies: VecDeque<(SocketAddr, CookieReply)>,
}

impl Backlog {
    pub(super) fn footprint() -> usize {
        vector::<(EntryId, u128)>(MAX_UNREAD) + vector::<(SocketAddr, CookieReply)>(MAX_COOKIES)
    }

    pub(super) fn admits_shared_key(&self, has_server_key: bool) -> bool {
        self.unread.len() + if has_server_key { RESERVED } else { 0 } < MAX_UNREAD
    }

    /// Whether a hello with a valid MAC may wait for key agreement. If it lacks only a cookie, it is sent one.
    pub(super) fn admits(&mut self, hello: &Hello, from: SocketAddr, secret: &Secret, now: Instant) -> bool {
        if self.unread.len() >= LOAD {
            self.loaded_until = now + LOAD_LINGERS;
        } else if self.loaded_until <= now {
            return true;
        }
        let (mac, period) = (hello.mac(), now.0 / COOKIE_PERIOD);
        let is_of = |period| hello.cookie() == cookie(secret, period, from, mac);
        if hello.cookie() != 0 && (is_of(period) || is_of(period.wrapping_sub(1))) {
            let held = self.unread.iter().filter(|&&(_, other)| other == network(from)).count();
            return share_left(None, held as u64, (MAX_UNREAD - self.unread.len()) as u64, false) > 0;
        }
        if self.cookies.len() < MAX_COOKIES
            && self.cookies.iter().filter(|(to, _)| *to == from).count() < MAX_COOKIES_TO_ONE
        {
            self.cookies.push_back((from, CookieReply { mac, cookie: cookie(secret, period, from, mac) }));
        }
        false
    }

    pub(super) fn add(&mut self, id: EntryId, from: SocketAddr) {
        self.unread.push((id, network(from)));
    }

    pub(super) fn remove(&mut self, id: EntryId) {
        self.unread.retain(|&(other, _)| other != id);
    }
}

/// It is good for one hello from one address, so it is of no use to an observer, and needs no encryption.
fn cookie(secret: &Secret, period: u64, to: SocketAddr, mac: Tag) -> Tag {
    tag(
        &secret.0,
        &[&period.to_le_bytes(), &bits(to).to_le_bytes(), &to.port().to_le_bytes(), &mac.to_le_bytes()],
    )
}

fn bits(address: SocketAddr) -> u128 {
    match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// An IPv4 address, or the /64 of an IPv6 one, since one host has all of that.
fn network(address: SocketAddr) -> u128 {
    if address.ip().to_canonical().is_ipv4() { bits(address) } else { bits(address) >> 64 << 64 }
}
