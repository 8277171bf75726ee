//! Formats that are not read. Each is named, with a way to convert it, before a reader can take it for its own.

use anyhow::{Result, bail};

use super::number::{self, quoted};

/// The fix for any listing of files.
pub(super) const LIST_FILES: &str =
    "give the site's folder itself, or run `find . -type f -printf '%s %p\\n'` in it";
/// The fix for any log.
pub(super) const CONVERT_LOG: &str = "have the server write the combined format, or make a CSV with the columns \
                                      `path` and `bytes` from its GETs with status 200";

/// How many lines show the format.
const SAMPLE: usize = 20;

/// Fails if a file starts like a known kind of binary file.
pub(super) fn refuse_binary(start: &[u8]) -> Result<()> {
    let (looks_like, fix) = match start {
        [0x1f, 0x8b, ..] => ("compressed", "use `zcat FILE | pacer cluster -`"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("compressed", "use `zstdcat FILE | pacer cluster -`"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("compressed", "use `xzcat FILE | pacer cluster -`"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => ("compressed", "use `bzcat FILE | pacer cluster -`"),
        [b'P', b'K', 3, 4, ..] => ("a spreadsheet or a zip archive", "save it as CSV, or unpack it"),
        _ if start.contains(&0) => ("not text", "save it as CSV in UTF-8"),
        _ => return Ok(()),
    };
    bail!("it is {looks_like}; {fix}")
}

/// Fails if the first lines of a text are in a known format that has no reader.
pub(super) fn refuse(head: &str) -> Result<()> {
    let lines = head.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty());
    for (index, (line, number)) in lines.take(SAMPLE).enumerate() {
        let words: Vec<_> = line.split_whitespace().collect();
        let whole_file = if index == 0 { by_first_line(line, &words) } else { None };
        if let Some((looks_like, fix)) = whole_file.or_else(|| by_any_line(&words)) {
            bail!("line {number}, {}, looks like {looks_like}, which is not read; {fix}", quoted(line));
        }
    }
    Ok(())
}

type Diagnosis = (&'static str, &'static str);

fn by_first_line(line: &str, words: &[&str]) -> Option<Diagnosis> {
    let is_json = line.strip_prefix(['{', '[']).is_some_and(|rest| {
        let rest = rest.trim_start();
        rest.is_empty() || rest.starts_with(['{', '"'])
    });
    Some(match words {
        _ if is_json => (
            "a JSON document other than HAR",
            "make a CSV of it, as with `jq -r '.[] | [.path, .bytes] | @csv'`",
        ),
        _ if line.starts_with("<?xml") || line.to_ascii_lowercase().starts_with("<!doctype") => {
            ("XML or HTML", "give the site's folder, which holds its pages and manifests, or its access log")
        }
        ["#EXTM3U", ..] => ("an HLS playlist", "give the site's folder, which holds its segments too"),
        ["total", blocks] if is_count(blocks) || is_rounded(blocks) => {
            ("the output of `ls -l` or `ls -s`", LIST_FILES)
        }
        _ => return None,
    })
}

fn by_any_line(words: &[&str]) -> Option<Diagnosis> {
    Some(match words {
        [inode, blocks, mode, _, _, ..] if is_count(inode) && is_count(blocks) && is_mode(mode) => {
            ("the output of `find -ls`", LIST_FILES)
        }
        [mode, _, _, ..] | [_, mode, _, _, ..] if is_mode(mode) => {
            ("a long listing, as from `ls -l`, `tar -tv` or `rsync`", LIST_FILES)
        }
        [size, _, ..] if is_rounded(size) => ("the output of `du -h`, whose sizes are rounded", LIST_FILES),
        [_, _, balancer, ..] if balancer.starts_with("app/") && words.len() > 12 => {
            ("the log of an AWS load balancer", CONVERT_LOG)
        }
        [_, _, _, result, _, _, ..] if result.starts_with("TCP_") && result.contains('/') => {
            ("Squid's native log", CONVERT_LOG)
        }
        _ if words.iter().any(|word| word.starts_with("haproxy[")) => ("HAProxy's log", CONVERT_LOG),
        _ if words.windows(3).any(is_request_line) && !words[0].contains([',', ';', '|']) => {
            ("an access log in a format of its own", CONVERT_LOG)
        }
        _ => return None,
    })
}

fn is_count(word: &str) -> bool {
    number::plain(word.as_bytes()).is_some()
}

/// Such as `8.0K` or `236M`.
fn is_rounded(word: &str) -> bool {
    word.strip_suffix(['K', 'M', 'G', 'T']).is_some_and(|digits| digits.split(['.', ',']).all(is_count))
}

/// Such as `-rw-r--r--`. A rule of dashes under a header is none.
fn is_mode(word: &str) -> bool {
    let mode = word.trim_end_matches(['.', '+', '@']).as_bytes();
    matches!(mode, [b'-' | b'd' | b'l', b'r', rest @ ..]
        if rest.len() == 8 && rest.iter().all(|byte| b"-rwxsStT".contains(byte)))
}

fn is_request_line(words: &[&str]) -> bool {
    words[0].ends_with("GET") && words[2].starts_with("HTTP/")
}
