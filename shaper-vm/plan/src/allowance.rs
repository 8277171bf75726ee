//! A tenant's quota of cells in a second.

use pacer_vocabulary::{Nanos, SECONDS};

/// A token bucket that holds one epoch's cells and one more. It counts in billionths of a cell, so it is exact,
/// and it does not depend on which idle epochs a shell skips.
#[derive(Debug)]
pub(crate) struct Allowance {
    rate: Option<u64>,
    epoch: Nanos,
    credit: u64,
    counted: Nanos,
}

impl Allowance {
    pub(crate) fn new(rate: Option<u32>, epoch: Nanos) -> Self {
        Self { rate: rate.map(u64::from), epoch, credit: 0, counted: 0 }
    }

    /// How many cells may leave at `now`.
    pub(crate) fn available(&mut self, now: Nanos) -> usize {
        let Some(rate) = self.rate else { return usize::MAX };
        let earned = now.saturating_sub(core::mem::replace(&mut self.counted, now)).saturating_mul(rate);
        self.credit = self.credit.saturating_add(earned).min(rate * self.epoch + SECONDS);
        usize::try_from(self.credit / SECONDS).unwrap_or(usize::MAX)
    }

    pub(crate) fn spend(&mut self, cells: usize) {
        self.credit = self.credit.saturating_sub(cells as u64 * SECONDS);
    }
}
