//! Compiling what later tests need, with the processor time that earlier ones leave while they wait for packets.
//!
//! It only fills caches. Each test still builds what it needs, and so reports any failure itself.

use std::process::{self, Child, Stdio};

use anyhow::{Context, Result};
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::linux::stock::StockKernel;
use pacer_build::tools::CHRT;
use pacer_build::{image, module};

use crate::{lint, portable, provider};

/// A process that does [`build`] at idle priority.
pub struct BackgroundBuild(Child);

impl BackgroundBuild {
    /// Starts `cargo xtask test --ahead`.
    pub fn start() -> Result<Self> {
        let mut command = CHRT.command();
        command.args(["--idle", "0", &format!("/proc/{}/exe", process::id()), "test", "--ahead"]);
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok(Self(child.context("cannot run chrt")?))
    }

    /// Waits until it has nothing left to build.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.0.wait().map(drop)?)
    }
}

/// Builds in the order of need, up to the first failure.
pub fn build() -> Result<()> {
    image::build()?;
    provider::install_from_git()?;
    image::lint()?;
    lint::clippy("Cargo.toml", "--all-targets")?;
    Qemu::unpack()?;
    StockKernel::unpack()?;
    let kernel = Kernel::build()?;
    module::build(kernel.build_dir(), None)?;
    module::lint(&kernel)?;
    portable::build()
}
