//! The public items of a release's libraries, from rustdoc's JSON, and the paths by which a program names them.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rustdoc_types::{Crate, FORMAT_VERSION, Id, Item, ItemEnum, ItemKind};

/// rustdoc gives the module in which an item is defined, which is often private. Of the modules below the top
/// level of `std`, only these are part of a public path.
const STD_SUBMODULES: [&str; 5] = ["atomic", "fd", "mpsc", "net", "unix"];

/// Where an item is defined. A module and a function may share a path, so the kind is part of it.
type Definition = (Vec<String>, ItemKind);

/// One path by which a library offers an item.
pub(super) struct Export<'a> {
    pub(super) path: String,
    /// The item, and the library that defines it. `None` for a re-export from a crate that is not the release's.
    pub(super) target: Option<(&'a Crate, &'a Item)>,
}

pub(super) struct Api {
    libraries: BTreeMap<String, Crate>,
    /// For each item, one public path in the library that defines it.
    public_paths: HashMap<Definition, String>,
}

impl Api {
    /// Reads rustdoc's JSON for each library, by its name in Rust source.
    pub(super) fn load(files: impl Iterator<Item = (String, PathBuf)>) -> Result<Self> {
        let mut api = Self { libraries: BTreeMap::new(), public_paths: HashMap::new() };
        for (name, file) in files {
            let json = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            let library = serde_json::from_slice(&json).with_context(|| {
                format!(
                    "{} is not in version {FORMAT_VERSION} of rustdoc's format: in tests/compat/Cargo.toml, give \
                     rustdoc-types the minor version that is the file's `format_version`",
                    file.display()
                )
            })?;
            api.libraries.insert(name, library);
        }
        let mut public_paths = HashMap::new();
        for (name, library) in &api.libraries {
            for Export { path, target } in api.exports(name)? {
                if let Some((_, item)) = target.filter(|&(owner, _)| std::ptr::eq(owner, library)) {
                    public_paths.entry(definition(library, item.id)?).or_insert(path);
                }
            }
        }
        Ok(Self { public_paths, ..api })
    }

    pub(super) fn library(&self, name: &str) -> &Crate {
        &self.libraries[name]
    }

    /// Every path that starts with the library's name.
    pub(super) fn exports(&self, name: &str) -> Result<Vec<Export<'_>>> {
        let (library, mut exports) = (self.library(name), Vec::new());
        self.walk(library, &library.index[&library.root], name, &mut exports)?;
        Ok(exports)
    }

    fn walk<'a>(
        &'a self,
        library: &'a Crate,
        module: &Item,
        prefix: &str,
        exports: &mut Vec<Export<'a>>,
    ) -> Result<()> {
        let ItemEnum::Module(module) = &module.inner else {
            bail!("{prefix} imports all of something that is no module")
        };
        for child in module.items.iter().map(|id| &library.index[id]) {
            let (name, target) = match &child.inner {
                ItemEnum::Use(import) => {
                    let target = import.id.map_or(Ok(None), |id| self.resolve(library, id))?;
                    (Some(&import.name).filter(|_| !import.is_glob), target)
                }
                _ => (child.name.as_ref(), Some((library, child))),
            };
            let Some(name) = name else {
                let (owner, module) =
                    target.with_context(|| format!("{prefix} imports all of a foreign module"))?;
                self.walk(owner, module, prefix, exports)?;
                continue;
            };
            let path = format!("{prefix}::{name}");
            if let Some((owner, module @ Item { inner: ItemEnum::Module(_), .. })) = target {
                self.walk(owner, module, &path, exports)?;
            }
            exports.push(Export { path, target });
        }
        Ok(())
    }

    /// The item that `library` knows as `id`, if one of the release's libraries defines it.
    fn resolve<'a>(&'a self, library: &'a Crate, id: Id) -> Result<Option<(&'a Crate, &'a Item)>> {
        if let Some(item) = library.index.get(&id) {
            return Ok(Some((library, item)));
        }
        let (path, kind) = definition(library, id)?;
        let Some(owner) = self.libraries.get(&path[0]) else { return Ok(None) };
        let id = owner.paths.iter().find(|(_, summary)| summary.path == path && summary.kind == kind);
        let item = id.and_then(|(id, _)| owner.index.get(id));
        Ok(Some((owner, item.with_context(|| format!("rustdoc does not describe {}", path.join("::")))?)))
    }

    /// A public path of the item that `library` knows as `id`.
    pub(super) fn public_path(&self, library: &Crate, id: Id) -> Result<String> {
        let definition = definition(library, id)?;
        let segments: Vec<_> = definition.0.iter().map(String::as_str).collect();
        Ok(match segments[..] {
            [owner, ..] if self.libraries.contains_key(owner) => (self.public_paths.get(&definition))
                .with_context(|| format!("{} has no public path", segments.join("::")))?
                .clone(),
            ["std" | "core" | "alloc", module, ref inner @ .., name] => {
                let inner = inner.iter().copied().filter(|inner| STD_SUBMODULES.contains(inner));
                ["std", module].into_iter().chain(inner).chain([name]).collect::<Vec<_>>().join("::")
            }
            ["clap_builder", .., name] => format!("clap::{name}"),
            ["serde_core", module, .., name] => format!("serde::{module}::{name}"),
            ["tokio", module, .., name] => format!("tokio::{module}::{name}"),
            [owner, .., name] => format!("{owner}::{name}"),
            _ => bail!("{segments:?} is not the path of an item"),
        })
    }
}

fn definition(library: &Crate, id: Id) -> Result<Definition> {
    let summary = library.paths.get(&id).with_context(|| format!("rustdoc gives no path for {id:?}"))?;
    Ok((summary.path.clone(), summary.kind))
}
