//! A temporary directory for the files and logs of one scenario.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

const LOG_LINES_SHOWN: usize = 12;

/// The directory, which is removed unless its scenario fails.
pub struct Scratch {
    dir: TempDir,
    serial: AtomicU32,
}

impl Scratch {
    /// Runs `scenario` in a new directory. If it fails, the directory stays, and the error quotes its logs.
    pub fn with<T>(scenario: impl FnOnce(&Scratch) -> Result<T>) -> Result<T> {
        let scratch = Self { dir: TempDir::with_prefix("pacer-xtask-")?, serial: AtomicU32::new(0) };
        scenario(&scratch).map_err(|error| {
            let logs = scratch.log_tails();
            anyhow!("{error:#}\n{logs}\nlogs and captures are in {}", scratch.dir.keep().display())
        })
    }

    /// A path that ends in `name` and that no other call returns.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(format!("{:03}-{name}", self.serial.fetch_add(1, Ordering::Relaxed)))
    }

    /// Writes a new file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    fn log_tails(&self) -> String {
        let mut logs: Vec<_> = (fs::read_dir(&self.dir).into_iter().flatten().flatten())
            .filter(|entry| entry.path().extension().is_some_and(|extension| extension == "log"))
            .collect();
        logs.sort_by_key(fs::DirEntry::file_name);
        let mut tails = String::new();
        for log in logs {
            let text = fs::read_to_string(log.path()).unwrap_or_default();
            for line in text.lines().skip(text.lines().count().saturating_sub(LOG_LINES_SHOWN)) {
                tails += &format!("\n  {}: {line}", log.file_name().display());
            }
        }
        tails
    }
}
