//! Stratified cross-validation of a random forest.

use std::thread;

use anyhow::{Result, anyhow};
use fastrand::Rng;
use pacer_profiler::progress;
use smartcore::ensemble::random_forest_classifier::{
    RandomForestClassifier, RandomForestClassifierParameters,
};
use smartcore::linalg::basic::matrix::DenseMatrix;

pub(crate) const FOLDS: usize = 5;
const TREES: u16 = 100;

/// The values of a capture's features, and its label.
pub(crate) type Example = (Vec<i64>, usize);

/// How often each label (the row) was taken for each label (the column), by a forest that had not seen the
/// capture. Every label has at least [`FOLDS`] examples.
pub(crate) fn confusion(examples: &[Example], labels: usize, seed: u64) -> Result<Vec<Vec<u64>>> {
    let mut random = Rng::with_seed(seed);
    let varies = |&column: &usize| examples.iter().any(|example| example.0[column] != examples[0].0[column]);
    let mut columns: Vec<_> = (0..examples[0].0.len()).filter(varies).collect();
    if columns.is_empty() {
        columns.push(0);
    }
    let mut rows = vec![Vec::new(); labels];
    for (values, label) in examples {
        // smartcore can overlook a split beside a run of equal values. These are integers, so that a fraction
        // breaks their ties and nothing else.
        rows[*label]
            .push(columns.iter().map(|&column| values[column] as f64 + random.f64() / 100.0).collect());
    }
    rows.iter_mut().for_each(|rows| random.shuffle(rows));

    let (rows, bar) = (&rows, &progress("training", FOLDS as u64));
    let mut confusion = vec![vec![0; labels]; labels];
    thread::scope(|scope| {
        let folds: Vec<_> = (0..FOLDS)
            .map(|fold| {
                let random = random.fork();
                scope.spawn(move || predict(rows, fold, random).inspect(|_| bar.inc(1)))
            })
            .collect();
        for fold in folds {
            for (label, predict) in fold.join().map_err(|_| anyhow!("the classifier failed"))?? {
                confusion[label][predict] += 1;
            }
        }
        Ok(confusion)
    })
}

/// The true and the guessed label of each row in one fold. `rows` are grouped by label.
fn predict(rows: &[Vec<Vec<f64>>], fold: usize, mut random: Rng) -> Result<Vec<(usize, usize)>> {
    // Training takes equally many of each label, or the forest would learn to name the commonest.
    let each = rows.iter().map(|rows| rows.len() - rows.len().div_ceil(FOLDS)).min().unwrap_or(0);
    let (mut known, mut unknown) = (Vec::new(), Vec::new());
    for (label, rows) in rows.iter().enumerate() {
        let (held_out, mut rest): (Vec<_>, Vec<_>) =
            rows.iter().enumerate().partition(|(index, _)| index % FOLDS == fold);
        random.shuffle(&mut rest);
        known.extend(rest.into_iter().take(each).map(|(_, row)| (row.clone(), label)));
        unknown.extend(held_out.into_iter().map(|(_, row)| (row.clone(), label)));
    }
    let (known, labels): (Vec<_>, Vec<_>) = known.into_iter().unzip();
    let (unknown, truth): (Vec<_>, Vec<_>) = unknown.into_iter().unzip();
    // A leak may show in one feature of a hundred, so a split tries more of them than the usual square root.
    let parameters = RandomForestClassifierParameters::default()
        .with_n_trees(TREES)
        .with_m(known[0].len().div_ceil(3))
        .with_seed(random.u64(..));
    let forest = RandomForestClassifier::fit(&DenseMatrix::from_2d_vec(&known)?, &labels, parameters)?;
    Ok(truth.into_iter().zip(forest.predict(&DenseMatrix::from_2d_vec(&unknown)?)?).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::statistics::Score;

    /// How many of `runs` audits of pure noise raise an alarm at the stated `rate`.
    fn false_alarms(counts: &[usize], runs: u64, rate: f64) -> usize {
        let alarm = |&seed: &u64| {
            let mut random = Rng::with_seed(!seed);
            let labels = counts.iter().enumerate().flat_map(|(label, &count)| vec![label; count]);
            let examples: Vec<_> =
                labels.map(|label| ((0..4).map(|_| random.i64(0..1000)).collect(), label)).collect();
            Score::of(&confusion(&examples, counts.len(), seed).unwrap(), rate).beats_chance()
        };
        (0..runs).filter(alarm).count()
    }

    #[test]
    fn noise_raises_no_more_alarms_than_stated() {
        for counts in [&[20, 20][..], &[10, 60], &[10, 10, 10, 10]] {
            let alarms = false_alarms(counts, 100, 0.1);
            assert!(alarms <= 10, "{alarms} alarms for {counts:?}");
        }
    }
}
