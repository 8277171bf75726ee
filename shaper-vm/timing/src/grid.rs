//! The public times at which a batch may leave.

use core::num::NonZeroU64;

use crate::Nanos;

/// Boundaries one epoch apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    epoch: NonZeroU64,
    phase: Nanos,
}

impl Grid {
    /// The grid that has a boundary at `origin`, or `None` if `epoch` is zero.
    pub fn new(epoch: Nanos, origin: Nanos) -> Option<Self> {
        let epoch = NonZeroU64::new(epoch)?;
        Some(Self { epoch, phase: origin % epoch })
    }

    /// The time between boundaries.
    pub fn epoch(&self) -> Nanos {
        self.epoch.get()
    }

    /// The first boundary at or after `time`. It saturates, so "never" stays never.
    pub fn at_or_after(&self, time: Nanos) -> Nanos {
        let epochs = time.saturating_sub(self.phase).div_ceil(self.epoch());
        epochs.saturating_mul(self.epoch()).saturating_add(self.phase)
    }

    /// The first boundary after `time`.
    pub fn after(&self, time: Nanos) -> Nanos {
        self.at_or_after(time.saturating_add(1))
    }

    /// How many whole epochs `later` is after `earlier`.
    pub fn epochs_between(&self, earlier: Nanos, later: Nanos) -> u64 {
        later.saturating_sub(earlier) / self.epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_round_up_to_the_grid() {
        let grid = Grid::new(250, 1010).unwrap();
        assert_eq!([0, 10, 11, 260, 261].map(|time| grid.at_or_after(time)), [10, 10, 260, 260, 510]);
        assert_eq!([9, 10].map(|time| grid.after(time)), [10, 260]);
        assert_eq!(grid.epochs_between(260, 1010), 3);
        assert_eq!(grid.epochs_between(1010, 260), 0);
    }

    #[test]
    fn never_stays_never() {
        assert_eq!(Grid::new(250, 10).unwrap().after(Nanos::MAX), Nanos::MAX);
    }

    #[test]
    fn an_epoch_has_a_length() {
        assert_eq!(Grid::new(0, 0), None);
    }
}
