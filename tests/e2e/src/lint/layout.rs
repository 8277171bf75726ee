//! No crate under `shaper-vm/` depends on one under `guest-driver/`: the shaper's trusted code holds no guest's.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_build::workspace;
use pacer_rig::process::CommandExt;
use serde::Deserialize;

/// The manifests of the workspaces that have crates under `shaper-vm/`.
const WORKSPACES: [&str; 2] = ["Cargo.toml", "shaper-vm/unikernel/Cargo.toml"];

/// The part of `cargo metadata` that is read. It lists dependencies as declared, for any feature and any target.
#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    /// `dev`, `build`, or none for a normal dependency.
    kind: Option<String>,
    /// None for a crate from a registry, which cannot depend on one of ours.
    path: Option<PathBuf>,
}

pub(super) fn check() -> Result<()> {
    let mut packages = Vec::new();
    for manifest in WORKSPACES {
        let mut cargo = workspace::cargo();
        cargo.args(["metadata", "--no-deps", "--format-version=1", "--manifest-path", manifest]);
        let metadata: Metadata = serde_json::from_str(&cargo.read()?)?;
        packages.extend(metadata.packages);
    }
    let chains = forbidden_chains(&workspace::root().canonicalize()?, &packages)?;
    ensure!(
        chains.is_empty(),
        "move what is needed out of guest-driver/, or the test that needs it into tests/:\n  {}",
        chains.join("\n  ")
    );
    Ok(())
}

/// An application behind `/dev/pacerN` need not compile a shaper.
pub(super) fn library_alone() -> Result<()> {
    const LIBRARY: [&str; 3] = ["--package", "pacer-user", "--no-default-features"];
    let tree = workspace::cargo().args(["tree", "--edges", "normal"]).args(LIBRARY).read()?;
    ensure!(!tree.contains("/shaper-vm/"), "pacer-user depends on a crate of the shaper:\n{tree}");
    workspace::cargo().arg("clippy").args(LIBRARY).args(["--", "--deny", "warnings"]).run()
}

/// For each crate of the shaper, the shortest chain of dependencies to each crate of the guest that it reaches.
fn forbidden_chains(root: &Path, packages: &[Package]) -> Result<Vec<String>> {
    let by_manifest: BTreeMap<_, _> =
        packages.iter().map(|package| (&package.manifest_path, package)).collect();
    let is_under = |package: &Package, dir| package.manifest_path.starts_with(root.join(dir));
    for dir in ["shaper-vm", "guest-driver"] {
        ensure!(packages.iter().any(|package| is_under(package, dir)), "cargo lists no crate under {dir}/");
    }
    let mut chains = Vec::new();
    for start in packages.iter().filter(|package| is_under(package, "shaper-vm")) {
        let (mut queue, mut seen) = (VecDeque::from([(start, start.name.clone())]), BTreeSet::new());
        while let Some((package, chain)) = queue.pop_front() {
            if is_under(package, "guest-driver") {
                chains.push(chain);
                continue;
            }
            // Cargo builds a crate's development dependencies only for that crate's own tests.
            let is_built = |dependency: &&Dependency| {
                package.name == start.name || dependency.kind.as_deref() != Some("dev")
            };
            for dir in
                package.dependencies.iter().filter(is_built).filter_map(|dependency| dependency.path.as_ref())
            {
                let next = (by_manifest.get(&dir.join("Cargo.toml"))).with_context(|| {
                    format!("{chain} depends on {}, which is in no workspace that is checked", dir.display())
                })?;
                if seen.insert(dir) {
                    queue.push_back((next, format!("{chain} -> {}", next.name)));
                }
            }
        }
    }
    Ok(chains)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chains among four crates, given each dependency as the crate that has it, its kind, and its target.
    fn chains(edges: &[(&str, Option<&str>, &str)]) -> Vec<String> {
        let dirs = ["shaper-vm/engine", "config", "tests/sim", "guest-driver/core"]
            .map(|dir| Path::new("/top").join(dir));
        let package = |dir: &PathBuf| Package {
            name: dir.file_name().unwrap().display().to_string(),
            manifest_path: dir.join("Cargo.toml"),
            dependencies: (edges.iter().filter(|(from, ..)| dir.ends_with(from)))
                .map(|(_, kind, to)| Dependency {
                    kind: kind.map(str::to_owned),
                    path: dirs.iter().find(|dir| dir.ends_with(to)).cloned(),
                })
                .collect(),
        };
        forbidden_chains(Path::new("/top"), &dirs.each_ref().map(package)).unwrap()
    }

    #[test]
    fn every_kind_of_dependency_is_found_directly_and_through_others() {
        for kind in [None, Some("dev"), Some("build")] {
            assert_eq!(chains(&[("engine", kind, "core")]), ["engine -> core"]);
            let edges = [("engine", kind, "sim"), ("sim", None, "engine"), ("sim", None, "core")];
            assert_eq!(chains(&edges), ["engine -> sim -> core"]);
        }
    }

    #[test]
    fn what_the_shaper_never_builds_is_allowed() {
        let edges = [
            ("core", None, "engine"),
            ("engine", None, "config"),
            ("config", Some("dev"), "core"),
            ("engine", None, "serde"),
        ];
        assert!(chains(&edges).is_empty());
    }
}
