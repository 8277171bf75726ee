//! A folder of streams, taken as the root of a site. Only local files are read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pacer_config::text;
use pacer_profiler::WebRoot;
use percent_encoding::percent_decode_str;

use super::{dash, hls};
use crate::corpus::{Corpus, File, MAX_BYTES, Track, Video};

const MANIFESTS: &[&str] = &["mpd", "m3u8"];
const MEDIA: &[&str] = &["m4s", "m4v", "m4a", "mp4", "ts", "aac", "webm", "cmfv", "cmfa", "vtt"];
pub(super) const RANGES: &str =
    "its segments are byte ranges, and a map tells only paths apart; package it with a file for each segment";

/// What one manifest lists.
#[derive(Default)]
pub(super) struct Stream {
    pub tracks: Vec<Track>,
    /// Initialisation segments, and further playlists.
    pub extras: Vec<File>,
}

/// The size of each file, by its path on the site.
pub(super) struct Site<'a> {
    root: &'a Path,
    sizes: BTreeMap<String, u64>,
}

impl<'a> Site<'a> {
    fn new(root: &'a Path) -> Result<Self> {
        Ok(Self { root, sizes: WebRoot::read(root)?.files.into_iter().collect() })
    }

    pub(super) fn file(&self, path: &str) -> Result<File> {
        let Some(&bytes) = self.sizes.get(path) else {
            text::check_decoded(path)?;
            bail!("it lists {path:?}, which is not in the folder; add it, or name the site's root folder");
        };
        ensure!(bytes <= MAX_BYTES, "{path:?} is above the limit of 64 GiB for a segment");
        Ok(File { path: path.into(), bytes })
    }

    pub(super) fn text(&self, file: &File) -> Result<String> {
        read_text(&self.root.join(file.path.trim_start_matches('/')))
    }

    fn with(&self, extensions: &[&str]) -> impl Iterator<Item = &String> {
        self.sizes.keys().filter(|path| has_extension(path, extensions))
    }
}

/// Reads a manifest or a table, in whose titles a stray byte does no harm.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = text::read_file(path, 256, "split it").map_err(|error| anyhow!(error.message))?;
    Ok(text::lossy(&bytes).into())
}

fn has_extension(path: &str, extensions: &[&str]) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, end)| extensions.iter().any(|known| end.eq_ignore_ascii_case(known)))
}

/// The path that a reference names, seen from `base`. A host and a query are dropped.
pub(super) fn resolve(base: &str, reference: &str) -> String {
    let reference = reference.trim().split(['?', '#']).next().unwrap_or_default();
    let host = ["https://", "http://", "//"].iter().find_map(|scheme| reference.strip_prefix(scheme));
    let reference = host.map_or(reference, |rest| rest.find('/').map_or("/", |slash| &rest[slash..]));
    let reference = percent_decode_str(reference).decode_utf8_lossy();
    let mut parts: Vec<&str> =
        if reference.starts_with('/') { Vec::new() } else { base.split('/').collect() };
    parts.pop();
    for part in reference.split('/') {
        match part {
            "." => {}
            ".." => drop(parts.pop_if(|part| !part.is_empty())),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

pub(super) fn recognises(root: &Path) -> bool {
    Site::new(root).is_ok_and(|site| {
        let manifests = site.with(MANIFESTS).count();
        manifests > 0 && 2 * (manifests + site.with(MEDIA).count()) > site.sizes.len()
    })
}

pub(super) fn read(root: &Path) -> Result<Corpus> {
    let site = Site::new(root)?;
    let mut streams = Vec::new();
    for path in site.with(MANIFESTS) {
        let manifest = site.file(path)?;
        let read = if has_extension(path, &["mpd"]) { dash::read } else { hls::read };
        let stream = read(&site, &manifest).with_context(|| path[1..].to_owned())?;
        let empty = stream.tracks.is_empty() || stream.tracks.iter().any(|track| track.segments.is_empty());
        ensure!(!empty, "{} has a track without segments; package it again, or remove it", &path[1..]);
        streams.push((manifest, stream));
    }
    ensure!(!streams.is_empty(), "found no .mpd or .m3u8 file");

    // The fullest manifest of a video stands for it. Others, such as the playlist of one bitrate, add nothing.
    streams.sort_by_key(|(_, stream)| {
        std::cmp::Reverse(stream.tracks.iter().map(|track| track.segments.len()).sum::<usize>())
    });
    let (mut videos, mut extras, mut taken) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (manifest, stream) in streams {
        let video = Video { name: manifest.path[1..].to_owned(), tracks: stream.tracks };
        extras.extend(stream.extras.into_iter().chain([manifest]));
        if video.segments().all(|file| taken.contains(&file.path)) {
            continue;
        }
        for File { path, .. } in video.segments() {
            ensure!(
                taken.insert(path.clone()),
                "{} lists {path:?}, which has another place too; a path has one class, so copy the file",
                video.name
            );
        }
        videos.push(video);
    }
    extras.retain(|file| !taken.contains(&file.path));
    Corpus::new(videos, extras)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_within_the_site() {
        for (reference, path) in [
            ("./b%20c.ts?token=1", "/v/a/b c.ts"),
            ("../b/", "/v/b/"),
            ("../../../../b.ts", "/b.ts"),
            ("/b.ts", "/b.ts"),
            ("https://cdn.example/x/b.ts", "/x/b.ts"),
        ] {
            assert_eq!(resolve("/v/a/index.m3u8", reference), path);
        }
    }
}
