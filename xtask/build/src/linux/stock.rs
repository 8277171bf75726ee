//! Debian's own kernel for virtual machines, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::backports;
use crate::command::CommandExt;
use crate::tools::{self, DPKG_DEB};
use crate::{cache, workspace};

const SUITE: &str = "bookworm";
/// It depends on the suite's present kernel, whose name changes with each update.
const METAPACKAGE: &str = "linux-image-cloud-amd64";
const ADVICE: &str = "set SUITE in xtask/build/src/linux/stock.rs to a release that Debian still has";

/// An unpacked kernel package in the cache.
pub struct StockKernel {
    root: PathBuf,
    release: String,
}

impl StockKernel {
    /// Downloads and unpacks it, unless the cache has it.
    pub fn unpack() -> Result<Self> {
        let dir = cache::dir(&format!("linux-{SUITE}"))?;
        let _lock = cache::lock(&dir)?;
        let root = dir.join("root");
        cache::once(&root, |draft| {
            tools::require(&[DPKG_DEB])?;
            let depends =
                DPKG_DEB.command().arg("--field").arg(download(METAPACKAGE)?).arg("Depends").read()?;
            let package =
                depends.split_whitespace().next().context("the metapackage depends on no kernel")?;
            DPKG_DEB.command().arg("--extract").arg(download(package)?).arg(draft).read().map(drop)
        })?;
        let modules =
            fs::read_dir(root.join("lib/modules"))?.next().context("the kernel has no modules")??;
        Ok(Self { root, release: modules.file_name().display().to_string() })
    }

    /// What `uname -r` says.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The file for QEMU's `-kernel`.
    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of the modules with these names.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let dir = self.root.join("lib/modules");
        let files = workspace::files_under(&dir)?;
        let find = |name: &&str| {
            let file = files.iter().find(|file| file.ends_with(Path::new(name).with_extension("ko")));
            Ok(dir.join(file.with_context(|| format!("Linux {} has no module {name}", self.release))?))
        };
        names.iter().map(find).collect()
    }
}

fn download(package: &str) -> Result<PathBuf> {
    let mut files = backports::download(&format!("{SUITE}-{package}"), SUITE, &[package], ADVICE)?;
    files.pop().with_context(|| format!("apt gave no file for {package}"))
}
