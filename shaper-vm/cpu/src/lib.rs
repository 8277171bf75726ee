//! What the shaper needs of its processors and safe Rust lacks: a few instructions, and a way to lend work to other
//! cores. They have a crate of their own so that the engine can forbid unsafe code. On processors other than x86-64,
//! each instruction has a plain substitute.

#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod copy;
mod fork_join;
mod hints;
mod random;

pub use copy::copy_shared;
pub use fork_join::{ForkJoin, Parking, Worker};
pub use hints::{claim, claim_line, claim_word, prefetch, prefetch_part, prefetch_word};
pub use random::random;
