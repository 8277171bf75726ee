//! The files that a package or an image installs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::CommandExt;
use crate::tools::{GZIP, STRIP};
use crate::workspace;

/// The directory that stands for `/`.
pub(super) struct Tree(pub(super) PathBuf);

impl Tree {
    /// The place in the tree for what is installed at `/path`.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.0.join(path)
    }

    /// Like [`Self::path`], and makes the directories above it.
    fn new_path(&self, path: &str) -> Result<PathBuf> {
        let path = self.path(path);
        fs::create_dir_all(path.parent().context("a file lies in a directory")?)?;
        Ok(path)
    }

    pub(super) fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.new_path(path)?;
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A relative `source` is in the checkout.
    pub(super) fn copy(&self, source: impl AsRef<Path>, path: &str) -> Result<()> {
        let source = workspace::root().join(source);
        self.write(path, fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?)
    }

    /// Copies a program without its symbols.
    pub(super) fn strip(&self, program: &Path, path: &str) -> Result<()> {
        STRIP.command().args(["--remove-section=.comment", "-o"]).arg(self.new_path(path)?).arg(program).run()
    }

    pub(super) fn compress(&self, path: &str) -> Result<()> {
        GZIP.command().args(["--best", "--no-name", "--recursive"]).arg(self.path(path)).run()
    }

    pub(super) fn set_mode(&self, path: &str, mode: u32) -> Result<()> {
        Ok(fs::set_permissions(self.path(path), Permissions::from_mode(mode))?)
    }

    /// Lets everyone read and only the owner write, whatever the builder's umask was.
    pub(super) fn normalize_modes(&self) -> Result<()> {
        Command::new("chmod").args(["--recursive", "u=rwX,go=rX,a-s"]).arg(&self.0).run()
    }
}
