//! Threads that keep the other processors busy, and evict whatever the shared caches hold.

use std::hint::black_box;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

const BYTES_EACH: usize = 64 << 20;
const CACHE_LINE: usize = 64;
const MOST_THREADS: usize = 16;

/// They stop when this is dropped.
pub(super) struct Neighbours {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Neighbours {
    /// The scheduler places them as it would a tenant, so they stay off an isolated core.
    pub(super) fn start() -> io::Result<Self> {
        let mut neighbours = Self { stop: Arc::default(), threads: Vec::new() };
        for _ in 0..(thread::available_parallelism()?.get() - 1).clamp(1, MOST_THREADS) {
            let stop = Arc::clone(&neighbours.stop);
            neighbours.threads.push(thread::Builder::new().name("pacer-neighbour".into()).spawn(
                move || {
                    let mut memory = vec![0_u8; BYTES_EACH];
                    while !stop.load(Ordering::Relaxed) {
                        black_box(&mut memory).iter_mut().step_by(CACHE_LINE).for_each(|byte| *byte ^= 1);
                    }
                },
            )?);
        }
        Ok(neighbours)
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        // They have nothing to report.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
