//! Hints that bring memory into the processor's cache before it is needed.
//!
//! A batch touches a few lines of each of many exchanges, and cells that another core wrote. Asking for them early
//! lets those misses overlap.

#![allow(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::AtomicU64;

const LINE: usize = 64;

/// Starts to fetch every cache line of `value`. It changes nothing that a program can read.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_part(value, 0..size_of_val(value));
}

/// The same, for some of its bytes.
#[inline]
pub fn prefetch_part<T: ?Sized>(value: &T, bytes: Range<usize>) {
    hint_lines::<false, T>(value, bytes);
}

/// Starts to take every cache line of `value` away from other cores, ahead of writing it.
#[inline]
pub fn claim<T: ?Sized>(value: &T) {
    hint_lines::<true, T>(value, 0..size_of_val(value));
}

#[inline]
fn hint_lines<const TO_WRITE: bool, T: ?Sized>(value: &T, bytes: Range<usize>) {
    // The count of hints does not depend on the alignment, so that the loop's end is predicted, or it is unrolled.
    let start = core::ptr::from_ref(value).cast::<u8>().wrapping_add(bytes.start);
    for line in 0..bytes.len().div_ceil(LINE) {
        hint::<TO_WRITE>(start.wrapping_add(line * LINE));
    }
    hint::<TO_WRITE>(start.wrapping_add(bytes.len().saturating_sub(1)));
}

/// Starts to fetch a shared word.
#[inline]
pub fn prefetch_word(word: &AtomicU64) {
    hint::<false>(word.as_ptr().cast());
}

/// Starts to take a shared word away from other cores, so that a store to it will not hold up those that follow.
#[inline]
pub fn claim_word(word: &AtomicU64) {
    claim_line(word);
}

/// The same, for the cache line in which any value starts.
#[inline]
pub fn claim_line<T>(value: &T) {
    hint::<true>(core::ptr::from_ref(value).cast());
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn hint<const TO_WRITE: bool>(address: *const u8) {
    use core::arch::asm;
    // SAFETY: neither instruction faults or changes memory, and processors without the second ignore it.
    unsafe {
        if TO_WRITE {
            asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn hint<const TO_WRITE: bool>(_: *const u8) {}
