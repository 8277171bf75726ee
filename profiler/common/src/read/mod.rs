//! Reads tables, logs and lists. [`objects`] tells the formats apart by their content, and refuses what it
//! does not recognise.

mod aliases;
mod columns;
mod du;
mod foreign;
pub mod har;
mod input;
mod list;
mod log;
mod number;
mod objects;
mod path;
pub mod table;

use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use self::aliases::Aliases;
use self::input::Input;
pub use self::number::MAX_SIZE;
use self::objects::Role;
pub use self::objects::{Objects, Options};
pub use self::path::{decode_path, map_path, without_origin};
use crate::webroot::WebRoot;

/// Reads objects from a directory, a list, a table, an access log or a HAR file, and their weights if those
/// are named. Each has a line of its own in a map; [`Aliases`] finds those that are still one object.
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

/// Picks the reader for a file.
fn read_file(path: &Path, role: Role, options: &Options) -> Result<Objects> {
    let input = Input::open(path)?;
    if let Some(format) = log::Format::of(&input.head) {
        return format.read(input, path, role, options.keep_query);
    }
    let names_columns = options.size_column.is_some()
        || options.path_column.is_some()
        || options.weights.is_none() && options.weight_column.is_some();
    if !names_columns {
        foreign::refuse(&input.head)?;
    }
    let delimiter =
        columns::delimiter(&input.head).or((role == Role::Sizes && names_columns).then_some(b','));
    let mut objects = match delimiter {
        Some(delimiter) => columns::read(input, delimiter, role, options)?,
        None => list::read(input, role)?,
    };
    objects.review_listed_paths();
    if role == Role::Sizes && objects.paths.len() == objects.sizes.len() {
        du::leave_out_folders(&mut objects)?;
    }
    Ok(objects)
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
        "found no {what}{notes}; expected files, a number on each line, a CSV, an access log or a HAR file"
    );
    ensure!(
        objects.paths.is_empty() || objects.paths.len() == count,
        "only some lines have a path; give all or none"
    );
    Ok(objects)
}
