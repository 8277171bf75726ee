//! Reads objects from a directory, a list, a table or an access log, and tells these apart by content.

mod list;
mod log;
mod number;
mod table;
mod text;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pacer_profiler::WebRoot;

use crate::Corpus;
use text::Text;

/// How to read the input.
#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
#[group(id = "reading")]
#[command(next_help_heading = "The input")]
pub(crate) struct Options {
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
enum Role {
    Sizes,
    Weights,
}

/// A file's rows. A column that it lacks is empty.
#[derive(Default)]
struct Rows {
    sizes: Vec<u64>,
    weights: Vec<f64>,
    paths: Vec<String>,
    unweighted: usize,
    /// What was left out or assumed.
    notes: Vec<String>,
}

/// Reads a corpus. The notes say what was left out or assumed.
pub(crate) fn corpus(input: &Path, options: &Options) -> Result<(Corpus, Vec<String>)> {
    let named = || input.display().to_string();
    let mut rows = file(input, Role::Sizes, options).with_context(named)?;
    rows.merge_repeats();
    if let Some(path) = &options.weights {
        file(path, Role::Weights, options)
            .and_then(|weights| rows.weigh(weights))
            .with_context(|| path.display().to_string())?;
    }
    let Rows { sizes, weights, paths, notes, .. } = rows;
    let corpus =
        Corpus::new(sizes, (!weights.is_empty()).then_some(weights), (!paths.is_empty()).then_some(paths));
    Ok((corpus.with_context(named)?, notes))
}

fn file(path: &Path, role: Role, options: &Options) -> Result<Rows> {
    let rows = if path.is_dir() {
        let WebRoot { files, notes } = WebRoot::read(path)?;
        let (paths, sizes) = files.into_iter().map(|(path, size)| (path.replace('%', "%25"), size)).unzip();
        Rows { sizes, paths, notes, ..Rows::default() }
    } else {
        let text = Text::open(path)?;
        let named = [&options.size_column, &options.path_column].iter().any(|column| column.is_some());
        if text.head().lines().any(log::is_entry) {
            log::read(text, options.keep_query)?
        } else if let Some(delimiter) = table::delimiter(text.head()) {
            table::read(text, delimiter, role, options)?
        } else if role == Role::Sizes
            && (named || options.weights.is_none() && options.weight_column.is_some())
        {
            table::read(text, b',', role, options)?
        } else {
            list::read(text, role)?
        }
    };
    let (count, what) = match role {
        Role::Sizes => (rows.sizes.len(), "sizes"),
        Role::Weights => (rows.weights.len(), "weights"),
    };
    let notes: String = rows.notes.iter().map(|note| format!(" ({note})")).collect();
    ensure!(
        count > 0,
        "found no {what}{notes}; expected files, a number on each line, a CSV or an access log"
    );
    ensure!(
        rows.paths.is_empty() || rows.paths.len() == count,
        "only some lines have a path; give all or none"
    );
    Ok(rows)
}

impl Rows {
    /// A path is one object however often it is listed, or it could make up a crowd by itself.
    fn merge_repeats(&mut self) {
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
    fn weigh(&mut self, mut other: Self) -> Result<()> {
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
    percent_encoding::percent_decode_str(path.strip_prefix("./").unwrap_or(path).trim_start_matches('/'))
        .collect()
}

/// A URL's path and query. Anything else stays as it is.
pub(crate) fn without_origin(url: &str) -> &str {
    match url.strip_prefix("http://").or(url.strip_prefix("https://")) {
        Some(rest) => rest.find('/').map_or("/", |slash| &rest[slash..]),
        None => url,
    }
}

/// Whether a row with this label sums up the others, as in a spreadsheet or from `wc`.
fn is_total(label: &str) -> bool {
    ["total", "sum", "grand total"].iter().any(|word| label.trim_end_matches(':').eq_ignore_ascii_case(word))
}
