//! The container image: an archive in the OCI image layout, with one layer.
//!
//! It has the two programs, the libraries that they load and everyone's licences, and no shell. Nothing in it depends on
//! the time, the builder or the order of a directory, so the same programs and libraries give the same digest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::copyright;
use super::deb::VERSION;
use super::tree::Tree;
use crate::command::CommandExt;
use crate::tools::{DPKG, GZIP, LDD, TAR};

/// What containerd calls the image once it is imported. No registry answers for `localhost`, so the name is nobody's.
const REPOSITORY: &str = "localhost/pacer";
const MEDIA_TYPE: &str = "application/vnd.oci.image";

/// glibc has both of these resolvers built in. The runtime mounts the files that they read.
const FILES: [(&str, &str); 3] = [
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
    ("etc/passwd", "root:x:0:0::/:/sbin/nologin\npacer:x:65532:65532::/:/sbin/nologin\n"),
    ("etc/group", "root:x:0:\npacer:x:65532:\n"),
];

/// The texts that the copyright files refer to.
const COMMON_LICENCES: [&str; 4] = ["Apache-2.0", "GPL-2", "GPL-3", "LGPL-2.1"];

/// Builds the image from those binaries, and returns the path of its archive in the directory `out`.
pub fn container_image(pacer: &Path, controller: &Path, out: &Path) -> Result<PathBuf> {
    let dir = TempDir::with_prefix("pacer-dist-")?;
    let (root, layout) = (Tree(dir.path().join("root")), Layout(Tree(dir.path().join("layout"))));
    install(&root, pacer, controller)?;

    let seconds = env::var("SOURCE_DATE_EPOCH").unwrap_or_else(|_| "0".into());
    let seconds: u64 = seconds.parse().context("SOURCE_DATE_EPOCH must be a number of seconds")?;
    let created = Command::new("date").args(["--utc", &format!("--date=@{seconds}"), "+%FT%TZ"]).read()?;
    let labels = json!({
        "org.opencontainers.image.title": "pacer",
        "org.opencontainers.image.description": "A tunnel whose packets' sizes, times and counts depend on no secret",
        "org.opencontainers.image.version": VERSION,
        "org.opencontainers.image.created": created.trim(),
        "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
    });
    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => bail!("there is no image for {other}"),
    };

    let layer = dir.path().join("layer.tar");
    archive(&root, seconds, &layer)?;
    let config = json!({
        "created": created.trim(),
        "architecture": architecture,
        "os": "linux",
        "config": {
            // In numbers, so that a kubelet can see that it is not root.
            "User": "65532:65532",
            "Env": ["PATH=/usr/bin"],
            "Entrypoint": ["pacer"],
            "Cmd": ["--help"],
            "Labels": labels,
        },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer)?)] },
    });
    GZIP.command().arg("--no-name").arg(&layer).run()?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
        "config": layout.add("config.v1+json", config.to_string())?,
        "layers": [layout.add("layer.v1.tar+gzip", fs::read(layer.with_extension("tar.gz"))?)?],
        "annotations": labels,
    });
    let mut entry = layout.add("manifest.v1+json", manifest.to_string())?;
    entry["platform"] = json!({ "architecture": architecture, "os": "linux" });
    entry["annotations"] = json!({
        "org.opencontainers.image.ref.name": VERSION,
        "io.containerd.image.name": format!("{REPOSITORY}:{VERSION}"),
    });
    let index = json!({ "schemaVersion": 2, "mediaType": format!("{MEDIA_TYPE}.index.v1+json"), "manifests": [entry] });
    layout.0.write("index.json", index.to_string())?;
    layout.0.write("oci-layout", json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
    layout.0.normalize_modes()?;

    let image = out.join(format!("pacer_{VERSION}_{architecture}.oci.tar"));
    archive(&layout.0, seconds, &image).and(Ok(image))
}

fn install(root: &Tree, pacer: &Path, controller: &Path) -> Result<()> {
    let mut libraries = BTreeSet::new();
    for (program, path) in [(pacer, "usr/bin/pacer"), (controller, "usr/bin/pacer-controller")] {
        root.strip(program, path)?;
        let loaded = LDD.command().env_clear().arg(program).read()?;
        libraries
            .extend(loaded.split_whitespace().filter_map(|word| word.strip_prefix('/')).map(str::to_owned));
    }
    for library in &libraries {
        root.copy(format!("/{library}"), library)?;
        root.set_mode(library, 0o755)?;
    }
    // dpkg may know a library under /usr.
    let owners =
        DPKG.command().arg("--search").args(libraries.iter().map(|path| format!("*/{path}"))).read()?;
    let packages: BTreeSet<_> = owners.lines().filter_map(|line| Some(line.split_once(": ")?.0)).collect();
    let copy_from_host = |path: &str| root.copy(format!("/{path}"), path);
    for package in packages {
        let name = package.split_once(':').map_or(package, |(name, _architecture)| name);
        copy_from_host(&format!("usr/share/doc/{name}/copyright"))?;
        // Names the library's source, and is where vulnerability scanners look in an image that has no dpkg.
        let status = DPKG.command().args(["--status", package]).read()?;
        root.write(&format!("var/lib/dpkg/status.d/{name}"), status)?;
    }
    copy_from_host("etc/os-release")?;
    for licence in COMMON_LICENCES {
        copy_from_host(&format!("usr/share/common-licenses/{licence}"))?;
    }
    let crates =
        copyright::linked("Cargo.toml".as_ref(), &["--package=pacer", "--package=pacer-controller"])?;
    copyright::write(root, "usr/share/doc/pacer", &crates)?;
    for (path, text) in FILES {
        root.write(path, text)?;
    }
    fs::create_dir(root.path("tmp"))?;
    root.normalize_modes()?;
    root.set_mode("tmp", 0o1777)
}

/// A directory in the OCI image layout.
struct Layout(Tree);

impl Layout {
    /// Stores a blob under its digest, and returns its descriptor.
    fn add(&self, kind: &str, blob: impl AsRef<[u8]>) -> Result<Value> {
        const NEW: &str = "blobs/sha256/new";
        self.0.write(NEW, &blob)?;
        let digest = sha256(&self.0.path(NEW))?;
        fs::rename(self.0.path(NEW), self.0.path(NEW).with_file_name(&digest))?;
        let (media_type, size) = (format!("{MEDIA_TYPE}.{kind}"), blob.as_ref().len());
        Ok(json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size }))
    }
}

fn archive(tree: &Tree, seconds: u64, file: &Path) -> Result<()> {
    let mut names: Vec<_> = tree.0.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.sort();
    let mut tar = TAR.command();
    tar.args(["--create", "--format=ustar", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    tar.arg(format!("--mtime=@{seconds}"))
        .arg("--file")
        .arg(file)
        .arg("--directory")
        .arg(&tree.0)
        .args(names)
        .run()
}

fn sha256(file: &Path) -> Result<String> {
    let line = Command::new("sha256sum").stdin(fs::File::open(file)?).read()?;
    Ok(line.split(' ').next().unwrap_or_default().into())
}
