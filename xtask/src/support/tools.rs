//! The programs and privileges that a task needs. What is missing is an error that says how to get it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

/// A program and the Debian package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Tool {
    program: &'static str,
    package: &'static str,
}

pub(crate) const APT_GET: Tool = Tool::new("apt-get", "apt");
pub(crate) const BC: Tool = Tool::new("bc", "bc");
pub(crate) const BISON: Tool = Tool::new("bison", "bison");
pub(crate) const BUSYBOX: Tool = Tool::new("busybox", "busybox-static");
pub(crate) const CHROMIUM: Tool = Tool::new("chromium", "chromium");
pub(crate) const CHRT: Tool = Tool::new("chrt", "util-linux");
/// The clippy of the compiler that builds the kernel.
pub(crate) const CLIPPY_DRIVER: Tool = Tool::new("/usr/bin/clippy-driver", "rust-web-clippy");
pub(crate) const CONNTRACK: Tool = Tool::new("conntrack", "conntrack");
pub(crate) const CPPCHECK: Tool = Tool::new("cppcheck", "cppcheck");
pub(crate) const CURL: Tool = Tool::new("curl", "curl");
pub(crate) const DPKG: Tool = Tool::new("dpkg", "dpkg");
pub(crate) const DPKG_DEB: Tool = Tool::new("dpkg-deb", "dpkg");
pub(crate) const DPKG_SHLIBDEPS: Tool = Tool::new("dpkg-shlibdeps", "dpkg-dev");
pub(crate) const ETHTOOL: Tool = Tool::new("ethtool", "ethtool");
pub(crate) const FFMPEG: Tool = Tool::new("ffmpeg", "ffmpeg");
pub(crate) const FLEX: Tool = Tool::new("flex", "flex");
pub(crate) const GCC: Tool = Tool::new("gcc", "build-essential");
pub(crate) const GIT: Tool = Tool::new("git", "git");
pub(crate) const GZIP: Tool = Tool::new("gzip", "gzip");
pub(crate) const IP: Tool = Tool::new("ip", "iproute2");
pub(crate) const IPERF3: Tool = Tool::new("iperf3", "iperf3");
pub(crate) const LDD: Tool = Tool::new("ldd", "libc-bin");
pub(crate) const LIBVIRTD: Tool = Tool::new("libvirtd", "libvirt-daemon");
pub(crate) const MAKE: Tool = Tool::new("make", "make");
pub(crate) const MEMCACHED: Tool = Tool::new("memcached", "memcached");
pub(crate) const NFT: Tool = Tool::new("nft", "nftables");
pub(crate) const NGINX: Tool = Tool::new("nginx", "nginx");
pub(crate) const NSENTER: Tool = Tool::new("nsenter", "util-linux");
pub(crate) const OPENSSL: Tool = Tool::new("openssl", "openssl");
pub(crate) const PROMETHEUS: Tool = Tool::new("prometheus", "prometheus");
pub(crate) const PROMTOOL: Tool = Tool::new("promtool", "prometheus");
pub(crate) const QEMU: Tool = Tool::new("qemu-system-x86_64", "qemu-system-x86");
pub(crate) const SCP: Tool = Tool::new("scp", "openssh-client");
pub(crate) const SETPRIV: Tool = Tool::new("setpriv", "util-linux");
pub(crate) const SSH: Tool = Tool::new("ssh", "openssh-client");
pub(crate) const SSHD: Tool = Tool::new("sshd", "openssh-server");
pub(crate) const SSH_KEYGEN: Tool = Tool::new("ssh-keygen", "openssh-client");
pub(crate) const STRIP: Tool = Tool::new("strip", "binutils");
pub(crate) const SYSTEMD_ANALYZE: Tool = Tool::new("systemd-analyze", "systemd");
pub(crate) const SYSTEMD_SYSUSERS: Tool = Tool::new("systemd-sysusers", "systemd");
pub(crate) const TAR: Tool = Tool::new("tar", "tar");
pub(crate) const TC: Tool = Tool::new("tc", "iproute2");
pub(crate) const TCPDUMP: Tool = Tool::new("tcpdump", "tcpdump");
pub(crate) const VIRSH: Tool = Tool::new("virsh", "libvirt-clients");
pub(crate) const VIRT_XML_VALIDATE: Tool = Tool::new("virt-xml-validate", "libvirt-clients");
pub(crate) const WG: Tool = Tool::new("wg", "wireguard-tools");
pub(crate) const WRK: Tool = Tool::new("wrk", "wrk");
pub(crate) const XMLLINT: Tool = Tool::new("xmllint", "libxml2-utils");
pub(crate) const XZ: Tool = Tool::new("xz", "xz-utils");

impl Tool {
    const fn new(program: &'static str, package: &'static str) -> Self {
        Self { program, package }
    }

    pub(crate) fn command(self) -> Command {
        Command::new(self.find().unwrap_or_else(|| self.program.into()))
    }

    pub(crate) fn path(self) -> Result<PathBuf> {
        require(&[self])?;
        Ok(self.command().get_program().into())
    }

    fn find(self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .chain(["/usr/sbin".into(), "/sbin".into()])
            .map(|dir| dir.join(self.program))
            .find(|file| file.is_file())
    }
}

/// Fails, naming all of them at once, unless every tool is installed.
pub(crate) fn require(tools: &[Tool]) -> Result<()> {
    let (programs, packages): (Vec<_>, Vec<_>) =
        tools.iter().filter(|tool| tool.find().is_none()).map(|tool| (tool.program, tool.package)).unzip();
    ensure!(
        programs.is_empty(),
        "not installed: {}. On Debian: apt-get install {}",
        programs.join(", "),
        packages.join(" ")
    );
    Ok(())
}

/// Fails unless this is root. `task` is what follows `cargo xtask`.
pub(crate) fn require_root(task: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "this makes network namespaces, which needs root. Run: sudo -E env \"PATH=$PATH\" cargo xtask {task}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_tool_names_its_package() {
        let error =
            require(&[Tool::new("sh", "dash"), Tool::new("pacer-absent", "absent-utils")]).unwrap_err();
        assert_eq!(error.to_string(), "not installed: pacer-absent. On Debian: apt-get install absent-utils");
    }
}
