//! The records in the two rings.
//!
//! A decoder accepts a record only if every word is valid and none is left over.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::class::{pack, unpack};
use crate::word::{join, split};
use crate::{Class, ClassOptions, Handle, Key, Name, Nanos};

/// Declares an enum that crosses the region as a number, with the text that describes each value.
#[doc(hidden)]
#[macro_export]
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal => $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $(#[doc = concat!("Means: ", $text, ".")] $variant = $code,)+
        }

        impl $name {
            /// The value with this number.
            pub const fn from_code(code: u64) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $text,)+
                })
            }
        }
    };
}

coded! {
    /// Why a tunnel ended.
    Ending {
        Closed = 1 => "it was closed at this end",
        PeerClosed = 2 => "the peer closed it",
        Silence = 3 => "the peer fell silent, or has restarted",
        Stalled = 4 => "notes arrive but cells do not; the path MTU may be smaller than the cell",
        Revoked = 5 => "its key was revoked, or has expired",
        Exhausted = 6 => "it ran out of packet or exchange numbers, or its keys could not be renewed",
    }
}

coded! {
    /// Why an outward tunnel is not up. The shaper keeps trying.
    DialError {
        Silence = 1 => "the server does not answer",
        UnknownClass = 2 => "the server has no such class",
        Full = 3 => "there is no room for another tunnel, or this key has its share of tunnels or lanes",
        CellSize = 4 => "the server's cells are larger than this shaper's",
        Forbidden = 5 => "the provider does not allow this tunnel, or the server refuses the credential",
    }
}

coded! {
    /// Why the shaper left out a class or a key.
    Rejection {
        Spacing = 1 => "a class's spacing is below the provider's minimum",
        TooManyClasses = 2 => "there are too many classes",
        TooManyKeys = 3 => "there are too many keys",
    }
}

/// From the guest to the shaper. Commands are public inputs: they may change the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Adds a class to the next configuration. Classes and keys are each numbered from 0, in order.
    Class(Class),
    /// Adds a key to the next configuration. Classes and keys are each numbered from 0, in order.
    Key(Key),
    /// Puts the next configuration in force. Tunnels whose key is gone end.
    Commit,
    /// Keeps an outward tunnel up, until the guest hangs up or attaches again.
    Dial {
        /// The guest's number for it, below [`MAX_DIALS`](crate::MAX_DIALS) and not in use.
        dial: u32,
        /// The server's address.
        server: SocketAddr,
        /// The client's key.
        key: Key,
        /// The class of the tunnel.
        class: Name,
    },
    /// Closes an outward tunnel.
    HangUp {
        /// As given to `Dial`.
        dial: u32,
    },
    /// Starts an exchange, or a lease, in an outward tunnel.
    Open {
        /// The tunnel.
        tunnel: Handle,
        /// Comes back in [`Event::Opened`].
        token: u64,
    },
}

/// What a guest learns of a new tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelUp {
    /// Its mailbox.
    pub tunnel: Handle,
    /// The guest's number for it, if it is outward.
    pub dial: Option<u32>,
    /// The client's key, if it is inward and the key is still in force. A tunnel may outlive the list that it
    /// started under, and the guest that gave the list, so an index into that list would not do.
    pub key: Option<Key>,
    /// The other end.
    pub peer: SocketAddr,
    /// Bytes of payload in a cell; at most the geometry's.
    pub payload: u32,
    /// How long the guest has to answer a loss.
    pub guest_delay: Nanos,
    /// The time between notes when the tunnel is idle.
    pub heartbeat: Nanos,
    /// The class that the client named.
    pub class: Class,
}

