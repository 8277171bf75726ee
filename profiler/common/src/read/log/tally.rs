//! From requests to objects.

use std::collections::HashMap;
use std::fmt::Arguments;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::Request;
use crate::read::number::quoted;
use crate::read::objects::{Objects, Role};
use crate::read::path::{decode_path, without_origin};

/// An object is a path that answered a GET with 200. It has the largest size that was recorded, since a
/// transfer may be cut short, and a weight of one for each such answer.
pub(super) struct Tally<'a> {
    file: &'a Path,
    keep_query: bool,
    by_path: HashMap<String, (Option<u64>, f64)>,
    /// Requests that are for no object.
    others: u64,
    /// Any client can put a path that is not UTF-8 into a log, so such a request only gets a note.
    undecodable: Option<String>,
    /// How many lines are no entry, and what is wrong with the first.
    unread: Option<(u64, String)>,
    /// What the format's reader has assumed or left out.
    pub(super) note: Option<String>,
}

impl<'a> Tally<'a> {
    pub(super) fn new(file: &'a Path, keep_query: bool) -> Self {
        Self {
            file,
            keep_query,
            by_path: HashMap::new(),
            others: 0,
            undecodable: None,
            unread: None,
            note: None,
        }
    }

    /// Counts a line's request, or else the line as unread for the reason given. A comment is neither.
    pub(super) fn add_line(&mut self, number: u64, line: &str, request: Result<Request<'_>, &str>) {
        match request {
            _ if line.starts_with('#') => {}
            Ok(request) => self.add(format_args!("line {number}"), &request),
            Err(reason) => {
                self.unread
                    .get_or_insert_with(|| (0, format!("line {number}, {}, {reason}", quoted(line))))
                    .0 += 1;
            }
        }
    }

    pub(super) fn add(&mut self, place: Arguments<'_>, request: &Request<'_>) {
        match (request.is_get && request.status == 200).then(|| self.path(&request.target)) {
            Some(Ok(path)) => {
                let (size, weight) = self.by_path.entry(path).or_default();
                *size = request.bytes.max(*size);
                *weight += 1.0;
            }
            Some(Err(error)) => {
                self.others += 1;
                self.undecodable.get_or_insert_with(|| format!("{}: {place}: {error}", self.file.display()));
            }
            None => self.others += 1,
        }
    }

    /// One spelling for each object, so that none counts twice in a cluster.
    fn path(&self, target: &str) -> Result<String> {
        let target = without_origin(target);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let spelling = match (self.keep_query && !query.is_empty(), path.ends_with('/')) {
            (true, _) => target.to_owned(),
            (false, true) => format!("{path}index.html"),
            (false, false) => path.to_owned(),
        };
        Ok(decode_path(&spelling)?.replace('%', "%25"))
    }

    /// The objects in order of path. `fix` says what to do about a record without sizes.
    pub(super) fn objects(self, role: Role, fix: &str) -> Result<Objects> {
        if let Some((_, problem)) =
            self.unread.as_ref().filter(|_| self.by_path.is_empty() && self.others == 0)
        {
            bail!("it looks like a log, but has no entry that can be read: {problem}");
        }
        let mut all: Vec<_> = self.by_path.into_iter().collect();
        all.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let count = all.len();
        if role == Role::Sizes {
            let has_sizes = all.is_empty() || all.iter().any(|(_, (size, _))| *size > Some(0));
            ensure!(has_sizes, "it records no sizes of responses; {fix}");
            all.retain(|(_, (size, _))| size.is_some());
        }
        let counted = |count: u64, what: &str| (count > 0).then(|| format!("{what}: {count}"));
        let notes = [
            counted(self.others, "requests left out as not a GET of a UTF-8 path with status 200"),
            self.undecodable,
            self.unread.map(|(count, first)| format!("lines left out: {count}; {first}")),
            counted((count - all.len()) as u64, "paths left out for want of a size"),
            self.note,
        ];
        let columns = all.into_iter().map(|(path, (size, weight))| (path, (size.unwrap_or(0), weight)));
        let (paths, (sizes, weights)) = columns.unzip();
        Ok(Objects { sizes, weights, paths, notes: notes.into_iter().flatten().collect(), undecodable: None })
    }
}
