//! The limit on a tenant's cells in a second.

use pacer_vocabulary::{Nanos, SECONDS};

use crate::Instant;

/// A token bucket that holds one epoch's cells and one more. It counts in billionths of a cell, so it is exact,
/// and it does not depend on which idle epochs a sleeping shaper skips.
#[derive(Debug)]
pub(crate) struct RateLimiter {
    rate: Option<u64>,
    epoch: Nanos,
    tokens: u64,
    refilled: Instant,
}

impl RateLimiter {
    pub(crate) fn new(rate: Option<u32>, epoch: Nanos) -> Self {
        Self { rate: rate.map(u64::from), epoch, tokens: 0, refilled: Instant(0) }
    }

    /// How many cells may leave at `now`.
    pub(crate) fn available(&mut self, now: Instant) -> usize {
        let Some(rate) = self.rate else { return usize::MAX };
        let earned = now.since(core::mem::replace(&mut self.refilled, now)).saturating_mul(rate);
        self.tokens = self.tokens.saturating_add(earned).min(rate * self.epoch + SECONDS);
        usize::try_from(self.tokens / SECONDS).unwrap_or(usize::MAX)
    }

    pub(crate) fn spend(&mut self, cells: usize) {
        self.tokens = self.tokens.saturating_sub(cells as u64 * SECONDS);
    }
}
