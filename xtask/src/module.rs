//! `cargo xtask module`: builds the guest driver, and prints its path.

use std::path::PathBuf;

use anyhow::Result;
use pacer_build::linux::kernel::Kernel;
use pacer_build::module::build;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A built kernel's directory: the one with .config [default: the kernel of `cargo xtask linux`]
    #[arg(long, value_name = "DIR")]
    kernel: Option<PathBuf>,
    /// The compiler that built that kernel [default: found by its version]
    #[arg(long, value_name = "FILE", requires = "kernel")]
    rustc: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let module = match &options.kernel {
        Some(dir) => build(dir, options.rustc.as_deref())?,
        None => build(Kernel::build()?.build_dir(), None)?,
    };
    println!("{}", module.display());
    Ok(())
}
