//! Holds cells to a controller's pace (RFC 9002, section 7.7). It never sends one sooner than its schedule says.

use pacer_vocabulary::{MILLIS, Nanos};

use crate::Instant;

#[derive(Debug)]
pub(crate) struct Pacer {
    /// When the next cell may leave.
    pub(crate) next: Instant,
    pub(crate) interval: Nanos,
    /// The most unused time that it keeps. Cells leave only at boundaries, and a shaper can wake late.
    burst: Nanos,
}

impl Pacer {
    pub(crate) fn new(epoch: Nanos) -> Self {
        Self { next: Instant(0), interval: 0, burst: epoch + MILLIS }
    }

    /// Records a cell, and returns whether time in which one could have left has gone unused.
    #[inline]
    pub(crate) fn on_sent(&mut self, now: Instant) -> bool {
        let earliest = now.saturating_sub(self.burst);
        let was_idle = self.next < earliest;
        self.next = self.next.max(earliest) + self.interval;
        was_idle
    }
}
