//! The shared-memory interface between a Pacer shaper and its guests.
//!
//! A *region* is a slice of 64-bit atomic words. Three properties keep it easy to review:
//!
//! - Every word has one writer at a time, and is only ever loaded or stored: there is no read-modify-write, no
//!   lock and no loop that waits for the other side.
//! - Each side keeps its cursors in its own memory, loads a word of the other side once, and checks it
//!   before use.
//! - There is no unsafe code: a hostile value can give a wrong result, never an access out of bounds.
//!
//! [`ShaperEnd`] and [`GuestEnd`] are the only ways in, except for the gate of a [`domain`]. `docs/internals/abi.md` lists each field with its writer
//! and its memory ordering.
//!
//! The kernel module compiles this crate as it is, so it has no dependency, allocation, float or panic.

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::float_arithmetic,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

mod any_command;
mod class;
mod credential;
pub mod domain;
mod guest;
pub mod ioctl;
pub mod layout;
mod ledger;
pub mod mailbox;
mod message;
mod options;
mod policy;
pub mod queue;
mod report;
pub mod ring;
mod shaper;
mod text;
pub mod uapi;
pub mod word;

pub use any_command::{AnyCommand, Revocations};
pub use class::{Calls, Class, ClassError, Exchange, Key, Name, Release, Schedule, Steady};
pub use credential::{
    Claims, ClientKey, ClientName, Credential, Denial, Holder, MAX_REVOCATIONS, MAX_SERVER_KEYS, Revocation,
    ServerKey,
};
pub use guest::{Attachment, GuestEnd, Incoming, Progress, Received, Trouble};
pub use layout::{Geometry, GeometryError, MEMO_BYTES};
pub use ledger::{Baseline, Entry, Leak, LeakBudget, Ledger, Traffic, absence_bits, code_bits};
pub use message::{Command, DialError, Ending, Event, Rejection, TunnelUp};
pub use options::{ClassOptions, Phase, Phases};
pub use policy::{Congestion, Limit, Policy, Refusal, Refusals, share_left};
pub use report::Report;
pub use shaper::{Fault, Offer, ShaperEnd, Undelivered};

/// A time or a duration in nanoseconds. Times are never compared across the region: each side has its own
/// clock.
pub type Nanos = u64;

/// One microsecond.
pub const MICROS: Nanos = 1_000;
/// One millisecond.
pub const MILLIS: Nanos = 1_000_000;
/// One second.
pub const SECONDS: Nanos = 1_000_000_000;

/// The version of the kernel driver's interface, and that of a region under [`ShaperEnd::format`] and
/// [`GuestEnd::greet`].
pub const VERSION: u32 = 1;
/// The newest version of a region, under [`ShaperEnd::format_newest`] and [`GuestEnd::greet_newest`].
pub const NEWEST_VERSION: u32 = 2;
/// The oldest version that a shaper built from this crate serves.
pub const OLDEST_VERSION: u32 = 1;

/// The most classes that a guest may install.
pub const MAX_CLASSES: usize = 4096;
/// The most keys that a guest may install.
pub const MAX_KEYS: usize = 4096;
/// The most outward tunnels that a guest may keep.
pub const MAX_DIALS: usize = 4096;

/// One use of a lane or of a tunnel's mailbox.
///
/// The shaper reuses indices. Whatever the guest publishes carries the serial that it was meant for, so a
/// slow guest cannot put one client's bytes into another client's cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle {
    /// Which lane or mailbox.
    pub index: u32,
    /// Tells this use from earlier ones of the same index. Never 0.
    pub serial: u32,
}
