//! HLS playlists (RFC 8216).

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3u8_rs::{AlternativeMediaType, MediaPlaylist, Playlist};
use pacer_config::text::is_blank;

use super::folder::{RANGES, Site, Stream, resolve};
use crate::corpus::{File, Kind, Track};

pub(super) fn read(site: &Site<'_>, manifest: &File) -> Result<Stream> {
    let mut stream = Stream::default();
    let master = match parse(site, manifest)? {
        Playlist::MasterPlaylist(master) => master,
        Playlist::MediaPlaylist(media) => {
            let segments = segments(site, manifest, &media, &mut stream.extras)?;
            stream.tracks.push(Track::new(Kind::Video, 0, segments));
            return Ok(stream);
        }
    };
    let variants = master.variants.iter().filter(|variant| !variant.is_i_frame);
    let alternatives = master.alternatives.iter().filter_map(|media| {
        let kind = match media.media_type {
            AlternativeMediaType::Video => Kind::Video,
            AlternativeMediaType::Audio => Kind::Audio,
            _ => Kind::Text,
        };
        Some((kind, 0, media.uri.as_ref()?))
    });
    let mut seen = BTreeSet::new();
    for (kind, bitrate, uri) in alternatives.chain(variants.map(|v| (Kind::Video, v.bandwidth, &v.uri))) {
        let file = site.file(&resolve(&manifest.path, uri))?;
        if !seen.insert(file.path.clone()) {
            continue;
        }
        let mut read = || match parse(site, &file)? {
            Playlist::MediaPlaylist(media) => segments(site, &file, &media, &mut stream.extras),
            Playlist::MasterPlaylist(_) => bail!("expected segments, and found more playlists"),
        };
        let segments = read().with_context(|| file.path.clone())?;
        stream.tracks.push(Track::new(kind, bitrate, segments));
        stream.extras.push(file);
    }
    Ok(stream)
}

fn parse(site: &Site<'_>, file: &File) -> Result<Playlist> {
    let playlist =
        m3u8_rs::parse_playlist_res(format!("{}\n", site.text(file)?.trim_matches(is_blank)).as_bytes()).ok();
    playlist.ok_or_else(|| anyhow!("this is no HLS playlist; one starts with #EXTM3U"))
}

fn segments(
    site: &Site<'_>,
    file: &File,
    media: &MediaPlaylist,
    extras: &mut Vec<File>,
) -> Result<Vec<File>> {
    let mut segments = Vec::new();
    for segment in &media.segments {
        ensure!(segment.byte_range.is_none(), RANGES);
        if let Some(map) = &segment.map {
            extras.push(site.file(&resolve(&file.path, &map.uri))?);
        }
        segments.push(site.file(&resolve(&file.path, &segment.uri))?);
    }
    Ok(segments)
}
