//! Copying out of shared memory.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicU64;

/// Copies whole words out, as far as both sides reach. A word that is written meanwhile may be torn.
#[inline]
pub fn copy_shared(words: &[AtomicU64], bytes: &mut [u8]) {
    let count = words.len().min(bytes.len() / 8);
    copy(&words[..count], &mut bytes.as_chunks_mut().0[..count]);
}

/// Atomic loads are never merged, so a loop over them would fill the processor's store queue with single words.
#[cfg(target_arch = "x86_64")]
#[inline]
fn copy(words: &[AtomicU64], chunks: &mut [[u8; 8]]) {
    // SAFETY: both slices have this many bytes and do not overlap, since one is borrowed exclusively. The instruction reads as
    // relaxed atomic loads would, so a concurrent store is no data race. Rust keeps the direction flag clear.
    unsafe {
        core::arch::asm!(
            "rep movsb",
            inout("rcx") size_of_val(chunks) => _,
            inout("rsi") words.as_ptr() => _,
            inout("rdi") chunks.as_mut_ptr() => _,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline]
fn copy(words: &[AtomicU64], chunks: &mut [[u8; 8]]) {
    for (word, chunk) in words.iter().zip(chunks) {
        *chunk = word.load(core::sync::atomic::Ordering::Relaxed).to_le_bytes();
    }
}
