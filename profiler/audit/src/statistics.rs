//! From a confusion matrix to an accuracy that can be held against chance.

use serde::Serialize;

use crate::classify::Example;

/// The guesses of cross-validation are not independent: of two captures, each helps to train the forest that
/// judges the other. Counting such pairs twice doubles the variance, so a capture counts as half a trial.
const TRIALS_PER_CAPTURE: f64 = 0.5;

/// All are shares, from 0 to 1.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Score {
    /// The mean, over labels, of the share guessed right. No blind guess gains from unbalanced labels.
    pub(crate) accuracy: f64,
    pub(crate) chance: f64,
    /// Clopper and Pearson's, which leaves the false-alarm rate on each side.
    pub(crate) interval: [f64; 2],
    /// The least accuracy that this many captures would show to be above chance.
    pub(crate) threshold: f64,
    pub(crate) p_value: f64,
    pub(crate) false_alarm_rate: f64,
}

impl Score {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "counts of captures")]
    pub(crate) fn of(confusion: &[Vec<u64>], false_alarm_rate: f64) -> Self {
        let chance = 1.0 / confusion.len() as f64;
        let counts = || confusion.iter().map(|row| row.iter().sum::<u64>() as f64);
        let right = confusion.iter().enumerate().map(|(label, row)| row[label] as f64);
        let accuracy =
            right.zip(counts()).map(|(right, count)| right / count).sum::<f64>() / confusion.len() as f64;
        // The number of balanced captures whose accuracy would vary as much.
        let balanced = 1.0 / counts().map(|count| chance * chance / count).sum::<f64>();
        let trials = (balanced * TRIALS_PER_CAPTURE).round() as u32;
        let hits = (accuracy * f64::from(trials) + 1e-9) as u32;
        let hits_rounded_up = (accuracy * f64::from(trials) - 1e-9).ceil() as u32;

        let low = solve(|share| at_least(hits, trials, share) > false_alarm_rate);
        let high = 1.0 - solve(|share| at_least(trials - hits_rounded_up, trials, share) > false_alarm_rate);
        let needed = (0..=trials).find(|&hits| at_least(hits, trials, chance) <= false_alarm_rate);
        let threshold = needed.map_or(1.0, |hits| f64::from(hits) / f64::from(trials));
        let p_value = at_least(hits, trials, chance);
        Self { accuracy, chance, interval: [low, high], threshold, p_value, false_alarm_rate }
    }

    pub(crate) fn beats_chance(&self) -> bool {
        self.p_value <= self.false_alarm_rate
    }
}

/// The upper tail of the binomial distribution.
fn at_least(hits: u32, trials: u32, share: f64) -> f64 {
    let (mut log_mass, mut sum) = (f64::from(trials) * share.ln(), 0.0);
    for count in (hits..=trials).rev() {
        sum += log_mass.exp();
        log_mass += (f64::from(count) / f64::from(trials - count + 1) * (1.0 - share) / share).ln();
    }
    sum.min(1.0)
}

/// The share from which on `holds` is true.
fn solve(holds: impl Fn(f64) -> bool) -> f64 {
    let (mut low, mut high) = (0.0, 1.0);
    for _ in 0..40 {
        let middle = f64::midpoint(low, high);
        *(if holds(middle) { &mut high } else { &mut low }) = middle;
    }
    low
}

/// The share of the variance of one feature's ranks that lies between labels, as in Kruskal and Wallis's test.
pub(crate) fn explained(examples: &[Example], labels: usize, column: usize) -> f64 {
    let mut values: Vec<_> = examples.iter().map(|(values, label)| (values[column], *label)).collect();
    values.sort_unstable();
    let (mut groups, mut total, mut below) = (vec![(0.0, 0.0); labels], 0.0, 0.0);
    for ties in values.chunk_by(|a, b| a.0 == b.0) {
        let centred_rank = below + (ties.len() as f64 - values.len() as f64) / 2.0;
        for &(_, label) in ties {
            groups[label] = (groups[label].0 + centred_rank, groups[label].1 + 1.0);
            total += centred_rank * centred_rank;
        }
        below += ties.len() as f64;
    }
    let between: f64 = groups.iter().map(|(sum, count)| sum * sum / count).sum();
    if total > 0.0 { between / total } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_the_textbook_one() {
        // 8 hits in 10 trials, at 95%.
        let score = Score::of(&[vec![8, 2], vec![2, 8]], 0.025);
        assert!((score.interval[0] - 0.4439).abs() < 1e-4 && (score.interval[1] - 0.9748).abs() < 1e-4);
        assert!((score.p_value - 56.0 / 1024.0).abs() < 1e-12);
        assert_eq!((score.threshold, score.beats_chance()), (0.9, false));
    }

    #[test]
    fn naming_the_commonest_label_is_chance() {
        let score = Score::of(&[vec![900, 0], vec![100, 0]], 0.005);
        assert_eq!((score.accuracy, score.beats_chance()), (0.5, false));
    }
}
