//! Logs with a JSON object on each line, from Caddy, Traefik, Envoy, or nginx with fields named after its variables.

use serde_json::{Map, Value};

use super::{Request, request_line};
use crate::read::number;

type Object = Map<String, Value>;

/// The names of each field, the most exact first. Letter case and underscores do not matter.
const METHOD: &[&str] = &["request_method", "http_method", "method", "verb"];
const TARGET: &[&str] = &["request_uri", "RequestPath", "uri", "request_url", "url", "path"];
const QUERY: &[&str] = &["args", "query_string", "query"];
const STATUS: &[&str] = &["DownstreamStatus", "status", "status_code", "response_status", "response_code"];
const BYTES: &[&str] =
    &["body_bytes_sent", "DownstreamContentSize", "bytes_sent", "response_size", "size", "bytes"];

pub(super) fn is_object(line: &str) -> bool {
    serde_json::from_str::<Object>(line).is_ok()
}

/// The request, or what is wrong with the line.
pub(super) fn parse(line: &str) -> Result<Request<'static>, &'static str> {
    let entry: Object = serde_json::from_str(line).map_err(|_| "is no JSON object")?;
    if entry.contains_key("log") && entry.contains_key("stream") {
        return Err("is Docker's wrapping of a log; unwrap it with `jq -j .log`");
    }
    // Caddy's `request` is an object, and nginx's is the request line.
    let request = find(&entry, &["request"]);
    let details = request.and_then(Value::as_object).unwrap_or(&entry);
    let text = |names| find(details, names).and_then(Value::as_str);
    let (method, target) = match request.and_then(Value::as_str).map(request_line) {
        Some((method, target)) if !target.is_empty() => (Some(method), Some(target)),
        _ => (text(METHOD), text(TARGET).or(request.and_then(Value::as_str))),
    };
    let target = target.ok_or("has no path; name that field `request_uri`, `uri`, `url` or `path`")?;
    let target = match text(QUERY).filter(|_| !target.contains('?')) {
        Some(query) => format!("{target}?{query}"),
        None => target.to_owned(),
    };
    let status = find(&entry, STATUS).and_then(whole);
    Ok(Request {
        is_get: method.is_none_or(|method| method.eq_ignore_ascii_case("GET")),
        target: target.into(),
        status: status.ok_or("has no status; name that field `status`, or make a CSV of paths and bytes")?,
        bytes: find(&entry, BYTES).map(|bytes| whole(bytes).ok_or("has no whole size")).transpose()?,
    })
}

/// The first of these fields that has a value. nginx writes an empty string or `-` for none.
fn find<'a>(object: &'a Object, names: &[&str]) -> Option<&'a Value> {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    let filled = || object.iter().filter(|(_, value)| !value.is_null() && *value != "" && *value != "-");
    names
        .iter()
        .find_map(|name| filled().find(|(key, _)| letters(key).eq(letters(name))))
        .map(|(_, value)| value)
}

/// nginx's numbers are often in quotes.
fn whole(value: &Value) -> Option<u64> {
    match value {
        Value::String(digits) => number::plain(digits.as_bytes()),
        _ => number::size(&value.as_number()?.to_string()).ok(),
    }
}
