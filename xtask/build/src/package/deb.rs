//! One binary package, from a tree of files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::command::CommandExt;
use crate::tools::{DPKG, DPKG_DEB, DPKG_SHLIBDEPS, GZIP};
use crate::workspace::{self, files_under};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Debian requires an address. This domain is reserved, and so is nobody's.
const MAINTAINER: &str = "The Pacer authors <maintainers@pacer.invalid>";

pub(super) struct Package {
    name: &'static str,
    /// Holds the tree at `debian/NAME`, where dpkg's tools expect it.
    dir: TempDir,
}

impl Package {
    pub(super) fn new(name: &'static str) -> Result<Self> {
        Ok(Self { name, dir: TempDir::with_prefix("pacer-dist-")? })
    }

    /// The place in the tree for what is installed at `/path`.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join("debian").join(self.name).join(path)
    }

    pub(super) fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(path);
        fs::create_dir_all(path.parent().context("a file lies in a directory")?)?;
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A relative `source` is in the checkout.
    pub(super) fn copy(&self, source: impl AsRef<Path>, path: &str) -> Result<()> {
        let source = workspace::root().join(source);
        self.write(path, fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?)
    }

    pub(super) fn compress(&self, path: &str) -> Result<()> {
        GZIP.command().args(["--best", "--no-name", "--recursive"]).arg(self.path(path)).run()
    }

    /// The packages of the shared libraries that a program in the tree needs.
    pub(super) fn libraries(&self, program: &str) -> Result<String> {
        fs::write(self.dir.path().join("debian/control"), "")?;
        let output =
            DPKG_SHLIBDEPS.command().current_dir(&self.dir).arg("-O").arg(self.path(program)).read()?;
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
        self.write(
            &changelog,
            format!("pacer ({VERSION}) unstable; urgency=medium\n\n{entry}\n\n -- {MAINTAINER}  {date}"),
        )?;
        self.compress(&changelog)?;

        let root = self.path("");
        let (mut conffiles, mut summed, mut kibibytes) = (String::new(), Vec::new(), 0);
        for file in files_under(&root)? {
            kibibytes += fs::metadata(root.join(&file))?.len().div_ceil(1024);
            if file.starts_with("etc") {
                conffiles += &format!("/{}\n", file.display());
            } else if !file.starts_with("DEBIAN") {
                summed.push(file);
            }
        }
        self.write("DEBIAN/md5sums", Command::new("md5sum").current_dir(&root).args(summed).read()?)?;
        if !conffiles.is_empty() {
            self.write("DEBIAN/conffiles", conffiles)?;
        }
        let architecture = DPKG.command().arg("--print-architecture").read()?;
        let architecture = architecture.trim();
        let source = if name == "pacer" { "" } else { "Source: pacer\n" };
        let rest = fs::read_to_string(workspace::root().join(format!("packaging/debian/{name}.control")))?;
        self.write(
            "DEBIAN/control",
            format!(
                "Package: {name}\n{source}Version: {VERSION}\nArchitecture: {architecture}\n\
                 Maintainer: {MAINTAINER}\nInstalled-Size: {kibibytes}\nDepends: {depends}\n{rest}"
            ),
        )?;

        // Whatever the builder's umask was.
        Command::new("chmod").args(["--recursive", "u=rwX,go=rX"]).arg(&root).run()?;
        let deb = out.join(format!("{name}_{VERSION}_{architecture}.deb"));
        DPKG_DEB
            .command()
            .args(["--root-owner-group", "-Zxz", "-z1", "--build"])
            .arg(root)
            .arg(&deb)
            .read()?;
        Ok(deb)
    }

    pub(super) fn make_executable(&self, path: &str) -> Result<()> {
        Ok(fs::set_permissions(self.path(path), Permissions::from_mode(0o755))?)
    }
}
