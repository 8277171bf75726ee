//! Logs whose lines have `[time] "request" status`: the common and combined formats of nginx and Apache, and
//! those of Envoy and S3. What follows the status differs.

use std::borrow::Cow;

use super::{Request, Tally, request_line};
use crate::read::number;

pub(super) struct Entry<'a> {
    request: Request<'a>,
    /// Whether the size is the first of several numbers, which a format of the server's own may put in any order.
    is_doubtful: bool,
}

pub(super) fn read(number: u64, line: &str, tally: &mut Tally<'_>) {
    let entry = parse(line);
    if entry.as_ref().is_some_and(|entry| entry.is_doubtful) {
        tally.note.get_or_insert_with(|| {
            format!("line {number} has several numbers after its status; the first was taken as the size")
        });
    }
    tally.add_line(number, line, entry.map(|entry| entry.request).ok_or("is no entry of this log"));
}

pub(super) fn parse(line: &str) -> Option<Entry<'_>> {
    let (before_time, rest) = line.split_once('[')?;
    let (after_time, rest) = rest.split_once(']')?.1.split_once('"')?;
    // Apache writes a quote in the request as `\"`.
    let mut escaped = false;
    let (request, rest) = rest.split_once(|c| {
        let ends = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        ends
    })?;
    let (status, rest) = rest.trim_start().split_once(char::is_whitespace)?;
    let status = number::plain(status.as_bytes()).filter(|_| status.len() == 3)?;
    let (method, mut target) = request_line(request);
    let (mut is_get, mut is_doubtful) = (method == "GET", false);

    let mut fields = rest.split_whitespace();
    let bytes = if let Some(s3) = S3::of(before_time, after_time) {
        is_get &= s3.operation.ends_with(".GET.OBJECT");
        target = s3.without_bucket(target);
        // An error code, the bytes sent, and the object's size.
        size(fields.nth(1)?)?.max(size(fields.next()?)?)
    } else if let Some(sent) = envoy_bytes_sent(rest) {
        sent
    } else {
        let first = size(fields.next()?)?;
        is_doubtful = fields.next().is_some_and(is_number);
        first
    };
    Some(Entry {
        request: Request { is_get, target: unescape(target), status, bytes: Some(bytes) },
        is_doubtful,
    })
}

/// A response without a body has `-`.
fn size(field: &str) -> Option<u64> {
    if field == "-" { Some(0) } else { number::plain(field.as_bytes()) }
}

fn is_number(field: &str) -> bool {
    number::plain(field.as_bytes()).is_some()
}

/// Envoy has flags, bytes received, bytes sent, and two times before its next quote. Istio puts two details
/// and a quoted reason after the flags.
fn envoy_bytes_sent(fields: &str) -> Option<u64> {
    let is_flags = |field: &str| field.bytes().all(|byte| byte.is_ascii_uppercase() || b"-,".contains(&byte));
    let (_, rest) = fields.trim_start().split_once(' ').filter(|(flags, _)| is_flags(flags))?;
    let mut unquoted = rest.split('"').step_by(2).map(|run| run.split_whitespace().collect::<Vec<_>>());
    let mut numbers = unquoted.next()?;
    if numbers.len() == 2 {
        numbers = unquoted.next()?;
    }
    match numbers[..] {
        [received, sent, duration, _] if is_number(received) && is_number(duration) => size(sent),
        _ => None,
    }
}

/// The fields of an S3 server access log that come before the request.
struct S3<'a> {
    bucket: &'a str,
    operation: &'a str,
    key: &'a str,
}

impl<'a> S3<'a> {
    fn of(before_time: &'a str, after_time: &'a str) -> Option<Self> {
        // The address, the requester and the request's ID come first.
        let mut fields = after_time.split_whitespace().skip(3);
        let operation =
            fields.next().filter(|name| name.starts_with("REST.") || name.starts_with("WEBSITE."))?;
        Some(Self { bucket: before_time.split_whitespace().next_back()?, operation, key: fields.next()? })
    }

    /// A client may name the bucket in the host or in the path.
    fn without_bucket(&self, target: &'a str) -> &'a str {
        let inside = |path: &'a str| path.strip_prefix(self.bucket).filter(|rest| rest.starts_with('/'));
        target.strip_prefix('/').and_then(inside).filter(|_| inside(self.key).is_none()).unwrap_or(target)
    }
}

/// From the escapes of nginx and Apache to percent-encoding.
fn unescape(target: &str) -> Cow<'_, str> {
    if !target.contains('\\') {
        return target.into();
    }
    target.replace("\\\\", "%5C").replace("\\\"", "\"").replace("\\x", "%").into()
}
