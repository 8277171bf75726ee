//! The configuration file: `[class.NAME]` tables, and a `[shaper]` table.
//!
//! The pages in `docs/reference` describe every setting.

mod class;
mod shaper;

use std::path::Path;

use pacer_abi::{Class, MAX_CLASSES};

pub use self::shaper::ShaperConfig;
use crate::file::{FileError, read_text};
use crate::table::{Source, Table};

/// What a server needs besides its keys.
#[derive(Clone, Debug)]
pub struct Config {
    /// The classes on offer, in the file's order.
    pub classes: Vec<Class>,
    /// The settings of the server's hosted shaper.
    pub shaper: ShaperConfig,
}

impl Config {
    /// Reads a classes file, which must hold at least one class.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        Self::parse(&read_text(path.as_ref())?, path)
    }

    /// Reads the text of a classes file. Errors call it `path`.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let config = parse(Source { path, text }, ShaperConfig::server())?;
        if config.classes.is_empty() {
            let fix = "defines no class; add [class.default] with a `delay`, a `spacing` and `cells`";
            return Err(FileError::new(path, None, fix));
        }
        Ok(config)
    }
}

impl ShaperConfig {
    /// Reads a file's `[shaper]` table over a client's defaults. Classes in it are checked but not
    /// used, since a client learns its class from the server.
    pub fn load_client(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        Ok(parse(Source { path, text: &read_text(path)? }, Self::client())?.shaper)
    }
}

fn parse(source: Source<'_>, shaper: ShaperConfig) -> Result<Config, FileError> {
    source.read(r#"[class.default], delay = "10ms" or cells = 400"#, |top| read(top, shaper))
}

fn read(mut top: Table<'_>, mut shaper: ShaperConfig) -> Result<Config, FileError> {
    top.take("shaper", |entry| shaper.read(entry))?;
    let groups = top.take_all("class");
    top.finish("outside [class.NAME] and [shaper]")?;

    let mut classes: Vec<Class> = Vec::new();
    for group in groups {
        for entry in group.table("[class.default]")?.into_entries() {
            let class = class::parse(&entry)?;
            if classes.iter().any(|other| other.name == class.name) {
                return Err(entry.error(format!("class `{}` is defined twice; rename one", entry.name)));
            }
            if classes.len() == MAX_CLASSES {
                return Err(entry.error(format!("more than the limit of {MAX_CLASSES} classes; merge some")));
            }
            classes.push(class);
        }
    }
    Ok(Config { classes, shaper })
}
