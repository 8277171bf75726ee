//! A table with a row for each segment.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use pacer_config::{text, units};
use pacer_profiler::read::decode_path;
use pacer_profiler::read::table::{self, DELIMITERS, Row, column_name, is_total};

use crate::corpus::{File, Kind, MAX_BYTES, Track, Video};

/// How many lines of title may come before the header.
const MAX_TITLE: usize = 30;
const VIDEO: &[&str] = &["video", "videoid", "videoname"];
const SEGMENT: &[&str] = &["segment", "segmentnumber", "segmentindex", "chunk"];
const BYTES: &[&str] = &["bytes", "size", "sizebytes"];
const BITRATE: &[&str] = &["kbps", "bitrate", "bitratekbps", "bandwidth"];
const PATH: &[&str] = &["path"];

pub(super) fn recognises(text: &str) -> bool {
    Header::find(text).is_some()
}

/// The videos, and the place of the first path that could not be decoded.
pub(super) fn read(text: &str) -> Result<(Vec<Video>, Option<String>)> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    let header = Header::find(text).context("found no header; start with `video,kbps,segment,bytes`")?;
    let columns = Columns::new(&header.names).with_context(|| format!("line {}", header.line))?;
    let mut rows = Rows::default();
    for row in table::rows(&text.as_bytes()[header.end..], header.delimiter) {
        let Row { line, cells } = row?;
        let line = header.line + line;
        if names(&cells) != header.names {
            rows.add(&columns, line, &cells).with_context(|| format!("line {line}"))?;
        }
    }
    let videos = rows.videos.into_iter().map(|(name, tracks)| video(name, tracks));
    Ok((videos.collect::<Result<_>>()?, rows.undecodable))
}

struct Header {
    names: Vec<String>,
    delimiter: u8,
    line: u64,
    /// Where the rows start.
    end: usize,
}

impl Header {
    fn find(text: &str) -> Option<Self> {
        let mut end = 0;
        for (content, line) in text.split_inclusive('\n').take(MAX_TITLE + 1).zip(1..) {
            end += content.len();
            for delimiter in DELIMITERS {
                let names = names(&table::cells(content, delimiter));
                let has = |known: &[&str]| names.iter().any(|name| known.contains(&name.as_str()));
                if has(VIDEO) && has(SEGMENT) {
                    return Some(Self { names, delimiter, line, end });
                }
            }
        }
        None
    }
}

fn names(cells: &[String]) -> Vec<String> {
    cells.iter().map(|cell| column_name(cell)).collect()
}

struct Columns {
    video: usize,
    segment: usize,
    bytes: usize,
    bitrate: Option<usize>,
    path: Option<usize>,
    width: usize,
}

impl Columns {
    fn new(names: &[String]) -> Result<Self> {
        let find = |known: &[&str]| {
            let mut found = (0..names.len()).filter(|&column| known.contains(&names[column].as_str()));
            let first = found.next();
            ensure!(found.next().is_none(), "two columns could be `{}`; remove or rename one", known[0]);
            Ok(first)
        };
        let need =
            |known: &[&str]| find(known)?.with_context(|| format!("add a column named `{}`", known[0]));
        Ok(Self {
            video: need(VIDEO)?,
            segment: need(SEGMENT)?,
            bytes: need(BYTES)?,
            bitrate: find(BITRATE)?,
            path: find(PATH)?,
            width: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
        })
    }
}

/// Segments by bitrate and number.
type Tracks = BTreeMap<u64, BTreeMap<u64, File>>;

#[derive(Default)]
struct Rows {
    videos: BTreeMap<String, Tracks>,
    paths: HashSet<String>,
    undecodable: Option<String>,
}

