//! Threads that keep the other processors busy, and evict whatever the shared caches hold.

use std::hint::black_box;
use std::sync::Arc;
use std::{io, thread};

const BYTES_EACH: usize = 64 << 20;
const CACHE_LINE: usize = 64;
const MAX_THREADS: usize = 16;

/// Starts the threads, which stop when the returned handle is dropped. The scheduler places them as it would a
/// tenant, so they stay off an isolated core.
pub(super) fn start() -> io::Result<Arc<()>> {
    let handle = Arc::new(());
    for _ in 0..(thread::available_parallelism()?.get() - 1).clamp(1, MAX_THREADS) {
        let handle = Arc::downgrade(&handle);
        thread::Builder::new().name("pacer-neighbour".into()).spawn(move || {
            let mut memory = vec![0_u8; BYTES_EACH];
            while handle.strong_count() > 0 {
                black_box(&mut memory).iter_mut().step_by(CACHE_LINE).for_each(|byte| *byte ^= 1);
            }
        })?;
    }
    Ok(handle)
}
