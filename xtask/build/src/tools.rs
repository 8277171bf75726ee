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

macro_rules! tools {
    ($($name:ident = $program:literal from $package:literal;)*) => {
        $(#[doc = concat!("`", $program, "`, from the Debian package `", $package, "`.")]
        pub const $name: Tool = Tool::new($program, $package);)*
    };
}

tools! {
    APT_GET = "apt-get" from "apt";
    BC = "bc" from "bc";
    BISON = "bison" from "bison";
    BUSYBOX = "busybox" from "busybox-static";
    CHROMIUM = "chromium" from "chromium";
    CHRT = "chrt" from "util-linux";
    // The clippy of the compiler that builds the kernel.
    CLIPPY_DRIVER = "/usr/bin/clippy-driver" from "rust-web-clippy";
    CONNTRACK = "conntrack" from "conntrack";
    CPPCHECK = "cppcheck" from "cppcheck";
    CURL = "curl" from "curl";
    DNSMASQ = "dnsmasq" from "dnsmasq-base";
    DPKG = "dpkg" from "dpkg";
    DPKG_DEB = "dpkg-deb" from "dpkg";
    DPKG_SHLIBDEPS = "dpkg-shlibdeps" from "dpkg-dev";
    ETHTOOL = "ethtool" from "ethtool";
    FFMPEG = "ffmpeg" from "ffmpeg";
    FLEX = "flex" from "flex";
    GCC = "gcc" from "build-essential";
    GIT = "git" from "git";
    GZIP = "gzip" from "gzip";
    IP = "ip" from "iproute2";
    IPERF3 = "iperf3" from "iperf3";
    LDD = "ldd" from "libc-bin";
    LIBVIRTD = "libvirtd" from "libvirt-daemon";
    MAKE = "make" from "make";
    MEMCACHED = "memcached" from "memcached";
    MINGW_GCC = "x86_64-w64-mingw32-gcc" from "gcc-mingw-w64-x86-64-win32";
    MKE2FS = "mke2fs" from "e2fsprogs";
    MMDEBSTRAP = "mmdebstrap" from "mmdebstrap";
    NFT = "nft" from "nftables";
    NGINX = "nginx" from "nginx";
    NSENTER = "nsenter" from "util-linux";
    OBJDUMP = "objdump" from "binutils";
    OPENSSL = "openssl" from "openssl";
    PING = "ping" from "iputils-ping";
    PROMETHEUS = "prometheus" from "prometheus";
    PROMTOOL = "promtool" from "prometheus";
    // The Python that sees Debian's libraries.
    PYTHON = "/usr/bin/python3" from "python3";
    QEMU = "qemu-system-x86_64" from "qemu-system-x86";
    SCP = "scp" from "openssh-client";
    SETPRIV = "setpriv" from "util-linux";
    SKOPEO = "skopeo" from "skopeo";
    SSH = "ssh" from "openssh-client";
    SSHD = "sshd" from "openssh-server";
    SSH_KEYGEN = "ssh-keygen" from "openssh-client";
    STRIP = "strip" from "binutils";
    SYSTEMD_ANALYZE = "systemd-analyze" from "systemd";
    SYSTEMD_SYSUSERS = "systemd-sysusers" from "systemd";
    TAR = "tar" from "tar";
    TC = "tc" from "iproute2";
    TCPDUMP = "tcpdump" from "tcpdump";
    UMOCI = "umoci" from "umoci";
    UNSHARE = "unshare" from "util-linux";
    VDPA = "vdpa" from "iproute2";
    VIRSH = "virsh" from "libvirt-clients";
    VIRT_XML_VALIDATE = "virt-xml-validate" from "libvirt-clients";
    WG = "wg" from "wireguard-tools";
    WINE = "wine" from "wine wine64";
    WINESERVER = "wineserver" from "wine wine64";
    WRK = "wrk" from "wrk";
    XMLLINT = "xmllint" from "libxml2-utils";
    XZ = "xz" from "xz-utils";
}

impl Tool {
    const fn new(program: &'static str, package: &'static str) -> Self {
        Self { program, package }
    }

    /// A command that runs it, even from an `sbin` directory that is not on the PATH.
    pub fn command(self) -> Command {
        Command::new(self.find().unwrap_or_else(|| self.program.into()))
    }

    /// Where it is installed. Fails as [`require`] does.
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
