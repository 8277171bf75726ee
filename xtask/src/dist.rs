//! `cargo xtask dist`: builds the Debian packages and the container image.

use std::fs;
use std::path::{self, PathBuf};

use anyhow::Result;
use pacer_build::command::CommandExt;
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
    /// Use this `pacer-controller` binary instead of building one
    #[arg(long, value_name = "FILE")]
    controller: Option<PathBuf>,
}

/// Builds the packages, and prints their paths.
pub(crate) fn run(options: &Options) -> Result<()> {
    package::require()?;
    let out = match &options.out {
        Some(out) => path::absolute(out)?,
        None => workspace::target_dir()?.join("dist"),
    };
    fs::create_dir_all(&out)?;
    let pacer = options.pacer.resolve()?;
    println!("{}", package::command_package(pacer.path(), &out)?.display());
    let controller = options.controller.as_ref().map_or_else(build_controller, |path| Ok(path.clone()))?;
    println!("{}", package::container_image(pacer.path(), &controller, &out)?.display());
    if !options.no_image {
        println!("{}", package::image_package(&image::build()?, &out)?.display());
    }
    Ok(())
}

/// In a build of its own, so that the features that it asks of shared crates stay out of `pacer`.
fn build_controller() -> Result<PathBuf> {
    workspace::cargo().args(["build", "--release", "--package", "pacer-controller"]).run()?;
    Ok(workspace::target_dir()?.join("release/pacer-controller"))
}