impl Rows {
    fn add(&mut self, columns: &Columns, line: u64, cells: &[String]) -> Result<()> {
        ensure!(
            cells.len() <= columns.width,
            "the row has more fields than the header; quote any value that holds the separator"
        );
        let field = |column: usize, what: &str| {
            let value = cells.get(column).filter(|value| !value.is_empty());
            value.with_context(|| format!("`{what}` is missing; fill it in, or remove the row"))
        };
        let number = |column, what: &str| {
            let value = field(column, what)?;
            whole(value)
                .with_context(|| format!("`{what}` is {value:?}; write a whole number, in digits only"))
        };
        let name = field(columns.video, "video")?;
        let bitrate = columns.bitrate.map(|column| number(column, "kbps")).transpose()?;
        let (segment, bytes) = (number(columns.segment, "segment")?, number(columns.bytes, "bytes")?);
        ensure!(bytes <= MAX_BYTES, "{bytes} bytes is above the limit of 64 GiB for a segment");
        let (path, decoded) = match (columns.path, bitrate) {
            (Some(column), _) => {
                let path = field(column, "path")?;
                ensure!(!path.contains("://"), "`path` is {path:?}; leave out the scheme and the host");
                let decoded = decode_path(path);
                let path = decoded.as_deref().unwrap_or(path);
                (format!("/{}", path.trim_start_matches("./").trim_start_matches('/')), decoded.map(drop))
            }
            (None, Some(bitrate)) => (format!("/{name}/{bitrate}/{segment}"), text::check_decoded(name)),
            (None, None) => (format!("/{name}/{segment}"), text::check_decoded(name)),
        };
        if let Err(error) = decoded {
            self.undecodable.get_or_insert_with(|| format!("line {line}: {error}"));
        }
        let track = self.videos.entry(name.into()).or_default().entry(bitrate.unwrap_or(0)).or_default();
        ensure!(
            track.insert(segment, File { path: path.clone(), bytes }).is_none(),
            "segment {segment} of video {name:?} is listed twice; keep one row, or tell them apart by `kbps`"
        );
        ensure!(self.paths.insert(path.clone()), "two segments have the path {path:?}; give each its own");
        Ok(())
    }
}

fn video(name: String, tracks: Tracks) -> Result<Video> {
    let one_row = tracks.values().map(BTreeMap::len).sum::<usize>() == 1;
    ensure!(
        !(one_row && (is_total(&name) || name.trim_end_matches(':').eq_ignore_ascii_case("totals"))),
        "the row of {name:?} looks like a total; remove it, or rename the video"
    );
    let track = |(bitrate, segments): (u64, BTreeMap<u64, File>)| {
        if let Some((last, _)) = segments.keys().zip(segments.keys().skip(1)).find(|&(a, b)| b - a > 1) {
            bail!("video {name:?} lacks segment {} at bitrate {bitrate}; add its row", last + 1);
        }
        Ok(Track::new(Kind::Video, bitrate, segments.into_values().collect()))
    };
    let tracks = tracks.into_iter().map(track).collect::<Result<_>>()?;
    Ok(Video { name, tracks })
}

/// A whole number with no unit. `1.2E+05` is refused: the spreadsheet that wrote it may have rounded it down.
fn whole(text: &str) -> Option<u64> {
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        mantissa.split_once(['.', ','])?.1.get(..exponent.parse().ok()?)?;
    }
    units::size(text, &[("", 1)]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: impl AsRef<[u8]>) -> (Vec<Video>, Option<String>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(&crate::read::folder::read_text(file.path()).unwrap()).unwrap()
    }

    #[test]
    fn a_spreadsheet_reads_like_a_clean_file() {
        let clean = read("video,kbps,segment,bytes\na,500,1,1200\na,500,2,0\n").unwrap();
        assert_eq!(clean.0[0].tracks[0].segments[0], File { path: "/a/500/1".into(), bytes: 1200 });
        let saved = "\u{feff}Sizes\r\n\r\nSegment;Size (bytes);VIDEO;Kbps;\r\n2;0,0; a ;5,00E+02;\r\n;;;;\r\n1;1 200;\"a\";500;";
        assert_eq!(read_bytes(saved), clean);
        assert_eq!(read_bytes(saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
    }

    #[test]
    fn a_bad_row_is_named() {
        for (rows, complaint) in [
            ("a,1,5\n\na,2,-5", "line 4: `bytes` is \"-5\""),
            ("a,1,1.200", "whole number"),
            ("a,1,1.2E+05", "whole number"),
            ("a,1,5\nTotal,1,5", "looks like a total"),
            ("a,1,1,200", "more fields"),
            ("a,1,", "`bytes` is missing"),
            ("a,1,5\na,1,6", "listed twice"),
            ("a,1,5\na,3,6", "lacks segment 2"),
            ("a,1,18446744073709551615", "above the limit"),
        ] {
            let error = format!("{:#}", read(&format!("video,segment,bytes\n{rows}")).unwrap_err());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
