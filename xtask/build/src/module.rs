//! Building the guest driver against a kernel.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::command::CommandExt;
use crate::linux::kernel::{Kernel, RUSTC, SERIES};
use crate::tools::{self, CLIPPY_DRIVER, MAKE, OBJDUMP};
use crate::workspace;

const OPTIONS: [&str; 4] = ["X86_64", "PCI", "MODULES", "RUST"];
/// A third of a kernel thread's stack.
const MAX_FRAME: u64 = (16 << 10) / 3;

/// Builds `pacer.ko` against the kernel in `dir`, and returns its path.
pub fn build(dir: &Path, rustc: Option<&Path>) -> Result<PathBuf> {
    build_from(&source(), dir, rustc, &workspace::target_dir()?.join("module"))
}

/// Like [`build`], from the module's directory `source` in any checkout, and into the directory `output`.
pub fn build_from(source: &Path, dir: &Path, rustc: Option<&Path>, output: &Path) -> Result<PathBuf> {
    make(source, dir, rustc, output)?.run()?;
    Ok(output.join("pacer.ko"))
}

/// The kernel's own rustfmt style and clippy lints, with warnings denied, the layering, and the size of each stack frame.
pub fn lint(kernel: &Kernel) -> Result<()> {
    check_layers(&source())?;
    Command::new("rustfmt").arg("--check").arg(source().join("pacer_main.rs")).run()?;
    let output = workspace::target_dir()?.join("module-lint");
    let mut make = make(&source(), kernel.build_dir(), None, &output)?;
    make.arg(format!("CLIPPY_DRIVER={}", CLIPPY_DRIVER.path()?.display()));
    make.args(["CLIPPY=1", "KRUSTFLAGS=-Dwarnings"]).run()?;
    check_frames(&build(kernel.build_dir(), None)?)
}

/// The abstractions know nothing of the driver, and the driver reaches the kernel's C side only through abstractions.
fn check_layers(dir: &Path) -> Result<()> {
    for file in
        workspace::files_under(dir)?.iter().filter(|file| file.extension().is_some_and(|it| it == "rs"))
    {
        let (words, fix) = match file.starts_with("abstractions") {
            true => (&["crate::", "pacer"][..], "pass that in from the driver"),
            false => (&["bindings"][..], "wrap it in abstractions/"),
        };
        let text = fs::read_to_string(dir.join(file))?;
        if let Some(word) = words.iter().find(|word| text.contains(*word)) {
            bail!("{} mentions `{word}`: {fix}", file.display());
        }
        let is_rusts = |word: &&str| {
            ["AtomicU", "AtomicI", "AtomicBool", "AtomicPtr"].iter().any(|it| word.starts_with(it))
        };
        if let Some(word) = text.split(|c: char| !c.is_alphanumeric()).find(is_rusts) {
            bail!(
                "{} uses `{word}`: use kernel::sync::atomic, which has the kernel's memory model",
                file.display()
            );
        }
    }
    Ok(())
}

fn check_frames(module: &Path) -> Result<()> {
    let (code, mut function) =
        (OBJDUMP.command().args(["--disassemble", "--demangle"]).arg(module).read()?, "");
    for line in code.lines() {
        function = line.strip_suffix(':').unwrap_or(function);
        let frame = line.split_once("sub    $0x").and_then(|(_, rest)| rest.strip_suffix(",%rsp"));
        let bytes = frame.map_or(Ok(0), |hex| u64::from_str_radix(hex, 16))?;
        ensure!(
            bytes <= MAX_FRAME,
            "{function} takes {bytes} bytes of the kernel's stack; keep it to {MAX_FRAME}"
        );
    }
    Ok(())
}

fn source() -> PathBuf {
    workspace::root().join("guest-driver/module")
}

