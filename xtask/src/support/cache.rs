//! Heavy builds, kept outside the checkout.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};

use super::process::CommandExt;
use super::workspace;

/// The directory `name` under `${XDG_CACHE_HOME:-~/.cache}/pacer`, made if need be.
pub(crate) fn dir(name: &str) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no place for the cache: set HOME or XDG_CACHE_HOME")?;
    let dir = base.join("pacer").join(name);
    fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    Ok(dir)
}

/// The path of `program` from that version of a crate. Cargo builds it unless the cache has it already.
pub(crate) fn cargo_tool(package: &str, version: &str, program: &str) -> Result<PathBuf> {
    let root = dir("tools")?;
    workspace::cargo()
        .args(["install", "--quiet", "--locked", package, "--version", version, "--root"])
        .arg(&root)
        .run()?;
    Ok(root.join("bin").join(program))
}
