//! Which manifests are one video. Its packagings and bitrates must share a cluster, and do not hide each other.

use super::folder::is_dash;
use crate::corpus::Video;

/// Words in a path that say how a video is packaged or encoded, and not which one it is.
const PACKAGING: &[&str] = &[
    "dash",
    "hls",
    "cmaf",
    "mpd",
    "m3u8",
    "mp4",
    "fmp4",
    "ts",
    "webm",
    "avc",
    "h264",
    "hevc",
    "h265",
    "vp9",
    "av1",
    "aac",
    "opus",
    "audio",
    "video",
    "master",
    "main",
    "index",
    "manifest",
    "playlist",
    "chunklist",
    "prog",
    "stream",
    "lo",
    "low",
    "mid",
    "medium",
    "hi",
    "high",
    "sd",
    "hd",
    "fhd",
    "uhd",
];
/// What follows the number of a bitrate or a resolution.
const UNITS: &[&str] = &["k", "kbps", "kbit", "mbps", "p", "p30", "p60"];

/// What the paths of one video's manifests have in common: all but the words for formats, bitrates and resolutions.
pub(super) fn of(manifest: &str) -> Vec<String> {
    let of_part = |part: &str| {
        let words = part.split(['.', '_', '-', ' ']).filter(|word| !word.is_empty() && !is_packaging(word));
        Some(words.collect::<Vec<_>>().join("-")).filter(|rest| !rest.is_empty())
    };
    manifest.split('/').filter_map(of_part).collect()
}

fn is_packaging(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let is_number = |digits: &str| digits.parse::<u32>().is_ok();
    PACKAGING.contains(&word.as_str())
        || UNITS.iter().any(|unit| word.strip_suffix(unit).is_some_and(is_number))
        // `1280x720`, but not the episode `1x02`.
        || word.split_once('x').is_some_and(|sides| [sides.0, sides.1].iter().all(|s| s.len() > 2 && is_number(s)))
}

/// One video with the tracks of all `parts`, under the name of the first.
pub(super) fn join(mut parts: Vec<Video>) -> Video {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let (name, has_dash) = (parts[0].name.clone(), parts.iter().any(|part| is_dash(&part.name)));
    let mut tracks = Vec::new();
    for mut part in parts {
        let packaging = u8::from(has_dash && !is_dash(&part.name));
        part.tracks.iter_mut().for_each(|track| track.packaging = packaging);
        tracks.append(&mut part.tracks);
    }
    // Without a master, playlists state no bitrate, so their sizes must rank them.
    tracks.sort_by_cached_key(|track| track.bytes());
    Video { name, tracks }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_and_bitrates_are_no_part_of_a_title() {
        for manifest in [
            "cats/dash/manifest.mpd",
            "HLS/cats/master.m3u8",
            "cats/1280x720/prog_index.m3u8",
            "cats/600k.m3u8",
            "cats_720p.m3u8",
            "cats-hevc.mpd",
        ] {
            assert_eq!(of(manifest), ["cats"], "{manifest}");
        }
        for [a, b] in [["cats", "tax"], ["video_1", "video_2"], ["show/1x01", "show/1x02"], ["1/11", "11/1"]]
        {
            assert_ne!(of(&format!("{a}.m3u8")), of(&format!("{b}.m3u8")));
        }
    }
}
