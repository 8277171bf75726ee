//! One binary package, from a tree of files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::tree::Tree;
use crate::command::CommandExt;
use crate::tools::{DPKG, DPKG_DEB, DPKG_SHLIBDEPS};
use crate::workspace::{self, files_under};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Debian requires an address. This domain is reserved, and so is nobody's.
const MAINTAINER: &str = "The Pacer authors <maintainers@pacer.invalid>";

pub(super) struct Package {
    name: &'static str,
    /// Holds the tree at `debian/NAME`, where dpkg's tools expect it.
    dir: TempDir,
    pub(super) tree: Tree,
}

impl Package {
    pub(super) fn new(name: &'static str) -> Result<Self> {
        let dir = TempDir::with_prefix("pacer-dist-")?;
        Ok(Self { name, tree: Tree(dir.path().join("debian").join(name)), dir })
    }

    /// The packages of the shared libraries that a program in the tree needs.
    pub(super) fn libraries(&self, program: &str) -> Result<String> {
        fs::write(self.dir.path().join("debian/control"), "")?;
        let output =
            DPKG_SHLIBDEPS.command().current_dir(&self.dir).arg("-O").arg(self.tree.path(program)).read()?;
        Ok(output.trim().strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps named no library")?.into())
    }

    /// Adds the changelog and the control files, and returns the path of the `.deb` in `out`.
    pub(super) fn build(self, depends: &str, out: &Path) -> Result<PathBuf> {
        let name = self.name;
        let date = match std::env::var("SOURCE_DATE_EPOCH") {
            Ok(seconds) => format!("@{seconds}"),
            Err(_) => "now".into(),
        };
        let date = Command::new("date").args(["--utc", "--rfc-email", "--date", &date]).read()?;
        let changelog = format!("usr/share/doc/{name}/changelog");
        let entry = format!("  * Pacer {VERSION}. The repository's log has the changes.");
        self.tree.write(
            &changelog,
            format!("pacer ({VERSION}) unstable; urgency=medium\n\n{entry}\n\n -- {MAINTAINER}  {date}"),
        )?;
        self.tree.compress(&changelog)?;

        let root = self.tree.path("");
        let (mut conffiles, mut summed, mut kibibytes) = (String::new(), Vec::new(), 0);
        for file in files_under(&root)? {
            kibibytes += fs::metadata(root.join(&file))?.len().div_ceil(1024);
            if file.starts_with("etc") {
                conffiles += &format!("/{}\n", file.display());
            } else if !file.starts_with("DEBIAN") {
                summed.push(file);
            }
        }
        self.tree.write("DEBIAN/md5sums", Command::new("md5sum").current_dir(&root).args(summed).read()?)?;
        if !conffiles.is_empty() {
            self.tree.write("DEBIAN/conffiles", conffiles)?;
        }
        let architecture = DPKG.command().arg("--print-architecture").read()?;
        let architecture = architecture.trim();
        let source = if name == "pacer" { "" } else { "Source: pacer\n" };
        let rest = fs::read_to_string(workspace::root().join(format!("packaging/debian/{name}.control")))?;
        self.tree.write(
            "DEBIAN/control",
            format!(
                "Package: {name}\n{source}Version: {VERSION}\nArchitecture: {architecture}\n\
                 Maintainer: {MAINTAINER}\nInstalled-Size: {kibibytes}\nDepends: {depends}\n{rest}"
            ),
        )?;

        self.tree.normalize_modes()?;
        let deb = out.join(format!("{name}_{VERSION}_{architecture}.deb"));
        DPKG_DEB
            .command()
            .args(["--root-owner-group", "-Zxz", "-z1", "--build"])
            .arg(root)
            .arg(&deb)
            .read()?;
        Ok(deb)
    }
}
