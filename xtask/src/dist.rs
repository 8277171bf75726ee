//! `cargo xtask dist`: builds the Debian packages.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::Result;
use pacer_build::{image, package, workspace};
use pacer_rig::pacer;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to put the packages [default: dist in the target directory]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Leave out the package of the shaping VM, whose first build takes a while
    #[arg(long)]
    no_image: bool,
    #[command(flatten)]
    pacer: pacer::BinaryOption,
}

/// Builds the packages, and prints their paths.
pub(crate) fn run(options: &Options) -> Result<()> {
    package::require()?;
    let out = match &options.out {
        Some(out) => path::absolute(out)?,
        None => workspace::target_dir()?.join("dist"),
    };
    fs::create_dir_all(&out)?;
    println!("{}", package::command_package(options.pacer.resolve()?.path(), &out)?.display());
    if !options.no_image {
        println!("{}", package::image_package(&image::build()?, &out)?.display());
    }
    Ok(())
}
