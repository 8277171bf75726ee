//! Two-sample tests for times that drift and are correlated.
//!
//! Samples come in blocks, and each round has one block of each condition, in random order. If the condition makes no
//! difference, the two blocks of a round might as well have been swapped. So swapping them at random gives the null
//! distribution of any statistic, whatever the machine did meanwhile.

use fastrand::Rng;

/// Consecutive times under one condition, in nanoseconds.
pub type Block = Vec<i64>;

/// A p-value up to this counts as a difference.
pub const LEVEL: f64 = 0.001;
const SWAPS: usize = 4999;
/// Times are counted in at most this many bins, cut at the quantiles of both samples together.
const BINS: usize = 64;

/// How the times under two conditions differ.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// In both together.
    pub samples: usize,
    /// Of both together.
    pub median: i64,
    /// The second's mean less the first's, with times clamped to the 1st and 99th percentiles.
    pub shift: f64,
    /// Of the Kolmogorov-Smirnov statistic, which sees a shift best.
    pub ks_p: f64,
    /// The total variation distance over the bins, which also sees a change of fine structure.
    pub distance: f64,
    /// The distance that 99% of the swaps stay within.
    pub chance: f64,
    /// Of the distance.
    pub distance_p: f64,
}

impl Comparison {
    /// `a[i]` and `b[i]` are from one round. Returns `None` if either has no samples.
    pub fn new(a: &[Block], b: &[Block], rng: &mut Rng) -> Option<Self> {
        if [a, b].iter().any(|blocks| blocks.iter().all(Vec::is_empty)) {
            return None;
        }
        let mut pooled = [a.concat(), b.concat()].concat();
        pooled.sort_unstable();
        let quantile = |part: usize, whole: usize| pooled[pooled.len() * part / whole];
        let edges: Vec<_> = (1..BINS).map(|bin| quantile(bin, BINS)).collect();
        let histogram = |block: &Block| {
            let mut counts = [0; BINS];
            block.iter().for_each(|time| counts[edges.partition_point(|edge| edge < time)] += 1);
            counts
        };
        let rounds: Vec<_> = a.iter().zip(b).map(|(a, b)| [histogram(a), histogram(b)]).collect();
        let (ks, distance) = distances(totals(&rounds, || false));
        let (null_ks, mut null): (Vec<_>, Vec<_>) =
            (0..SWAPS).map(|_| distances(totals(&rounds, || rng.bool()))).unzip();
        null.sort_by(f64::total_cmp);

        let (low, high) = (quantile(1, 100), quantile(99, 100));
        let mean = |blocks: &[Block]| {
            let times = blocks.iter().flatten().map(|&time| time.clamp(low, high));
            times.clone().sum::<i64>() as f64 / times.count() as f64
        };
        Some(Self {
            samples: pooled.len(),
            median: quantile(1, 2),
            shift: mean(b) - mean(a),
            ks_p: p_value(ks, &null_ks),
            distance,
            chance: null[SWAPS * 99 / 100],
            distance_p: p_value(distance, &null),
        })
    }

    /// Whether either p-value is at most [`LEVEL`].
    pub fn differs(&self) -> bool {
        self.ks_p.min(self.distance_p) <= LEVEL
    }
}

/// Prints the title and the column names of a table of comparisons.
pub fn heading(title: &str) {
    println!("\n{title}");
    println!(
        "{:<17}{:<18}{:>8}{:>10}{:>9}{:>8}{:>8}{:>8}{:>8}",
        "", "secrets", "samples", "median ns", "shift ns", "KS p", "TV", "chance", "TV p"
    );
}

/// Makes a comparison, and prints it as a row of that table.
pub fn row(treatment: &str, secrets: &str, a: &[Block], b: &[Block], rng: &mut Rng) -> Option<Comparison> {
    let Some(found) = Comparison::new(a, b, rng) else {
        println!("{treatment:<17}{secrets:<18}no samples");
        return None;
    };
    let Comparison { samples, median, shift, ks_p, distance, chance, distance_p } = found;
    println!(
        "{treatment:<17}{secrets:<18}{samples:>8}{median:>10}{shift:>+9.1}{ks_p:>8.4}{distance:>8.4}{chance:>8.4}\
         {distance_p:>8.4}{}",
        verdict(found.differs())
    );
    Some(found)
}

/// What ends a row.
pub fn verdict(differs: bool) -> &'static str {
    if differs { "  differs" } else { "" }
}

/// The p-value of the difference between two totals, given each round's counts.
pub fn counts(a: &[i32], b: &[i32], rng: &mut Rng) -> f64 {
    let rounds: Vec<_> = a.iter().zip(b).map(|(&a, &b)| [[a], [b]]).collect();
    let gap = |[[a], [b]]: [[i32; 1]; 2]| f64::from(a.abs_diff(b));
    let null: Vec<_> = (0..SWAPS).map(|_| gap(totals(&rounds, || rng.bool()))).collect();
    p_value(gap(totals(&rounds, || false)), &null)
}

