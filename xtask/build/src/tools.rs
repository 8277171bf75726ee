//! The programs that builds and tests need. A missing one is an error that says how to install it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

/// A program and the Debian package that has it.
#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    package: &'static str,
}

pub const APT_GET: Tool = Tool::new("apt-get", "apt");
pub const BC: Tool = Tool::new("bc", "bc");
pub const BISON: Tool = Tool::new("bison", "bison");
pub const BUSYBOX: Tool = Tool::new("busybox", "busybox-static");
pub const CHROMIUM: Tool = Tool::new("chromium", "chromium");
pub const CHRT: Tool = Tool::new("chrt", "util-linux");
/// The clippy of the compiler that builds the kernel.
pub const CLIPPY_DRIVER: Tool = Tool::new("/usr/bin/clippy-driver", "rust-web-clippy");
pub const CONNTRACK: Tool = Tool::new("conntrack", "conntrack");
pub const CPPCHECK: Tool = Tool::new("cppcheck", "cppcheck");
pub const CURL: Tool = Tool::new("curl", "curl");
pub const DPKG: Tool = Tool::new("dpkg", "dpkg");
pub const DPKG_DEB: Tool = Tool::new("dpkg-deb", "dpkg");
pub const DPKG_SHLIBDEPS: Tool = Tool::new("dpkg-shlibdeps", "dpkg-dev");
pub const ETHTOOL: Tool = Tool::new("ethtool", "ethtool");
pub const FFMPEG: Tool = Tool::new("ffmpeg", "ffmpeg");
pub const FLEX: Tool = Tool::new("flex", "flex");
pub const GCC: Tool = Tool::new("gcc", "build-essential");
pub const GIT: Tool = Tool::new("git", "git");
pub const GZIP: Tool = Tool::new("gzip", "gzip");
pub const IP: Tool = Tool::new("ip", "iproute2");
pub const IPERF3: Tool = Tool::new("iperf3", "iperf3");
pub const LDD: Tool = Tool::new("ldd", "libc-bin");
pub const LIBVIRTD: Tool = Tool::new("libvirtd", "libvirt-daemon");
pub const MAKE: Tool = Tool::new("make", "make");
pub const MEMCACHED: Tool = Tool::new("memcached", "memcached");
pub const NFT: Tool = Tool::new("nft", "nftables");
pub const NGINX: Tool = Tool::new("nginx", "nginx");
pub const NSENTER: Tool = Tool::new("nsenter", "util-linux");
pub const OPENSSL: Tool = Tool::new("openssl", "openssl");
pub const PROMETHEUS: Tool = Tool::new("prometheus", "prometheus");
pub const PROMTOOL: Tool = Tool::new("promtool", "prometheus");
pub const QEMU: Tool = Tool::new("qemu-system-x86_64", "qemu-system-x86");
pub const SCP: Tool = Tool::new("scp", "openssh-client");
pub const SETPRIV: Tool = Tool::new("setpriv", "util-linux");
pub const SSH: Tool = Tool::new("ssh", "openssh-client");
pub const SSHD: Tool = Tool::new("sshd", "openssh-server");
pub const SSH_KEYGEN: Tool = Tool::new("ssh-keygen", "openssh-client");
pub const STRIP: Tool = Tool::new("strip", "binutils");
pub const SYSTEMD_ANALYZE: Tool = Tool::new("systemd-analyze", "systemd");
pub const SYSTEMD_SYSUSERS: Tool = Tool::new("systemd-sysusers", "systemd");
pub const TAR: Tool = Tool::new("tar", "tar");
pub const TC: Tool = Tool::new("tc", "iproute2");
pub const TCPDUMP: Tool = Tool::new("tcpdump", "tcpdump");
pub const VIRSH: Tool = Tool::new("virsh", "libvirt-clients");
pub const VIRT_XML_VALIDATE: Tool = Tool::new("virt-xml-validate", "libvirt-clients");
pub const WG: Tool = Tool::new("wg", "wireguard-tools");
pub const WRK: Tool = Tool::new("wrk", "wrk");
pub const XMLLINT: Tool = Tool::new("xmllint", "libxml2-utils");
pub const XZ: Tool = Tool::new("xz", "xz-utils");

impl Tool {
    const fn new(program: &'static str, package: &'static str) -> Self {
        Self { program, package }
    }

    pub fn command(self) -> Command {
        Command::new(self.find().unwrap_or_else(|| self.program.into()))
    }

    pub fn path(self) -> Result<PathBuf> {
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
pub fn require(tools: &[Tool]) -> Result<()> {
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
