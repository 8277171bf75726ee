//! Hints that bring memory into the processor's cache before it is needed.
//!
//! A batch touches a few lines of each of many exchanges, and cells that another core wrote. Asking for them early
//! lets those misses overlap.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicU64;

const LINE: usize = 64;

/// Starts to fetch every cache line of `value`. It changes nothing that a program can read.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_start(value, usize::MAX);
}

/// The same, for at most so many bytes from its start.
#[inline]
pub fn prefetch_start<T: ?Sized>(value: &T, bytes: usize) {
    let start = core::ptr::from_ref(value).cast::<u8>();
    let skew = start.addr() % LINE;
    for offset in (0..skew + size_of_val(value).min(bytes)).step_by(LINE) {
        hint::<false>(start.wrapping_sub(skew).wrapping_add(offset));
    }
}

/// Starts to fetch a shared word.
#[inline]
pub fn prefetch_word(word: &AtomicU64) {
    hint::<false>(word.as_ptr().cast());
}

/// Starts to take a shared word away from other cores, so that a store to it will not hold up those that follow.
#[inline]
pub fn claim_word(word: &AtomicU64) {
    hint::<true>(word.as_ptr().cast());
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
