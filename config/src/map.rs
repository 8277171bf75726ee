//! The map from a request's path to the class of its response.
//!
//! The file's first line is `# pacer-map` and a version. Each other line is a path, white space and a class. Paths are
//! percent-encoded, as in a URL. Version 2 adds the path `*`, which stands for all others.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::Name;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::text;

const FORMAT: &str = "# pacer-map";
/// In place of a path, all those that the map lacks.
const OTHER_PATHS: &str = "*";
const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'"');

/// Classes by path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Map {
    paths: BTreeMap<Vec<u8>, Name>,
    fallback: Option<Name>,
}

impl Map {
    /// Sets the class of a path, which is not percent-encoded.
    pub fn insert(&mut self, path: &str, class: Name) {
        self.paths.insert(path.into(), class);
    }

    /// The class for the targets for which [`get`](Self::get) has none.
    pub fn fallback(&self) -> Option<Name> {
        self.fallback
    }

    /// Sets the [`fallback`](Self::fallback). The file then has version 2.
    pub fn set_fallback(&mut self, class: Name) {
        self.fallback = Some(class);
    }

    /// The class for a request's target: with its query, or else without; for a directory, that of its
    /// `index.html`.
    pub fn get(&self, target: &[u8]) -> Option<Name> {
        let find = |path: &[u8]| self.paths.get(path).copied();
        let path: Vec<u8> = percent_decode(target.split(|&byte| byte == b'?').next()?).collect();
        find(&percent_decode(target).collect::<Vec<_>>())
            .or_else(|| find(&path))
            .or_else(|| find(&[path.strip_suffix(b"/")?, b"/index.html"].concat()))
    }

    /// The classes that it names, each once.
    pub fn classes(&self) -> BTreeSet<Name> {
        self.paths.values().copied().chain(self.fallback).collect()
    }

    /// Each line's path, which is not percent-encoded, and its class.
    pub fn lines(&self) -> impl Iterator<Item = (&[u8], Name)> {
        self.paths.iter().map(|(path, &class)| (path.as_slice(), class))
    }

    /// The file's text.
    pub fn text(&self) -> String {
        let start = match self.fallback {
            Some(class) => format!("{FORMAT} 2\n{OTHER_PATHS}\t{class}\n"),
            None => format!("{FORMAT} 1\n"),
        };
        self.paths.iter().fold(start, |mut text, (path, class)| {
            let _ = writeln!(text, "{}\t{class}", percent_encode(path, ENCODED));
            text
        })
    }

    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self> {
        // A map may be of any size, but a pipe or a device may never end.
        let limit = if path.is_file() { u32::MAX } else { 256 };
        let bytes = text::read_file(path, limit, "give a map that large as a plain file")?;
        Self::parse(&text::strict(path, bytes)?, path)
    }

    /// Reads the text of a file. Errors call it `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut map = Self::default();
        for (line, number) in text.lines().zip(1..) {
            map.read_line(line.trim()).with_context(|| format!("{}, line {number}", path.display()))?;
        }
        Ok(map)
    }

    fn read_line(&mut self, line: &str) -> Result<()> {
        if let Some(version) = line.strip_prefix(FORMAT).map(str::trim) {
            ensure!(
                matches!(version, "1" | "2"),
                "this is version {version} of the map; upgrade pacer, or write it again"
            );
        }
        if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let columns = line.rsplit_once(char::is_whitespace).map(|(path, class)| (path.trim_end(), class));
        let Some((path, class)) = columns.filter(|&(path, _)| path.starts_with('/') || path == OTHER_PATHS)
        else {
            bail!("expected a path and a class, such as `/index.html small`");
        };
        text::check_decoded(path)?;
        let class =
            Name::new(class).with_context(|| format!("`{}` is no class's name", class.escape_debug()))?;
        let earlier = match path {
            OTHER_PATHS => self.fallback.replace(class),
            _ => self.paths.insert(percent_decode(path.as_bytes()).collect(), class),
        };
        match earlier {
            Some(other) if other != class => {
                bail!("this path already has the class `{other}`; keep one line")
            }
            _ => Ok(()),
        }
    }
}
