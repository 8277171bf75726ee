//! The checks that need nothing but the Rust toolchain.

use anyhow::Result;

use super::Tally;
use crate::support::process::CommandExt;
use crate::support::workspace;

pub(super) fn run(tally: &mut Tally) {
    // The fuzz targets are a workspace of their own, as cargo-fuzz wants.
    let fuzz = workspace::root().join("fuzz/Cargo.toml").is_file().then_some(("fuzz ", "fuzz/Cargo.toml"));
    for (prefix, manifest) in [("", "Cargo.toml")].into_iter().chain(fuzz) {
        tally.check(&format!("{prefix}rustfmt"), || {
            cargo(&format!("fmt --manifest-path {manifest} --all --check"))
        });
        tally.check(&format!("{prefix}clippy"), || {
            cargo(&format!("clippy --manifest-path {manifest} --workspace --all-targets -- --deny warnings"))
        });
    }
    tally.check("each promise names a test", super::promises::check);
    tally.check("cargo test", || cargo("test --workspace --no-fail-fast"));
}

fn cargo(arguments: &str) -> Result<()> {
    workspace::cargo().args(arguments.split(' ')).run()
}
