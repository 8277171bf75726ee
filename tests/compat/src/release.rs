//! The releases that today's code must work with, each built from the git history into the cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use pacer_build::command::CommandExt;
use pacer_build::tools::{GIT, STRIP, TAR};
use pacer_build::{cache, workspace};
use pacer_rig::pacer::Pacer;

/// A row here puts a release under every check.
pub(crate) const RELEASES: [Release; 1] =
    [Release { version: "0.1.0", commit: "f1441b90036e6d54327bdb4e9e56ffa5f44e84dc" }];

#[derive(Clone, Copy)]
pub(crate) struct Release {
    pub(crate) version: &'static str,
    commit: &'static str,
}

impl Release {
    /// The directory that holds all that is built from it.
    pub(crate) fn dir(self) -> Result<PathBuf> {
        cache::dir(&format!("releases/{}", self.commit))
    }

    /// Its source tree.
    pub(crate) fn source(self) -> Result<PathBuf> {
        self.cached("source", |dir| {
            let archive = dir.join("source.tar");
            let mut git = GIT.command();
            git.args(["archive", self.commit]).stdout(File::create(&archive)?).current_dir(workspace::root());
            git.read().with_context(|| {
                format!(
                    "release {} is commit {}, which this checkout must have in its history. In a shallow clone, \
                     run `git fetch --unshallow`",
                    self.version, self.commit
                )
            })?;
            TAR.command().args(["--extract", "--file"]).arg(&archive).current_dir(dir).run()?;
            Ok(fs::remove_file(archive)?)
        })
    }

    /// Its `pacer` command.
    pub(crate) fn pacer(self) -> Result<Pacer> {
        let mut cargo = self.cargo()?;
        let dir = self.cached("bin", |dir| {
            cargo.args(["build", "--quiet", "--locked", "--workspace", "--bin", "pacer"]).run()?;
            // An emulated guest unpacks a copy of it, which debugging symbols would make several times as large.
            STRIP.command().arg(self.dir()?.join("target/debug/pacer")).arg("-o").arg(dir.join("pacer")).run()
        })?;
        Ok(Pacer::at(dir.join("pacer")))
    }

    /// The directory with its Debian packages, as its own `cargo xtask dist` makes them.
    pub(crate) fn packages(self) -> Result<PathBuf> {
        let (pacer, mut cargo) = (self.pacer()?, self.cargo()?);
        self.cached("packages", |dir| {
            // In a shared cache, cargo would take today's crates for the release's.
            cargo.env("XDG_CACHE_HOME", self.dir()?.join("cache"));
            cargo.args(["run", "--quiet", "--locked", "--package", "xtask", "--", "dist", "--pacer"]);
            cargo.arg(pacer.path()).arg("--out").arg(dir).read().map(drop)
        })
    }

    /// The directory with rustdoc's JSON for each of its libraries.
    pub(crate) fn rustdoc(self) -> Result<PathBuf> {
        let mut cargo = self.cargo()?;
        self.cached("rustdoc", |dir| {
            // The JSON output is not stable yet.
            cargo.env("RUSTC_BOOTSTRAP", "1");
            cargo.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json --cap-lints allow");
            cargo.args(["doc", "--quiet", "--locked", "--workspace", "--lib", "--no-deps"]).run()?;
            Ok(fs::rename(self.dir()?.join("target/doc"), dir)?)
        })
    }

    /// Cargo, in its source tree and with a target directory of its own.
    pub(crate) fn cargo(self) -> Result<Command> {
        let mut cargo = workspace::cargo();
        cargo.current_dir(self.source()?).env("CARGO_TARGET_DIR", self.dir()?.join("target"));
        cargo.env("CARGO_INCREMENTAL", "0");
        Ok(cargo)
    }

    /// The directory `name`, which `fill` makes the first time. `fill` may not ask for another such directory.
    fn cached(self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let dir = self.dir()?.join(name);
        if !dir.is_dir() {
            let _lock = cache::lock(&self.dir()?)?;
            cache::once(&dir, fill)?;
        }
        Ok(dir)
    }
}
