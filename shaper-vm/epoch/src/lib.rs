//! The epoch loop: when a shaper reads its input, prepares a batch and releases it.
//!
//! ```text
//!   wait  | prepare, stage |  sleep  | spin | send | wake guests, receive |  wait
//!         ^ lead                     ^ margin
//!                                           ^ boundary
//! ```
//!
//! Preparing and staging touch secrets, and the release barrier hides how long they took. Whatever follows them waits
//! for the boundary too, even if the batch is empty. Receiving comes just after a boundary, where there is most time
//! to spare, so that a flood does not use up the margin.
//!
//! With several transmitter cores, core 0 runs the loop. It receives and plans for all. Each core then fills and seals its
//! own batch, stages it on its own queue, and releases it at the same boundary.
//!
//! The hosted shaper, the shaping VM and the simulator each implement [`Platform`], and call [`EpochLoop::step`]
//! for ever.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod control;
mod epoch_loop;
mod platform;
mod release;
mod turns;

pub use control::{Control, RateLimit};
pub use epoch_loop::{EpochLoop, HEAD_START, Pause};
pub use pacer_cpu::{ForkJoin, Parking, Worker};
pub use platform::Platform;
pub use release::{Release, Staged, barrier, release};
