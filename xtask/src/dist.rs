//! `cargo xtask dist`: builds the Debian packages and the container image.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::{Result, ensure};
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
    let pacer = options.pacer.resolve_with_controller()?;
    println!("{}", package::command_package(pacer.path(), &out)?.display());
    ensure!(pacer.controller().is_file(), "the container image needs {} too", pacer.controller().display());
    println!("{}", package::container_image(pacer.path(), &pacer.controller(), &out)?.display());
    if !options.no_image {
        println!("{}", package::image_package(&image::build()?, &out)?.display());
    }
    Ok(())
}
