//! The names under which findings are listed, and the check that `serve` and `connect` have in common.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::report::{Finding, Report};

pub(super) const CONFIGURATION: &str = "configuration";
pub(super) const DEVICE: &str = "device";
pub(super) const REACHABILITY: &str = "reachability";
pub(super) const MTU: &str = "path MTU";
pub(super) const EXPOSURE: &str = "exposure";

pub(super) fn check_key_is_private(path: &Path, report: &mut Report) {
    if path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o044 != 0) {
        let text = format!("other users can read the key in {}", path.display());
        report.add(CONFIGURATION, Finding::warning(text, "give it mode 600, or replace it if they may have"));
    }
}
