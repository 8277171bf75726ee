//! When a client's next request may start.
//!
//! An application that asks again as soon as it has its answer would show the answer's size, because copying takes
//! time. So requests start on a grid, from the moment that the last response was released. One step is enough to copy
//! the most that the response could have held.

use pacer_vocabulary::{Nanos, SECONDS};

use crate::Instant;

/// Copying through the guest, the proxy and the application is taken to be at least this fast: 250 MB/s.
const NANOS_PER_BYTE: Nanos = 4;
const LONGEST_STEP: Nanos = SECONDS;

#[derive(Debug, Default)]
pub(crate) struct FollowUpGrid {
    origin: Instant,
    /// 0 until a response has arrived.
    step: Nanos,
}

impl FollowUpGrid {
    /// Returns when to release a response whose cells, of so many bytes in all, had all arrived at `stamp`.
    ///
    /// That is at once, unless the first step after another response is still running. It then waits for the end of that
    /// step, so that it cannot come between the other response and its follow-up, and gets a whole step of its own.
    pub(crate) fn release(&mut self, stamp: Instant, bytes: u64, guest_delay: Nanos) -> Instant {
        let step = guest_delay + bytes.saturating_mul(NANOS_PER_BYTE).min(LONGEST_STEP);
        *self = if stamp <= self.origin {
            Self { origin: self.origin, step: step.max(self.step) }
        } else {
            Self { origin: stamp.max(self.origin + self.step), step }
        };
        self.origin
    }

    /// When a request that was made at `now` starts.
    pub(crate) fn start(&self, now: Instant) -> Instant {
        now.since(self.origin).checked_next_multiple_of(self.step).map_or(now, |wait| self.origin + wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_response_has_a_whole_step_before_the_next_requests_start() {
        let mut grid = FollowUpGrid::default();
        assert_eq!(grid.start(Instant(7)), Instant(7));
        assert_eq!(grid.release(Instant(1000), 10, 60), Instant(1000));
        assert_eq!([1001, 1100, 1101].map(|now| grid.start(Instant(now)).0), [1100, 1100, 1200]);

        assert_eq!([1050, 1099].map(|stamp| grid.release(Instant(stamp), 10, 60).0), [1100, 1100]);
        assert_eq!([1060, 1101, 1200].map(|now| grid.start(Instant(now)).0), [1100, 1200, 1200]);
        assert_eq!(grid.release(Instant(1234), 10, 60), Instant(1234));
    }
}
