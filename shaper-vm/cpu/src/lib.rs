//! The few processor instructions that the shaper needs and safe Rust lacks. They have a crate of their own so that
//! the engine can forbid unsafe code. On processors other than x86-64, each has a plain substitute.

#![no_std]

mod hints;
mod random;

pub use hints::{claim_word, prefetch, prefetch_word};
pub use random::random;
