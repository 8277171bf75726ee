//! A package's copyright file, and the licences of the crates that are linked into it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::tree::Tree;
use crate::command::CommandExt;
use crate::workspace;

/// A crate from outside this repository.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Crate {
    name: String,
    version: String,
    licence: String,
}

/// The crates that are linked into what `selection` picks from a manifest.
pub(super) fn linked(manifest: &Path, selection: &[&str]) -> Result<BTreeSet<Crate>> {
    let mut cargo = workspace::cargo();
    cargo.args(["tree", "--edges=normal,no-proc-macro", "--prefix=none", "--no-dedupe", "--format={p}|{l}"]);
    let tree = cargo.arg("--manifest-path").arg(manifest).args(selection).read()?;
    let outside = |line: &str| {
        let (package, licence) = line.split_once('|')?;
        let (name, version) = package.split_once(" v").filter(|(name, _)| !name.starts_with("pacer"))?;
        Some(Crate { name: name.into(), version: version.split(' ').next()?.into(), licence: licence.into() })
    };
    Ok(tree.lines().filter_map(outside).collect())
}

pub(super) fn write(tree: &Tree, doc: &str, crates: &BTreeSet<Crate>) -> Result<()> {
    let mit = fs::read_to_string(workspace::root().join("LICENSE-MIT"))?;
    let mut copyright = format!(
        "Copyright 2026 The Pacer authors\n\n\
         Pacer is licensed under the MIT licence below or, at your option, the Apache\n\
         License 2.0, which is in /usr/share/common-licenses/Apache-2.0.\n\n{mit}\n\
         Linked into it are Rust's standard library (MIT OR Apache-2.0) and these\n\
         crates, whose notices are in third-party.gz:\n\n"
    );
    let mut texts = BTreeMap::<String, BTreeSet<&str>>::new();
    for Crate { name, version, licence } in crates {
        writeln!(copyright, "  {name} {version}: {licence}")?;
        let source = workspace::downloaded("src", &format!("{name}-{version}"))?;
        for file in source.read_dir()? {
            let file = file?;
            let title = file.file_name().to_string_lossy().to_uppercase();
            let is_notice = ["LICEN", "COPYING", "NOTICE"].iter().any(|start| title.starts_with(start));
            if is_notice && file.path().is_file() {
                texts
                    .entry(String::from_utf8_lossy(&fs::read(file.path())?).into())
                    .or_default()
                    .insert(name);
            }
        }
    }
    let mut notices = String::new();
    for (text, names) in texts {
        writeln!(notices, "==== {} ====\n\n{text}", Vec::from_iter(names).join(", "))?;
    }
    tree.write(&format!("{doc}/copyright"), copyright)?;
    tree.write(&format!("{doc}/third-party"), notices)?;
    tree.compress(&format!("{doc}/third-party"))
}
