//! The checks that need nothing but the Rust toolchain.

use anyhow::Result;

use super::Tally;
use crate::support::process::CommandExt;
use crate::support::workspace;

pub(super) fn lint(tally: &mut Tally) {
    // The fuzz targets are a workspace of their own, as cargo-fuzz wants.
    for (prefix, manifest) in [("", "Cargo.toml"), ("fuzz ", "tests/fuzz/Cargo.toml")] {
        tally.check(&format!("{prefix}rustfmt"), || {
            cargo(&format!("fmt --manifest-path {manifest} --all --check"))
        });
        tally.check(&format!("{prefix}clippy"), || clippy(manifest));
    }
    tally.check("each promise names a test", super::promises::check);
}

pub(super) fn test(tally: &mut Tally) {
    tally.check("cargo test", || cargo("test --workspace --no-fail-fast"));
}

pub(super) fn clippy(manifest: &str) -> Result<()> {
    cargo(&format!("clippy --manifest-path {manifest} --workspace --all-targets -- --deny warnings"))
}

fn cargo(arguments: &str) -> Result<()> {
    workspace::cargo().args(arguments.split(' ')).run()
}
