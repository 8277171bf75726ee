//! Access logs in the common and combined formats of nginx and Apache.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use pacer_config::text;

use super::input::Input;
use super::number;
use super::objects::{Objects, decode_path, without_origin};

struct Entry<'a> {
    request: &'a str,
    status: u64,
    bytes: u64,
}

pub(super) fn is_entry(line: &str) -> bool {
    parse(line).is_some()
}

/// An object is a path that answered a GET with 200. It has the largest size that was logged, since a
/// transfer may be cut short, and a weight of one for each such answer.
///
/// Any client can put a path that is not UTF-8 into a log, so such a request is left out with a note.
pub(super) fn read(input: Input, file: &Path, keep_query: bool) -> Result<Objects> {
    let mut by_path: HashMap<String, (u64, f64)> = HashMap::new();
    let (mut others, mut unread, mut example, mut undecodable) = (0u64, 0u64, None, None);
    input.each_line(|line_number, line| {
        let line = &text::lossy(line);
        let Some(entry) = parse(line) else {
            unread += 1;
            example.get_or_insert_with(|| number::quoted(line));
            return Ok(());
        };
        let target = entry.request.strip_prefix("GET ").filter(|_| entry.status == 200);
        match target.map(|target| path(target, keep_query)) {
            Some(Ok(path)) => {
                let (size, weight) = by_path.entry(path).or_default();
                *size = entry.bytes.max(*size);
                *weight += 1.0;
            }
            Some(Err(error)) => {
                others += 1;
                undecodable.get_or_insert_with(|| format!("{}: line {line_number}: {error}", file.display()));
            }
            None => others += 1,
        }
        Ok(())
    })?;

    let mut sorted: Vec<_> = by_path.into_iter().collect();
    sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let (paths, (sizes, weights)) = sorted.into_iter().unzip();
    let others = (others > 0)
        .then(|| format!("requests left out as not a GET of a UTF-8 path with status 200: {others}"));
    let unread = example.map(|line| format!("lines left out as not log entries: {unread}, such as {line}"));
    let notes = [others, undecodable, unread].into_iter().flatten().collect();
    Ok(Objects { sizes, weights, paths, notes, undecodable: None })
}

/// `... [time] "request" status bytes ...`. Apache writes a quote in the request as `\"`.
fn parse(line: &str) -> Option<Entry<'_>> {
    let (_, rest) = line.split_once('[')?.1.split_once(']')?.1.split_once('"')?;
    let mut escaped = false;
    let (request, rest) = rest.split_once(|c| {
        let ends = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        ends
    })?;
    let mut fields = rest.split_whitespace();
    let status = number::plain(fields.next().filter(|status| status.len() == 3)?.as_bytes())?;
    let bytes = match fields.next()? {
        "-" => 0,
        bytes => number::plain(bytes.as_bytes())?,
    };
    Some(Entry { request, status, bytes })
}

/// One spelling for each object, so that none counts twice in a cluster.
fn path(target: &str, keep_query: bool) -> Result<String> {
    let target = without_origin(target.rsplit_once(" HTTP/").map_or(target, |(target, _)| target));
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let spelling = match (keep_query && !query.is_empty(), path.ends_with('/')) {
        (true, _) => target.to_owned(),
        (false, true) => format!("{path}index.html"),
        (false, false) => path.to_owned(),
    };
    let unescaped = spelling.replace("\\\\", "%5C").replace("\\\"", "\"").replace("\\x", "%");
    Ok(decode_path(&unescaped)?.replace('%', "%25"))
}
