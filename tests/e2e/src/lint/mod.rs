//! The checks of the source and the docs. They need nothing but the Rust toolchain.

mod layout;
mod links;
mod promises;

use anyhow::Result;
use pacer_build::workspace;
use pacer_rig::process::CommandExt;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};

/// `cargo xtask test lint`.
pub const SUITE: Suite = Suite { name: "lint", about: "Formatting and lints", require: || Ok(()), groups };

fn groups() -> Vec<Group> {
    let mut tests = Vec::new();
    // The fuzz targets are a workspace of their own, as cargo-fuzz wants. They include some modules of other crates, whose
    // tests are linted there.
    for (prefix, manifest, targets) in
        [("", "Cargo.toml", "--all-targets"), ("fuzz ", "tests/fuzz/Cargo.toml", "--bins")]
    {
        tests.push(Test::new(format!("{prefix}rustfmt"), || rustfmt(manifest)));
        tests.push(
            Test::new(format!("{prefix}clippy"), || clippy(manifest, targets)).time_limit(BUILD_TIME_LIMIT),
        );
    }
    tests.push(Test::new("each promise names a test", promises::check));
    tests.push(Test::new("each link in the Markdown files resolves", links::check));
    tests.push(Test::new("no crate in shaper-vm depends on one in guest-driver", layout::check));
    tests.push(
        Test::new("pacer-user builds without a shaper", layout::library_alone).time_limit(BUILD_TIME_LIMIT),
    );
    vec![Group::serial(tests)]
}

fn rustfmt(manifest: &str) -> Result<()> {
    workspace::cargo().args(["fmt", "--manifest-path", manifest, "--all", "--check"]).run()
}

pub(crate) fn clippy(manifest: &str, targets: &str) -> Result<()> {
    let mut cargo = workspace::cargo();
    cargo.args(["clippy", "--manifest-path", manifest, "--workspace", targets]);
    cargo.args(["--", "--deny", "warnings"]).run()
}
