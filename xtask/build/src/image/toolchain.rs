//! The compiler that builds the image and the clients for other systems, and how it is called.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::CommandExt;
use crate::workspace;

const VERSION: &str = "1.95.0";
const HOST: &str = "x86_64-unknown-linux-gnu";

/// Variables of the caller's that would change what is built.
const OVERRIDES: [&str; 9] = [
    "RUST",
    "CARGO_BUILD_",
    "CARGO_ENCODED_",
    "CARGO_INCREMENTAL",
    "CARGO_PKG_",
    "CARGO_PROFILE_",
    "CFLAGS",
    "HERMIT_",
    "CARGO_MANIFEST_",
];

/// Rust with the sources of its library, and LLVM's tools.
pub(crate) struct Toolchain {
    root: PathBuf,
}

impl Toolchain {
    /// Takes rustup's if it has the components, and otherwise installs conda-forge's into `cache`.
    pub(crate) fn find(cache: &Path) -> Result<Self> {
        let own = Self { root: cache.join(format!("rust-{VERSION}")) };
        if let Some(found) = Self::of_rustup().filter(Self::is_complete) {
            return Ok(found);
        }
        if !own.is_complete() {
            own.install(cache).with_context(|| {
                format!(
                    "this build needs Rust {VERSION} with its sources and LLVM's tools. Either run `rustup \
                     toolchain install {VERSION} -c rust-src -c llvm-tools -c clippy -c rustfmt`, or install \
                     micromamba, which then fetches them from conda-forge"
                )
            })?;
        }
        Ok(own)
    }

    fn of_rustup() -> Option<Self> {
        [VERSION, "1.95", "stable"].into_iter().find_map(|name| {
            let rustc = |args: &[&str]| {
                let mut command = Command::new("rustup");
                command.env("RUSTUP_AUTO_INSTALL", "0").args(["run", name, "rustc"]).args(args).read().ok()
            };
            rustc(&["--version"]).filter(|version| version.starts_with(&format!("rustc {VERSION} ")))?;
            Some(Self { root: rustc(&["--print", "sysroot"])?.trim().into() })
        })
    }

    fn is_complete(&self) -> bool {
        self.library().join("Cargo.lock").is_file() && self.llvm_path("llvm-objcopy").is_file()
    }

    fn install(&self, cache: &Path) -> Result<()> {
        eprintln!("installing Rust {VERSION} into {}", self.root.display());
        let packages =
            ["rust", "rust-src", &format!("rust-std-{HOST}")].map(|name| format!("{name}={VERSION}"));
        Command::new("micromamba")
            .env("MAMBA_ROOT_PREFIX", cache.join("mamba"))
            .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
            .arg(&self.root)
            .args(packages)
            .read()
            .map(drop)
    }

    /// The sources of the standard library.
    pub(crate) fn library(&self) -> PathBuf {
        self.root.join("lib/rustlib/src/rust/library")
    }

    fn llvm_path(&self, tool: &str) -> PathBuf {
        self.root.join("lib/rustlib").join(HOST).join("bin").join(tool)
    }

    /// The compiler, with unstable features allowed.
    pub(crate) fn rustc(&self) -> Command {
        let mut command = Command::new(self.root.join("bin/rustc"));
        command.env_remove("LD_LIBRARY_PATH").env("RUSTC_BOOTSTRAP", "1");
        command
    }

    /// One of LLVM's tools.
    pub(super) fn llvm(&self, tool: &str) -> Command {
        Command::new(self.llvm_path(tool))
    }

    /// Cargo in `dir`, set up so that its output depends on no path and on none of the caller's settings.
    pub(crate) fn cargo(&self, dir: &Path) -> Result<Command> {
        let bin = self.root.join("bin");
        let mut command = Command::new(bin.join("cargo"));
        for (name, _) in env::vars_os() {
            if name.to_str().is_some_and(|name| OVERRIDES.iter().any(|prefix| name.starts_with(prefix))) {
                command.env_remove(name);
            }
        }
        // `cargo run` puts its own toolchain's libraries first, and a compiler of the same version would load them.
        command.env_remove("LD_LIBRARY_PATH");
        let path = env::var_os("PATH").unwrap_or_default();
        let path: OsString = env::join_paths([bin.clone()].into_iter().chain(env::split_paths(&path)))?;
        command
            .current_dir(dir)
            .env("PATH", path)
            .env("RUSTC", bin.join("rustc"))
            .env("RUSTC_WRAPPER", workspace::root().join("xtask/build/src/image/rustc.sh"))
            // Hermit's target has no prebuilt library, and building one is an unstable feature.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTFLAGS", "")
            .env("PACER_RUST_LIBRARY", self.library());
        Ok(command)
    }
}

/// Cargo's arguments to build for `target`, with these crates of the standard library.
pub(super) fn cross(target: &str, library: &str) -> [String; 5] {
    [
        "--locked".into(),
        "--release".into(),
        format!("--target={target}"),
        format!("-Zbuild-std={library}"),
        "-Zbuild-std-features=compiler-builtins-mem".into(),
    ]
}
