//! The kernel, built once from Debian's source with `guest.config`.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::backports;
use crate::cache;
use crate::command::CommandExt;
use crate::tools::{self, BC, BISON, DPKG_DEB, FLEX, GCC, MAKE, TAR, XZ};

/// The kernel's Rust interfaces change with each series, so a module is written for one.
pub const SERIES: &str = "7.3";
const SUITE: &str = "trixie-backports";
const BINDGEN_VERSION: &str = "0.72.1";
const FRAGMENT: &str = include_str!("guest.config");

/// Debian's compiler, which comes with the source of `core`. The one on the PATH is likely rustup's.
pub const RUSTC: &str = "/usr/bin/rustc";
const LIBCLANG: &str = "/usr/lib/llvm-19/lib";
const PACKAGES: &str = "rustc-web rust-web-src libclang1-19 libclang-common-19-dev libelf-dev";

/// A built kernel in the cache.
pub struct Kernel {
    source: PathBuf,
    build: PathBuf,
    bindgen: PathBuf,
}

impl Kernel {
    /// Builds the kernel, or goes on with an interrupted build, unless the cache has it.
    pub fn build() -> Result<Self> {
        tools::require(&[BC, BISON, DPKG_DEB, FLEX, GCC, MAKE, TAR, XZ])?;
        let install =
            || format!("the kernel's toolchain is incomplete. On Debian 12: apt-get install {PACKAGES}");
        let compiler = Command::new(RUSTC).arg("--version").read().with_context(install)?;
        let dir = cache::dir(&format!("linux-{SERIES}"))?;
        let _lock = cache::lock(&dir)?;
        let bindgen = cache::cargo_tool("bindgen-cli", BINDGEN_VERSION, "bindgen")?;
        let kernel = Self { source: dir.join("source"), build: dir.join("build"), bindgen };

        // A module links only against crates from the very same compiler.
        let inputs = format!("{compiler}{}\n", settings(FRAGMENT).collect::<Vec<_>>().join("\n"));
        let stamp = dir.join("built-from");
        if kernel.image().is_file() && fs::read_to_string(&stamp).is_ok_and(|built| built == inputs) {
            return Ok(kernel);
        }
        fs::write(&stamp, "")?;
        cache::once(&kernel.source, unpack_source)?;
        kernel.make().arg("rustavailable").read().with_context(install)?;
        kernel.configure()?;
        eprintln!("Building Linux {SERIES} in {}. This takes ten minutes or more, once.", dir.display());
        let jobs = thread::available_parallelism().map_or(1, NonZero::get);
        kernel.make().arg(format!("--jobs={jobs}")).args(["bzImage", "modules"]).run()?;
        fs::write(stamp, inputs)?;
        Ok(kernel)
    }

    /// The file for QEMU's `-kernel`.
    pub fn image(&self) -> PathBuf {
        self.build.join("arch/x86/boot/bzImage")
    }

    /// The directory with `.config`, `Module.symvers` and the kernel's crates.
    pub fn build_dir(&self) -> &Path {
        &self.build
    }

    /// `make` with this kernel's directories and toolchain. For a module, add `M=SOURCE MO=OUTPUT modules`.
    pub fn make(&self) -> Command {
        let mut make = MAKE.command();
        make.env("LIBCLANG_PATH", LIBCLANG).arg("--silent").arg("-C").arg(&self.source);
        make.arg(format!("O={}", self.build.display())).arg(format!("BINDGEN={}", self.bindgen.display()));
        make.arg(format!("RUSTC={RUSTC}")).arg(format!("HOSTRUSTC={RUSTC}"));
        make
    }

    /// Kbuild tracks each option by its value, so doing this again keeps the objects of an earlier build.
    fn configure(&self) -> Result<()> {
        self.make().arg("tinyconfig").read()?;
        let file = self.build.join(".config");
        // Of two values for an option, the later one counts.
        fs::write(&file, fs::read_to_string(&file)? + FRAGMENT)?;
        self.make().arg("olddefconfig").read()?;
        let dropped = dropped(FRAGMENT, &fs::read_to_string(&file)?);
        ensure!(dropped.is_empty(), "Kconfig refused these lines of guest.config: {}", dropped.join(", "));
        Ok(())
    }
}

fn unpack_source(into: &Path) -> Result<()> {
    let package = format!("linux-source-{SERIES}");
    let advice = "backports keep only the latest series. Set SERIES and SUITE in xtask/build/src/linux/kernel.rs to \
                  one that Debian has, and port the guest driver and its abstractions to it";
    let wrapping = tempfile::tempdir_in(into)?;
    for deb in backports::download(&package, SUITE, &[&package], advice)? {
        DPKG_DEB.command().arg("--extract").arg(deb).arg(wrapping.path()).read()?;
    }
    let mut tar = TAR.command();
    // The register headers of one graphics driver are a third of the tree.
    tar.args(["--extract", "--strip-components=1", "--exclude=drivers/gpu/drm/amd/include", "--file"]);
    tar.arg(wrapping.path().join(format!("usr/src/{package}.tar.xz"))).current_dir(into);
    tar.stdin(Stdio::null()).run()
}

/// The lines of a configuration that set or unset an option.
fn settings(config: &str) -> impl Iterator<Item = &str> {
    config.lines().filter(|line| line.starts_with("CONFIG_") || line.starts_with("# CONFIG_"))
}

/// The settings of `fragment` that do not hold in `config`. Kconfig drops them without a word.
fn dropped<'a>(fragment: &'a str, config: &str) -> Vec<&'a str> {
    let holds = |setting: &str| match setting.strip_prefix("# ").and_then(|s| s.strip_suffix(" is not set")) {
        Some(option) => !config.lines().any(|line| line.starts_with(&format!("{option}="))),
        None => config.lines().any(|line| line == setting),
    };
    settings(fragment).filter(|setting| !holds(setting)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_kconfig_dropped_are_found() {
        let fragment = "# Remark\nCONFIG_A=y\nCONFIG_B=y\n# CONFIG_C is not set\n# CONFIG_D is not set\n";
        let config = "CONFIG_A=y\nCONFIG_B=m\nCONFIG_C=y\nCONFIG_DD=y\n";
        assert_eq!(dropped(fragment, config), ["CONFIG_B=y", "# CONFIG_C is not set"]);
    }
}
