//! Reads `/sys` and `/proc`, or a test's copy of them.

use std::fs;
use std::path::PathBuf;

/// The directory that holds `sys` and `proc`.
pub(super) struct Host(pub(super) PathBuf);

impl Host {
    pub(super) fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join(path)).ok()?.trim().to_owned())
    }

    pub(super) fn has_value(&self, path: &str, value: &str) -> bool {
        self.read(path).is_some_and(|text| text == value)
    }

    /// The last part of what a link points to.
    pub(super) fn link(&self, path: &str) -> Option<String> {
        Some(fs::read_link(self.0.join(path)).ok()?.file_name()?.to_str()?.to_owned())
    }

    pub(super) fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }
}
