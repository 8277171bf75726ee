//! What a way of padding costs and how well it hides, for ours and for the usual fixed rules.

use pacer_profiler::Rounding;
use serde::Serialize;

use crate::corpus::{Cluster, Corpus, Partition};
use crate::optimum::Objective;

/// The padding and the privacy of one scheme. Paddings are fractions: 0.01 is 1%.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Score {
    pub scheme: &'static str,
    pub cluster_count: usize,
    pub smallest_cluster: usize,
    /// Objects whose padded size identifies them.
    pub alone: usize,
    /// The most that one padded size can tell.
    pub leak_bits: f64,
    pub mean_relative_padding: f64,
    pub max_relative_padding: f64,
    pub padding_bytes: u128,
    pub byte_overhead: f64,
    pub popularity_padding: Option<f64>,
    pub traffic_overhead: Option<f64>,
}

impl Score {
    pub(crate) fn of(partition: &Partition<'_>) -> Self {
        Self::measure("pacer", partition.corpus(), partition.clusters())
    }

    /// The fixed rules, for cells that carry `capacity` bytes.
    pub(crate) fn of_rules(corpus: &Corpus, capacity: u64) -> [Self; 3] {
        Rounding::all(capacity).map(|rule| Self::of_rule(corpus, rule))
    }

    pub(crate) fn padding(&self, objective: Objective) -> Option<f64> {
        match objective {
            Objective::Relative => Some(self.mean_relative_padding),
            Objective::Popularity => self.popularity_padding,
            Objective::Bytes => Some(self.byte_overhead),
            Objective::Traffic => self.traffic_overhead,
        }
    }

    fn of_rule(corpus: &Corpus, rule: Rounding) -> Self {
        let sizes = corpus.sizes();
        let mut start = 0;
        let clusters = std::iter::from_fn(|| {
            let ceiling = rule.pad(*sizes.get(start)?);
            let count = sizes[start..].partition_point(|&size| size <= ceiling);
            start += count;
            Some(Cluster { ceiling, count, members: start - count..start })
        });
        Self::measure(rule.name(), corpus, clusters)
    }

    fn measure(scheme: &'static str, corpus: &Corpus, clusters: impl Iterator<Item = Cluster>) -> Self {
        let (sizes, weights) = (corpus.sizes(), corpus.weights());
        let mut score = Self { scheme, smallest_cluster: usize::MAX, ..Self::default() };
        let (mut relative, mut bytes) = (0.0, 0u128);
        let [mut requests, mut popular, mut traffic, mut padded_traffic] = [0.0; 4];
        for Cluster { ceiling, count, members } in clusters {
            score.cluster_count += 1;
            score.smallest_cluster = score.smallest_cluster.min(count);
            score.alone += usize::from(count == 1);
            for i in members {
                let padding = ceiling - sizes[i];
                let ratio = padding as f64 / sizes[i].max(1) as f64;
                relative += ratio;
                bytes += u128::from(sizes[i]);
                score.padding_bytes += u128::from(padding);
                score.max_relative_padding = score.max_relative_padding.max(ratio);
                if let Some(weights) = weights {
                    requests += weights[i];
                    popular += weights[i] * ratio;
                    traffic += weights[i] * sizes[i].max(1) as f64;
                    padded_traffic += weights[i] * padding as f64;
                }
            }
        }
        Self {
            leak_bits: (score.cluster_count as f64).log2(),
            mean_relative_padding: relative / sizes.len() as f64,
            byte_overhead: score.padding_bytes as f64 / bytes.max(1) as f64,
            popularity_padding: weights.map(|_| popular / requests),
            traffic_overhead: weights.map(|_| padded_traffic / traffic),
            ..score
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_scored() {
        let corpus = Corpus::new(vec![100, 128, 200], Some(vec![1.0, 0.0, 3.0]), None).unwrap();
        let [twos, hundreds, _] = Score::of_rules(&corpus, 3);
        assert_eq!((twos.cluster_count, twos.alone, twos.padding_bytes), (2, 1, 84));
        assert!((twos.mean_relative_padding - 0.56 / 3.0).abs() < 1e-12);
        assert!((twos.popularity_padding.unwrap() - 0.28).abs() < 1e-12);
        assert_eq!((hundreds.smallest_cluster, hundreds.alone, hundreds.padding_bytes), (3, 0, 472));
    }
}
