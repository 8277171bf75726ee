//! The map from a request's path to the class of its response.
//!
//! The file's first line is `# pacer-map 1`. Each other line is a path, white space and a class. Paths are
//! percent-encoded, as in a URL.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pacer_abi::Name;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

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
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| anyhow!("{} is not UTF-8; save it as that", path.display()))?;
        let mut map = Self::default();
        for (line, number) in
            text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']).zip(1..)
        {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Map> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(file.path(), text)?;
        Map::load(file.path())
    }

    #[test]
    fn targets_find_their_files() {
        let [a, b] = ["a", "b"].map(|name| Name::new(name).unwrap());
        let mut map = Map::default();
        map.insert("/caf\u{e9} 100%\n.html", a);
        map.insert("/docs/index.html", a);
        map.insert("/docs/index.html?page=2", b);
        assert_eq!(load(&format!("\u{feff}{}", map.text().replace('\n', "\r\n"))).unwrap(), map);
        assert_eq!(map.get(b"/caf%C3%A9%20100%25%0a.html?x=1"), Some(a));
        assert_eq!(
            [&b"/docs/"[..], b"/docs/index.html?page=2", b"/docs"].map(|t| map.get(t)),
            [Some(a), Some(b), None]
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, complaint) in
            [("/a x\n/a y", "line 2"), ("a x", "a path and a class"), ("# pacer-map 2", "version 2")]
        {
            assert!(format!("{:#}", load(text).unwrap_err()).contains(complaint), "{text}");
        }
    }
}
