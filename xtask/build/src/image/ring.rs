//! `ring` for Hermit. Its build script compiles its C for that target, but not the assembly that it calls.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::sources::Package;
use super::toolchain::Toolchain;
use crate::cache::fresh;
use crate::command::CommandExt;

/// What `ring`'s build script needs to compile C for a target without a C library.
pub(super) fn configure(cargo: &mut Command, toolchain: &Toolchain) {
    cargo
        .env("CC_x86_64_unknown_hermit", "cc")
        .env("AR_x86_64_unknown_hermit", toolchain.llvm("llvm-ar").get_program())
        .env("CFLAGS_x86_64_unknown_hermit", "-fno-stack-protector -U_FORTIFY_SOURCE");
}

/// An archive of the assembly that comes with `ring`, made unless `cache` has it.
pub(super) fn assembly(toolchain: &Toolchain, cache: &Path, packages: &[Package]) -> Result<PathBuf> {
    let ring = packages.iter().find(|package| package.name == "ring").context("the image has no `ring`")?;
    let archive = cache.join(format!("ring-{}.a", ring.version));
    if archive.is_file() {
        return Ok(archive);
    }

    let pregenerated = ring.dir.join("pregenerated");
    let mut sources = Vec::new();
    for entry in fs::read_dir(&pregenerated)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.contains("x86_64") && name.ends_with("-elf.S") {
            sources.push(name);
        }
    }
    ensure!(!sources.is_empty(), "{} holds no x86-64 assembly", pregenerated.display());
    sources.sort();

    let dir = cache.join("target/ring");
    fresh(&dir)?;
    Command::new("cc")
        .current_dir(&dir)
        .args(["-c", "-fPIC", "-I"])
        .arg(ring.dir.join("include"))
        .arg("-I")
        .arg(&pregenerated)
        .args(sources.iter().map(|name| pregenerated.join(name)))
        .run()?;
    let objects = sources.iter().map(|name| Path::new(name).with_extension("o"));
    toolchain.llvm("llvm-ar").current_dir(&dir).args(["rcsD", "ring.a"]).args(objects).run()?;
    fs::rename(dir.join("ring.a"), &archive)?;
    Ok(archive)
}
