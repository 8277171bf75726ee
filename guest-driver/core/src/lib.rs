//! The guest's side of a Pacer tunnel: flows, padding, retransmission and flow control.
//!
//! A [`Guest`] turns applications' byte streams into padded cells in a region, and the payloads that the
//! shaper delivers back into streams. It works on secrets and at secret times, and nothing that it does can
//! move a packet: if it is late, a dummy leaves instead.
//!
//! Delivery is checked end to end. The shaper's acknowledgement only frees a cell; a byte counts as delivered
//! when the peer's guest confirms it, and a byte that it lacks is sent again or its flow fails.
//!
//! The kernel module compiles this crate as it is, so it has no outside dependency, no allocator, no clock,
//! no float and no panic. The caller supplies [`Storage`] and the time.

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

#[cfg(test)]
extern crate std;

mod api;
mod buffer;
mod client_leaks;
mod clients;
mod clock;
mod closes;
mod config;
mod context;
mod dial;
mod events;
mod flow;
pub mod frame;
mod guest;
mod lane;
mod list;
mod memo;
mod monitor;
mod past_leaks;
mod pool;
mod receive;
pub mod report;
mod requests;
mod shaper;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod trace;
mod transmit;
mod tunnel;
mod types;

pub use buffer::Storage;
pub use config::Configuration;
pub use frame::cell_capacity;
pub use guest::{Guest, MAX_LEASE_GRID};
pub use trace::{MAX_TRACE, Record, Step};
pub use types::{Counters, DialId, Error, FlowId, Limits, Notice, Overrun, Readiness, Reason, TunnelInfo};

use clock::{Clock, Instant};
use context::Context;
use list::{ALL, Lists, Queue};
use monitor::{Monitor, Outcome, Skip, count};
use shaper::{Region, ShaperLink};
use table::{ClientIndex, DialIndex, FlowIndex, LaneIndex, Table, TunnelIndex};
