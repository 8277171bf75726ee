//! The ioctls of version 0.1.0, with their arguments as arrays of words. The driver still answers them.
//!
//! New programs use [`uapi`], which has the present numbers and a struct for each argument.

use core::net::SocketAddr;

use crate::class::{pack, unpack};
use crate::message::{address, address_words, take};
use crate::word::concat;
use crate::{Class, Key, Name, uapi};

const WRITE: u32 = 1;
const READ: u32 = 2;

/// A request that passes `N` words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<const N: usize>(pub u32);

impl<const N: usize> Request<N> {
    /// Linux's generic encoding.
    #[expect(clippy::cast_possible_truncation, reason = "an argument is a few words")]
    const fn new(direction: u32, number: u32) -> Self {
        Self(direction << 30 | (N as u32) << 19 | uapi::LEGACY_TYPE << 8 | number)
    }
}

/// Gets the version of the interface, [`flag`]s, the payload size and a count of the driver's polls.
pub const INFO: Request<4> = Request::new(READ, 1);
/// Replaces the classes and the keys: the address and count of each array. Needs `CAP_NET_ADMIN`.
pub const CONFIGURE: Request<4> = Request::new(WRITE, 2);
/// Makes a new descriptor the device's one listener.
pub const LISTEN: Request<0> = Request::new(0, 3);
/// Returns a descriptor for a listener's next flow. The argument is `O_NONBLOCK` and `O_CLOEXEC`, by value.
pub const ACCEPT: Request<0> = Request::new(0, 4);
/// Makes a new descriptor an outward tunnel, described by a [`Dial`]. Needs `CAP_NET_ADMIN`.
pub const DIAL: Request<{ Dial::WORDS }> = Request::new(WRITE, 5);
/// Returns a descriptor for a new flow in a tunnel. The argument is as for [`ACCEPT`].
pub const CONNECT: Request<0> = Request::new(0, 6);
/// Ends the stream that this side of a flow writes.
pub const SHUTDOWN: Request<0> = Request::new(0, 7);
/// Resets a flow.
pub const ABORT: Request<0> = Request::new(0, 8);
/// Waits until the peer's guest has confirmed all that was written to a flow.
pub const DRAIN: Request<0> = Request::new(0, 9);
/// Names the class of a flow's response: the traffic indicator.
pub const INDICATE: Request<4> = Request::new(WRITE, 10);
/// Gets the [`TunnelInfo`] of a flow or an outward tunnel.
pub const TUNNEL: Request<{ TunnelInfo::WORDS }> = Request::new(READ, 11);
/// Gets the reason why a flow or an outward tunnel has failed, in more detail than `errno`.
pub const FAILURE: Request<3> = Request::new(READ, 12);
/// Gets the shaper's counters, the guest's, and the ledger.
pub const COUNTERS: Request<56> = Request::new(READ, 13);
/// Takes the next notice for the tenant's log. Needs `CAP_NET_ADMIN`.
pub const NOTICE: Request<29> = Request::new(READ, 14);
/// Starts the profiler's trace with room for this many records, or stops it with 0. Needs `CAP_NET_ADMIN`.
pub const TRACE: Request<1> = Request::new(WRITE, 15);
/// Takes records of the trace, to an address and up to a count, and returns how many. Needs `CAP_NET_ADMIN`.
pub const READ_TRACE: Request<2> = Request::new(WRITE, 16);

/// The flags of [`INFO`].
pub mod flag {
    pub use crate::uapi::{ATTACHED, CONFIGURED, WRITE_BACK};
}

/// The argument of [`DIAL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dial {
    /// The server's address.
    pub server: SocketAddr,
    /// The client's key.
    pub key: Key,
    /// The class of the tunnel.
    pub class: Name,
}

impl Dial {
    /// Its length in words.
    pub const WORDS: usize = 11;

    /// Its encoding as words.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        concat(address_words(self.server).into_iter().chain(pack(self.key.0)).chain(self.class.encode()))
    }

    /// The inverse of [`encode`](Self::encode), if the words are valid.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let words = &mut words.into_iter();
        Some(Self {
            server: address(words)?,
            key: Key(unpack(take(words)?)),
            class: Name::decode(take(words)?)?,
        })
    }
}

/// A description of a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelInfo {
    /// The other end, when the tunnel started.
    pub peer: SocketAddr,
    /// The class that the client named.
    pub class: Class,
    /// The bytes of payload in a cell. All but 24 of them carry streams.
    pub payload: usize,
    /// For an inward tunnel, the index of its key among those last configured, or `u32::MAX` if it is gone, or
    /// [`CREDENTIAL`](Self::CREDENTIAL).
    pub key: u32,
}

impl TunnelInfo {
    /// Its length in words.
    pub const WORDS: usize = 21;
    /// The [`key`](Self::key) of a client that has a credential.
    pub const CREDENTIAL: u32 = u32::MAX - 1;

    /// Its encoding as words.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let rest = [self.payload as u64, self.key.into()];
        concat(address_words(self.peer).into_iter().chain(self.class.encode()).chain(rest))
    }

    /// The inverse of [`encode`](Self::encode), if the words are valid.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let words = &mut words.into_iter();
        Some(Self {
            peer: address(words)?,
            class: Class::decode(take(words)?)?,
            payload: words.next()?.try_into().ok()?,
            key: words.next()?.try_into().ok()?,
        })
    }
}
