//! The map from a request's path to the class of its response.
//!
//! The file's first line is `# pacer-map 1`. Each other line is a path, white space and a class. Paths are
//! percent-encoded, as in a URL.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::Name;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::text;

const FORMAT: &str = "# pacer-map";
const VERSION: &str = "1";
const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'"');

/// Classes by path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Map(BTreeMap<Vec<u8>, Name>);

impl Map {
    /// Sets the class of a path, which is not percent-encoded.
    pub fn insert(&mut self, path: &str, class: Name) {
        self.0.insert(path.into(), class);
    }

    /// The class for a request's target: with its query, or else without; for a directory, that of its
    /// `index.html`.
    pub fn get(&self, target: &[u8]) -> Option<Name> {
        let find = |path: &[u8]| self.0.get(path).copied();
        let path: Vec<u8> = percent_decode(target.split(|&byte| byte == b'?').next()?).collect();
        find(&percent_decode(target).collect::<Vec<_>>())
            .or_else(|| find(&path))
            .or_else(|| find(&[path.strip_suffix(b"/")?, b"/index.html"].concat()))
    }

    /// The classes that it names, each once.
    pub fn classes(&self) -> BTreeSet<Name> {
        self.0.values().copied().collect()
    }

    /// The file's text.
    pub fn text(&self) -> String {
        self.0.iter().fold(format!("{FORMAT} {VERSION}\n"), |mut text, (path, class)| {
            let _ = writeln!(text, "{}\t{class}", percent_encode(path, ENCODED));
            text
        })
    }

    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self> {
        let mut map = Self::default();
        let bytes = text::read_file(path, u32::MAX, "is this the right file?")?;
        for (line, number) in text::strict(path, bytes)?.lines().zip(1..) {
            map.read_line(line.trim()).with_context(|| format!("{}, line {number}", path.display()))?;
        }
        Ok(map)
    }

    fn read_line(&mut self, line: &str) -> Result<()> {
        if let Some(version) = line.strip_prefix(FORMAT).map(str::trim) {
            ensure!(
                version == VERSION,
                "this is version {version} of the map; upgrade pacer, or write it again"
            );
        }
        if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let Some((path, class)) = line.rsplit_once(char::is_whitespace).filter(|_| line.starts_with('/'))
        else {
            bail!("expected a path and a class, such as `/index.html small`");
        };
        text::check_decoded(path)?;
        let class =
            Name::new(class).with_context(|| format!("`{}` is no class's name", class.escape_debug()))?;
        match self.0.insert(percent_decode(path.trim_end().as_bytes()).collect(), class) {
            Some(other) if other != class => {
                bail!("this path already has the class `{other}`; keep one line")
            }
            _ => Ok(()),
        }
    }
}
