//! What is predicted after each misprediction.

/// A rising table of predictions, whose last entry then doubles. The unit is the caller's: time, or slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steps {
    table: [u64; Self::MOST],
    last: u32,
}

impl Steps {
    /// The most entries in a table.
    pub const MOST: usize = 16;

    /// `initial`, or 1 if that is 0, and twice as much after each misprediction.
    pub fn doubling(initial: u64) -> Self {
        Self { table: [initial.max(1); Self::MOST], last: 0 }
    }

    /// `None` unless there are 1 to [`MOST`](Self::MOST) entries, which rise from above 0.
    pub fn table(entries: &[u64]) -> Option<Self> {
        let mut steps = Self::doubling(*entries.first().filter(|&&first| first > 0)?);
        steps.table.get_mut(..entries.len())?.copy_from_slice(entries);
        steps.last = u32::try_from(entries.len() - 1).ok()?;
        entries.is_sorted_by(|a, b| a < b).then_some(steps)
    }

    /// The prediction after `level` mispredictions. It saturates.
    pub fn at(&self, level: u32) -> u64 {
        let entry = level.min(self.last);
        self.table[entry as usize].saturating_mul(2u64.saturating_pow(level - entry))
    }

    /// How many steps are no more than `limit`.
    pub(super) fn within(&self, limit: u64) -> u32 {
        let doublings = (limit / self.at(self.last)).checked_ilog2().map_or(0, |log| log + 1);
        (0..self.last).map(|level| u32::from(self.at(level) <= limit)).sum::<u32>() + doublings
    }
}
