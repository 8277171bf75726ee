//! Whom `serve` admits: its flags for keys, and the files that they name.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::{MAX_KEYS, MAX_SERVER_KEYS};
use pacer_proxy::listener_keys;
use pacer_user::key::{self, KeyFile};
use pacer_user::{ClientName, Keyring, RevocationList};

const MAX_CLIENTS: usize = MAX_KEYS / KEYS_PER_CLIENT as usize;
/// More stack than reading a key uses.
const KEY_STACK: usize = 64 << 10;

/// A client with a shared key has two keys, since SOCKS has one of its own.
pub(crate) const KEYS_PER_CLIENT: u32 = 2;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct KeyArgs {
    /// The server's key or a client's shared key, from `pacer keygen`, or a directory of *.key files; repeat it for more
    #[arg(long = "key", value_name = "FILE|DIR", required = true)]
    pub paths: Vec<PathBuf>,
    /// The clients to refuse: a name on each line, and after it a time if credentials issued since are good
    #[arg(long, value_name = "FILE")]
    pub revoked: Option<PathBuf>,
}

impl KeyArgs {
    /// Each shared key gives its [`listener_keys`], named after its file.
    pub(crate) fn load(&self) -> Result<Keyring> {
        let keyring = self.read();
        zeroize::zeroize_stack::<KEY_STACK>();
        keyring
    }

    #[inline(never)] // Keeps its copies of keys in the part of the stack that `load` wipes.
    fn read(&self) -> Result<Keyring> {
        let files = files(&self.paths)?;
        let too_many = || {
            let fix = "for more clients, use `pacer keygen --server` and `pacer issue`";
            format!("--key names {} keys, and the limit is {MAX_CLIENTS}; {fix}", files.len())
        };
        ensure!(files.len() <= MAX_CLIENTS + MAX_SERVER_KEYS, too_many());
        let (mut keyring, mut seen) = (Keyring::default(), HashMap::new());
        keyring.revoked = self.revoked.as_deref().map(RevocationList::load).transpose()?.unwrap_or_default();
        for file in &files {
            let name = file.file_stem().unwrap_or_default().display().to_string();
            let secret =
                match key::load_any(file)? {
                    KeyFile::Shared(key)
                        if ClientName::new(&name).is_some_and(|name| keyring.revoked.covers(&name, 0)) =>
                    {
                        key
                    }
                    KeyFile::Shared(key) => {
                        keyring.keys.extend(listener_keys(&key));
                        keyring.names.resize(keyring.keys.len(), name);
                        key
                    }
                    KeyFile::Server(key) => {
                        keyring.server_keys.push(key);
                        key.secret
                    }
                    other => bail!(other.misplaced(
                        file,
                        "the server needs only the key that issued it, so keep it elsewhere"
                    )),
                };
            if let Some(first) = seen.insert(secret.0, file) {
                bail!("{} and {} hold the same key; give it once", first.display(), file.display());
            }
        }
        ensure!(keyring.keys.len() <= MAX_KEYS, too_many());
        let count = keyring.server_keys.len();
        ensure!(
            count <= MAX_SERVER_KEYS,
            "--key names {count} server keys, and the limit is {MAX_SERVER_KEYS}"
        );
        Ok(keyring)
    }
}

/// How many of the files that `--key` names are in force.
pub(crate) fn count(keyring: &Keyring) -> usize {
    keyring.keys.len() / KEYS_PER_CLIENT as usize + keyring.server_keys.len()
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
