//! Heavy builds, kept outside the checkout.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::workspace;
use crate::command::CommandExt;

/// The directory `name` under `${XDG_CACHE_HOME:-~/.cache}/pacer`, made if need be.
pub fn dir(name: &str) -> Result<PathBuf> {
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
pub fn cargo_tool(package: &str, version: &str, program: &str) -> Result<PathBuf> {
    let root = dir("tools")?;
    workspace::cargo()
        .args(["install", "--quiet", "--locked", package, "--version", version, "--root"])
        .arg(&root)
        .run()?;
    Ok(root.join("bin").join(program))
}

/// Makes `dir` anew, empty.
pub fn fresh(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))
}

/// Keeps other runs out of `dir` until the result is dropped.
pub fn lock(dir: &Path) -> Result<File> {
    let file = File::create(dir.join("lock"))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another run that is using {}", dir.display());
        file.lock()?;
    }
    Ok(file)
}

/// Makes the directory `dir` with `fill`, unless it is there. An interrupted `fill` leaves no `dir`.
pub fn once(dir: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    let draft = dir.with_added_extension("partial");
    fresh(&draft)?;
    fill(&draft)?;
    Ok(fs::rename(draft, dir)?)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn an_interrupted_step_runs_again_and_a_finished_one_does_not() -> Result<()> {
        let parent = tempfile::tempdir()?;
        let dir = parent.path().join("source-7.3");
        let interrupted = once(&dir, |draft| {
            fs::write(draft.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err() && !dir.exists());
        once(&dir, |draft| Ok(fs::write(draft.join("whole"), "")?))?;
        once(&dir, |_| bail!("ran twice"))?;
        assert!(dir.join("whole").exists() && !dir.join("half").exists());
        Ok(())
    }
}
