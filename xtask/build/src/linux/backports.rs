//! Packages from Debian's backports, by way of a private apt state and the mirror that this machine uses.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache;
use crate::command::CommandExt;
use crate::tools::{self, APT_GET};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The files of `packages` from `suite`, which the cache keeps under `name`. If the suite no longer has them,
/// the error ends with `advice`.
pub(super) fn download(name: &str, suite: &str, packages: &[&str], advice: &str) -> Result<Vec<PathBuf>> {
    let dir = cache::dir("debs")?.join(name);
    cache::once(&dir, |draft| {
        tools::require(&[APT_GET])?;
        let list = packages.join(", ");
        eprintln!("Downloading {list} from {suite}");
        let state = tempfile::tempdir()?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        fs::write(state.path().join("status"), "")?;
        let source = format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror()?);
        fs::write(state.path().join("sources.list"), source)?;

        let apt = || apt_get(state.path());
        (apt().args(["update", "--error-on=any"]).read())
            .with_context(|| format!("cannot read {suite}. If Debian has retired it, {advice}"))?;
        (apt().args(["download", "--print-uris"]).args(packages).current_dir(draft).read())
            .with_context(|| format!("{suite} no longer has {list}: {advice}"))?;
        apt().arg("download").args(packages).current_dir(draft).read().map(drop)
    })?;
    fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect()
}

/// `apt-get` with the machine's settings, such as its proxy, but with its sources and lists in `state`.
fn apt_get(state: &Path) -> Command {
    let mut command = APT_GET.command();
    for (setting, name) in [
        ("State", ""),
        ("State::lists", "lists"),
        ("State::status", "status"),
        ("Cache", ""),
        ("Etc::sourcelist", "sources.list"),
        ("Etc::sourceparts", "-"),
    ] {
        command.arg("-o").arg(format!("Dir::{setting}={}", state.join(name).display()));
    }
    command
}

pub(super) fn mirror() -> Result<String> {
    // The label tells the main archive from the security one.
    let sources =
        APT_GET.command().args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
    let first = sources.lines().next().map(str::to_owned);
    first.context("apt knows no Debian mirror: this needs Debian, and `apt-get update` to have run")
}
