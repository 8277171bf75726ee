//! The fast algorithms against slow and obvious ones, in exact arithmetic.

use pacer_cluster::{Corpus, Factor, MAX_SIZE, Objective, Partition, fewest_clusters, least_padding};
use pacer_profiler::ProgressBar;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Every size up to 16 divides this, so that costs are whole numbers.
const COMMON: u64 = 720_720;

fn solve(corpus: &Corpus, min_size: usize, objective: Objective) -> Partition<'_> {
    let partition = least_padding(corpus, min_size, objective, &ProgressBar::hidden()).unwrap();
    assert!(partition.clusters().all(|cluster| cluster.count >= min_size));
    assert_eq!(partition.clusters().map(|cluster| cluster.count).sum::<usize>(), corpus.sizes().len());
    assert!(partition.clusters().map(|cluster| cluster.ceiling).is_sorted_by(|a, b| a < b));
    partition
}

fn cost(partition: &Partition<'_>, price: impl Fn(usize) -> u128) -> u128 {
    partition.clusters().map(|c| c.members.map(&price).sum::<u128>() * u128::from(c.ceiling)).sum()
}

/// Visits every way to group the objects from `next` on, whether in runs or not.
fn each_grouping(
    next: usize,
    count: usize,
    groups: &mut Vec<Vec<usize>>,
    visit: &mut impl FnMut(&[Vec<usize>]),
) {
    if next == count {
        return visit(groups);
    }
    for group in 0..groups.len() {
        groups[group].push(next);
        each_grouping(next + 1, count, groups, visit);
        groups[group].pop();
    }
    groups.push(vec![next]);
    each_grouping(next + 1, count, groups, visit);
    groups.pop();
}

fn cheapest_runs(sizes: &[u64], min_size: usize, price: impl Fn(usize) -> u128) -> u128 {
    let mut best = vec![Some(0)];
    for end in 1..=sizes.len() {
        let last = |start| (start..end).map(&price).sum::<u128>() * u128::from(sizes[end - 1]);
        let starts = (0..end).filter(|start| end - start >= min_size);
        best.push(starts.filter_map(|start| Some(best[start]? + last(start))).min());
    }
    best[sizes.len()].unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_grouping_is_cheaper(sizes in vec(0..=16u64, 1..=8), k in 0..4usize, relative: bool) {
        let corpus = Corpus::new(sizes, None, None).unwrap();
        let sizes = corpus.sizes();
        let min_size = 1 + k % sizes.len();
        let price = |i: usize| u128::from(if relative { COMMON / sizes[i].max(1) } else { 1 });
        let mut least = u128::MAX;
        each_grouping(0, sizes.len(), &mut Vec::new(), &mut |groups| {
            if groups.iter().all(|group| group.len() >= min_size) {
                let each = groups.iter().flat_map(|g| g.iter().map(|&i| price(i) * u128::from(sizes[g[g.len() - 1]])));
                least = least.min(each.sum());
            }
        });
        let objective = if relative { Objective::Relative } else { Objective::Bytes };
        prop_assert_eq!(cost(&solve(&corpus, min_size, objective), price), least);
    }

    #[test]
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small whole weights")]
    fn no_runs_are_cheaper(objects in vec((0..=MAX_SIZE, 0..48u32, 0..4u32), 1..80), k in 0..20usize, small: bool) {
        let sizes = objects.iter().map(|&(size, shift, _)| if small { size % 17 } else { size >> shift });
        let mut weights: Vec<f64> = objects.iter().map(|object| object.2.pow(7).into()).collect();
        weights[0] += 1.0;
        let corpus = Corpus::new(sizes.collect(), Some(weights), None).unwrap();
        let (sizes, weights) = (corpus.sizes(), corpus.weights().unwrap());
        let min_size = 1 + k % sizes.len();
        let price = |i: usize| weights[i] as u128 * u128::from(if small { COMMON / sizes[i].max(1) } else { 1 });
        let objective = if small { Objective::Popularity } else { Objective::Traffic };
        prop_assert_eq!(cost(&solve(&corpus, min_size, objective), price), cheapest_runs(sizes, min_size, price));
    }

    #[test]
    fn no_grouping_is_fewer(sizes in vec(0..=40u64, 1..=8), tenths in 10..30u64) {
        let corpus = Corpus::new(sizes, None, None).unwrap();
        let sizes = corpus.sizes();
        let fits = |size: u64, ceiling: u64| 10 * ceiling <= tenths * size.max(1);
        let mut fewest = usize::MAX;
        each_grouping(0, sizes.len(), &mut Vec::new(), &mut |groups| {
            if groups.iter().all(|group| fits(sizes[group[0]], sizes[group[group.len() - 1]])) {
                fewest = fewest.min(groups.len());
            }
        });
        let partition = fewest_clusters(&corpus, format!("{}.{}", tenths / 10, tenths % 10).parse().unwrap());
        prop_assert!(partition.clusters().all(|cluster| fits(sizes[cluster.members.start], cluster.ceiling)));
        prop_assert_eq!(partition.clusters().len(), fewest);
    }
}

#[test]
fn equal_sizes_part_only_when_that_pays() {
    let clusters = |sizes: &[u64]| {
        let corpus = Corpus::new(sizes.to_vec(), None, None).unwrap();
        solve(&corpus, 2, Objective::Relative).clusters().map(|c| (c.ceiling, c.count)).collect::<Vec<_>>()
    };
    assert_eq!(clusters(&[5, 5, 5, 9]), [(5, 2), (9, 2)]);
    assert_eq!(clusters(&[5; 7]), [(5, 7)]);
    assert_eq!(clusters(&[0, 0, 0, 1, MAX_SIZE - 1, MAX_SIZE]), [(0, 2), (1, 2), (MAX_SIZE, 2)]);
}

#[test]
fn factors_are_exact() {
    let factor: Factor = "1.15".parse().unwrap();
    assert!(factor.allows(100, 115) && !factor.allows(100, 116));
    for bad in ["", "0.9", "-2", "NaN", "1.0000000001"] {
        assert!(bad.parse::<Factor>().is_err(), "{bad}");
    }
}
