//! Waiting on Linux and macOS, where a parked thread's timeout is as fine as any timer.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::thread::{self, Thread};
use std::time::Duration;

use pacer_abi::{MICROS, Nanos};

/// Under half of a default epoch: both systems penalise a real-time thread that never sleeps.
pub(crate) const MAX_TIMER_LEAD: Nanos = 100 * MICROS;

/// Holds the thread that waits, once it has.
pub(crate) struct Event(OnceLock<Thread>);

impl Event {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(OnceLock::new()))
    }

    pub(crate) fn set(&self) {
        // With the fence in `wait`: either this sees the thread, or that thread sees what was stored before this call.
        fence(SeqCst);
        self.0.get().into_iter().for_each(Thread::unpark);
    }

    /// Sleeps for as long as `time_left` says, and asks it again whenever the event is set.
    pub(crate) fn wait(&self, time_left: impl Fn() -> Option<Duration>) {
        self.0.get_or_init(thread::current);
        fence(SeqCst);
        while let Some(time) = time_left() {
            thread::park_timeout(time);
        }
    }
}
