//! Hints that bring memory into the processor's cache before it is needed.
//!
//! A batch touches a few lines of each of many exchanges, and cells that another core wrote. Asking for them early
//! lets those misses overlap. The hint has its own crate so that the engine can forbid unsafe code.

#![no_std]
#![allow(unsafe_code)]

const LINE: usize = 64;

/// Starts to fetch every cache line of `value`. It changes nothing that a program can read.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = core::ptr::from_ref(value).cast::<i8>();
    let skew = start.addr() % LINE;
    for offset in (0..skew + size_of_val(value)).step_by(LINE) {
        line(start.wrapping_sub(skew).wrapping_add(offset));
    }
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
#[inline]
fn line(address: *const i8) {
    use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: the target has SSE, and the instruction neither faults nor reads into the program.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address) }
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse")))]
fn line(_: *const i8) {}
