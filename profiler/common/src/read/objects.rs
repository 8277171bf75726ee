//! What every reader of objects takes and returns.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::foreign::LIST_FILES;
use super::path::{self, decode_path, key};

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
    /// Count each query string as an object of its own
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

    /// Turns the paths of a listing from Windows into a site's, and says if they seem to start above the site's root.
    pub(super) fn review_listed_paths(&mut self) {
        if self.paths.iter().all(|path| !path.contains('/')) {
            self.paths.iter_mut().for_each(|path| *path = path.replace('\\', "/"));
        }
        let is_on_disk = |path: &String| {
            ["/srv/", "/var/", "/usr/", "/opt/", "/home/", "/tmp/", "/Users/"]
                .iter()
                .any(|top| path.starts_with(top))
                || path.get(1..3) == Some(":/")
        };
        if let Some(path) = self.paths.first().filter(|_| self.paths.iter().all(is_on_disk)) {
            self.notes.push(format!(
                "paths such as {path:?} look like places on a disk, and a map would match no request; {LIST_FILES}"
            ));
        }
    }

    /// A path is one object however often it is listed or spelled, or it could fill a cluster by itself.
    pub(super) fn merge_repeats(&mut self) {
        let firsts = firsts(self.paths.iter().map(|path| key(path)));
        for (i, &first) in firsts.iter().enumerate() {
            // The line for `/docs/index.html` serves `/docs/` too, but not the other way round.
            if path::is_folder(&self.paths[first]) {
                self.paths.swap(first, i);
            }
        }
        let repeats = self.merge(&firsts);
        if repeats > 0 {
            self.notes
                .push(format!("rows that repeat a path: {repeats}; a path counts once, at its largest"));
        }
    }

    /// Merges each object into the one that [`firsts`] names for it. Returns how many have gone.
    pub(super) fn merge(&mut self, firsts: &[usize]) -> usize {
        let mut merged = 0;
        for (i, &first) in firsts.iter().enumerate().filter(|&(i, &first)| i != first) {
            merged += 1;
            self.sizes[first] = self.sizes[first].max(self.sizes[i]);
            if let Some(&weight) = self.weights.get(i) {
                self.weights[first] += weight;
            }
        }
        if merged > 0 {
            self.retain(|i| firsts[i] == i);
        }
        merged
    }

    /// Keeps the objects whose index passes.
    pub(super) fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        retain(&mut self.sizes, &keep);
        retain(&mut self.weights, &keep);
        retain(&mut self.paths, &keep);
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

/// For each key, the index of the first that equals it.
pub(super) fn firsts<K: Eq + Hash>(keys: impl ExactSizeIterator<Item = K>) -> Vec<usize> {
    let mut seen = HashMap::with_capacity(keys.len());
    keys.enumerate().map(|(i, key)| *seen.entry(key).or_insert(i)).collect()
}

fn retain<T>(column: &mut Vec<T>, keep: impl Fn(usize) -> bool) {
    let mut indices = 0..;
    column.retain(|_| indices.next().is_some_and(&keep));
}
