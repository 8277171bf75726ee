//! Time, as the caller supplies it. Inside this crate `Nanos` is always a duration.

use pacer_abi::{MILLIS, Nanos};

/// How soon to poll again for something that no event will announce.
pub(crate) const RETRY_INTERVAL: Nanos = 10 * MILLIS;

/// A point in time on the caller's clock. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(pub(crate) u64);

impl Instant {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn plus(self, duration: Nanos) -> Self {
        Self(self.0.saturating_add(duration))
    }

    pub(crate) fn minus(self, duration: Nanos) -> Self {
        Self(self.0.saturating_sub(duration))
    }

    pub(crate) fn since(self, earlier: Self) -> Nanos {
        self.0.saturating_sub(earlier.0)
    }
}

#[derive(Default)]
pub(crate) struct Clock {
    /// The latest time that the caller has given.
    pub(crate) now: Instant,
    /// The earliest deadline that the current poll has come across.
    pub(crate) next_poll: Instant,
}

impl Clock {
    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub(crate) fn poll_by(&mut self, deadline: Instant) {
        self.next_poll = self.next_poll.min(deadline);
    }

    pub(crate) fn retry_soon(&mut self) {
        self.poll_by(self.now.plus(RETRY_INTERVAL));
    }
}
