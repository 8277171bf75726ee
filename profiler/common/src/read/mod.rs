//! Reads tables, logs and lists. [`objects`] tells the formats apart by their content.

mod columns;
pub mod har;
mod input;
mod list;
mod log;
mod number;
mod objects;
pub mod table;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::input::Input;
pub use self::number::MAX_SIZE;
use self::objects::Role;
pub use self::objects::{Objects, Options, decode_path, without_origin};
use crate::webroot::WebRoot;

/// Reads objects from a directory, a list, a table or an access log, and their weights if those are named.
pub fn objects(input: &Path, options: &Options) -> Result<Objects> {
    let mut objects = read(input, Role::Sizes, options).with_context(|| input.display().to_string())?;
    objects.merge_repeats();
    if let Some(path) = &options.weights {
        read(path, Role::Weights, options)
            .and_then(|weights| objects.weigh(weights))
            .with_context(|| path.display().to_string())?;
    }
    Ok(objects)
}

/// Picks the reader for a file. A list is whatever no other reader recognises.
fn read_file(path: &Path, role: Role, options: &Options) -> Result<Objects> {
    let input = Input::open(path)?;
    let names_columns = options.size_column.is_some()
        || options.path_column.is_some()
        || options.weights.is_none() && options.weight_column.is_some();
    if input.head.lines().any(log::is_entry) {
        log::read(input, path, options.keep_query)
    } else if let Some(delimiter) = columns::delimiter(&input.head) {
        columns::read(input, delimiter, role, options)
    } else if role == Role::Sizes && names_columns {
        columns::read(input, b',', role, options)
    } else {
        list::read(input, role)
    }
}

fn read(path: &Path, role: Role, options: &Options) -> Result<Objects> {
    let mut objects = if path.is_dir() {
        let WebRoot { files, notes } = WebRoot::read(path)?;
        let (paths, sizes) = files.into_iter().map(|(path, size)| (path.replace('%', "%25"), size)).unzip();
        Objects { sizes, paths, notes, ..Objects::default() }
    } else {
        read_file(path, role, options)?
    };
    objects.undecodable = objects.undecodable.map(|problem| format!("{}: {problem}", path.display()));
    objects.notes.extend(objects.undecodable.clone());
    let (count, what) = match role {
        Role::Sizes => (objects.sizes.len(), "sizes"),
        Role::Weights => (objects.weights.len(), "weights"),
    };
    let notes: String = objects.notes.iter().map(|note| format!(" ({note})")).collect();
    ensure!(
        count > 0,
        "found no {what}{notes}; expected files, a number on each line, a CSV or an access log"
    );
    ensure!(
        objects.paths.is_empty() || objects.paths.len() == count,
        "only some lines have a path; give all or none"
    );
    Ok(objects)
}
