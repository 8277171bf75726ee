//! A table with a row for each segment.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use crate::corpus::{File, Kind, MOST_BYTES, Track, Video};

/// How many lines of title may come before the header.
const MOST_TITLE: usize = 30;
const VIDEO: &[&str] = &["video", "videoid", "videoname"];
const SEGMENT: &[&str] = &["segment", "segmentnumber", "segmentindex", "chunk"];
const BYTES: &[&str] = &["bytes", "size", "sizebytes"];
const BITRATE: &[&str] = &["kbps", "bitrate", "bitratekbps", "bandwidth"];
const PATH: &[&str] = &["path"];
const TOTALS: &[&str] = &["total", "totals", "grand total", "sum"];

pub(super) fn recognises(text: &str) -> bool {
    Header::find(text).is_some()
}

pub(super) fn read(text: &str) -> Result<Vec<Video>> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    let header = Header::find(text).context("found no header; start with `video,kbps,segment,bytes`")?;
    let columns = Columns::new(&header.names).with_context(|| format!("line {}", header.line))?;
    let mut rows = Rows::default();
    let body = &text[header.end..];
    for record in records(body, header.delimiter) {
        let record = record?;
        if record.iter().all(str::is_empty) || names(&record) == header.names {
            continue;
        }
        rows.add(&columns, &record).with_context(|| {
            // A record's position is before any empty lines that precede it.
            let (byte, line) = record.position().map_or((0, 1), |at| (at.byte(), at.line()));
            let rest = body.bytes().skip(byte.try_into().unwrap_or(0));
            format!("line {}", header.line + line + rest.take_while(|&b| b == b'\n').count() as u64)
        })?;
    }
    rows.videos.into_iter().map(|(name, tracks)| video(name, tracks)).collect()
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
        for (content, line) in text.split_inclusive('\n').take(MOST_TITLE + 1).zip(1..) {
            end += content.len();
            for delimiter in *b",;\t|" {
                let Some(Ok(record)) = records(content, delimiter).next() else { continue };
                let names = names(&record);
                if [VIDEO, SEGMENT]
                    .iter()
                    .all(|known| names.iter().any(|name| known.contains(&name.as_str())))
                {
                    return Some(Self { names, delimiter, line, end });
                }
            }
        }
        None
    }
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

/// In lower case, with letters and digits only.
fn names(record: &StringRecord) -> Vec<String> {
    record.iter().map(|name| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")).collect()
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
}

impl Rows {
    fn add(&mut self, columns: &Columns, record: &StringRecord) -> Result<()> {
        ensure!(
            record.iter().skip(columns.width).all(str::is_empty),
            "the row has more fields than the header; quote any value that holds the separator"
        );
        let field = |column: usize, what: &str| {
            let value = record.get(column).filter(|value| !value.is_empty());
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
        ensure!(bytes <= MOST_BYTES, "{bytes} bytes is above the limit of 64 GiB for a segment");
        let path = match (columns.path, bitrate) {
            (Some(column), _) => {
                let path = field(column, "path")?;
                ensure!(!path.contains("://"), "`path` is {path:?}; leave out the scheme and the host");
                let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
                format!("/{}", path.trim_start_matches("./").trim_start_matches('/'))
            }
            (None, Some(bitrate)) => format!("/{name}/{bitrate}/{segment}"),
            (None, None) => format!("/{name}/{segment}"),
        };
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
        !(one_row && TOTALS.contains(&name.to_lowercase().trim_end_matches(':'))),
        "the row of {name:?} looks like a total; remove it, or rename the video"
    );
    let track = |(bitrate, segments): (u64, BTreeMap<u64, File>)| {
        if let Some((last, _)) = segments.keys().zip(segments.keys().skip(1)).find(|&(a, b)| b - a > 1) {
            bail!("video {name:?} lacks segment {} at bitrate {bitrate}; add its row", last + 1);
        }
        Ok(Track { kind: Kind::Video, bitrate, segments: segments.into_values().collect() })
    };
    let tracks = tracks.into_iter().map(track).collect::<Result<_>>()?;
    Ok(Video { name, tracks })
}

/// A whole number, perhaps in groups of three or with zero decimals. `1.000` could be either, so it is refused.
fn whole(text: &str) -> Option<u64> {
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        // A spreadsheet that shows fewer digits than the number has may have rounded it down.
        let (units, decimals) = mantissa.split_once(['.', ','])?;
        let (digits, rest) = decimals.split_at_checked(exponent.parse().ok()?)?;
        return rest.bytes().all(|digit| digit == b'0').then(|| [units, digits].concat().parse().ok())?;
    }
    let text = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(text);
    let groups: Vec<&str> = match text.matches('.').count() {
        0 | 1 => text.split([',', ' ', '\'', '\u{2019}', '\u{a0}', '\u{202f}']).collect(),
        _ => text.split('.').collect(),
    };
    let grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    (groups.len() == 1 || grouped).then(|| groups.concat().parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::decode;

    #[test]
    fn a_spreadsheet_reads_like_a_clean_file() {
        let clean = read("video,kbps,segment,bytes\na,500,1,1200\na,500,2,0\n").unwrap();
        assert_eq!(clean[0].tracks[0].segments[0], File { path: "/a/500/1".into(), bytes: 1200 });
        let saved = "\u{feff}Sizes\r\n\r\nSegment;Size (bytes);VIDEO;Kbps;\r\n2;0,0; a ;5,00E+02;\r\n;;;;\r\n1;1 200;\"a\";500;";
        assert_eq!(read(&decode(saved.into())).unwrap(), clean);
        assert_eq!(read(&decode(saved.encode_utf16().flat_map(u16::to_le_bytes).collect())).unwrap(), clean);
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
