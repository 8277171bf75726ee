//! When a batch leaves: the epoch grid and the masked release.
//!
//! Preparing a batch takes a time that depends on secrets, since copying a guest's cell and making
//! a dummy are different work. A [`ReleaseBarrier`] hides that time. It holds the finished batch until a
//! boundary of the public [`Grid`], and if the boundary has gone by it waits for another, so all
//! that an observer can learn is *which* boundary it was. The caller puts that in the leak ledger.
//!
//! The crate needs no allocator and no operating system. Its host supplies a [`Clock`]: the
//! [`CycleClock`] on bare x86-64, or a wrapper around the system's monotonic clock anywhere else.

#![no_std]

mod barrier;
mod clock;
#[cfg(target_arch = "x86_64")]
mod cycles;
mod fixed;
mod grid;
mod margin;
pub mod mitigation;

pub use barrier::{Departure, ReleaseBarrier, Wait};
pub use clock::{Clock, Noise};
#[cfg(target_arch = "x86_64")]
pub use cycles::CycleClock;
pub use fixed::{Budget, Padded, Preemptible, Section, worst_case};
pub use grid::Grid;
pub use margin::Margin;

/// Another name for [`ReleaseBarrier`].
pub type Gate = ReleaseBarrier;

/// A time on a monotonic clock, or a duration, in nanoseconds.
pub type Nanos = u64;
