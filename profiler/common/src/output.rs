//! Where a command's results go.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::Page;

/// The options that every command of the profiler has.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Output {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Also write one self-contained page with plots
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

impl Output {
    /// Writes the report if one is wanted, and prints the result as JSON or as text.
    pub fn emit(
        &self,
        value: &impl Serialize,
        text: impl FnOnce() -> String,
        page: impl FnOnce() -> Page,
    ) -> Result<()> {
        if let Some(path) = &self.report {
            write_file(path, page().html().as_bytes())?;
        }
        let text = if self.json { serde_json::to_string_pretty(value)? } else { text() };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            // A reader that has seen enough and left is no error.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// A bar on standard error, shown only on a terminal, that clears itself when it is dropped.
pub fn progress(what: &str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} [{bar:30}] {percent}%, {eta} left").expect("a valid template");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
    bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// Replaces a file whole, or not at all. Only its owner can read it: it tells of a site's secrets.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        // A device or a pipe, such as /dev/stdout, must not be replaced.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Ok(std::fs::write(path, contents)?);
        }
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(contents)?;
        draft.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
