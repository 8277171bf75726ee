//! `cargo xtask dist`: the Debian packages, from the files in `packaging`.

mod copyright;
mod deb;

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::Result;

use self::deb::{Package, VERSION};
use crate::image;
use crate::support::pacer::{self, Pacer};
use crate::support::process::CommandExt;
use crate::support::tools::{self, DPKG, DPKG_DEB, DPKG_SHLIBDEPS, GZIP, STRIP};
use crate::support::workspace::{self, files_under};

pub(crate) const UNITS: [&str; 3] =
    ["pacer-shaper.service", "pacer-serve@.service", "pacer-connect@.service"];

/// Files of the checkout, and where they are installed.
const FILES: [(&str, &str); 5] = [
    ("packaging/shaper.toml", "etc/pacer/shaper.toml"),
    ("packaging/alerts.yml", "usr/share/pacer/alerts.yml"),
    ("packaging/systemd/pacer.sysusers", "usr/lib/sysusers.d/pacer.conf"),
    ("packaging/systemd/pacer.tmpfiles", "usr/lib/tmpfiles.d/pacer.conf"),
    ("SECURITY.md", "usr/share/doc/pacer/SECURITY.md"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to put the packages [default: dist in the target directory]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Leave out the package of the shaping VM, whose first build takes a while
    #[arg(long)]
    no_image: bool,
    #[command(flatten)]
    pacer: pacer::Choice,
}

pub(crate) fn require() -> Result<()> {
    tools::require(&[DPKG, DPKG_DEB, DPKG_SHLIBDEPS, GZIP, STRIP])
}

/// Builds the packages, and prints their paths.
pub(crate) fn run(options: &Options) -> Result<()> {
    require()?;
    let out = match &options.out {
        Some(out) => path::absolute(out)?,
        None => workspace::target_dir()?.join("dist"),
    };
    fs::create_dir_all(&out)?;
    println!("{}", command_package(&options.pacer.resolve()?, &out)?.display());
    if !options.no_image {
        println!("{}", image_package(&image::build()?, &out)?.display());
    }
    Ok(())
}

pub(crate) fn command_package(pacer: &Pacer, out: &Path) -> Result<PathBuf> {
    const PROGRAM: &str = "usr/bin/pacer";
    const DOC: &str = "usr/share/doc/pacer";

    let package = Package::new("pacer")?;
    fs::create_dir_all(package.path("usr/bin"))?;
    let mut strip = STRIP.command();
    strip.args(["--remove-section=.comment", "-o"]).arg(package.path(PROGRAM)).arg(pacer.path()).run()?;
    pacer.command().args(["manual", "--out"]).arg(package.path("usr/share")).read()?;
    package.compress("usr/share/man")?;

    for (source, path) in FILES {
        package.copy(source, path)?;
    }
    for unit in UNITS {
        package.copy(format!("packaging/systemd/{unit}"), &format!("lib/systemd/system/{unit}"))?;
    }
    for page in files_under(&workspace::root().join("docs"))? {
        package.copy(Path::new("docs").join(&page), &format!("{DOC}/{}", page.display()))?;
    }
    for script in ["postinst", "prerm", "postrm"] {
        package.copy(format!("packaging/debian/{script}"), &format!("DEBIAN/{script}"))?;
        package.make_executable(&format!("DEBIAN/{script}"))?;
    }
    copyright::write(&package, DOC, &copyright::linked("Cargo.toml".as_ref(), &["--package=pacer"])?)?;

    let helpers = "systemd | systemd-standalone-sysusers, systemd | systemd-standalone-tmpfiles";
    let depends = format!("{}, {helpers}", package.libraries(PROGRAM)?);
    package.build(&depends, out)
}

pub(crate) fn image_package(image: &Path, out: &Path) -> Result<PathBuf> {
    let package = Package::new("pacer-shaper-vm")?;
    for file in ["pacer-loader", "pacer-shaper"] {
        package.copy(image.join(file), &format!("usr/lib/pacer/image/{file}"))?;
    }
    package
        .copy("packaging/debian/pacer-shaper-vm.lintian", "usr/share/lintian/overrides/pacer-shaper-vm")?;

    let unikernel = Path::new("shaper-vm/unikernel/Cargo.toml");
    let mut crates = copyright::linked(unikernel, &["--workspace", "--target=x86_64-unknown-hermit"])?;
    let (kernel, selection) = image::kernel_manifest()?;
    crates.extend(copyright::linked(&kernel, &selection)?);
    copyright::write(&package, "usr/share/doc/pacer-shaper-vm", &crates)?;
    // The supervisor and the VM must speak one version of the control channel.
    package.build(&format!("pacer (= {VERSION}), qemu-system-x86"), out)
}
