//! Exact tests of whether some property of a capture goes with its label.
//!
//! Each test splits the captures in two without looking at their labels. If the labels make no difference, the number of
//! one label's captures on one side is hypergeometric, whatever the traffic is like. That is Fisher's exact test. It
//! finds what a classifier's accuracy drowns: a leak in a minority of the captures.

use std::collections::HashSet;

use serde::Serialize;
use statrs::distribution::{DiscreteCDF, Hypergeometric};

use crate::features::percentile;

/// The label of each capture.
pub(crate) struct Labels {
    of: Vec<usize>,
    counts: Vec<u64>,
}

/// How one label differs from the rest.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Imbalance {
    pub(crate) label: usize,
    /// How many of its captures have the property, and how many it has.
    pub(crate) among_its: [u64; 2],
    /// The same for all other labels together.
    pub(crate) among_others: [u64; 2],
    /// Two-sided, and corrected for the choice of the label.
    pub(crate) p_value: f64,
}

impl Labels {
    /// Each of the `count` labels has a capture.
    pub(crate) fn new(of: Vec<usize>, count: usize) -> Self {
        let mut counts = vec![0; count];
        of.iter().for_each(|&label| counts[label] += 1);
        Self { of, counts }
    }

    /// The label that differs most in how many of its captures are `marked`.
    pub(crate) fn test(&self, marked: &[bool]) -> Imbalance {
        let mut hits = vec![0; self.counts.len()];
        self.of.iter().zip(marked).for_each(|(&label, &marked)| hits[label] += u64::from(marked));
        let all_hits = hits.iter().sum();
        let each = hits.iter().enumerate().map(|(label, &hits)| self.imbalance(label, hits, all_hits));
        // Of two labels, either tells the same. The one with more marks is easier to read.
        let key = |found: &Imbalance| if self.counts.len() == 2 { -found.excess() } else { found.p_value };
        each.min_by(|a, b| key(a).total_cmp(&key(b))).expect("there are labels")
    }

    fn imbalance(&self, label: usize, hits: u64, all_hits: u64) -> Imbalance {
        let (size, total) = (self.counts[label], self.of.len() as u64);
        let law = Hypergeometric::new(total, all_hits, size).expect("both are parts of the whole");
        let tail = hits.checked_sub(1).map_or(1.0, |fewer| law.sf(fewer)).min(law.cdf(hits));
        let choices = if self.counts.len() == 2 { 2.0 } else { 2.0 * self.counts.len() as f64 };
        let (among_its, among_others) = ([hits, size], [all_hits - hits, total - size]);
        Imbalance { label, among_its, among_others, p_value: (tail * choices).min(1.0) }
    }

    /// The label with the fewest captures, in which a leak is hardest to see.
    fn rarest(&self) -> usize {
        (0..self.counts.len()).min_by_key(|&label| self.counts[label]).expect("there are labels")
    }

    /// How many captures of the rarest label must stand out from all others for a p-value of `level`, and how many it has.
    pub(crate) fn fewest_visible(&self, level: f64) -> Option<[u64; 2]> {
        let (label, size) = (self.rarest(), self.counts[self.rarest()]);
        (1..=size).find(|&hits| self.imbalance(label, hits, hits).p_value <= level).map(|hits| [hits, size])
    }

    /// The least amount, within a tenth, that adding to each of the rarest label's values would show at `level`.
    pub(crate) fn least_visible_shift(&self, values: &[i64], level: f64) -> Option<i64> {
        let median = |label| {
            let mut own: Vec<_> = values
                .iter()
                .zip(&self.of)
                .filter(|(_, of)| **of == label)
                .map(|(value, _)| *value)
                .collect();
            own.sort_unstable();
            percentile(&own, 50)
        };
        // Of several, the one that luck has made the earliest has furthest to go.
        let label = (0..self.counts.len()).min_by_key(|&label| (self.counts[label], median(label)))?;
        let shows = |shift: &i64| {
            let shifted =
                |(value, &of): (&i64, &usize)| value.saturating_add(if of == label { *shift } else { 0 });
            let values: Vec<_> = values.iter().zip(&self.of).map(shifted).collect();
            cuts(&values).into_iter().any(|cut| self.test(&above(&values, cut)).p_value <= level)
        };
        std::iter::successors(Some(10_i64), |shift| shift.checked_add(shift / 10)).find(shows)
    }
}

impl Imbalance {
    fn excess(&self) -> f64 {
        let share = |[hits, size]: [u64; 2]| hits as f64 / size as f64;
        share(self.among_its) - share(self.among_others)
    }
}

/// The captures whose value of one feature is above a cut.
pub(crate) struct Split {
    pub(crate) column: usize,
    pub(crate) cut: i64,
    pub(crate) marked: Vec<bool>,
}

/// The splits of some features. Features that split the captures alike count once, and a constant one not at all.
pub(crate) fn splits(columns: impl Iterator<Item = (usize, Vec<i64>)>) -> Vec<Split> {
    let (mut splits, mut seen) = (Vec::new(), HashSet::new());
    for (column, values) in columns {
        for cut in cuts(&values) {
            let marked = above(&values, cut);
            if marked.contains(&true) && seen.insert(marked.clone()) {
                splits.push(Split { column, cut, marked });
            }
        }
    }
    splits
}

fn above(values: &[i64], cut: i64) -> Vec<bool> {
    values.iter().map(|&value| value > cut).collect()
}

/// Where to split a feature: at its widest gap that is no outlier's, at its quartiles, and at its outer deciles.
fn cuts(values: &[i64]) -> Vec<i64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable();
    let outliers = (sorted.len() / 20).min(5);
    let widest =
        sorted[outliers..sorted.len() - outliers].windows(2).max_by_key(|pair| pair[1].abs_diff(pair[0]));
    let quantiles = [50, 25, 75, 10, 90].into_iter().filter_map(|percent| percentile(&sorted, percent));
    widest.map(|pair| pair[0]).into_iter().chain(quantiles).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_p_value_is_fishers() {
        // The lady tasting tea names all four cups of eight one time in 70, or all the wrong ones.
        let labels = Labels::new(vec![0, 0, 0, 0, 1, 1, 1, 1], 2);
        let found = labels.test(&[false, false, false, false, true, true, true, true]);
        assert_eq!((found.label, found.among_its, found.among_others), (1, [4, 4], [0, 4]));
        assert!((found.p_value - 2.0 / 70.0).abs() < 1e-12);
        assert_eq!([0.03, 0.02].map(|level| labels.fewest_visible(level)), [Some([4, 4]), None]);
    }

    #[test]
    fn an_outlier_does_not_hide_a_second_mode() {
        let values: Vec<_> = (0..84).chain(4000..4015).chain([1_000_000]).collect();
        assert_eq!(cuts(&values)[0], 83);
    }
}
