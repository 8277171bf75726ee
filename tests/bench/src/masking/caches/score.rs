//! How well the observer's readings tell the secrets.

use std::{array, fmt};

use super::observer::{PROBES, Readings};

/// What the observer read, and whether the section had used the second table.
pub(super) type Trial = (Readings, bool);

/// The threshold on one probe's readings that best divides the secrets.
struct Stump {
    threshold: i64,
    /// Right guesses less wrong ones in training, had a higher reading meant the second table.
    gain: i64,
}

impl Stump {
    fn fit(mut training: Vec<(i64, bool)>) -> Self {
        training.sort_unstable();
        let lead = |trials: &[(i64, bool)]| {
            trials.iter().map(|&(_, second)| if second { 1 } else { -1 }).sum::<i64>()
        };
        let mut gain = lead(&training);
        let stumps = training.chunk_by(|a, b| a.0 == b.0).map(|equal| {
            gain -= 2 * lead(equal);
            Self { threshold: equal[0].0, gain }
        });
        stumps.max_by_key(|stump| stump.gain.abs()).unwrap_or(Self { threshold: 0, gain: 0 })
    }

    /// Positive for the second table. The gain is squared, so that probes that show nothing do not drown one that does.
    fn vote(&self, reading: i64) -> i64 {
        self.gain * self.gain.abs() * if reading > self.threshold { 1 } else { -1 }
    }
}

/// The share of right guesses, which is a half for an observer that learns nothing.
#[derive(Clone, Copy)]
pub(super) struct Accuracy {
    pub(super) share: f64,
    guesses: usize,
}

impl Accuracy {
    /// Learns a threshold for each probe from every second trial, and guesses the others by a weighted vote.
    pub(super) fn of(trials: &[Trial]) -> Self {
        let stumps: [Stump; PROBES] = array::from_fn(|probe| {
            Stump::fit(
                trials.iter().step_by(2).map(|(readings, second)| (readings[probe], *second)).collect(),
            )
        });
        let guess = |readings: &Readings| {
            stumps.iter().zip(readings).map(|(stump, &reading)| stump.vote(reading)).sum::<i64>() > 0
        };
        let tests = trials.iter().skip(1).step_by(2);
        let guesses = tests.len();
        let right = tests.filter(|(readings, second)| guess(readings) == *second).count();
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
    fn a_small_shift_in_one_probe_is_found_in_either_direction_and_none_is_not() {
        for shift in [-40, 0, 40] {
            let mut rng = Rng::with_seed(1);
            let trial = |_| {
                let second = rng.bool();
                let mut readings: Readings = array::from_fn(|_| rng.i64(0..1000));
                readings[3] += shift * i64::from(second);
                (readings, second)
            };
            let accuracy = Accuracy::of(&(0..100_000).map(trial).collect::<Vec<_>>());
            assert_eq!(accuracy.beats_chance(), shift != 0, "{shift}: {accuracy}");
        }
    }
}
