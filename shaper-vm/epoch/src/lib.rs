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
pub use platform::Platform;
pub use release::{Staged, barrier, release};
