//! The values that callers pass in and get back.

use core::fmt;
use core::net::SocketAddr;

pub use pacer_abi::ioctl::TunnelInfo;
use pacer_abi::{DialError, Ending, Name, Nanos, Rejection, Trouble};

use crate::{DialIndex, FlowIndex};

/// Bounds on a guest's tables and buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Flows at once, from 1 to 65,536.
    pub flows: u32,
    /// Outward tunnels at once, up to [`MAX_DIALS`](pacer_abi::MAX_DIALS).
    pub dials: u32,
    /// The bytes that a flow buffers in each direction, from 64 KiB to 1 GiB. A client also buffers whole
    /// responses, however large.
    pub window: u32,
    /// The bytes of all flows' buffers together. Windows shrink as it fills, and a flow that still needs more fails.
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { flows: 4096, dials: 64, window: 1 << 22, memory: 1 << 30 }
    }
}

/// A handle to a flow, valid until it is closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId {
    pub(crate) index: FlowIndex,
    pub(crate) serial: u32,
}

impl FlowId {
    /// A number below [`Limits::flows`] that no other open flow has, for tables.
    pub fn index(self) -> usize {
        self.index.0 as usize
    }
}

/// A handle to an outward tunnel, valid until it is hung up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DialId {
    pub(crate) index: DialIndex,
    pub(crate) serial: u32,
}

pacer_abi::coded! {
    /// Why a flow was reset. The peer learns it.
    Reason {
        Aborted = 1 => "an application aborted it",
        Overrun = 2 => "the response overran its class",
        Gap = 3 => "some bytes did not reach the other end",
        NoMemory = 4 => "one end ran out of buffer memory, or the client has its share",
        Protocol = 5 => "a guest broke the protocol",
        Unanswered = 6 => "the other end stopped answering",
        Unknown = 7 => "the other end has no room for it, or has restarted",
        Uncalled = 8 => "no exchange of its anchored class came in time; raise calls or request_delay",
        Unsent = 9 => "its request waited too long for a busy server, or kept missing its slots (raise request_delay)",
    }
}

/// Why a call did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// Try again when the flow is ready.
    WouldBlock,
    /// The flow was reset, and bytes may have been lost.
    Reset(Reason),
    /// The flow's tunnel ended, and bytes may have been lost.
    TunnelEnded(Ending),
    /// The guest lost its shaper, and bytes may have been lost.
    Detached(Trouble),
    /// The flow's tunnel did not come up.
    Unreachable(DialError),
    /// The flow was shut down for writing.
    Closed,
    /// The storage or [`Limits::memory`] is used up. A write that gets this has reset its flow.
    OutOfMemory,
    /// A table is full.
    TooMany,
    /// The flow or the dial is not open.
    BadHandle,
    /// No class has that name.
    UnknownClass,
    /// The indicator has already been read, or no exchange is running.
    LateIndicator,
    /// A class is outside its limits, or may not be named here.
    Invalid,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reset(reason) => return write!(f, "the flow was reset: {reason}"),
            Self::TunnelEnded(ending) => return write!(f, "the tunnel ended: {ending}"),
            Self::Detached(trouble) => return write!(f, "the guest lost its shaper: {trouble}"),
            Self::Unreachable(error) => return write!(f, "no tunnel: {error}"),
            Self::WouldBlock => "the flow is not ready",
            Self::Closed => "the flow was shut down for writing",
            Self::OutOfMemory => "out of buffer memory",
            Self::TooMany => "too many flows, tunnels, classes or keys",
            Self::BadHandle => "the flow or tunnel is not open",
            Self::UnknownClass => "no class has that name",
            Self::LateIndicator => "the indicator came after it was read; raise indicator_at",
            Self::Invalid => "the class is invalid, or the client's class does not allow naming it",
        })
    }
}

impl core::error::Error for Error {}

/// Which calls on a flow would not block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// `read` has bytes, the end of the stream or an error.
    pub readable: bool,
    /// `write` has room or an error.
    pub writable: bool,
    /// `delivered` has an answer.
    pub delivered: bool,
    /// No bytes will arrive beyond those that can be read now.
    pub ended: bool,
    /// The flow has failed.
    pub failed: bool,
}

/// How a response missed its class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overrun {
    /// It had more bytes than the class carries.
    TooLarge {
        /// The bytes written when that became clear.
        at_least: u64,
        /// The bytes that the class carries.
        capacity: u64,
    },
    /// Some of it was ready only after the last slot.
    Late {
        /// How long after.
        by: Nanos,
    },
}

/// Something for the tenant's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The shaper accepted the guest.
    Attached,
    /// The guest has no shaper, and keeps trying.
    Detached(Trouble),
    /// A tunnel started, or an outward one is heard again after an outage.
    TunnelUp(TunnelInfo),
    /// A tunnel ended.
    TunnelDown {
        /// Its other end.
        peer: SocketAddr,
        /// Why.
        reason: Ending,
    },
    /// An attempt at an outward tunnel failed, or the tunnel has fallen silent. More attempts follow.
    DialFailed {
        /// Which.
        dial: DialId,
        /// Why.
        reason: DialError,
    },
    /// A flow was reset because its response missed its class.
    Overrun {
        /// The class in force.
        class: Name,
        /// How.
        kind: Overrun,
    },
    /// An indicator was ignored.
    LateIndicator {
        /// The class that it named.
        class: Name,
    },
    /// The shaper left out part of the configuration.
    Rejected(Rejection),
}

/// Counts that depend on secrets. They are for the tenant alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Flows opened.
    pub flows: u64,
    /// Flows that have an entry in the table now.
    pub open_flows: u64,
    /// Bytes that applications wrote.
    pub bytes_written: u64,
    /// Bytes that applications read.
    pub bytes_read: u64,
    /// Cells that left with a payload, not counting replacements. The rest of those sent were dummies.
    pub payload_cells: u64,
    /// Lost cells that the guest offered again.
    pub retransmissions: u64,
    /// Times that a flow sent bytes again because the peer's guest lacked them.
    pub repairs: u64,
    /// Responses that missed their class.
    pub overruns: u64,
    /// Flows that failed.
    pub failures: u64,
    /// The bytes of all flows' buffers now.
    pub memory: u64,
}
