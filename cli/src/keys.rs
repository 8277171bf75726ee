//! The keys that `serve` installs: two for each client, since SOCKS has one of its own.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::MAX_KEYS;
use pacer_proxy::listener_keys;
use pacer_user::{Key, key};

const MAX_CLIENTS: usize = MAX_KEYS / KEYS_PER_CLIENT as usize;
/// More stack than reading a key uses.
const KEY_STACK: usize = 64 << 10;

/// The keys of one client.
pub(crate) const KEYS_PER_CLIENT: u32 = 2;

/// Reads key files and directories of them. Returns the [`listener_keys`] of each client, and the name of each of those: its file's, without the extension.
pub(crate) fn load(paths: &[PathBuf]) -> Result<(Vec<Key>, Vec<String>)> {
    let keys = read(paths);
    zeroize::zeroize_stack::<KEY_STACK>();
    keys
}

#[inline(never)] // Keeps its copies of keys in the part of the stack that `load` wipes.
fn read(paths: &[PathBuf]) -> Result<(Vec<Key>, Vec<String>)> {
    let files = files(paths)?;
    ensure!(files.len() <= MAX_CLIENTS, "--key names {} keys, and the limit is {MAX_CLIENTS}", files.len());

    let (mut keys, mut seen) = (Vec::new(), HashMap::new());
    for file in &files {
        let key = key::load(file)?;
        if let Some(first) = seen.insert(key.0, file) {
            bail!("{} and {} hold the same key; give it once", first.display(), file.display());
        }
        keys.extend(listener_keys(&key));
    }
    let name = |file: &PathBuf| file.file_stem().unwrap_or_default().display().to_string();
    let names = files.iter().flat_map(|file| vec![name(file); KEYS_PER_CLIENT as usize]);
    Ok((keys, names.collect()))
}

/// How many clients hold the keys that [`load`] gave.
pub(crate) fn client_count(keys: &[Key]) -> usize {
    keys.len() / KEYS_PER_CLIENT as usize
}

/// The key files that `--key` names.
pub(crate) fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(files_in(path).with_context(|| format!("cannot list {}", path.display()))?);
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

/// What a shell's `*.key` would give, in any letter case.
fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().as_encoded_bytes().to_ascii_lowercase();
        if name.ends_with(b".key") && !name.starts_with(b".") {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
