//! QEMU 10, unpacked into the cache. Debian 12's own QEMU cannot emulate a NIC with virtual functions.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::backports;
use crate::cache;
use crate::command::CommandExt;
use crate::tools::{self, DPKG_DEB};

const SUITE: &str = "bookworm-backports";
const PACKAGES: &[&str] = &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];

/// An unpacked QEMU in the cache.
pub struct Qemu {
    root: PathBuf,
}

impl Qemu {
    /// Downloads and unpacks it, unless the cache has it.
    pub fn unpack() -> Result<Self> {
        let dir = cache::dir("qemu-10")?;
        let _lock = cache::lock(&dir)?;
        let qemu = Self { root: dir.join("root") };
        cache::once(&qemu.root, |draft| {
            tools::require(&[DPKG_DEB])?;
            let advice =
                "set SUITE in xtask/build/src/linux/qemu.rs to one with QEMU 10 or later for this system";
            for deb in backports::download("qemu-10", SUITE, PACKAGES, advice)? {
                DPKG_DEB.command().arg("--extract").arg(deb).arg(draft).read()?;
            }
            Ok(())
        })?;
        (qemu.command().arg("--version").read())
            .context("QEMU 10 needs the libraries of Debian 12's own: apt-get install qemu-system-x86")?;
        Ok(qemu)
    }

    /// The path of `qemu-system-x86_64`.
    pub fn program(&self) -> PathBuf {
        self.root.join("usr/bin/qemu-system-x86_64")
    }

    /// The directories with its firmware.
    pub fn firmware(&self) -> [PathBuf; 2] {
        ["usr/share/qemu", "usr/share/seabios"].map(|dir| self.root.join(dir))
    }

    /// The program, kept from the firmware and the modules of an installed QEMU.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.program());
        command.env("QEMU_MODULE_DIR", self.root.join("usr/lib/x86_64-linux-gnu/qemu"));
        for dir in self.firmware() {
            command.arg("-L").arg(dir);
        }
        command
    }
}
