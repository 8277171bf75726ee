//! Local search from several starts, the paper's clusters among them.
//!
//! A step moves a video to another cluster or swaps two. It is taken if it costs less than a threshold, which
//! falls to zero. Seeds and step counts are fixed and the arithmetic is IEEE 754's, so the result repeats.

use fastrand::Rng;
use pacer_profiler::{ProgressBar, progress};

use crate::corpus::Cluster;
use crate::padding::{Costs, Envelope, Row, sorted};

const STEPS_PER_PAIR: usize = 30;
/// Small corpora are cheap to search well.
const MIN_STEPS: usize = 4_000;
/// The limit on steps times positions, for one start.
const MAX_WORK: usize = 400_000_000;
/// The first thresholds, as shares of the mean cost of a video.
const START_THRESHOLDS: [f64; 2] = [0.1, 0.6];
/// How far, in order of length and size, a near partner may be.
const NEAR: u32 = 32;

/// Clusters of at least `min_size` that cost no more than `paper`.
pub(crate) fn improve(costs: &Costs, min_size: usize, paper: &[Cluster]) -> Vec<Cluster> {
    let count = costs.rows.len();
    let by_size = |videos: &[usize]| {
        let mut videos = videos.to_vec();
        videos.sort_by_key(|&video| (costs.rows[video].length, costs.rows[video].bytes));
        videos
    };
    let order = by_size(&(0..count).collect::<Vec<_>>());
    let most = count / min_size;
    // Steps keep the number of clusters, so the starts differ in it. Splitting a cluster never costs more.
    let mut starts = vec![
        paper.iter().flat_map(|cluster| cut(&by_size(cluster), cluster.len() / min_size)).collect(),
        cut(&order, most),
        cut(&order, (most - most.div_ceil(20)).max(1)),
    ];
    starts.dedup();

    let steps = (STEPS_PER_PAIR * count * count).max(MIN_STEPS).min(MAX_WORK / costs.positions);
    let bar = progress("Improving on them", (starts.len() * START_THRESHOLDS.len() * steps) as u64);
    let mut random = Rng::with_seed(0);
    let mut best = paper.to_vec();
    for start in &starts {
        for start_threshold in START_THRESHOLDS {
            let found =
                Search::new(costs, min_size, start).run(&order, start_threshold, steps, &mut random, &bar);
            if costs.mean(&found) < costs.mean(&best) {
                best = found;
            }
        }
    }
    best
}

/// Runs of nearly equal length.
fn cut(videos: &[usize], parts: usize) -> Vec<Cluster> {
    let edge = |part| part * videos.len() / parts;
    (0..parts).map(|part| videos[edge(part)..edge(part + 1)].to_vec()).collect()
}

struct Search<'a> {
    costs: &'a Costs,
    min_size: usize,
    clusters: Vec<Cluster>,
    /// Each cluster's envelope and cost.
    priced: Vec<(Envelope, f64)>,
    /// Each video's cluster.
    homes: Vec<usize>,
    empty: Row,
}

impl<'a> Search<'a> {
    fn new(costs: &'a Costs, min_size: usize, start: &[Cluster]) -> Self {
        let mut homes = vec![0; costs.rows.len()];
        for (home, cluster) in start.iter().enumerate() {
            cluster.iter().for_each(|&video| homes[video] = home);
        }
        let priced = start.iter().map(|cluster| envelope_and_cost(costs, cluster)).collect();
        Self { costs, min_size, clusters: start.to_vec(), priced, homes, empty: Row::empty(costs.positions) }
    }

