//! The names under which findings are listed, and the check that `serve` and `connect` have in common.

use std::path::Path;

use pacer_config::private::others_can_read;

use super::report::{Finding, Report};

pub(super) const CONFIGURATION: &str = "configuration";
pub(super) const DEVICE: &str = "device";
pub(super) const REACHABILITY: &str = "reachability";
pub(super) const MTU: &str = "path MTU";
pub(super) const EXPOSURE: &str = "exposure";

pub(super) fn check_key_is_private(path: &Path, report: &mut Report) {
    let finding = match others_can_read(path) {
        Some(false) => return,
        Some(true) => Finding::warning(
            format!("other users can read the key in {}", path.display()),
            "give it mode 600, or replace it if they may have",
        ),
        None => Finding::skipped(
            format!("cannot tell who can read the key in {}", path.display()),
            "keep it in a folder that only you can read, such as your profile",
        ),
    };
    report.add(CONFIGURATION, finding);
}
