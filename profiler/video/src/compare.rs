//! What each way of padding costs, and what it hides.

use std::collections::BTreeMap;

use pacer_profiler::Rounding;
use serde::Serialize;

use crate::corpus::{Cluster, Corpus};
use crate::padding::Costs;

#[derive(Serialize)]
pub(crate) struct Method {
    pub name: &'static str,
    /// The mean relative padding of a segment; 1 is 100%.
    pub padding: f64,
    /// All padding over all bytes.
    pub byte_overhead: f64,
    /// The fewest videos that look the same when played to the end.
    pub smallest: usize,
    /// The videos that look like no other.
    pub alone: usize,
}

pub(crate) fn clustered(name: &'static str, corpus: &Corpus, costs: &Costs, clusters: &[Cluster]) -> Method {
    let mut padded = vec![Vec::new(); corpus.videos.len()];
    for cluster in clusters {
        let ceilings = corpus.ceilings(cluster);
        for &video in cluster {
            padded[video] = corpus.placed(video).map(|(position, _)| ceilings[position]).collect();
        }
    }
    Method { padding: costs.mean(clusters), ..judge(name, corpus, costs, &padded) }
}

/// The methods that round each size by itself.
pub(crate) fn roundings(corpus: &Corpus, costs: &Costs, capacity: u64) -> [Method; 3] {
    Rounding::all(capacity).map(|rule| {
        let videos =
            corpus.videos.iter().map(|video| video.segments().map(|file| rule.pad(file.bytes)).collect());
        judge(rule.name(), corpus, costs, &videos.collect::<Vec<_>>())
    })
}

/// `padded` has, for each video, the size of each segment on the wire.
pub(crate) fn judge(name: &'static str, corpus: &Corpus, costs: &Costs, padded: &[Vec<u64>]) -> Method {
    let (mut relative, mut added) = (0.0, 0.0);
    let mut crowds = BTreeMap::<Vec<(usize, u64)>, usize>::new();
    for (video, sizes) in padded.iter().enumerate() {
        let mut look = Vec::new();
        for ((position, file), &size) in corpus.placed(video).zip(sizes) {
            let padding = (size - file.bytes) as f64;
            relative += padding * costs.rows[video].weights[position];
            added += padding;
            look.push((position, size));
        }
        *crowds.entry(look).or_default() += 1;
    }
    Method {
        name,
        padding: relative / costs.segments as f64,
        byte_overhead: added / costs.rows.iter().map(|row| row.bytes).sum::<u64>().max(1) as f64,
        smallest: crowds.values().copied().min().unwrap_or(0),
        alone: crowds.values().filter(|&&count| count == 1).count(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_video_is_alone_by_its_sizes_or_by_its_length() {
        let corpus = Corpus::of(&[&[100, 200][..], &[120, 250], &[120, 300], &[120]]);
        let costs = Costs::new(&corpus);
        assert_eq!(roundings(&corpus, &costs, 1160).map(|method| method.alone), [2, 1, 4]);
        assert_eq!(clustered("", &corpus, &costs, &[vec![0, 1, 2, 3]]).alone, 1);
    }
}
