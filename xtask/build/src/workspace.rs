//! Where the workspace is, and how to call cargo in it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::CommandExt;

/// The top of the checkout.
pub fn root() -> PathBuf {
    // Cargo's value at run time comes first: checkouts that share a target directory share this binary.
    let package = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    let root = Path::new(&package).ancestors().find(|dir| dir.join("Cargo.lock").is_file());
    root.expect("the running package lies inside the workspace").to_owned()
}

/// Cargo, at the top of the checkout.
pub fn cargo() -> Command {
    in_checkout(Command::new(program()))
}

/// Like [`cargo`], at the lowest priority.
pub fn idle_cargo() -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "19"]).arg(program());
    in_checkout(nice)
}

fn program() -> OsString {
    env::var_os("CARGO").unwrap_or_else(|| "cargo".into())
}

fn in_checkout(mut command: Command) -> Command {
    command.current_dir(root());
    // `cargo run` describes xtask in these variables. The build script of `ring` watches them, so passing
    // them on would rebuild it whenever a direct call of cargo and one from here alternate.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// Cargo's target directory, wherever the environment or the user's configuration puts it.
pub fn target_dir() -> Result<PathBuf> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("cargo metadata names no target directory")?.into())
}

/// Where cargo keeps `name`, from any registry. `part` is `cache` for archives, and `src` for unpacked crates.
pub fn downloaded(part: &str, name: &str) -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = home.context("set HOME or CARGO_HOME")?.join("registry").join(part);
    (registries.read_dir()?.flatten())
        .map(|registry| registry.path().join(name))
        .find(|path| path.exists())
        .with_context(|| format!("{name} is not in {}", registries.display()))
}

/// The files under `dir`, relative to it and sorted.
pub fn files_under(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir().with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?.iter().map(|file| name.join(file)));
        } else {
            files.push(name);
        }
    }
    files.sort();
    Ok(files)
}
