//! The container image of `cargo xtask dist`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pacer_build::{package, workspace};
use pacer_rig::http::Page;
use pacer_rig::kubernetes::{Image, Images};
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;
use rustix::fs::Mode;

/// What the application serves.
pub(super) const PAGE: Page = Page::new("/", 20_000, 0);

/// The images that `docs/operate/kubernetes.md` names.
pub(super) fn of_the_guide(pacer: &Pacer, scratch: &Scratch) -> Result<Images> {
    let archive = build(scratch, pacer.path(), &pacer.controller())?;
    Ok(Images::from([
        (
            concat!("registry.example.com/pacer:", env!("CARGO_PKG_VERSION")),
            Image::unpack(scratch, &archive)?,
        ),
        ("docker.io/nginxinc/nginx-unprivileged:1.28", Image::web_server(scratch, &PAGE.body())?),
    ]))
}

/// Builds an image of these programs, and returns its archive.
fn build(scratch: &Scratch, pacer: &Path, controller: &Path) -> Result<PathBuf> {
    let out = scratch.path("dist");
    fs::create_dir(&out)?;
    package::container_image(pacer, controller, &out)
}

/// Small programs stand in for Pacer's, which the tests of pods run.
pub(super) fn reproducible(scratch: &Scratch) -> Result<()> {
    let build = || build(scratch, "/bin/true".as_ref(), "/bin/false".as_ref());
    let first = build()?;
    let usual = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let second = build();
    rustix::process::umask(usual);
    ensure!(fs::read(&first)? == fs::read(second?)?, "a later build with another umask differs");

    let image = Image::unpack(scratch, &first)?;
    ensure!(image.config.user == "65532:65532", "its user is {}", image.config.user);
    let files = workspace::files_under(&image.root)?;
    let programs: Vec<_> = files.iter().filter(|file| file.iter().any(|part| part == "bin")).collect();
    ensure!(programs == ["usr/bin/pacer", "usr/bin/pacer-controller"].map(Path::new), "it has {programs:?}");
    for licence in ["libc6/copyright", "pacer/copyright", "pacer/third-party.gz"] {
        ensure!(files.contains(&Path::new("usr/share/doc").join(licence)), "it lacks {licence}");
    }
    Ok(())
}
