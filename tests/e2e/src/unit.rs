//! The tests of every crate in the workspace.

use pacer_build::workspace;
use pacer_rig::process::CommandExt;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};

/// `cargo xtask test unit`.
pub const SUITE: Suite = Suite { name: "unit", about: "`cargo test`", require: || Ok(()), groups };

fn groups() -> Vec<Group> {
    let cargo_test = || workspace::cargo().args(["test", "--workspace", "--no-fail-fast"]).run();
    vec![Group::serial([Test::new("cargo test", cargo_test).time_limit(BUILD_TIME_LIMIT)])]
}
