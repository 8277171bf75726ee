//! The public Rust interface: programs that were written for a release must compile against today's libraries.
//!
//! Those programs are the release's own commands, tests, examples and benchmarks, and one for each library that
//! [`program`] generates. They are members of a workspace whose manifests name today's libraries in place of the
//! release's. cargo-semver-checks cannot do this job, since it takes an item that is re-exported from another crate
//! for a removed one.

mod api;
mod program;
mod syntax;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::command::CommandExt;
use pacer_build::{cache, workspace};
use serde::Deserialize;
use serde_json::{Value, json};

use self::api::Api;
use crate::release::Release;

/// Libraries that only serve the tests. They count as dependents, and not as part of the interface.
const TEST_LIBRARIES: [&str; 5] = ["pacer-build", "pacer-compat", "pacer-e2e", "pacer-rig", "pacer-sim"];

/// The parts of `cargo metadata` that a manifest can be rebuilt from.
#[derive(Deserialize)]
struct Package {
    name: String,
    edition: String,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    req: String,
    features: Vec<String>,
    uses_default_features: bool,
    /// Set for a member of the workspace.
    path: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
    src_path: PathBuf,
}

impl Package {
    /// The name of its library in Rust source, if that is part of the interface.
    fn library(&self) -> Option<&str> {
        let library = self.targets.iter().find(|target| target.kind[0] == "lib")?;
        (!TEST_LIBRARIES.contains(&&*self.name)).then_some(&library.name)
    }
}

pub(crate) fn check(release: Release) -> Result<()> {
    let (released, today) = (packages(release.cargo()?)?, packages(workspace::cargo())?);
    let json = release.rustdoc()?;
    let libraries = released.iter().filter_map(Package::library);
    let api = Api::load(libraries.map(|name| (name.into(), json.join(format!("{name}.json")))))?;

    let dependencies = dependencies(&released, &today)?;

    // The checkout's target directory has most of the dependencies checked already.
    let target = workspace::target_dir()?;
    let root = target.join("compat").join(release.version);
    cache::fresh(&root)?;
    for package in &released {
        let dir = root.join(&package.name);
        fs::create_dir(&dir)?;
        let mut manifest = manifest(package, &dependencies);
        if let Some(library) = package.library() {
            fs::write(dir.join("every_item.rs"), program::generate(&api, library)?)?;
            add_target(
                &mut manifest,
                "example",
                json!({ "name": format!("all_of_{library}"), "path": "every_item.rs" }),
            );
        }
        fs::write(dir.join("Cargo.toml"), toml::to_string(&manifest)?)?;
    }
    let members: Vec<_> = released.iter().map(|package| &package.name).collect();
    let profiles = &read_toml(&workspace::root().join("Cargo.toml"))?["profile"];
    let manifest = json!({ "workspace": { "resolver": "3", "members": members }, "profile": profiles });
    fs::write(root.join("Cargo.toml"), toml::to_string(&manifest)?)?;
    fs::write(root.join("Cargo.lock"), lock_file(&release.source()?)?)?;

    let mut cargo = workspace::cargo();
    cargo
        .args(["check", "--quiet", "--keep-going", "--workspace", "--all-targets", "--target-dir"])
        .arg(target);
    ensure!(
        cargo.current_dir(&root).status()?.success(),
        "programs for release {} do not compile against today's libraries: see the errors above. Keep a moved or \
         renamed item as a re-export. The programs are in {}",
        release.version,
        root.display()
    );
    Ok(())
}

fn packages(mut cargo: Command) -> Result<Vec<Package>> {
    let metadata = cargo.args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&metadata)?["packages"].take())?)
}

/// What every member depends on: today's libraries, and each outside crate that the release used. A library's
/// signatures may name a crate that is not its own dependency.
fn dependencies(released: &[Package], today: &[Package]) -> Result<Value> {
    let mut table = json!({});
    for name in released.iter().filter(|package| package.library().is_some()).map(|package| &package.name) {
        let package = today.iter().find(|package| package.name == *name);
        let package = package.with_context(|| format!("the released crate {name} is gone"))?;
        table[name] = json!({ "path": package.manifest_path.parent() });
    }
    let outside = || released.iter().flat_map(|package| &package.dependencies).filter(|it| it.path.is_none());
    for Dependency { name, req, .. } in outside() {
        let uses = || outside().filter(|other| other.name == *name);
        let features: BTreeSet<_> = uses().flat_map(|it| &it.features).collect();
        let defaults = uses().any(|it| it.uses_default_features);
        table[name] = json!({ "version": req, "features": features, "default-features": defaults });
    }
    Ok(table)
}

/// The manifest for all of a released package but its public library.
fn manifest(package: &Package, dependencies: &Value) -> Value {
    let mut manifest = json!({
        "package": { "name": format!("released-{}", package.name), "version": "0.0.0", "edition": package.edition },
        "lints": { "rust": { "warnings": "allow" } },
        "dependencies": dependencies,
    });
    for Dependency { name, .. } in
        package.dependencies.iter().filter(|it| TEST_LIBRARIES.contains(&&*it.name))
    {
        manifest["dependencies"][name] =
            json!({ "package": format!("released-{name}"), "path": format!("../{name}") });
    }
    for Target { name, kind, src_path } in &package.targets {
        // Unit tests are left out: they would have each program checked a second time.
        let target =
            json!({ "name": name, "path": src_path, "test": kind[0] == "test", "bench": kind[0] == "bench" });
        match &*kind[0] {
            "lib" if package.library().is_some() => {}
            "lib" => manifest["lib"] = target,
            "custom-build" => manifest["package"]["build"] = json!(src_path),
            kind => add_target(&mut manifest, kind, target),
        }
    }
    manifest
}

fn add_target(manifest: &mut Value, kind: &str, target: Value) {
    match &mut manifest[kind] {
        Value::Array(targets) => targets.push(target),
        absent => *absent = json!([target]),
    }
}

/// Today's lock file, and the release's versions of the crates that it lacks. Cargo drops what is not needed.
fn lock_file(released: &Path) -> Result<String> {
    let [mut lock, mut released] =
        [read_toml(&workspace::root().join("Cargo.lock"))?, read_toml(&released.join("Cargo.lock"))?];
    let packages = lock["package"].as_array_mut().context("Cargo.lock lists no packages")?;
    let names: BTreeSet<_> = packages.iter().map(|package| package["name"].to_string()).collect();
    let released: Vec<Value> = serde_json::from_value(released["package"].take())?;
    packages.extend(released.into_iter().filter(|package| !names.contains(&package["name"].to_string())));
    Ok(toml::to_string(&lock)?)
}

fn read_toml(file: &Path) -> Result<Value> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(toml::from_str(&text)?)
}
