//! Finds videos in one cluster that may be the same title under names that do not show it.

use crate::corpus::{Cluster, Corpus, Track, Video};

/// Fewer sizes than this rise and fall together by chance.
const FEWEST_SEGMENTS: usize = 3;
/// Encodings of one title spend their bytes on the same scenes. A short title must show that more clearly.
const LEAST_CORRELATION: f64 = 0.9;
const SHORT: usize = 8;
const LEAST_CORRELATION_IF_SHORT: f64 = 0.999;

/// A warning about the first cluster that has `min_size` videos only if twins are counted apart.
pub(crate) fn warning(corpus: &Corpus, clusters: &[Cluster], min_size: usize) -> Option<String> {
    clusters.iter().find_map(|cluster| {
        let (mut titles, mut example) = (Vec::<(&Video, Vec<f64>)>::new(), None);
        for video in cluster.iter().map(|&video| &corpus.videos[video]) {
            let shape = shape(video.tracks.iter().max_by_key(|track| track.bytes())?);
            match titles.iter().find(|(_, other)| are_alike(&shape, other)) {
                Some((twin, _)) => example = Some((&twin.name, &video.name)),
                None => titles.push((video, shape)),
            }
        }
        let (first, second) = example.filter(|_| titles.len() < min_size)?;
        Some(format!(
            "{first:?} and {second:?} share a cluster, and their sizes rise and fall together. If they are one \
             video they hide nothing: list both in one master playlist, or name them as in `title/720p.m3u8`"
        ))
    })
}

/// A track's sizes less their mean, scaled to length 1. All are NaN if the sizes are equal.
fn shape(track: &Track) -> Vec<f64> {
    // The last segment is short in any two videos of one length, which would pass for likeness.
    let files = &track.segments[..track.segments.len() - usize::from(track.segments.len() > SHORT)];
    let mean = files.iter().map(|file| file.bytes as f64).sum::<f64>() / files.len() as f64;
    let centred = || files.iter().map(|file| file.bytes as f64 - mean);
    let length = centred().map(|size| size * size).sum::<f64>().sqrt();
    centred().map(|size| size / length).collect()
}

fn are_alike(a: &[f64], b: &[f64]) -> bool {
    let least = if a.len() < SHORT { LEAST_CORRELATION_IF_SHORT } else { LEAST_CORRELATION };
    a.len() == b.len()
        && a.len() >= FEWEST_SEGMENTS
        && a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() >= least
}
