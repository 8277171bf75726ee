//! The threads that transmit beside the epoch thread, each on a core of its own.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle, Thread};

use pacer_epoch::{ForkJoin, HEAD_START, Parking};
use pacer_timing::{Clock, Nanos};

use super::clock::Monotonic;
use super::throttling::Throttle;
use super::tuning::Tuning;
use crate::settings::Settings;

/// A thread spins for a while, since a busy shaper has its next job ready within microseconds, and then sleeps.
pub(crate) struct SpinThenSleep {
    spin: Nanos,
    /// By core.
    threads: Box<[OnceLock<Thread>]>,
}

impl Parking for SpinThenSleep {
    fn park(&self, core: usize, is_ready: &dyn Fn() -> bool) {
        let deadline = Monotonic.now() + self.spin;
        while !is_ready() {
            if Monotonic.now() >= deadline {
                self.threads[core].get_or_init(thread::current);
                // Either this sees the news, or `unpark` sees the thread.
                fence(SeqCst);
                if !is_ready() {
                    thread::park();
                }
            }
        }
    }

    fn unpark(&self, core: usize) {
        fence(SeqCst);
        self.threads[core].get().into_iter().for_each(Thread::unpark);
    }
}

/// The other transmitters' threads, and what the scheduler granted each.
pub(crate) type Threads = Vec<(JoinHandle<()>, Tuning)>;

/// Starts a thread on each of `cores`. They end when the pool is dropped.
pub(crate) fn spawn(settings: &Settings, cores: &[usize]) -> io::Result<(ForkJoin<SpinThenSleep>, Threads)> {
    let threads = (0..=cores.len()).map(|_| OnceLock::new()).collect();
    let parking = SpinThenSleep { spin: if settings.spin { HEAD_START } else { 0 }, threads };
    let (pool, workers) = ForkJoin::new(1 + cores.len(), Arc::new(parking));
    let threads = workers.into_iter().zip(cores).map(|(worker, &core)| {
        let ((tuned, tuning), realtime) = (mpsc::channel(), settings.realtime);
        let thread = thread::Builder::new().name(format!("pacer-tx{}", worker.core())).spawn(move || {
            let tuning = Tuning::apply(Some(core), realtime);
            let mut throttle = tuning.is_realtime().then(Throttle::new);
            if tuned.send(tuning).is_ok() {
                worker.serve(|| throttle.iter_mut().for_each(Throttle::check));
            }
        })?;
        Ok((thread, tuning.recv().map_err(io::Error::other)?))
    });
    Ok((pool, threads.collect::<io::Result<_>>()?))
}
