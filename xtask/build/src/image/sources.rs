//! The packages that go into the image, and their lines of code.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::CommandExt;

/// A package that the unikernel or its loader depends on.
pub(super) struct Package {
    pub(super) name: String,
    pub(super) version: String,
    pub(super) dir: PathBuf,
    /// Whether it is part of this repository.
    pub(super) own: bool,
}

/// Asks `cargo` for the packages of its workspace when built for `target`.
pub(super) fn packages(mut cargo: Command, target: &str) -> Result<Vec<Package>> {
    cargo.args(["metadata", "--locked", "--format-version=1", "--filter-platform", target]);
    let metadata: Value = serde_json::from_str(&cargo.read()?)?;
    let package = |json: &Value| {
        Some(Package {
            name: json["name"].as_str()?.into(),
            version: json["version"].as_str()?.into(),
            dir: Path::new(json["manifest_path"].as_str()?).parent()?.into(),
            own: json["source"].is_null(),
        })
    };
    (metadata["packages"].as_array().and_then(|all| all.iter().map(package).collect()))
        .context("cannot understand the output of `cargo metadata`")
}

/// Lines that are neither blank, comments nor tests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Lines {
    pub(super) code: usize,
    /// Those in assembly files and in modules that may use `unsafe`. Safe code there upholds its conditions.
    pub(super) in_unsafe_modules: usize,
}

impl Lines {
    /// Counts the files under `dir`.
    pub(super) fn add_dir(&mut self, dir: &Path) -> Result<()> {
        for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
            let path = entry?.path();
            match path.extension().and_then(|extension| extension.to_str()) {
                _ if path.file_stem().is_some_and(|stem| stem == "tests") => {}
                _ if path.is_dir() => self.add_dir(&path)?,
                Some(kind @ ("rs" | "s")) => self.add(&fs::read_to_string(&path)?, kind == "s"),
                _ => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, text: &str, assembly: bool) {
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        let is_code = |line: &&str| !(line.is_empty() || line.starts_with("//") || line.starts_with("# "));
        let code = product.lines().map(str::trim).filter(is_code).count();
        self.code += code;
        if assembly || ["allow(unsafe_code", "expect(unsafe_code"].iter().any(|mark| product.contains(mark)) {
            self.in_unsafe_modules += code;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_blanks_and_tests_do_not_count() {
        let mut lines = Lines::default();
        lines.add(
            "//! Safe.\n\nfn a() {\n    // Why.\n}\n#[cfg(test)]\nmod tests {\n    fn b() {}\n}\n",
            false,
        );
        lines.add("#![allow(unsafe_code)]\nunsafe fn c() {}\n", false);
        lines.add("# Entry.\ncli\n", true);
        assert_eq!(lines, Lines { code: 5, in_unsafe_modules: 3 });
    }
}
