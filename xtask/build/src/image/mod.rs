//! The shaping VM's image: `pacer-loader` for QEMU's `-kernel`, and `pacer-shaper` for its `-initrd`.
//!
//! The same sources, Rust version and C compiler give the same bytes, wherever the checkout and the cache are.

mod hermit;
mod ring;
mod sources;
pub(crate) mod toolchain;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};

use self::sources::{Lines, Package};
use self::toolchain::{Toolchain, cross};
use crate::command::CommandExt;
use crate::{cache, workspace};

/// Both files together stay under this many bytes.
const SIZE_LIMIT: u64 = 4_000_000;

/// One of the image's two programs.
struct Program {
    name: &'static str,
    target: &'static str,
    library: &'static str,
}

const LOADER: Program = Program { name: "pacer-loader", target: "x86_64-unknown-none", library: "core" };
const SHAPER: Program =
    Program { name: "pacer-shaper", target: "x86_64-unknown-hermit", library: "std,panic_abort" };

/// Builds the image. Its figures go to standard error, and its directory to standard output.
pub fn run() -> Result<()> {
    let builder = Builder::new()?;
    let dir = builder.build()?;
    for program in [LOADER, SHAPER] {
        let file = dir.join(program.name);
        let sum = sha256(&file)?;
        eprintln!("{:<14}{:>9} bytes  sha256 {sum}", program.name, fs::metadata(&file)?.len());
    }

    let (own, others): (Vec<_>, Vec<_>) = builder.packages()?.into_iter().partition(|package| package.own);
    eprintln!("\n{:<14}{:>9}{:>19}", "trusted code", "lines", "in unsafe modules");
    let mut total = Lines::default();
    for package in own {
        let mut lines = Lines::default();
        lines.add_dir(&package.dir.join("src"))?;
        total.code += lines.code;
        total.in_unsafe_modules += lines.in_unsafe_modules;
        eprintln!("{:<14}{:>9}{:>19}", package.name, lines.code, lines.in_unsafe_modules);
    }
    eprintln!("{:<14}{:>9}{:>19}", "total", total.code, total.in_unsafe_modules);
    eprintln!(
        "Also trusted: Hermit, Rust's library and {} crates, those for building included.\n",
        others.len()
    );
    println!("{}", dir.display());
    Ok(())
}

/// Builds the image and returns its directory.
pub fn build() -> Result<PathBuf> {
    Builder::new()?.build()
}

/// The manifest of the kernel in a built image, and the options that select what is built of it.
pub fn kernel_manifest() -> Result<(PathBuf, [&'static str; 5])> {
    let selection = ["--no-default-features", "--features", hermit::FEATURES, "--target", hermit::TARGET];
    Ok((cache::dir("image")?.join("hermit/Cargo.toml"), selection))
}

/// Checks the formatting and the lints of the unikernel and its loader.
pub fn lint() -> Result<()> {
    let builder = Builder::new()?;
    for program in [LOADER, SHAPER] {
        builder
            .toolchain
            .cargo(&builder.source)?
            .args(["fmt", "--check", "--package", program.name])
            .run()?;
        builder.cargo("clippy", &program)?.args(["--", "--deny", "warnings"]).run()?;
    }
    Ok(())
}

struct Builder {
    toolchain: Toolchain,
    cache: PathBuf,
    /// The workspace of the unikernel and its loader.
    source: PathBuf,
    /// Checkouts share the cache, so they take turns.
    _lock: File,
}

impl Builder {
    fn new() -> Result<Self> {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "the image builds on x86-64 Linux only"
        );
        let cache = cache::dir("image")?;
        let lock = cache::lock(&cache)?;
        let source = workspace::root().join("shaper-vm/unikernel");
        Ok(Self { toolchain: Toolchain::find(&cache)?, cache, source, _lock: lock })
    }

    fn build(&self) -> Result<PathBuf> {
        let (kernel, loader, library) = thread::scope(|scope| {
            let kernel = scope.spawn(|| hermit::object(&self.toolchain, &self.cache));
            let loader = scope.spawn(|| {
                let script = self.source.join("loader/link.ld");
                self.link(&LOADER, &["-Crelocation-model=static".into(), link_arg("-T", &script)])
            });
            let library = self.cargo("build", &SHAPER).and_then(|mut cargo| cargo.arg("--lib").run());
            let [kernel, loader] =
                [kernel, loader].map(|step| step.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            (kernel, loader, library)
        });
        let (kernel, loader, ()) = (kernel?, loader?, library?);
        let assembly = ring::assembly(&self.toolchain, &self.cache, &self.packages()?)?;
        let shaper = self.link(&SHAPER, &[link_arg("", &kernel), link_arg("", &assembly)])?;

        let size = fs::metadata(&loader)?.len() + fs::metadata(&shaper)?.len();
        ensure!(size < SIZE_LIMIT, "the image has grown to {size} bytes, and must stay under {SIZE_LIMIT}");
        let dir = workspace::target_dir()?.join("image");
        fs::create_dir_all(&dir)?;
        for (built, program) in [(loader, LOADER), (shaper, SHAPER)] {
            // A VM that starts meanwhile reads the old file or the new one, never a part.
            let partial = dir.join(".partial");
            fs::copy(&built, &partial).with_context(|| format!("cannot copy {}", built.display()))?;
            fs::rename(partial, dir.join(program.name))?;
        }
        Ok(dir)
    }

    /// Builds a program with further arguments for the compiler, and returns its path.
    fn link(&self, program: &Program, arguments: &[OsString]) -> Result<PathBuf> {
        self.cargo("rustc", program)?.args(["--bin", program.name, "--"]).args(arguments).run()?;
        Ok(self.target_dir(program).join(program.target).join("release").join(program.name))
    }

    fn cargo(&self, subcommand: &str, program: &Program) -> Result<Command> {
        let mut cargo = self.toolchain.cargo(&self.source)?;
        ring::configure(&mut cargo, &self.toolchain);
        cargo
            .args([subcommand, "--quiet", "--package", program.name])
            .args(cross(program.target, program.library))
            .arg("--target-dir")
            .arg(self.target_dir(program));
        Ok(cargo)
    }

    fn target_dir(&self, program: &Program) -> PathBuf {
        self.cache.join("target").join(program.name)
    }

    fn packages(&self) -> Result<Vec<Package>> {
        sources::packages(self.toolchain.cargo(&self.source)?, SHAPER.target)
    }
}

fn sha256(file: &Path) -> Result<String> {
    let line = Command::new("sha256sum").stdin(File::open(file)?).read()?;
    Ok(line.split(' ').next().unwrap_or_default().into())
}

fn link_arg(flag: &str, file: &Path) -> OsString {
    let mut argument = OsString::from(format!("-Clink-arg={flag}"));
    argument.push(file);
    argument
}
