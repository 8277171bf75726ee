//! Mitigation domains, on a stock kernel and the host's own QEMU.
//!
//! `cargo xtask bench domains` runs them for longer, at both intervals, and measures their cost.

mod clock;
mod service;
mod signalling;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use pacer_build::linux::qemu::Qemu;
use pacer_build::tools::{self, BUSYBOX, CURL, LDD, NGINX, QEMU, STRIP};
use pacer_build::workspace;
use pacer_rig::domain::{Host, initrd, wrapper};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::CommandExt;
use pacer_rig::runner::{Group, Suite, Test};
use pacer_rig::scratch::Scratch;

use crate::parts::{self, Part};

/// `cargo xtask test domains`.
pub const SUITE: Suite =
    Suite { name: "domains", about: "Guests with artificial time, and isolated sections", require, groups };

const PARTS: [Part; 2] = [
    (
        "clock: a guest in a domain reads the same times beside a neighbour, and an ordinary one does not",
        clock::run,
    ),
    (
        "service: nginx serves from a domain, whose guest signals no more by timing than the ledger charges",
        service::run,
    ),
];

/// Fails if a tool is missing.
pub fn require() -> Result<()> {
    tools::require(&[BUSYBOX, CURL, LDD, NGINX, QEMU, STRIP])
}

fn groups() -> Vec<Group> {
    let caches = Test::new(
        "caches: a second process tells which table a section read, and cannot with cleansing",
        || workspace::cargo().args(["test", "--quiet", "--workspace", "--test", "caches"]).run(),
    );
    let unused = Test::with_pacer(
        "QEMU 10: a guest that powers off without using its region is an error",
        unused_region,
    );
    vec![Group::serial(PARTS.map(parts::test).into_iter().chain([unused, caches]))]
}

fn unused_region(pacer: &Pacer) -> Result<()> {
    Scratch::with(|scratch| {
        let (root, qemu) =
            (initrd(scratch, "", &[], &[], &[])?, wrapper(scratch, &Qemu::unpack()?.command(), "")?);
        let host = Host::start(pacer, scratch, Some(Duration::from_millis(10)))?;
        host.domain(&root, &["--qemu", &qemu])?.fails_with("the guest ended before it used its region")
    })
}

/// Runs in full the parts whose names start with `only`.
pub fn bench(pacer: &Pacer, only: &str) -> Result<()> {
    parts::bench(&PARTS, pacer, only)
}

/// The program that the guests run, which `cargo test` has built.
fn guest_program() -> Result<PathBuf> {
    workspace::cargo().args(["test", "--quiet", "--workspace", "--no-run"]).run()?;
    Ok(workspace::target_dir()?.join("debug/examples/domain-guest"))
}
