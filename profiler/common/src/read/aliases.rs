//! One object under several paths, each of which needs its own line in a map.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use pacer_config::Map;
use percent_encoding::percent_decode_str;

use super::objects::{Objects, Options, firsts};
use super::path::{map_path, without_origin};

/// Further paths of objects, each with the path that stands for it. They hide nobody, so they are taken out
/// before clustering and put into the map afterwards.
#[derive(Debug)]
pub struct Aliases(Vec<(String, String)>);

impl Aliases {
    /// Takes the aliases out of the objects that were read from `input`.
    ///
    /// In a directory they are links to one file. Elsewhere they have one size, and differ only in slashes,
    /// `index.html`, a fragment or a query. Letter case matters to most servers, so it only gets a note.
    pub fn take(objects: &mut Objects, input: &Path, options: &Options) -> Result<Self> {
        let (paths, sizes) = (&objects.paths, &objects.sizes);
        let firsts = if input.is_dir() {
            firsts(paths.iter().map(|path| inode(input, path)).collect::<Result<Vec<_>>>()?.into_iter())
        } else {
            objects.notes.extend(note_on_case(paths, sizes));
            firsts(paths.iter().zip(sizes).map(|(path, size)| (page(path, options.keep_query), size)))
        };
        let others = firsts.iter().enumerate().filter(|&(i, &first)| i != first);
        let aliases: Vec<_> = others.map(|(i, &first)| (paths[i].clone(), paths[first].clone())).collect();
        objects.merge(&firsts);
        objects.notes.extend(aliases.first().map(|(alias, path)| {
            let count = aliases.len();
            format!("paths that count as one object with another: {count}, such as {alias:?} with {path:?}")
        }));
        Ok(Self(aliases))
    }

    /// Gives each alias the class of its object.
    pub fn add_to(&self, map: &mut Map) -> Result<()> {
        for (alias, path) in &self.0 {
            let class = map.get(map_path(path)?.replace('%', "%25").as_bytes());
            map.insert(&map_path(alias)?, class.with_context(|| format!("the map lacks {path:?}"))?);
        }
        Ok(())
    }
}

fn note_on_case(paths: &[String], sizes: &[u64]) -> Option<String> {
    let firsts = firsts(paths.iter().map(|path| path.to_ascii_lowercase()).zip(sizes));
    let mut twins = firsts.into_iter().enumerate().filter(|(i, first)| i != first);
    let (twin, first) = twins.next()?;
    Some(format!(
        "paths that differ from another of their size only in letter case: {}, such as {:?} from {:?}; if they \
         are one page, leave one out",
        1 + twins.count(),
        paths[twin],
        paths[first]
    ))
}

fn inode(root: &Path, path: &str) -> Result<(u64, u64)> {
    let file = root.join(percent_decode_str(path).decode_utf8()?.trim_start_matches('/'));
    let found = file.metadata().with_context(|| format!("cannot read {}", file.display()))?;
    Ok((found.dev(), found.ino()))
}

/// A path without the parts that servers commonly ignore, and its query if that counts.
fn page(path: &str, keep_query: bool) -> (Vec<u8>, &str) {
    let target = without_origin(path);
    let (path, query) = target.split_at(target.find(['?', '#']).unwrap_or(target.len()));
    let path: Vec<_> = percent_decode_str(path).collect();
    let mut parts: Vec<_> =
        path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
    parts.pop_if(|last| matches!(*last, b"index.html" | b"index.htm" | b"index.php"));
    (parts.join(&b'/'), if keep_query { query } else { "" })
}
