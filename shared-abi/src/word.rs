//! The unit of shared memory.

use core::sync::atomic::{self, AtomicU64, Ordering};

/// A shared 64-bit word. The trait exists so that the kernel can use its own atomics, and loom can check the very code
/// that ships.
pub trait Word {
    /// Reads the word.
    fn load(&self, order: Ordering) -> u64;
    /// Writes the word.
    fn store(&self, value: u64, order: Ordering);
    /// A fence in the same memory model.
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        AtomicU64::load(self, order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        AtomicU64::store(self, value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}

/// Joins two halves into a word.
#[inline]
pub const fn join(high: u32, low: u32) -> u64 {
    ((high as u64) << 32) | low as u64
}

/// Splits a word into its high and low halves.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "keeps the low half")]
pub const fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

/// The first `N` of some words, padded with zeros.
pub fn concat<const N: usize>(words: impl IntoIterator<Item = u64>) -> [u64; N] {
    let mut words = words.into_iter();
    core::array::from_fn(|_| words.next().unwrap_or(0))
}

/// Where `position` falls in a ring of `len` words, a power of two.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
pub(crate) const fn wrap(position: u64, len: usize) -> usize {
    position as usize & len.wrapping_sub(1)
}

/// Copies whole words out, as far as both sides reach.
#[inline]
pub(crate) fn copy_out<W: Word>(words: &[W], bytes: &mut [[u8; 8]]) {
    for (word, chunk) in words.iter().zip(bytes) {
        *chunk = word.load(Ordering::Relaxed).to_le_bytes();
    }
}

/// Copies whole words in, as far as both sides reach.
#[inline]
pub(crate) fn copy_in<W: Word>(words: &[W], bytes: &[[u8; 8]]) {
    for (word, chunk) in words.iter().zip(bytes) {
        word.store(u64::from_le_bytes(*chunk), Ordering::Relaxed);
    }
}
