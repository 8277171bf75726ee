//! The planner: it decides the time, size and destination of every cell and note of one tenant.
//!
//! Its inputs are its [`Settings`] and [`Limits`], the public parts of packets with their arrival times, a guest's
//! commands ([`PublicCommand`] and [`PublicDirectory`]), and the two answers of [`Declassified`].
//!
//! Handshake packets are the only ones that it does not decide, since they need keys. The `handshake` module of
//! `pacer-engine` decides those, from the configuration, the network and the guest's commands. That module is never
//! given a region, but review keeps it so, not the build. The engine also divides each batch among the tenants.
//!
//! # What it cannot name
//!
//! Of the ABI it sees only what `pacer-vocabulary` exports, and `tests/isolation.rs` checks that list and this
//! crate's dependencies. So it can name a class, but not a region, the engine's port to one, or a cell's content:
//!
//! ```
//! use pacer_vocabulary::Class;
//! ```
//! ```compile_fail,E0432
//! use pacer_vocabulary::ShaperEnd;
//! ```
//! ```compile_fail,E0432
//! use pacer_abi::ShaperEnd;
//! ```
//! ```compile_fail,E0432
//! use pacer_engine::wire::Content;
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod ack_frequency;
mod clients;
mod congestion;
mod exchange;
mod follow_up;
pub mod footprint;
mod guest;
mod lane_table;
mod liveness;
mod newtypes;
mod number_set;
mod packet;
mod planner;
mod rate_limit;
mod received;
mod recovery;
mod reordering;
mod requests;
mod rtt;
mod settings;
mod timer_heap;
mod timer_wheel;
mod tunnel;

pub use guest::{Declassified, GuestAbilities, MoreQuery, Notice, PublicCommand, PublicDirectory, Subject};
pub use liveness::Health;
pub use newtypes::{ClientId, DialId, Instant, LaneId, TunnelId};
pub use packet::{Ack, ControlFrame, Credit, Form, Label, NOTE_SIZE, Planned, Source};
pub use planner::{Admission, Planner, ProbeAnswer, Refused, Room, TooManyRequests};
pub use settings::{Limits, MAX_CORES, Settings, Sharing};
pub use tunnel::{Established, KeyId, REPEAT_PERIOD, Role, Terms, Tunnel};

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