    /// The best clusters on the way.
    fn run(
        mut self,
        order: &[usize],
        start_threshold: f64,
        steps: usize,
        random: &mut Rng,
        bar: &ProgressBar,
    ) -> Vec<Cluster> {
        let count = u32::try_from(order.len()).expect("a corpus is limited in size");
        let mut total: f64 = self.priced.iter().map(|(_, cost)| cost).sum();
        let (mut least, mut best) = (total, self.clusters.clone());
        for left in (0..steps).rev() {
            if left % 1024 == 0 {
                bar.inc(1024);
            }
            let a = random.u32(..count);
            let reach = if random.bool() { NEAR } else { count };
            let b = random.u32(a.saturating_sub(reach)..count.min(a + reach));
            let threshold = start_threshold * least / f64::from(count) * left as f64 / steps as f64;
            total += self.step(order[a as usize], order[b as usize], random.bool(), threshold);
            if total < least {
                least = total;
                best.clone_from(&self.clusters);
            }
        }
        sorted(best)
    }

    /// Moves `a` to the cluster of `b`, and `b` back if asked or needed. Returns the change in cost.
    fn step(&mut self, a: usize, b: usize, swap: bool, threshold: f64) -> f64 {
        let (from, to) = (self.homes[a], self.homes[b]);
        if from == to {
            return 0.0;
        }
        let swap = swap || self.clusters[from].len() == self.min_size;
        let (goes, returns) = (&self.costs.rows[a], if swap { &self.costs.rows[b] } else { &self.empty });
        let [(source, source_cost), (target, target_cost)] = [&self.priced[from], &self.priced[to]];
        let change =
            source.cost_after(goes, returns) + target.cost_after(returns, goes) - source_cost - target_cost;
        if change >= threshold {
            return 0.0;
        }
        self.transfer(a, to);
        if swap {
            self.transfer(b, from);
        }
        for home in [from, to] {
            self.priced[home] = envelope_and_cost(self.costs, &self.clusters[home]);
        }
        change
    }

    fn transfer(&mut self, video: usize, to: usize) {
        self.clusters[self.homes[video]].retain(|&other| other != video);
        self.clusters[to].push(video);
        self.homes[video] = to;
    }
}

fn envelope_and_cost(costs: &Costs, cluster: &[usize]) -> (Envelope, f64) {
    let envelope = Envelope::new(costs, cluster);
    let cost = envelope.cost();
    (envelope, cost)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::corpus::Corpus;
    use crate::paper;

    /// The least cost of any partition, by subsets.
    fn optimum(costs: &Costs, min_size: usize) -> f64 {
        let count = costs.rows.len();
        let cost = |set: usize| {
            let cluster: Cluster = (0..count).filter(|video| set >> video & 1 == 1).collect();
            if cluster.len() < min_size { f64::INFINITY } else { costs.of(&cluster) }
        };
        let mut least: Vec<f64> = (0..1 << count).map(cost).collect();
        for set in 1..least.len() {
            let parts = (1..set).filter(|part| part & set == *part);
            least[set] = parts.map(|part| least[part] + least[set ^ part]).fold(least[set], f64::min);
        }
        least[least.len() - 1] / costs.segments as f64
    }

    #[test]
    fn the_result_is_a_partition_that_repeats_and_is_never_above_the_paper() {
        for seed in 0..8 {
            let costs = Costs::new(&Corpus::random(seed, 14));
            for min_size in [1, 2, 3, 6, 8, 14] {
                let paper = paper::cluster(&costs, min_size);
                let ours = improve(&costs, min_size, &paper);
                let mut videos = ours.concat();
                videos.sort_unstable();
                assert!(videos.into_iter().eq(0..14), "seed {seed}");
                assert!(ours.iter().all(|cluster| cluster.len() >= min_size), "seed {seed}");
                assert!(costs.mean(&ours) <= costs.mean(&paper), "seed {seed}");
                assert_eq!(ours, improve(&costs, min_size, &paper));
            }
        }
    }

    #[test]
    fn small_corpora_come_near_the_optimum() {
        let (mut ours, mut least) = (0.0, 0.0);
        for seed in 0..20 {
            let costs = Costs::new(&Corpus::random(seed, 9));
            for min_size in 2..=4 {
                ours += costs.mean(&improve(&costs, min_size, &paper::cluster(&costs, min_size)));
                least += optimum(&costs, min_size);
            }
        }
        assert!((0.999_999..1.01).contains(&(ours / least)), "{ours} against {least}");
    }
}
