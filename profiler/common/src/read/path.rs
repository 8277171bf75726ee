//! The spellings of a path.

use std::borrow::Cow;

use anyhow::{Context, Result};
use pacer_config::text;
use percent_encoding::percent_decode_str;

/// The host of an HTTP or HTTPS URL, and its path and query.
pub(super) fn split_url(url: &str) -> Option<(&str, &str)> {
    let is_http = |scheme: &str| ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    let (_, rest) = url.split_once("://").filter(|(scheme, _)| is_http(scheme))?;
    let rest = rest.split_once('#').map_or(rest, |(before, _)| before);
    Some(rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash)))
}

/// A URL's path and query. Anything else stays as it is.
pub fn without_origin(url: &str) -> &str {
    split_url(url).map_or(url, |(_, target)| target)
}

/// Undoes the percent-encoding of a path from a file, and fails unless the result is UTF-8.
pub fn decode_path(path: &str) -> Result<Cow<'_, str>> {
    text::check_decoded(path)?;
    let decoded = percent_decode_str(path).decode_utf8().ok();
    decoded.with_context(|| format!("the path {path:?} is not UTF-8; leave it out of the input"))
}

/// The path under which a map has an object's path or URL.
pub fn map_path(path: &str) -> Result<String> {
    Ok(format!("/{}", relative(&decode_path(without_origin(path))?)))
}

/// What the spellings have in common that one line of a map serves.
pub(super) fn key(path: &str) -> Vec<u8> {
    let path = without_origin(path);
    let mut key: Vec<u8> = percent_decode_str(path).collect();
    key.drain(..if key.starts_with(b"./") { 2 } else { usize::from(key.starts_with(b"/")) });
    if is_folder(path) {
        key.extend(b"index.html");
    }
    key
}

/// Whether a map would look for this path's `index.html`.
pub(super) fn is_folder(path: &str) -> bool {
    let path = without_origin(path);
    path.ends_with('/') && !path.contains('?')
}

fn relative(path: &str) -> &str {
    path.strip_prefix("./").or(path.strip_prefix('/')).unwrap_or(path)
}
