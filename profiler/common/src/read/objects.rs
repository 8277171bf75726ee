//! What every reader of objects takes and returns.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use pacer_config::text;
use percent_encoding::percent_decode_str;

/// How to read the input.
#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
#[group(id = "reading")]
#[command(next_help_heading = "The input")]
pub struct Options {
    /// How often each object is fetched: a CSV of paths and weights, or a list in the order of the sizes
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// The CSV's column of sizes, by name or by number from 1
    #[arg(long, value_name = "COLUMN")]
    pub size_column: Option<String>,
    /// Its column of paths
    #[arg(long, value_name = "COLUMN")]
    pub path_column: Option<String>,
    /// Its column of weights, or that of --weights
    #[arg(long, value_name = "COLUMN")]
    pub weight_column: Option<String>,
    /// In a log, count each query string as an object of its own
    #[arg(long)]
    pub keep_query: bool,
}

/// What a file is read for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Sizes,
    Weights,
}

/// A site's objects, by column. A column that the input lacks is empty.
#[derive(Default)]
pub struct Objects {
    /// In bytes.
    pub sizes: Vec<u64>,
    /// How often each is fetched.
    pub weights: Vec<f64>,
    /// Percent-encoded paths, or URLs.
    pub paths: Vec<String>,
    /// The place of the first path that could not be decoded, and the fix. No map can be made then.
    pub undecodable: Option<String>,
    /// What was left out or assumed.
    pub notes: Vec<String>,
}

impl Objects {
    /// Adds the path of the object on `line`.
    pub(super) fn push_path(&mut self, line: u64, path: &str) {
        if let Err(error) = decode_path(path) {
            self.undecodable.get_or_insert_with(|| format!("line {line}: {error}"));
        }
        self.paths.push(path.to_owned());
    }

    /// A path is one object however often it is listed, or it could fill a cluster by itself.
    pub(super) fn merge_repeats(&mut self) {
        let mut seen = HashMap::with_capacity(self.paths.len());
        let mut keep = Vec::with_capacity(self.paths.len());
        for (i, path) in self.paths.iter().enumerate() {
            let first = *seen.entry(path.as_str()).or_insert(i);
            keep.push(first == i);
            if first != i {
                self.sizes[first] = self.sizes[first].max(self.sizes[i]);
                if let Some(&weight) = self.weights.get(i) {
                    self.weights[first] += weight;
                }
            }
        }
        let repeats = self.paths.len() - seen.len();
        if repeats > 0 {
            self.notes
                .push(format!("rows that repeat a path: {repeats}; a path counts once, at its largest"));
            retain(&mut self.sizes, &keep);
            retain(&mut self.weights, &keep);
            retain(&mut self.paths, &keep);
        }
    }

    /// Takes weights by path or, where a file has no paths, by position.
    pub(super) fn weigh(&mut self, mut other: Self) -> Result<()> {
        self.notes.append(&mut other.notes);
        if other.paths.is_empty() || self.paths.is_empty() {
            let (weights, sizes) = (other.weights.len(), self.sizes.len());
            ensure!(
                weights == sizes,
                "{weights} weights for {sizes} sizes; give one each, or paths in both files"
            );
            self.weights = other.weights;
            return Ok(());
        }
        let mut by_path = HashMap::new();
        for (path, weight) in other.paths.iter().zip(other.weights) {
            *by_path.entry(key(path)).or_insert(0.0) += weight;
        }
        let found: Vec<_> = self.paths.iter().map(|path| by_path.get(&key(path)).copied()).collect();
        match found.iter().filter(|weight| weight.is_none()).count() {
            0 => {}
            all if all == found.len() => {
                bail!("it has none of the input's paths, such as {:?}", self.paths[0])
            }
            some => self.notes.push(format!("objects with no weight, taken as never fetched: {some}")),
        }
        self.weights = found.into_iter().map(|weight| weight.unwrap_or(0.0)).collect();
        Ok(())
    }
}

fn retain<T>(column: &mut Vec<T>, keep: &[bool]) {
    let mut keep = keep.iter();
    column.retain(|_| keep.next() == Some(&true));
}

/// What the spellings of one path have in common.
fn key(path: &str) -> Vec<u8> {
    let path = without_origin(path);
    percent_decode_str(path.strip_prefix("./").unwrap_or(path).trim_start_matches('/')).collect()
}

/// A URL's path and query. Anything else stays as it is.
pub fn without_origin(url: &str) -> &str {
    match url.strip_prefix("http://").or(url.strip_prefix("https://")) {
        Some(rest) => rest.find('/').map_or("/", |slash| &rest[slash..]),
        None => url,
    }
}

/// Undoes the percent-encoding of a path from a file, and fails unless the result is UTF-8.
pub fn decode_path(path: &str) -> Result<Cow<'_, str>> {
    text::check_decoded(path)?;
    let decoded = percent_decode_str(path).decode_utf8().ok();
    decoded.with_context(|| format!("the path {path:?} is not UTF-8; leave it out of the input"))
}
