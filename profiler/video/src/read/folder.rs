//! A folder of streams, taken as the root of a site. Only local files are read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pacer_config::text;
use pacer_profiler::WebRoot;
use percent_encoding::percent_decode_str;

use super::{dash, hls, title};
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

    /// What each manifest lists.
    fn streams(&self) -> Result<Vec<(File, Stream)>> {
        let stream = |path: &String| {
            let manifest = self.file(path)?;
            let read = if is_dash(path) { dash::read } else { hls::read };
            let stream = read(self, &manifest).with_context(|| path[1..].to_owned())?;
            let empty =
                stream.tracks.is_empty() || stream.tracks.iter().any(|track| track.segments.is_empty());
            ensure!(!empty, "{} has a track without segments; package it again, or remove it", &path[1..]);
            Ok((manifest, stream))
        };
        self.with(MANIFESTS).map(stream).collect()
    }

    /// The files that are none of these manifests, and in none of them.
    fn unlisted(&self, streams: &[(File, Stream)]) -> Vec<File> {
        let mut unlisted = self.sizes.clone();
        for (manifest, Stream { tracks, extras }) in streams {
            for file in tracks.iter().flat_map(|track| &track.segments).chain(extras).chain([manifest]) {
                unlisted.remove(&file.path);
            }
        }
        unlisted.into_iter().map(|(path, bytes)| File { path, bytes }).collect()
    }
}

/// Reads a manifest or a table, in whose titles a stray byte does no harm.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = text::read_file(path, 256, "split it").map_err(|error| anyhow!(error.message))?;
    Ok(text::lossy(&bytes).into())
}

/// Whether a path is that of a DASH or HLS manifest.
pub fn is_manifest(path: &str) -> bool {
    has_extension(path, MANIFESTS)
}

pub(super) fn is_dash(manifest: &str) -> bool {
    has_extension(manifest, &["mpd"])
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

/// Whether most files are manifests or media, by their extensions or else by being in a manifest.
pub(super) fn recognises(root: &Path) -> bool {
    Site::new(root).is_ok_and(|site| {
        let (manifests, all) = (site.with(MANIFESTS).count(), site.sizes.len());
        let mostly_listed = || site.streams().is_ok_and(|streams| 2 * site.unlisted(&streams).len() < all);
        manifests > 0 && (2 * (manifests + site.with(MEDIA).count()) > all || mostly_listed())
    })
}

pub(super) fn read(root: &Path) -> Result<Corpus> {
    let site = Site::new(root)?;
    let mut streams = site.streams()?;
    ensure!(!streams.is_empty(), "found no .mpd or .m3u8 file");
    let unlisted = site.unlisted(&streams);

    // The fullest manifest of a video stands for it. Others, such as the playlist of one bitrate, may add nothing.
    streams.sort_by_key(|(_, stream)| {
        std::cmp::Reverse(stream.tracks.iter().map(|track| track.segments.len()).sum::<usize>())
    });
    let (mut titles, mut extras, mut taken) = (BTreeMap::<_, Vec<Video>>::new(), Vec::new(), BTreeSet::new());
    for (manifest, stream) in streams {
        let mut part = Video { name: manifest.path[1..].to_owned(), tracks: stream.tracks };
        extras.extend(stream.extras.into_iter().chain([manifest]));
        let is_taken = |track: &Track| track.segments.iter().all(|file| taken.contains(&file.path));
        if part.tracks.iter().all(is_taken) {
            continue;
        }
        let parts = titles.entry(title::of(&part.name)).or_default();
        if !parts.is_empty() {
            part.tracks.retain(|track| !is_taken(track));
        }
        for File { path, .. } in part.segments() {
            ensure!(
                taken.insert(path.clone()),
                "{} lists {path:?}, which has another place too; a path has one class, so copy the file",
                part.name
            );
        }
        parts.push(part);
    }
    extras.retain(|file| !taken.contains(&file.path));

    let joined: Vec<_> = titles.values().filter(|parts| parts.len() > 1).collect();
    if let Some([first, second, ..]) = joined.first().map(|parts| &parts[..]) {
        let (count, first, second) = (joined.len(), &first.name, &second.name);
        eprintln!(
            "note: videos that are packaged more than once: {count}, such as {first:?} with {second:?}"
        );
    }
    let mut corpus = Corpus::new(titles.into_values().map(title::join).collect(), extras)?;
    corpus.unlisted = unlisted;
    Ok(corpus)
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
