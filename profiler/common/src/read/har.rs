//! HTTP Archives (HAR 1.2), as a browser's developer tools save them.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
use pacer_config::text;
use serde::Deserialize;

/// One request and its response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The page load that it belongs to: its `pageref`.
    pub page: Option<String>,
    /// When the request began.
    pub started: SystemTime,
    /// From then to the end of the response. Zero if it is not recorded.
    pub time: Duration,
    /// Such as `GET`.
    pub method: String,
    /// The whole URL, which may also be a `data:` or `blob:` one.
    pub url: String,
    /// The response's status, or 0 if there was no response.
    pub status: u16,
    /// The size of the response's body on the wire. `None` if it is unknown, or came from a cache.
    ///
    /// For HTTP/2 and HTTP/3, browsers record only a total that includes the compressed headers.
    pub body_bytes: Option<u64>,
}

/// The entries of an archive, in the file's order. Saved bodies are skipped, and take no memory.
pub fn read(path: &Path) -> Result<Vec<Entry>> {
    let entries = File::open(path).context("cannot open it").and_then(|file| parse(text::decode(file)));
    entries.with_context(|| path.display().to_string())
}

/// The entries in a stream from [`text::decode`].
pub(super) fn parse(stream: impl Read) -> Result<Vec<Entry>> {
    let archive: Archive = serde_json::from_reader(BufReader::new(stream))
        .context("it is not a whole HAR file; save it again from the browser's network panel")?;
    let entries = archive.log.entries.into_iter().zip(1..);
    entries.map(|(record, number)| record.entry().with_context(|| format!("entry {number}"))).collect()
}

#[derive(Deserialize)]
struct Archive {
    log: Log,
}

#[derive(Deserialize)]
struct Log {
    entries: Vec<Record>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    pageref: Option<String>,
    started_date_time: String,
    /// In milliseconds.
    time: Option<f64>,
    request: Request,
    #[serde(default)]
    response: Response,
    /// Chromium names the cache that answered.
    #[serde(rename = "_fromCache")]
    from_cache: Option<String>,
}

#[derive(Deserialize)]
struct Request {
    method: String,
    url: String,
}

/// A number that is unknown is -1, null or missing.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Response {
    status: Option<i64>,
    headers_size: Option<i64>,
    body_size: Option<i64>,
    /// Headers and body together, from Chromium and Safari.
    #[serde(rename = "_transferSize")]
    transfer_size: Option<i64>,
    content: Content,
}

#[derive(Default, Deserialize)]
struct Content {
    /// After decompression.
    size: Option<i64>,
}

impl Record {
    fn entry(self) -> Result<Entry> {
        let started = self.started_date_time.parse::<DateTime<Utc>>().ok().with_context(|| {
            format!("{:?} is not a startedDateTime such as 2026-03-01T09:00:00.120Z", self.started_date_time)
        })?;
        let time = self.time.and_then(|millis| Duration::try_from_secs_f64(millis / 1e3).ok());
        let cached = self.from_cache.is_some_and(|cache| !cache.is_empty());
        Ok(Entry {
            page: self.pageref,
            started: started.into(),
            time: time.unwrap_or_default(),
            method: self.request.method,
            url: self.request.url,
            status: self.response.status.and_then(|status| status.try_into().ok()).unwrap_or(0),
            body_bytes: self.response.body_bytes().filter(|_| !cached),
        })
    }
}

impl Response {
    fn body_bytes(&self) -> Option<u64> {
        let known = |size: Option<i64>| size.and_then(|size| u64::try_from(size).ok());
        match (self.status?, known(self.body_size), known(self.transfer_size)) {
            (..=0, ..) | (_, _, Some(0)) => None,
            (304, ..) => Some(0),
            // Content that took no bytes came from a cache.
            (_, Some(0), _) if known(self.content.size) > Some(0) => None,
            (_, Some(body), _) => Some(body),
            (_, None, total) => Some(total?.saturating_sub(known(self.headers_size).unwrap_or(0))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_has_its_page_and_its_times() {
        for started in
            ["1970-01-01T00:00:01.250Z", "1970-01-01T01:00:01.25+01:00", "1970-01-01T01:00:01.250+0100"]
        {
            let archive = format!(
                r#"{{"log": {{"entries": [{{"pageref": "p", "startedDateTime": "{started}", "time": 62.5,
                "request": {{"method": "GET", "url": "http://a/"}}, "response": {{"status": 304, "bodySize": 90}}}}]}}}}"#
            );
            let expected = Entry {
                page: Some("p".into()),
                started: SystemTime::UNIX_EPOCH + Duration::from_millis(1250),
                time: Duration::from_micros(62_500),
                method: "GET".into(),
                url: "http://a/".into(),
                status: 304,
                body_bytes: Some(0),
            };
            assert_eq!(parse(archive.as_bytes()).unwrap(), [expected]);
        }
    }
}
