//! Finding a running supervisor's directories, even while its file is being edited and is not valid.

use std::path::{Path, PathBuf};

use pacer_config::table::{Result, Source, Table, read_text};

use super::read_path;

/// The settings that lead to a supervisor and its state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directories {
    /// The directory for sockets and regions.
    pub run_dir: PathBuf,
    /// The directory for what must outlast a restart.
    pub state_dir: PathBuf,
}

impl Directories {
    /// Reads just these from a `shaper.toml`. Each line above the first table is read alone, so that a
    /// mistake on another does not matter.
    pub fn load(path: &Path) -> Result<Self> {
        let (text, base) = (read_text(path)?, path.parent().unwrap_or(path));
        let mut found = Self::under(base);
        for text in text.lines().take_while(|line| !line.trim_start().starts_with('[')) {
            let _ = Source { path, text }.read("", |mut top| found.read(&mut top, base));
        }
        Ok(found)
    }

    pub(super) fn under(base: &Path) -> Self {
        Self { run_dir: base.join("run"), state_dir: base.join("state") }
    }

    pub(super) fn read(&mut self, top: &mut Table<'_>, base: &Path) -> Result<()> {
        top.set("run_dir", &mut self.run_dir, |entry| read_path(entry, base))?;
        top.set("state_dir", &mut self.state_dir, |entry| read_path(entry, base))
    }
}
