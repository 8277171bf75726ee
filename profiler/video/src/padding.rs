//! What a cluster costs: the sum, over its videos and positions, of `(ceiling - size) / size`.
//!
//! The paper leaves that undefined for an empty segment and past a video's end. There the divisor is the video's
//! mean segment size. Were those places free, the cheapest clusters would mix lengths, which hides the least.

use crate::corpus::{Cluster, Corpus};

/// A video, with an entry for every position.
pub(crate) struct Row {
    pub sizes: Vec<f64>,
    /// The cost of one byte of padding.
    pub weights: Vec<f64>,
    /// The sum of size times weight.
    pub own: f64,
    pub length: usize,
    pub largest: u64,
    pub bytes: u64,
}

pub(crate) struct Costs {
    pub rows: Vec<Row>,
    pub positions: usize,
    pub segments: usize,
}

impl Costs {
    pub(crate) fn new(corpus: &Corpus) -> Self {
        let positions = corpus.positions();
        let rows = corpus.videos.iter().enumerate().map(|(index, video)| {
            let bytes: u64 = video.segments().map(|file| file.bytes).sum();
            let mean = (bytes as f64 / video.segments().count() as f64).max(1.0);
            let mut sizes = vec![0.0; positions];
            corpus.placed(index).for_each(|(position, file)| sizes[position] = file.bytes as f64);
            Row {
                weights: sizes.iter().map(|&size| 1.0 / if size > 0.0 { size } else { mean }).collect(),
                own: sizes.iter().filter(|&&size| size > 0.0).count() as f64,
                sizes,
                length: video.length(),
                largest: video.largest(),
                bytes,
            }
        });
        let segments = corpus.videos.iter().map(|video| video.segments().count()).sum();
        Self { rows: rows.collect(), positions, segments }
    }

    /// The cost of one cluster, from the definition.
    pub(crate) fn of(&self, cluster: &[usize]) -> f64 {
        let rows = || cluster.iter().map(|&video| &self.rows[video]);
        let at = |position: usize| {
            let ceiling = rows().map(|row| row.sizes[position]).fold(0.0, f64::max);
            rows().map(|row| (ceiling - row.sizes[position]) * row.weights[position]).sum::<f64>()
        };
        (0..self.positions).map(at).sum()
    }

    /// The mean relative padding of a segment.
    pub(crate) fn mean(&self, clusters: &[Cluster]) -> f64 {
        clusters.iter().map(|cluster| self.of(cluster)).sum::<f64>() / self.segments as f64
    }
}

/// Sums over a cluster that give its cost, or its cost with one video changed, in one pass over the positions.
pub(crate) struct Envelope {
    top: Vec<f64>,
    /// The ceiling once a largest member has left.
    second: Vec<f64>,
    weights: Vec<f64>,
    own: f64,
}

impl Envelope {
    pub(crate) fn new(costs: &Costs, cluster: &[usize]) -> Self {
        let zeros = vec![0.0; costs.positions];
        let mut envelope = Self { top: zeros.clone(), second: zeros.clone(), weights: zeros, own: 0.0 };
        cluster.iter().for_each(|&video| envelope.add(&costs.rows[video]));
        envelope
    }

    pub(crate) fn add(&mut self, row: &Row) {
        for ((top, second), &size) in self.top.iter_mut().zip(&mut self.second).zip(&row.sizes) {
            *second = second.max(top.min(size));
            *top = top.max(size);
        }
        self.weights.iter_mut().zip(&row.weights).for_each(|(sum, weight)| *sum += weight);
        self.own += row.own;
    }

    pub(crate) fn cost(&self) -> f64 {
        self.top.iter().zip(&self.weights).map(|(top, weight)| top * weight).sum::<f64>() - self.own
    }

    /// The cost if a member left and another video joined. Either may be [`Row::empty`].
    pub(crate) fn cost_after(&self, leaves: &Row, joins: &Row) -> f64 {
        let at = |k: usize| {
            let rest = if leaves.sizes[k] < self.top[k] { self.top[k] } else { self.second[k] };
            rest.max(joins.sizes[k]) * (self.weights[k] - leaves.weights[k] + joins.weights[k])
        };
        (0..self.top.len()).map(at).sum::<f64>() - (self.own - leaves.own + joins.own)
    }
}

impl Row {
    /// An empty video, which changes no cost.
    pub(crate) fn empty(positions: usize) -> Self {
        let zeros = vec![0.0; positions];
        Self { sizes: zeros.clone(), weights: zeros, own: 0.0, length: 0, largest: 0, bytes: 0 }
    }
}

/// Puts clusters in one order, so that equal clusterings give equal sums.
pub(crate) fn sorted(mut clusters: Vec<Cluster>) -> Vec<Cluster> {
    clusters.iter_mut().for_each(|cluster| cluster.sort_unstable());
    clusters.sort_unstable();
    clusters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_position_has_its_own_ceiling() {
        // 128 grows to 256; 64 to 128; and the short video, of mean size 160, gains 80.
        let costs = Costs::new(&Corpus::of(&[&[128, 128, 80][..], &[256, 64]]));
        assert!((costs.of(&[0, 1]) - 2.5).abs() < 1e-12);
    }

    #[test]
    fn envelopes_agree_with_the_definition() {
        for seed in 0..200 {
            let costs = Costs::new(&Corpus::random(seed, 4));
            let (envelope, empty) = (Envelope::new(&costs, &[0, 1, 2]), Row::empty(costs.positions));
            for (quick, cluster) in [
                (envelope.cost(), &[0, 1, 2][..]),
                (envelope.cost_after(&costs.rows[0], &costs.rows[3]), &[1, 2, 3]),
                (envelope.cost_after(&costs.rows[0], &empty), &[1, 2]),
                (envelope.cost_after(&empty, &costs.rows[3]), &[0, 1, 2, 3]),
            ] {
                assert!((quick - costs.of(cluster)).abs() < 1e-9, "seed {seed}, {cluster:?}");
            }
        }
    }
}
