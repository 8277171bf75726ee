//! How long before a boundary the transmitter is awake.

use crate::Nanos;

/// The time kept in hand before each boundary (the Pacer paper's δxmit).
///
/// It grows by half after each miss, up to a cap. A long run of punctual batches takes an eighth off
/// again, or else the odd stall of a shared machine would leave every shaper spinning at its cap.
/// Both steps follow from the misses alone, so the margin tells nothing that the ledger has not
/// counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Margin {
    current: Nanos,
    floor: Nanos,
    cap: Nanos,
    punctual: u32,
}

impl Margin {
    /// Punctual batches in a row after which the margin shrinks.
    pub const CALM: u32 = 1024;

    /// A margin that starts at `floor`, or `None` unless `0 < floor <= cap`.
    pub fn new(floor: Nanos, cap: Nanos) -> Option<Self> {
        (0 < floor && floor <= cap).then_some(Self { current: floor, floor, cap, punctual: 0 })
    }

    /// The margin now.
    pub fn get(&self) -> Nanos {
        self.current
    }

    /// A batch was not ready in time.
    pub fn missed(&mut self) {
        self.current = self.current.saturating_add(self.current.div_ceil(2)).min(self.cap);
        self.punctual = 0;
    }

    /// A batch was ready in time.
    pub fn met(&mut self) {
        self.punctual += 1;
        if self.punctual == Self::CALM {
            self.current = (self.current - self.current / 8).max(self.floor);
            self.punctual = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grows_to_the_cap_and_returns_to_the_floor() {
        let mut margin = Margin::new(40, 120).unwrap();
        let grown = [(); 4].map(|()| {
            margin.missed();
            margin.get()
        });
        assert_eq!(grown, [60, 90, 120, 120]);

        (1..Margin::CALM).for_each(|_| margin.met());
        assert_eq!(margin.get(), 120);
        margin.met();
        assert_eq!(margin.get(), 105);
        (0..20 * Margin::CALM).for_each(|_| margin.met());
        assert_eq!(margin.get(), 40);
    }

    #[test]
    fn the_floor_is_positive_and_within_the_cap() {
        assert_eq!(Margin::new(0, 10), None);
        assert_eq!(Margin::new(11, 10), None);
    }
}
