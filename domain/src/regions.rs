//! A tenant's real region and its guest's shadow of it, and how words are moved between them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::layout::Layout;

/// The guest has done what the interface forbids.
pub(crate) struct Broken;

#[derive(Clone, Copy)]
pub(crate) struct Regions<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) real: &'a [AtomicU64],
    pub(crate) shadow: &'a [AtomicU64],
}

impl<'a> Regions<'a> {
    /// The same part of the real region and of the shadow, if they have it.
    pub(crate) fn both<T>(self, part: impl Fn(&Layout, &'a [AtomicU64]) -> Option<T>) -> Option<(T, T)> {
        part(self.layout, self.real).zip(part(self.layout, self.shadow))
    }
}

/// The words from `start` on, and zeros beyond the end.
pub(crate) fn load<const N: usize>(region: &[AtomicU64], start: usize) -> [u64; N] {
    std::array::from_fn(|offset| region.get(start + offset).map_or(0, |word| word.load(Relaxed)))
}

pub(crate) fn store<const N: usize>(region: &[AtomicU64], start: usize, values: [u64; N]) {
    region[start..].iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
}

pub(crate) fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

/// Moves words from one ring to another of its size. It leaves zeros, since a record may hold a key.
pub(crate) fn take_words(from: &[AtomicU64], to: &[AtomicU64], positions: Range<u64>) {
    for position in positions {
        #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
        let at = position as usize % from.len();
        to[at].store(from[at].load(Relaxed), Relaxed);
        from[at].store(0, Relaxed);
    }
}
