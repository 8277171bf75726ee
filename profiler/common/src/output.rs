//! Where a command's results go.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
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
        Ok(ignore_broken_pipe(writeln!(io::stdout(), "{}", text.trim_end()))?)
    }
}

/// A pipe that its reader has closed, as `head` does, is no error.
pub fn ignore_broken_pipe(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// A bar on standard error, shown only on a terminal, that clears itself when it is dropped.
pub fn progress(what: &str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} [{bar:30}] {percent}%, {eta} left").expect("a valid template");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
    bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// Fails if any of `outputs` is the file `input`, by whatever name.
pub fn refuse_overwrite<'a>(
    input: &Path,
    outputs: impl IntoIterator<Item = &'a Option<PathBuf>>,
) -> Result<()> {
    let identity = |path: &Path| {
        path.metadata().ok().filter(|found| found.is_file()).map(|found| (found.dev(), found.ino()))
    };
    for path in outputs.into_iter().flatten() {
        let is_input = identity(path).is_some_and(|file| identity(input) == Some(file));
        ensure!(!is_input, "{} is an input; write to another file", path.display());
    }
    Ok(())
}

/// Fails if two of `outputs` are one file, since the second would replace the first.
pub fn refuse_same_file<'a>(outputs: impl IntoIterator<Item = &'a Option<PathBuf>>) -> Result<()> {
    let mut seen = HashSet::new();
    // A device, such as /dev/stdout, takes one after the other.
    for path in outputs.into_iter().flatten().filter(|path| path.is_file() || !path.exists()) {
        let place = path.canonicalize().or_else(|_| path::absolute(path))?;
        ensure!(seen.insert(place), "{} is named for two outputs; give each its own file", path.display());
    }
    Ok(())
}

/// Replaces a file whole, or not at all. Only its owner can read it: it reveals a site's paths and sizes.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        // A link, a device or a pipe, such as /dev/stdout, must stay what it is.
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
            return Ok(file.write_all(contents)?);
        }
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
        temporary.write_all(contents)?;
        temporary.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_link_stays_a_link_and_is_no_way_to_the_input() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let [file, link, other] = ["file", "link", "other"].map(|name| dir.path().join(name));
        fs::write(&file, "the old text")?;
        std::os::unix::fs::symlink(&file, &link)?;
        write_file(&link, b"new")?;
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file)?, b"new");
        assert!(refuse_overwrite(&file, [&None, &Some(link)]).is_err());
        refuse_overwrite(&file, [&Some(other)])
    }
}
