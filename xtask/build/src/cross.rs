//! The `pacer` command for Windows and macOS, from Linux.
//!
//! No registry has these targets' standard libraries for our version of Rust, so the image's toolchain compiles them.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::CommandExt;
use crate::image::toolchain::Toolchain;
use crate::tools::{self, MINGW_GCC};
use crate::{cache, workspace};

/// A system that has only a client.
#[derive(Clone, Copy)]
pub enum Target {
    /// On x86-64, linked by MinGW.
    Windows,
    /// On Apple's processors. Linking would need Apple's SDK, so it can only be checked.
    MacOs,
}

/// `cargo xtask windows`: builds an optimised `pacer.exe`, and prints its path.
pub fn run() -> Result<()> {
    let built = executable(
        Target::Windows.cargo("build")?.args(["--release", "--config=profile.release.strip=true"]),
    )?;
    let dir = workspace::target_dir()?.join("windows");
    fs::create_dir_all(&dir)?;
    fs::copy(built, dir.join("pacer.exe"))?;
    println!("{}", dir.join("pacer.exe").display());
    Ok(())
}

/// Builds `pacer.exe` for tests, and returns its path.
pub fn windows_command() -> Result<PathBuf> {
    executable(Target::Windows.cargo("build")?.arg("--profile=cross"))
}

/// Builds the unit tests of the portable shaper for Windows, and returns their path.
pub fn windows_unit_tests() -> Result<PathBuf> {
    executable(Target::Windows.cargo("test")?.args([
        "--profile=cross",
        "--no-run",
        "--package=pacer-hosted",
        "--lib",
    ]))
}

/// Checks the types and the lints of the command, and of each crate of ours in it.
pub fn lint(target: Target) -> Result<()> {
    target.cargo("clippy")?.args(["--profile=cross", "--", "--deny", "warnings"]).run()
}

impl Target {
    fn triple(self) -> &'static str {
        match self {
            Self::Windows => "x86_64-pc-windows-gnu",
            Self::MacOs => "aarch64-apple-darwin",
        }
    }

    fn cargo(self, subcommand: &str) -> Result<Command> {
        let toolchain = {
            let home = cache::dir("image")?;
            let _lock = cache::lock(&home)?;
            Toolchain::find(&home)?
        };
        let mut cargo = toolchain.cargo(&workspace::root())?;
        cargo.env("CARGO_TARGET_DIR", cache::dir("cross")?.join("target"));
        cargo.args([subcommand, "--locked", "--package=pacer", "-Zbuild-std=std", "--target", self.triple()]);
        match self {
            Self::Windows => {
                tools::require(&[MINGW_GCC])?;
                let mut search = OsString::from("-L");
                search.push(startup_objects(&toolchain)?);
                cargo.env("CARGO_ENCODED_RUSTFLAGS", search);
            }
            // This stands in for the build script of `ring`, which only compiles C for the linker.
            Self::MacOs => {
                cargo.arg(format!("--config=target.{}.ring_core_0_17_14_.rustc-link-lib=[]", self.triple()));
            }
        }
        Ok(cargo)
    }
}

/// The directory with the two objects that every MinGW program of Rust's starts and ends with. Cargo does not build them.
fn startup_objects(toolchain: &Toolchain) -> Result<PathBuf> {
    let home = cache::dir("cross")?;
    let (_lock, dir) = (cache::lock(&home)?, home.join("startup"));
    cache::once(&dir, |draft| {
        ["rsbegin.rs", "rsend.rs"].into_iter().try_for_each(|name| {
            let mut rustc = toolchain.rustc();
            rustc.args(["--emit=obj", "--target", Target::Windows.triple(), "--out-dir"]).arg(draft);
            rustc.arg(toolchain.library().join("rtstartup").join(name)).run()
        })
    })?;
    Ok(dir)
}

/// Runs a build that makes one program, and returns its path.
fn executable(cargo: &mut Command) -> Result<PathBuf> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).read()?;
    let path = |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().find_map(path).context("cargo built no program")
}
