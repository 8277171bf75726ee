//! A disk with Debian as a provider would install it: its own kernel, systemd, AppArmor and libvirt, all as shipped.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::backports;
use crate::cache;
use crate::command::CommandExt;
use crate::tools::{self, MKE2FS, MMDEBSTRAP};

const SUITE: &str = "bookworm";
const PACKAGES: &str = "linux-image-amd64,systemd-sysv,udev,dbus,apparmor,libvirt-daemon-system,qemu-system-x86,\
                        adduser,curl,iproute2,nginx-light,procps";

/// The one addition. The second disk is an archive of the test's files, with the script that takes its commands.
const UNIT: &str = "[Unit]
Description=The test's shell
After=multi-user.target

[Service]
WorkingDirectory=/root
ExecStartPre=tar --extract --file /dev/vdb
ExecStart=sh shell.sh
";

/// An installed Debian in the cache.
pub struct DebianHost(PathBuf);

impl DebianHost {
    /// Fails unless the tools that install it are there. They need root.
    pub fn require() -> Result<()> {
        tools::require(&[MKE2FS, MMDEBSTRAP])
    }

    /// Installs it, unless the cache has it.
    pub fn install() -> Result<Self> {
        let parent = cache::dir("debian-host")?;
        let _lock = cache::lock(&parent)?;
        let host = Self(parent.join(SUITE));
        cache::once(&host.0, |draft| {
            eprintln!("Installing Debian {SUITE} in {}", parent.display());
            let root = draft.join("root");
            let mut bootstrap = MMDEBSTRAP.command();
            bootstrap.args(["--quiet", "--variant=apt", "--include", PACKAGES, SUITE]);
            bootstrap.arg(&root).arg(backports::mirror()?).read()?;
            // The machine has no way to a mirror.
            fs::write(root.join("etc/apt/sources.list"), "")?;
            fs::write(root.join("etc/systemd/system/test-shell.service"), UNIT)?;
            for name in ["vmlinuz", "initrd.img"] {
                fs::copy(root.join(name), draft.join(name))?;
            }
            MKE2FS
                .command()
                .args(["-t", "ext4", "-d"])
                .arg(&root)
                .arg(draft.join("disk"))
                .arg("3G")
                .read()?;
            Ok(fs::remove_dir_all(root)?)
        })?;
        Ok(host)
    }

    /// The file for QEMU's `-kernel`.
    pub fn kernel(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    /// The file for QEMU's `-initrd`.
    pub fn initrd(&self) -> PathBuf {
        self.0.join("initrd.img")
    }

    /// The root file system. Give it to QEMU with `snapshot=on`.
    pub fn disk(&self) -> PathBuf {
        self.0.join("disk")
    }
}
