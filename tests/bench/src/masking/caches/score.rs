//! How well the observer's readings tell the secrets.

use std::fmt;

/// What the observer read, and whether the section had used the second table.
pub(super) type Trial = (i64, bool);

/// The share of right guesses, which is a half for an observer that learns nothing.
#[derive(Clone, Copy)]
pub(super) struct Accuracy {
    pub(super) share: f64,
    guesses: usize,
}

impl Accuracy {
    /// Learns the best threshold from every second trial, and guesses the others by it.
    pub(super) fn of(trials: &[Trial]) -> Self {
        let mut training: Vec<_> = trials.iter().copied().step_by(2).collect();
        training.sort_unstable();
        let sign = |&(_, second): &Trial| if second { 1_i64 } else { -1 };
        // The second table's lead over the first, among the readings above the threshold and among the rest.
        let (mut above, mut below) = (training.iter().map(sign).sum::<i64>(), 0);
        let splits = training.chunk_by(|a, b| a.0 == b.0).map(|equal| {
            let lead: i64 = equal.iter().map(sign).sum();
            (above, below) = (above - lead, below + lead);
            (equal[0].0, above - below)
        });
        let (threshold, gain) = splits.max_by_key(|&(_, gain)| gain.abs()).unwrap_or_default();

        let tests = trials.iter().skip(1).step_by(2);
        let guesses = tests.len();
        let right =
            tests.filter(|&&(reading, second)| ((reading > threshold) == (gain > 0)) == second).count();
        Self { share: right as f64 / guesses as f64, guesses }
    }

    /// Wilson's interval, at 99.9%: the level of this benchmark's other tests.
    fn interval(self) -> [f64; 2] {
        const Z: f64 = 3.2905;
        let (share, n) = (self.share, self.guesses as f64);
        let spread = Z * (share * (1.0 - share) / n + Z * Z / (4.0 * n * n)).sqrt();
        [-spread, spread].map(|spread| (share + Z * Z / (2.0 * n) + spread) / (1.0 + Z * Z / n))
    }

    pub(super) fn beats_chance(self) -> bool {
        self.interval()[0] > 0.5
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, high] = self.interval().map(|share| 100.0 * share);
        formatter.pad(&format!("{:.1}% ({low:.1} to {high:.1})", 100.0 * self.share))
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn a_small_shift_is_found_in_either_direction_and_none_is_not() {
        for shift in [-40, 0, 40] {
            let mut rng = Rng::with_seed(1);
            let trial = |_| {
                let second = rng.bool();
                (rng.i64(0..1000) + shift * i64::from(second), second)
            };
            let accuracy = Accuracy::of(&(0..100_000).map(trial).collect::<Vec<_>>());
            assert_eq!(accuracy.beats_chance(), shift != 0, "{shift}: {accuracy}");
        }
    }
}