fn make(source: &Path, dir: &Path, rustc: Option<&Path>, output: &Path) -> Result<Command> {
    tools::require(&[MAKE])?;
    let dir = path::absolute(dir)?;
    let wanted = inspect(&dir)?;
    let candidates = rustc.map_or(vec![Path::new("rustc"), Path::new(RUSTC)], |rustc| vec![rustc]);
    let matches =
        |rustc: &&Path| Command::new(rustc).arg("--version").read().is_ok_and(|is| is.trim() == wanted);
    let rustc = candidates.into_iter().find(matches).with_context(|| {
        format!("a module needs the very compiler that built its kernel, {wanted:?}: name it with --rustc")
    })?;
    fs::create_dir_all(output)?;
    let mut make = MAKE.command();
    make.arg("--silent").arg("-C").arg(dir).arg(format!("RUSTC={}", rustc.display()));
    make.arg(format!("M={}", source.display())).arg(format!("MO={}", output.display())).arg("modules");
    Ok(make)
}

/// Says all that a kernel's directory lacks, or else returns the version of its Rust compiler.
fn inspect(dir: &Path) -> Result<String> {
    let config = fs::read_to_string(dir.join(".config")).with_context(|| {
        format!("{} has no .config: give the directory in which the kernel was built", dir.display())
    })?;
    let value =
        |option: &str| config.lines().find_map(|line| line.strip_prefix(&format!("CONFIG_{option}=")));
    let off = OPTIONS.iter().filter(|option| value(option) != Some("y"));
    let mut missing: Vec<_> = off.map(|option| format!("CONFIG_{option}=y in .config")).collect();
    let absent =
        ["Module.symvers", "rust/libkernel.rmeta"].into_iter().filter(|file| !dir.join(file).is_file());
    missing.extend(absent.map(|file| format!("{file}, which building the kernel and its modules makes")));
    let release = fs::read_to_string(dir.join("include/config/kernel.release")).unwrap_or_default();
    if !release.is_empty() && !release.starts_with(&format!("{SERIES}.")) {
        missing.push(format!("the Rust interfaces of Linux {SERIES}: it is {}", release.trim()));
    }
    ensure!(missing.is_empty(), "the kernel in {} lacks:\n  {}", dir.display(), missing.join("\n  "));
    let version = value("RUSTC_VERSION_TEXT").context(".config does not say which rustc built the kernel")?;
    Ok(version.trim_matches('"').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_breach_of_the_layers_is_found() -> Result<()> {
        for (file, text, is_allowed) in [
            ("abstractions/task.rs", "use kernel::bindings;", true),
            ("abstractions/task.rs", "use crate::device::Device;", false),
            ("device.rs", "use crate::{abstractions::task, Atomic};", true),
            ("device.rs", "use kernel::bindings;", false),
            ("device.rs", "use core::sync::atomic::AtomicU64;", false),
        ] {
            let dir = tempfile::tempdir()?;
            fs::create_dir(dir.path().join("abstractions"))?;
            fs::write(dir.path().join(file), text)?;
            assert_eq!(check_layers(dir.path()).is_ok(), is_allowed, "{text} in {file}");
        }
        Ok(())
    }

    #[test]
    fn all_that_a_kernel_lacks_is_named() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let complaint = || inspect(dir.path()).unwrap_or_else(|error| error.to_string());
        assert!(complaint().contains("has no .config"));

        fs::create_dir_all(dir.path().join("include/config"))?;
        fs::write(dir.path().join("include/config/kernel.release"), "6.12.9\n")?;
        fs::write(dir.path().join(".config"), "CONFIG_X86_64=y\nCONFIG_PCI=y\n# CONFIG_RUST is not set\n")?;
        for lack in ["CONFIG_RUST=y", "CONFIG_MODULES=y", "Module.symvers", "libkernel.rmeta", "it is 6.12.9"]
        {
            assert!(complaint().contains(lack), "{lack} is not in {}", complaint());
        }
        assert!(!complaint().contains("CONFIG_PCI"));
        Ok(())
    }
}
