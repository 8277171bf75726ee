//! The Debian packages, from the files in `packaging`, and the container image.

mod copyright;
mod deb;
mod oci;
mod tree;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use self::deb::{Package, VERSION};
pub use self::oci::container_image;
use crate::command::CommandExt;
use crate::image;
use crate::tools::{self, DPKG, DPKG_DEB, DPKG_SHLIBDEPS, GZIP, LDD, STRIP, TAR};
use crate::workspace::{self, files_under};

/// The systemd units that the `pacer` package installs.
pub const UNITS: [&str; 3] = ["pacer-shaper.service", "pacer-serve@.service", "pacer-connect@.service"];

/// Files of the checkout, and where they are installed.
const FILES: [(&str, &str); 7] = [
    ("packaging/shaper.toml", "etc/pacer/shaper.toml"),
    ("packaging/alerts.yml", "usr/share/pacer/alerts.yml"),
    ("packaging/systemd/xdp.conf", "usr/share/pacer/xdp.conf"),
    ("packaging/systemd/pacer.sysctl", "usr/lib/sysctl.d/30-pacer.conf"),
    ("packaging/systemd/pacer.sysusers", "usr/lib/sysusers.d/pacer.conf"),
    ("packaging/systemd/pacer.tmpfiles", "usr/lib/tmpfiles.d/pacer.conf"),
    ("SECURITY.md", "usr/share/doc/pacer/SECURITY.md"),
];

/// Named for the UUID that the default domain has.
const APPARMOR_PROFILE: &str = "etc/apparmor.d/libvirt/libvirt-9cbd0a5e-ab83-511e-ba8d-e79361185c21";

/// Fails unless the tools that build a package or the image are installed.
pub fn require() -> Result<()> {
    tools::require(&[DPKG, DPKG_DEB, DPKG_SHLIBDEPS, GZIP, LDD, STRIP, TAR])
}

/// Builds the package `pacer` from that binary, and returns its path in the directory `out`.
pub fn command_package(pacer: &Path, out: &Path) -> Result<PathBuf> {
    const PROGRAM: &str = "usr/bin/pacer";
    const DOC: &str = "usr/share/doc/pacer";

    let package = Package::new("pacer")?;
    let tree = &package.tree;
    tree.strip(pacer, PROGRAM)?;
    Command::new(pacer).args(["manual", "--out"]).arg(tree.path("usr/share")).read()?;
    tree.compress("usr/share/man")?;

    for (source, path) in FILES {
        tree.copy(source, path)?;
    }
    for unit in UNITS {
        tree.copy(format!("packaging/systemd/{unit}"), &format!("lib/systemd/system/{unit}"))?;
    }
    for page in files_under(&workspace::root().join("docs"))? {
        tree.copy(Path::new("docs").join(&page), &format!("{DOC}/{}", page.display()))?;
    }
    // The comment in `shaper.toml` names these two.
    tree.write(&format!("{DOC}/provider.md"), "The provider's guide is operate/provider.md.\n")?;
    tree.write(&format!("{DOC}/shaping-vm.md"), "Every setting is in reference/shaper-toml.md.\n")?;
    for script in ["postinst", "prerm", "postrm"] {
        tree.copy(format!("packaging/debian/{script}"), &format!("DEBIAN/{script}"))?;
        tree.set_mode(&format!("DEBIAN/{script}"), 0o755)?;
    }
    copyright::write(tree, DOC, &copyright::linked("Cargo.toml".as_ref(), &["--package=pacer"])?)?;

    let helpers = "systemd | systemd-standalone-sysusers, systemd | systemd-standalone-tmpfiles";
    let depends = format!("{}, {helpers}", package.libraries(PROGRAM)?);
    package.build(&depends, out)
}

/// Builds the package `pacer-shaper-vm` from that image, and returns its path in the directory `out`.
pub fn image_package(image: &Path, out: &Path) -> Result<PathBuf> {
    let package = Package::new("pacer-shaper-vm")?;
    let tree = &package.tree;
    for file in ["pacer-loader", "pacer-shaper"] {
        tree.copy(image.join(file), &format!("usr/lib/pacer/image/{file}"))?;
    }
    tree.copy("packaging/debian/pacer-shaper-vm.lintian", "usr/share/lintian/overrides/pacer-shaper-vm")?;
    tree.copy("packaging/libvirt.apparmor", APPARMOR_PROFILE)?;

    let unikernel = Path::new("shaper-vm/unikernel/Cargo.toml");
    let mut crates = copyright::linked(unikernel, &["--workspace", "--target=x86_64-unknown-hermit"])?;
    let (kernel, selection) = image::kernel_manifest()?;
    crates.extend(copyright::linked(&kernel, &selection)?);
    copyright::write(tree, "usr/share/doc/pacer-shaper-vm", &crates)?;
    // The supervisor and the VM must speak one version of the control channel.
    package.build(&format!("pacer (= {VERSION}), qemu-system-x86"), out)
}
