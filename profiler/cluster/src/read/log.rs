//! Access logs in the common and combined formats of nginx and Apache.

use std::collections::HashMap;

use anyhow::Result;
use percent_encoding::percent_decode;

use super::text::{Text, decode};
use super::{Rows, number, without_origin};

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
pub(super) fn read(text: Text, keep_query: bool) -> Result<Rows> {
    let mut objects: HashMap<String, (u64, f64)> = HashMap::new();
    let (mut others, mut unread, mut example) = (0u64, 0u64, None);
    text.each_line(|line| {
        let line = decode(line);
        let Some(entry) = parse(&line) else {
            unread += 1;
            example.get_or_insert_with(|| number::quoted(&line));
            return Ok(());
        };
        let target = entry.request.strip_prefix("GET ").filter(|_| entry.status == 200);
        match target.and_then(|target| path(target, keep_query)) {
            Some(path) => {
                let (size, weight) = objects.entry(path).or_default();
                *size = entry.bytes.max(*size);
                *weight += 1.0;
            }
            None => others += 1,
        }
        Ok(())
    })?;

    let mut rows = Rows::default();
    let mut objects: Vec<_> = objects.into_iter().collect();
    objects.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    (rows.paths, (rows.sizes, rows.weights)) = objects.into_iter().unzip();
    rows.notes.extend(
        (others > 0)
            .then(|| format!("requests left out as not a GET of a UTF-8 path with status 200: {others}")),
    );
    rows.notes
        .extend(example.map(|line| format!("lines left out as not log entries: {unread}, such as {line}")));
    Ok(rows)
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

/// One spelling for each object, so that none counts twice in a crowd.
fn path(target: &str, keep_query: bool) -> Option<String> {
    let target = without_origin(target.rsplit_once(" HTTP/").map_or(target, |(target, _)| target));
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let spelt = match (keep_query && !query.is_empty(), path.ends_with('/')) {
        (true, _) => target.to_owned(),
        (false, true) => format!("{path}index.html"),
        (false, false) => path.to_owned(),
    };
    let unescaped = spelt.replace("\\\\", "%5C").replace("\\\"", "\"").replace("\\x", "%");
    Some(percent_decode(unescaped.as_bytes()).decode_utf8().ok()?.replace('%', "%25"))
}
