//! Videos, lined up so that segments which must look alike share a position.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};

pub(crate) const MAX_VIDEOS: usize = 5_000;
/// The limit on videos times positions.
pub(crate) const MAX_ENTRIES: usize = 10_000_000;
/// Far above any class, and low enough that sums of sizes do not overflow.
pub(crate) const MAX_BYTES: u64 = 1 << 36;

/// One response: a segment or a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct File {
    pub path: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Video,
    Audio,
    Text,
}

/// One encoding of a video, in playing order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Track {
    /// 0, or 1 in the HLS packaging of a video that also has a DASH one with other segments.
    pub packaging: u8,
    pub kind: Kind,
    pub bitrate: u64,
    pub segments: Vec<File>,
}

impl Track {
    pub(crate) fn new(kind: Kind, bitrate: u64, segments: Vec<File>) -> Self {
        Self { packaging: 0, kind, bitrate, segments }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.segments.iter().map(|file| file.bytes).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Video {
    pub name: String,
    pub tracks: Vec<Track>,
}

impl Video {
    pub(crate) fn segments(&self) -> impl Iterator<Item = &File> {
        self.tracks.iter().flat_map(|track| &track.segments)
    }

    /// The segments in its longest track.
    pub(crate) fn length(&self) -> usize {
        self.tracks.iter().map(|track| track.segments.len()).max().unwrap_or(0)
    }

    pub(crate) fn largest(&self) -> u64 {
        self.segments().map(|file| file.bytes).max().unwrap_or(0)
    }
}

/// The videos of one cluster, as indices into the corpus.
pub(crate) type Cluster = Vec<usize>;

#[derive(Debug)]
pub(crate) struct Corpus {
    /// By name, so that the order of the input does not matter.
    pub videos: Vec<Video>,
    /// Manifests and initialisation segments.
    pub extras: Vec<File>,
    /// The files of a site that no manifest lists, such as its player and its posters.
    pub unlisted: Vec<File>,
    /// The positions of each rung of the bitrate ladder.
    pub rungs: Vec<Range<usize>>,
    /// For each video and track, the position of its first segment.
    starts: Vec<Vec<usize>>,
}

impl Corpus {
    pub(crate) fn new(mut videos: Vec<Video>, extras: Vec<File>) -> Result<Self> {
        ensure!(!videos.is_empty(), "there are no segments to cluster");
        ensure!(
            videos.len() <= MAX_VIDEOS,
            "{} videos are above the limit of {MAX_VIDEOS}; cluster them in parts",
            videos.len()
        );
        videos.sort_by(|a, b| a.name.cmp(&b.name));
        for video in &mut videos {
            video.tracks.sort_by_key(|track| (track.packaging, track.kind, track.bitrate));
        }
        let keys = rung_keys(&videos);
        let mut rungs = BTreeMap::<_, Range<usize>>::new();
        for (track, key) in videos.iter().flat_map(|video| &video.tracks).zip(keys.iter().flatten()) {
            let rung = rungs.entry(key).or_default();
            rung.end = rung.end.max(track.segments.len());
        }
        let mut positions = 0;
        for rung in rungs.values_mut() {
            *rung = positions..positions + rung.end;
            positions = rung.end;
        }
        ensure!(
            videos.len().saturating_mul(positions) <= MAX_ENTRIES,
            "{} videos of up to {positions} segments are above the limit of {MAX_ENTRIES} for the two \
             multiplied; cluster long and short videos apart",
            videos.len()
        );
        let starts = keys.iter().map(|keys| keys.iter().map(|key| rungs[key].start).collect()).collect();
        Ok(Self { videos, extras, unlisted: Vec::new(), rungs: rungs.into_values().collect(), starts })
    }

    pub(crate) fn positions(&self) -> usize {
        self.rungs.last().map_or(0, |rung| rung.end)
    }

    /// A video's segments, each with its position.
    pub(crate) fn placed(&self, video: usize) -> impl Iterator<Item = (usize, &File)> {
        let tracks = self.videos[video].tracks.iter().zip(&self.starts[video]);
        tracks.flat_map(|(track, &start)| (start..).zip(&track.segments))
    }

    /// The largest segment at each position.
    pub(crate) fn ceilings(&self, cluster: &[usize]) -> Vec<u64> {
        let mut ceilings = vec![0; self.positions()];
        for (position, file) in cluster.iter().flat_map(|&video| self.placed(video)) {
            ceilings[position] = file.bytes.max(ceilings[position]);
        }
        ceilings
    }
}

/// Tracks match by bitrate if one video has every bitrate, and otherwise by rank from the lowest.
fn rung_keys(videos: &[Video]) -> Vec<Vec<(impl Ord + use<>, usize)>> {
    let exact = |track: &Track| (track.packaging, track.kind, track.bitrate);
    let ladder = |video: &Video| video.tracks.iter().map(exact).collect::<BTreeSet<_>>();
    let all: BTreeSet<_> = videos.iter().flat_map(ladder).collect();
    let shared = videos.iter().any(|video| ladder(video) == all);
    let rung = |track: &Track| (track.packaging, track.kind, if shared { track.bitrate } else { 0 });
    let keys = |video: &Video| {
        let groups = video.tracks.chunk_by(|a, b| rung(a) == rung(b));
        groups.flat_map(|group| group.iter().map(rung).zip(0..)).collect()
    };
    videos.iter().map(keys).collect()
}

#[cfg(test)]
impl Corpus {
    /// Videos of one track each.
    pub(crate) fn of(sizes: &[impl AsRef<[u64]>]) -> Self {
        let video = |(index, sizes): (usize, &[u64])| {
            let file = |(&bytes, number)| File { path: format!("/{index}/{number}"), bytes };
            let segments = sizes.iter().zip(0..).map(file).collect();
            Video { name: format!("{index:04}"), tracks: vec![Track::new(Kind::Video, 0, segments)] }
        };
        Self::new(sizes.iter().map(AsRef::as_ref).enumerate().map(video).collect(), Vec::new()).unwrap()
    }

    /// Videos of mixed lengths, with some empty segments.
    pub(crate) fn random(seed: u64, videos: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut video = |_| (0..random.usize(3..6)).map(|_| random.u64(0..40) * 1000).collect::<Vec<_>>();
        Self::of(&(0..videos).map(&mut video).collect::<Vec<_>>())
    }
}