/// From the shaper to the guest. Received payloads share the ring, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A tunnel started, or was there when the guest attached.
    TunnelUp(TunnelUp),
    /// A tunnel ended. The `Ended` events of its exchanges come first.
    TunnelDown {
        /// Its mailbox.
        tunnel: u32,
        /// Why.
        ending: Ending,
    },
    /// An attempt to bring up an outward tunnel failed.
    DialFailed {
        /// As given to `Dial`.
        dial: u32,
        /// Why.
        error: DialError,
    },
    /// An exchange started, and the guest may queue cells in its lane.
    Opened {
        /// Its lane.
        lane: Handle,
        /// Its tunnel.
        tunnel: u32,
        /// As given to `Open`, or 0.
        token: u64,
    },
    /// The whole request has arrived, and has had its turn in the tenant's queue.
    Anchored {
        /// The exchange.
        lane: u32,
    },
    /// The indicator has been read, and the response has this schedule.
    Scheduled {
        /// The exchange.
        lane: u32,
        /// The class in force.
        class: Class,
    },
    /// A cell was lost. The guest answers with an entry in the lane's repairs, also for a dummy.
    Lost {
        /// The exchange.
        lane: u32,
        /// The position of that entry.
        repair: u32,
        /// The cell's slot, as in its receipt.
        slot: u64,
    },
    /// The last slot has left. Only replacements follow.
    Spent {
        /// The exchange.
        lane: u32,
        /// How many of the queued cells were taken.
        taken: u32,
    },
    /// Every one of the peer's slots in the exchange has arrived.
    Arrived {
        /// The exchange.
        lane: u32,
    },
    /// The exchange is over, and the shaper will not read its cells again.
    Ended {
        /// The exchange.
        lane: u32,
    },
    /// A lane's lease lapsed or started. A lane with a lease opens without one running.
    Lease {
        /// The exchange.
        lane: u32,
        /// Whether its slots now run.
        running: bool,
    },
    /// A class or a key was left out of the configuration.
    Rejected(Rejection),
}

/// The kind of the record that carries a received payload: its tunnel and lane in one word, then the bytes.
pub(crate) const PAYLOAD: u32 = 0x100;
/// An absent index.
pub(crate) const NO_INDEX: u32 = u32::MAX;

/// No record but a payload has a longer body.
pub(crate) const BODY_WORDS: usize = Class::WORDS + ClassOptions::WORDS;

/// The body of a record under construction.
#[derive(Debug)]
pub(crate) struct Body {
    words: [u64; BODY_WORDS],
    len: usize,
}

impl Default for Body {
    fn default() -> Self {
        Self { words: [0; BODY_WORDS], len: 0 }
    }
}

impl Body {
    pub(crate) fn words(&self) -> &[u64] {
        self.words.get(..self.len).unwrap_or_default()
    }

    pub(crate) fn put(&mut self, words: &[u64]) -> &mut Self {
        for (to, from) in self.words.iter_mut().skip(self.len).zip(words) {
            *to = *from;
        }
        self.len = self.len.saturating_add(words.len());
        self
    }

    pub(crate) fn address(&mut self, address: SocketAddr) -> &mut Self {
        self.put(&address_words(address))
    }
}

/// An address as 16 bytes of IPv6 (IPv4 is mapped), then the port and the scope.
pub(crate) fn address_words(address: SocketAddr) -> [u64; 3] {
    let (ip, scope) = match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), 0),
        SocketAddr::V6(v6) => (*v6.ip(), v6.scope_id()),
    };
    let mut words = [0, 0, join(scope, address.port().into())];
    for (word, half) in words.iter_mut().zip(ip.octets().as_chunks().0) {
        *word = u64::from_le_bytes(*half);
    }
    words
}

pub(crate) fn take<const N: usize>(words: &mut impl Iterator<Item = u64>) -> Option<[u64; N]> {
    let mut taken = [0; N];
    for word in &mut taken {
        *word = words.next()?;
    }
    Some(taken)
}

pub(crate) fn index(words: &mut impl Iterator<Item = u64>) -> Option<u32> {
    words.next()?.try_into().ok()
}

fn handle(words: &mut impl Iterator<Item = u64>) -> Option<Handle> {
    let (serial, index) = split(words.next()?);
    Some(Handle { index, serial })
}

pub(crate) fn address(words: &mut impl Iterator<Item = u64>) -> Option<SocketAddr> {
    let [first, second, last] = take(words)?;
    let ip = Ipv6Addr::from(*unpack([first, second, 0, 0]).first_chunk::<16>()?);
    let (scope, port) = split(last);
    let port = port.try_into().ok()?;
    Some(match ip.to_canonical() {
        IpAddr::V6(v6) => core::net::SocketAddrV6::new(v6, port, 0, scope).into(),
        v4 => SocketAddr::new(v4, port),
    })
}

impl Handle {
    fn word(self) -> u64 {
        join(self.serial, self.index)
    }
}