/// Adds up each side's histograms, after swapping those of the rounds for which `swap` says so.
fn totals<const N: usize>(rounds: &[[[i32; N]; 2]], mut swap: impl FnMut() -> bool) -> [[i32; N]; 2] {
    let mut totals = [[0; N]; 2];
    for round in rounds {
        let swapped = usize::from(swap());
        for (side, total) in totals.iter_mut().enumerate() {
            total.iter_mut().zip(&round[side ^ swapped]).for_each(|(total, count)| *total += count);
        }
    }
    totals
}

/// The Kolmogorov-Smirnov and total variation distances between two histograms.
fn distances(histograms: [[i32; BINS]; 2]) -> (f64, f64) {
    let [a, b] = histograms.map(|counts| {
        let total = f64::from(counts.iter().sum::<i32>().max(1));
        counts.map(|count| f64::from(count) / total)
    });
    let (mut lead, mut ks, mut variation) = (0.0, 0.0, 0.0);
    for (a, b) in a.into_iter().zip(b) {
        lead += a - b;
        ks = f64::abs(lead).max(ks);
        variation += f64::abs(a - b);
    }
    (ks, variation / 2.0)
}

fn p_value(seen: f64, null: &[f64]) -> f64 {
    // A tie must count, however it was rounded.
    (1 + null.iter().filter(|&&value| value >= seen - 1e-12).count()) as f64 / (1 + null.len()) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rounds of a level that wanders from block to block by `drift`, plus noise, with `change` applied to one side.
    fn compare(seed: u64, drift: i64, noise: i64, change: fn(i64) -> i64) -> Comparison {
        let (mut rng, mut level, mut sides) = (Rng::with_seed(seed), 0, [Vec::new(), Vec::new()]);
        for _ in 0..60 {
            let first = rng.usize(..2);
            for side in [first, 1 - first] {
                level += rng.i64(-drift..=drift);
                let times = (0..64).map(|_| level + rng.i64(0..noise));
                sides[side].push(times.map(|time| if side == 1 { change(time) } else { time }).collect());
            }
        }
        Comparison::new(&sides[0], &sides[1], &mut rng).unwrap()
    }

    #[test]
    fn drift_and_correlation_leave_p_values_uniform() {
        let all: Vec<_> = (0..40).map(|seed| compare(seed, 30, 50, |time| time)).collect();
        assert!(!all.iter().any(Comparison::differs));
        for p in [|found: &Comparison| found.ks_p, |found: &Comparison| found.distance_p] {
            let below = |level| all.iter().filter(|found| p(found) <= level).count();
            assert!(below(0.05) <= 6 && (12..=28).contains(&below(0.5)), "{} {}", below(0.05), below(0.5));
        }
    }

    #[test]
    fn a_small_shift_is_found_under_drift() {
        let found = compare(1, 2, 50, |time| time + 4);
        assert!(found.ks_p <= LEVEL && (3.0..5.0).contains(&found.shift), "{found:?}");
    }

    #[test]
    fn a_remainder_is_found_and_its_distance_is_right() {
        let found = compare(2, 0, 10, |time| time & !1);
        assert!(found.distance_p <= LEVEL && (found.distance - 0.5).abs() < 0.03, "{found:?}");
        // Sixty fair swaps leave 2.58 / sqrt(60) of the distance, one time in a hundred.
        assert!((found.chance - 0.5 * 2.58 / 60_f64.sqrt()).abs() < 0.02, "{found:?}");
    }

    #[test]
    fn constant_and_missing_samples_show_nothing() {
        let (mut rng, blocks) = (Rng::with_seed(3), vec![vec![7; 5]; 20]);
        let found = Comparison::new(&blocks, &blocks, &mut rng).unwrap();
        assert_eq!((found.distance, found.ks_p, found.distance_p), (0.0, 1.0, 1.0));
        assert!(Comparison::new(&blocks, &vec![Vec::new(); 20], &mut rng).is_none());
    }

    #[test]
    fn one_burst_of_misses_is_chance_and_a_steady_excess_is_not() {
        let (mut rng, mut burst) = (Rng::with_seed(4), [0; 40]);
        burst[9] = 40;
        assert_eq!(counts(&burst, &[0; 40], &mut rng), 1.0);
        assert!(counts(&[1; 40], &[0; 40], &mut rng) <= LEVEL);
        // Four rounds that agree do so one time in eight.
        assert!((counts(&[1; 4], &[0; 4], &mut rng) - 0.125).abs() < 0.02);
    }
}
