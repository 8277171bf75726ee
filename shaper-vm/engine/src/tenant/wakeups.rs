//! When to wake a guest. Each wake-up costs both sides a system call, so routine progress shares them.

use core::mem::take;

use pacer_abi::Nanos;
use pacer_plan::Instant;

#[derive(Debug)]
pub(crate) struct Wakeups {
    /// The least time between two wake-ups for progress alone.
    period: Nanos,
    urgent: bool,
    progress: bool,
    /// When progress may next wake the guest. Only public events move it, so no command of a guest adds an epoch.
    next: Instant,
}

impl Wakeups {
    pub(crate) fn new(period: Nanos) -> Self {
        Self { period, urgent: false, progress: false, next: Instant(0) }
    }

    /// Something has happened that the guest or its application should act on at once.
    #[inline]
    pub(crate) fn urgent(&mut self) {
        self.urgent = true;
    }

    /// Cells have left or been acknowledged, or some have arrived that the application cannot see yet.
    #[inline]
    pub(crate) fn progress(&mut self) {
        self.progress = true;
    }

    /// Whether anything has happened that the guest has not been woken for.
    pub(crate) fn is_pending(&self) -> bool {
        self.urgent || self.progress
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.progress.then_some(self.next)
    }

    /// Whether to wake the guest after the batch that leaves at `now`.
    pub(crate) fn take(&mut self, now: Instant) -> bool {
        let is_due = self.next <= now && take(&mut self.progress);
        if is_due {
            self.next = now + self.period;
        }
        take(&mut self.urgent) || is_due
    }
}
