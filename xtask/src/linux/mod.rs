//! Linux virtual machines for tests: a kernel with Rust, a recent QEMU, and the means to boot the two.
//!
//! Both come from Debian's archive and stay in the cache. Nothing is installed, so none of this needs root.

mod backports;
pub(crate) mod initramfs;
pub(crate) mod kernel;
pub(crate) mod machine;
pub(crate) mod qemu;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use self::kernel::Kernel;
use self::qemu::Qemu;

/// `cargo xtask linux`: fills the cache, and says how to use what is in it.
pub(crate) fn run() -> Result<()> {
    let (qemu, kernel) = (Qemu::unpack()?, Kernel::build()?);
    println!("QEMU:    {}", qemu.program().display());
    println!("kernel:  {}", kernel.image().display());
    println!("build:   {}", kernel.build_dir().display());
    println!("modules: {:?} M=SOURCE MO=OUTPUT modules", kernel.make());
    Ok(())
}

/// Keeps other runs out of `dir` until the result is dropped.
fn lock(dir: &Path) -> Result<File> {
    let file = File::create(dir.join("lock"))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another run that is using {}", dir.display());
        file.lock()?;
    }
    Ok(file)
}

/// Makes the directory `dir` with `fill`, unless it is there. An interrupted `fill` leaves no `dir`.
fn once(dir: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    let draft = dir.with_added_extension("partial");
    if draft.exists() {
        fs::remove_dir_all(&draft)?;
    }
    fs::create_dir_all(&draft).with_context(|| format!("cannot make {}", draft.display()))?;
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
