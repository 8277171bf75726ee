//! From clusters to classes, and to the map that names one for each path.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use pacer_abi::{Class, MAX_CLASSES};
use pacer_profiler::{Map, Wire, class_name, warn_if_alone};

use crate::corpus::{Cluster, Corpus, File};

pub(crate) struct Plan {
    /// The first is `default`, which can carry any of the files.
    pub classes: Vec<Class>,
    pub map: Map,
    /// For each video, the cells of each segment's class.
    pub cells: Vec<Vec<u32>>,
}

impl Plan {
    pub(crate) fn new(corpus: &Corpus, clusters: &[Cluster], wire: &Wire) -> Result<Self> {
        let mut cells = vec![Vec::new(); corpus.videos.len()];
        for cluster in clusters {
            let ceilings = corpus.ceilings(cluster);
            for &video in cluster {
                cells[video] = corpus.placed(video).map(|(at, _)| wire.cells(ceilings[at])).collect();
            }
        }
        let mut groups = groups(corpus, wire);
        groups.retain(|files| !files.is_empty());
        let need = |files: &Vec<&File>| files.iter().map(|file| wire.cells(file.bytes)).fold(1, u32::max);
        let counts = cells.iter().flatten().copied().chain(groups.iter().map(need)).collect();
        let counts = limit_counts(&counts, MAX_CLASSES - 1);
        let round = |cells: u32| counts[counts.partition_point(|&count| count < cells)];
        cells.iter_mut().flatten().for_each(|cells| *cells = round(*cells));

        let mut map = Map::default();
        for (video, cells) in corpus.videos.iter().zip(&cells) {
            video.segments().zip(cells).for_each(|(file, &cells)| map.insert(&file.path, class_name(cells)));
        }
        for files in &groups {
            let class = class_name(round(need(files)));
            files.iter().for_each(|file| map.insert(&file.path, class));
        }
        Ok(Self { classes: wire.classes(&counts)?, map, cells })
    }

    /// What became of the files that no manifest lists.
    pub(crate) fn notes(corpus: &Corpus, wire: &Wire) -> impl Iterator<Item = String> {
        let (mapped, too_large) = corpus.unlisted.iter().partition(|file| fits(file, wire));
        [
            (mapped, "files in no manifest, with a class for each type"),
            (too_large, "files too large for any class"),
        ]
        .into_iter()
        .filter_map(|(files, what): (Vec<&File>, _)| {
            let largest = files.iter().max_by_key(|file| file.bytes)?;
            Some(format!("{what}: {}, of which the largest is {:?}", files.len(), largest.path))
        })
    }

    /// A warning about classes that hold nothing but one video's segments, or one other file.
    pub(crate) fn warn_if_alone(&self, corpus: &Corpus) -> Option<String> {
        let mut videos = HashMap::new();
        for (index, video) in corpus.videos.iter().enumerate() {
            videos.extend(video.segments().map(|file| (file.path.as_bytes(), index)));
        }
        warn_if_alone(&self.map, |path| videos.get(path).ok_or(path))
    }
}

/// The files other than segments, in groups that share a class. The size of a manifest or a poster could name
/// its video, so all manifests are one group, and so are all unlisted files of one type.
fn groups<'a>(corpus: &'a Corpus, wire: &Wire) -> Vec<Vec<&'a File>> {
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for file in corpus.unlisted.iter().filter(|file| fits(file, wire)) {
        let extension = Path::new(&file.path).extension().map(|extension| extension.to_ascii_lowercase());
        by_type.entry(extension).or_default().push(file);
    }
    by_type.into_values().chain([corpus.extras.iter().collect()]).collect()
}

fn fits(file: &File, wire: &Wire) -> bool {
    wire.classes(&[wire.cells(file.bytes)]).is_ok()
}

/// At most `most` of the counts, rising, so that rounding up to one of them grows a count by the least factor.
fn limit_counts(counts: &BTreeSet<u32>, most: usize) -> Vec<u32> {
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
    use pacer_abi::Schedule;

    use super::*;

    const WIRE: Wire = Wire { delay: 5000, spacing: 1000, header_bytes: 160, cell_size: 1232 };

    #[test]
    fn a_cluster_shares_classes_with_room_for_headers() {
        let corpus = Corpus::of(&[[1000, 1001, 0], [10, 10, 0]]);
        let plan = Plan::new(&corpus, &[vec![0, 1]], &WIRE).unwrap();
        assert_eq!(plan.cells, [[1, 2, 1]; 2]);
        assert_eq!(plan.map.get(b"/1/1"), Some(class_name(2)));
        let exchange = |class: &Class| match class.schedule {
            Schedule::Exchange(exchange) => exchange,
            Schedule::Steady(_) => unreachable!(),
        };
        let classes: Vec<_> = plan.classes.iter().map(exchange).collect();
        assert_eq!(classes.iter().map(|class| class.cells).collect::<Vec<_>>(), [2, 1, 2]);
        assert!(classes[1..].iter().all(|class| classes[0].may_name(class)));
    }

    #[test]
    fn too_many_classes_are_merged_upwards() {
        let corpus = Corpus::of(&[(1..=9000).map(|cells| cells * 1160 - 160).collect::<Vec<u64>>()]);
        let plan = Plan::new(&corpus, &[vec![0]], &WIRE).unwrap();
        assert!((4000..=MAX_CLASSES).contains(&plan.classes.len()));
        assert_eq!(plan.map.classes().len(), plan.classes.len() - 1);
        assert!(
            plan.cells[0].iter().zip(1..).all(|(cells, need)| (need..=need + need / 1000).contains(cells))
        );
    }
}