impl Command {
    /// Writes the body and returns the kind.
    pub(crate) fn encode(&self, body: &mut Body) -> u32 {
        match *self {
            Self::Class(class) => (1, body.put(&class.encode())),
            Self::Key(key) => (2, body.put(&pack(key.0))),
            Self::Commit => (3, body),
            Self::Dial { dial, server, key, class } => {
                (4, body.put(&[dial.into()]).address(server).put(&pack(key.0)).put(&class.encode()))
            }
            Self::HangUp { dial } => (5, body.put(&[dial.into()])),
            Self::Open { tunnel, token } => (6, body.put(&[tunnel.word(), token])),
        }
        .0
    }

    pub(crate) fn decode(kind: u32, words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let command = match kind {
            1 => Self::Class(Class::decode(take(words)?)?),
            2 => Self::Key(Key(unpack(take(words)?))),
            3 => Self::Commit,
            4 => Self::Dial {
                dial: index(words)?,
                server: address(words)?,
                key: Key(unpack(take(words)?)),
                class: Name::decode(take(words)?)?,
            },
            5 => Self::HangUp { dial: index(words)? },
            6 => Self::Open { tunnel: handle(words)?, token: words.next()? },
            _ => return None,
        };
        words.next().is_none().then_some(command)
    }
}

impl Event {
    /// Writes the body and returns the kind.
    pub(crate) fn encode(&self, body: &mut Body) -> u32 {
        match *self {
            Self::TunnelUp(up) => {
                body.put(&[up.tunnel.word(), join(up.dial.unwrap_or(NO_INDEX), up.key.is_some().into())]);
                body.put(&pack(up.key.unwrap_or_default().0)).address(up.peer);
                (1, body.put(&[up.payload.into(), up.guest_delay, up.heartbeat]).put(&up.class.encode()))
            }
            Self::TunnelDown { tunnel, ending } => (2, body.put(&[tunnel.into(), ending as u64])),
            Self::DialFailed { dial, error } => (3, body.put(&[dial.into(), error as u64])),
            Self::Opened { lane, tunnel, token } => (4, body.put(&[lane.word(), tunnel.into(), token])),
            Self::Anchored { lane } => (5, body.put(&[lane.into()])),
            Self::Scheduled { lane, class } => (6, body.put(&[lane.into()]).put(&class.encode())),
            Self::Lost { lane, repair, slot } => (7, body.put(&[lane.into(), repair.into(), slot])),
            Self::Spent { lane, taken } => (8, body.put(&[lane.into(), taken.into()])),
            Self::Arrived { lane } => (9, body.put(&[lane.into()])),
            Self::Ended { lane } => (10, body.put(&[lane.into()])),
            Self::Lease { lane, running } => (11, body.put(&[lane.into(), running.into()])),
            Self::Rejected(rejection) => (12, body.put(&[rejection as u64])),
        }
        .0
    }

    pub(crate) fn decode(kind: u32, words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let event = match kind {
            1 => {
                let tunnel = handle(words)?;
                let (dial, has_key) = split(words.next()?);
                Self::TunnelUp(TunnelUp {
                    tunnel,
                    dial: (dial != NO_INDEX).then_some(dial),
                    key: (has_key != 0).then_some(Key(unpack(take(words)?))),
                    peer: address(words)?,
                    payload: index(words)?,
                    guest_delay: words.next()?,
                    heartbeat: words.next()?,
                    class: Class::decode(take(words)?)?,
                })
            }
            2 => Self::TunnelDown { tunnel: index(words)?, ending: Ending::from_code(words.next()?)? },
            3 => Self::DialFailed { dial: index(words)?, error: DialError::from_code(words.next()?)? },
            4 => Self::Opened { lane: handle(words)?, tunnel: index(words)?, token: words.next()? },
            5 => Self::Anchored { lane: index(words)? },
            6 => Self::Scheduled { lane: index(words)?, class: Class::decode(take(words)?)? },
            7 => Self::Lost { lane: index(words)?, repair: index(words)?, slot: words.next()? },
            8 => Self::Spent { lane: index(words)?, taken: index(words)? },
            9 => Self::Arrived { lane: index(words)? },
            10 => Self::Ended { lane: index(words)? },
            11 => Self::Lease { lane: index(words)?, running: words.next()? != 0 },
            12 => Self::Rejected(Rejection::from_code(words.next()?)?),
            _ => return None,
        };
        words.next().is_none().then_some(event)
    }
}
