//! The algorithm of the Pacer paper, section 5.3.
//!
//! A pair of a length and a size dominates the videos that are no longer, and have no larger segment. Each round
//! takes, of the dominated sets that are large enough, the one with the least padding for each video.

use std::collections::BTreeSet;

use pacer_profiler::progress;

use crate::corpus::Cluster;
use crate::padding::{Costs, Envelope, sorted};

/// `min_size` is from 1 to the number of videos.
pub(crate) fn cluster(costs: &Costs, min_size: usize) -> Vec<Cluster> {
    let mut left: Vec<usize> = (0..costs.rows.len()).collect();
    left.sort_by_key(|&video| costs.rows[video].largest);
    let bar = progress("The paper's clusters", left.len() as u64);
    let mut clusters = Vec::new();
    while let Some(cluster) = cheapest(costs, &left, min_size) {
        left.retain(|video| !cluster.contains(video));
        bar.inc(cluster.len() as u64);
        clusters.push(cluster);
    }
    if let Some(last) = clusters.last_mut() {
        last.append(&mut left);
    }
    sorted(clusters)
}

/// `left` is in order of largest segment, so that the sets of one length are prefixes of one list.
fn cheapest(costs: &Costs, left: &[usize], min_size: usize) -> Option<Cluster> {
    let (mut least, mut best) = (f64::INFINITY, None);
    for length in left.iter().map(|&video| costs.rows[video].length).collect::<BTreeSet<_>>() {
        let short: Vec<usize> = left.iter().copied().filter(|&v| costs.rows[v].length <= length).collect();
        let mut envelope = Envelope::new(costs, &[]);
        for (&video, count) in short.iter().zip(1..) {
            let row = &costs.rows[video];
            envelope.add(row);
            if count < min_size || short.get(count).is_some_and(|&v| costs.rows[v].largest == row.largest) {
                continue;
            }
            let cost = envelope.cost().max(0.0);
            if cost / (count as f64) < least {
                (least, best) = (cost / count as f64, Some(short[..count].to_vec()));
            }
            // The total only grows, so no longer prefix can win.
            if cost / short.len() as f64 >= least {
                break;
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::corpus::Corpus;

    /// The paper's words, step by step.
    fn literally(costs: &Costs, min_size: usize) -> Vec<Cluster> {
        let rows = &costs.rows;
        let mut left: Vec<usize> = (0..rows.len()).collect();
        let mut clusters: Vec<Cluster> = Vec::new();
        while left.len() >= min_size {
            let pairs = rows.iter().flat_map(|a| rows.iter().map(|b| (a.length, b.largest)));
            let dominated = |(l, s)| -> Cluster {
                left.iter().copied().filter(|&v| rows[v].length <= l && rows[v].largest <= s).collect()
            };
            let average = |set: &Cluster| costs.of(set) / set.len() as f64;
            let sets = pairs.map(dominated).filter(|set| set.len() >= min_size);
            let best = sets.min_by(|a, b| average(a).total_cmp(&average(b))).unwrap();
            left.retain(|video| !best.contains(video));
            clusters.push(best);
        }
        clusters.last_mut().unwrap().extend(left);
        sorted(clusters)
    }

    #[test]
    fn the_shortcuts_change_nothing() {
        for seed in 0..40 {
            let costs = Costs::new(&Corpus::random(seed, 17));
            for min_size in [2, 3, 5, 17] {
                assert_eq!(cluster(&costs, min_size), literally(&costs, min_size), "seed {seed}");
            }
        }
    }
}
