//! From clusters to classes, and to the map that names one for each path.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use pacer_abi::{Class, Exchange, MAX_CLASSES, Name, Schedule};
use pacer_profiler::Map;

use crate::Options;
use crate::corpus::{Cluster, Corpus};

pub(crate) struct Plan {
    /// The first is `default`, which can carry any of the files.
    pub classes: Vec<Class>,
    pub map: Map,
    /// For each video, the cells of each segment's class.
    pub cells: Vec<Vec<u32>>,
}

impl Plan {
    pub(crate) fn new(corpus: &Corpus, clusters: &[Cluster], options: &Options) -> Result<Self> {
        let mut cells = vec![Vec::new(); corpus.videos.len()];
        for cluster in clusters {
            let ceilings = corpus.ceilings(cluster);
            for &video in cluster {
                cells[video] = corpus.placed(video).map(|(at, _)| options.cells(ceilings[at])).collect();
            }
        }
        // A manifest's size could name its video, so all of them share a class.
        let extra = corpus.extras.iter().map(|file| options.cells(file.bytes)).max();
        let counts = thin(&cells.iter().flatten().copied().chain(extra).collect(), MAX_CLASSES - 1);
        let round = |cells: u32| counts[counts.partition_point(|&count| count < cells)];
        cells.iter_mut().flatten().for_each(|cells| *cells = round(*cells));

        let mut map = Map::default();
        for (video, cells) in corpus.videos.iter().zip(&cells) {
            video.segments().zip(cells).for_each(|(file, &cells)| map.insert(&file.path, name(cells)));
        }
        if let Some(extra) = extra {
            corpus.extras.iter().for_each(|file| map.insert(&file.path, name(round(extra))));
        }

        let exchange = |cells| Exchange::new(options.delay, options.spacing, cells);
        let largest = counts.last().copied().unwrap_or(1);
        let default = Exchange { indicator_at: Some(options.delay), nameable: true, ..exchange(largest) };
        let classes: Vec<_> = [(Name::new("default").expect("a valid name"), default)]
            .into_iter()
            .chain(counts.iter().map(|&cells| (name(cells), Exchange { nameable: true, ..exchange(cells) })))
            .map(|(name, exchange)| Class { name, schedule: Schedule::Exchange(exchange) })
            .collect();
        classes[0].validate().with_context(|| format!("cannot make a class of {largest} cells"))?;
        Ok(Self { classes, map, cells })
    }
}

fn name(cells: u32) -> Name {
    Name::new(&format!("cells-{cells}")).expect("a valid name")
}

/// At most `most` of the counts, rising, so that rounding up to one of them grows a count by the least factor.
fn thin(counts: &BTreeSet<u32>, most: usize) -> Vec<u32> {
    let within = |factor: f64| {
        let mut kept: Vec<u32> = Vec::new();
        for &count in counts.iter().rev() {
            if kept.last().is_none_or(|&above| f64::from(above) > f64::from(count) * factor) {
                kept.push(count);
            }
        }
        kept.reverse();
        kept
    };
    let (mut low, mut high) = (1.0, f64::from(u32::MAX));
    for _ in 0..64 {
        let middle = f64::midpoint(low, high);
        *(if within(middle).len() <= most { &mut high } else { &mut low }) = middle;
    }
    within(high)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options() -> Options {
        let (classes, map) = (None, None);
        Options { min_size: 2, classes, map, delay: 5000, spacing: 1000, header_bytes: 160, cell_size: 1232 }
    }

    #[test]
    fn a_cluster_shares_classes_with_room_for_headers() {
        let corpus = Corpus::of(&[[1000, 1001, 0], [10, 10, 0]]);
        let plan = Plan::new(&corpus, &[vec![0, 1]], &options()).unwrap();
        assert_eq!(plan.cells, [[1, 2, 1]; 2]);
        assert_eq!(plan.map.get(b"/1/1"), Some(name(2)));
        let exchange = |class: &Class| match class.schedule {
            Schedule::Exchange(exchange) => exchange,
            Schedule::Steady(_) => unreachable!(),
        };
        let classes: Vec<_> = plan.classes.iter().map(exchange).collect();
        assert_eq!(classes.iter().map(|class| class.cells).collect::<Vec<_>>(), [2, 1, 2]);
        assert!(classes.iter().all(|class| classes[0].may_name(class)));
    }

    #[test]
    fn too_many_classes_are_merged_upwards() {
        let corpus = Corpus::of(&[(1..=9000).map(|cells| cells * 1160 - 160).collect::<Vec<u64>>()]);
        let plan = Plan::new(&corpus, &[vec![0]], &options()).unwrap();
        assert!((4000..=MAX_CLASSES).contains(&plan.classes.len()));
        assert_eq!(plan.map.classes().len(), plan.classes.len() - 1);
        assert!(
            plan.cells[0].iter().zip(1..).all(|(cells, need)| (need..=need + need / 1000).contains(cells))
        );
    }
}
