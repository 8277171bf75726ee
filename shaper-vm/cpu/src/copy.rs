//! Copying out of shared memory.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// Copies whole words out, as far as both sides reach.
#[inline]
pub fn copy_shared(words: &[AtomicU64], bytes: &mut [u8]) {
    for (word, chunk) in words.iter().zip(bytes.as_chunks_mut().0) {
        *chunk = word.load(Relaxed).to_le_bytes();
    }
}
