//! Records of requests: access logs and HAR files. Each format yields [`Request`]s, which a [`Tally`] counts.

mod archive;
mod clf;
mod json;
mod tally;
mod w3c;

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;
use pacer_config::text::{self, LineEnd};

use self::tally::Tally;
use super::input::Input;
use super::objects::{Objects, Role};

/// What a record says of one request.
struct Request<'a> {
    is_get: bool,
    /// A percent-encoded path with its query, or a URL.
    target: Cow<'a, str>,
    status: u64,
    /// The response's size, if it was recorded.
    bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    /// The Common Log Format, and those that start like it.
    Clf,
    W3c,
    JsonLines,
    Har,
}

impl Format {
    /// The format of a file that starts with `head`, if it is a record of requests.
    pub(super) fn of(head: &str) -> Option<Self> {
        if archive::recognises(head) {
            return Some(Self::Har);
        }
        let lines = || head.lines().map(trim).filter(|line| !line.is_empty());
        if lines().any(|line| w3c::field_names(line).is_some()) {
            return Some(Self::W3c);
        }
        // A container's output may mix its access log with messages in the other format.
        let clf = lines().filter(|line| clf::parse(line).is_some()).count();
        let json = lines().filter(|line| json::parse(line).is_ok()).count();
        if clf > json {
            Some(Self::Clf)
        } else {
            (json > 0 || lines().next().is_some_and(json::is_object)).then_some(Self::JsonLines)
        }
    }

    pub(super) fn read(self, input: Input, file: &Path, role: Role, keep_query: bool) -> Result<Objects> {
        let mut tally = Tally::new(file, keep_query);
        let mut w3c = w3c::Reader::default();
        let cut = match self {
            Self::Har => archive::read(input, &mut tally).map(|()| None)?,
            Self::Clf => each_line(input, |number, line| {
                clf::read(number, line, &mut tally);
                Ok(())
            })?,
            Self::W3c => each_line(input, |number, line| w3c.read(number, line, &mut tally))?,
            Self::JsonLines => each_line(input, |number, line| {
                tally.add_line(number, line, json::parse(line));
                Ok(())
            })?,
        };
        let mut objects = tally.objects(role, self.how_to_record_sizes())?;
        objects.notes.extend(cut.map(|line| format!("left out line {line}, which stops within a number")));
        Ok(objects)
    }

    fn how_to_record_sizes(self) -> &'static str {
        match self {
            Self::Clf => {
                "Python's http.server and Flask write `-` for each; give the site's folder, or the log of a \
                 proxy in front of the server"
            }
            Self::W3c => "add `sc-bytes` to its fields, which IIS calls Bytes Sent",
            Self::JsonLines => "add a field `body_bytes_sent`, `bytes_sent`, `size` or `bytes`",
            Self::Har => "save it again with the browser's cache disabled",
        }
    }
}

/// Returns the number of a last line that it left out. A log that is being written can stop in the middle of a size.
fn each_line(input: Input, mut visit: impl FnMut(u64, &str) -> Result<()>) -> Result<Option<u64>> {
    let (mut cut, mut may_end_in_digit) = (None, true);
    input.each_line_and_end(|number, line, end| {
        let line = text::lossy(line);
        let line = trim(&line);
        let ends_in_digit = line.ends_with(|c: char| c.is_ascii_digit());
        if end == LineEnd::EndOfFile && ends_in_digit && !may_end_in_digit {
            cut = Some(number);
        } else if !line.is_empty() {
            may_end_in_digit = ends_in_digit;
            visit(number, line)?;
        }
        Ok(())
    })?;
    Ok(cut)
}

fn trim(line: &str) -> &str {
    line.trim_matches(text::is_blank)
}

/// The method and the target in `GET /a HTTP/1.1`.
fn request_line(line: &str) -> (&str, &str) {
    let (method, rest) = line.split_once(' ').unwrap_or((line, ""));
    (method, rest.rsplit_once(" HTTP/").map_or(rest, |(target, _)| target))
}
