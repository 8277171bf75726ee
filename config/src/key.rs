//! Key files: shared keys, server keys, and the credentials that those issue.
//!
//! ```
//! use pacer_abi::ClientName;
//! use pacer_config::key::{self, KeyFile};
//!
//! let server_key = key::generate_server()?;
//! let name = ClientName::new("alice@example.com").expect("a valid name");
//! let credential = key::issue(&server_key, name, Some(std::time::Duration::from_secs(30 * 86_400)));
//! let download = KeyFile::Credential(credential).to_text();
//! # assert!(download.contains(" alice@example.com "));
//! # std::io::Result::Ok(())
//! ```

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use pacer_abi::{Claims, ClientKey, ClientName, Credential, Key, ServerKey};

use crate::error::FileError;
pub use crate::key_text::KeyFile;
use crate::private;
pub use crate::revocations::NAME_RULE;
use crate::text::read_text;
use crate::units::LAST_DATE;

/// Draws a new key from the operating system's generator.
pub fn generate() -> io::Result<Key> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(Key(bytes))
}

/// Like [`generate`], for a server's own key.
pub fn generate_server() -> io::Result<ServerKey> {
    generate().map(pacer_credential::server_key)
}

/// Makes a credential that is good from now on, for `lifetime` or for ever. No server needs to be told of it.
pub fn issue(key: &ServerKey, name: ClientName, lifetime: Option<Duration>) -> Credential {
    let issued = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let expires =
        lifetime.map_or(Claims::NEVER, |lifetime| issued.saturating_add(lifetime.as_secs()).min(LAST_DATE));
    pacer_credential::issue(key, Claims { name, issued, expires })
}

/// Writes `key` to a new file that only its owner can read. An existing file is never replaced.
pub fn save(path: impl AsRef<Path>, key: &Key) -> Result<(), FileError> {
    save_any(path, &KeyFile::Shared(*key))
}

/// Like [`save`], for a key of any kind.
pub fn save_any(path: impl AsRef<Path>, key: &KeyFile) -> Result<(), FileError> {
    let path = path.as_ref();
    let fail = |error: io::Error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            FileError::new(path, None, "already exists; choose another name, or remove it first")
        }
        _ => FileError::new(path, None, format!("cannot write this file: {error}")),
    };
    let text = key.to_text();
    let mut file = private::create(path).map_err(fail)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(|error| {
        // A partly written file would make the next attempt fail.
        let _ = fs::remove_file(path);
        fail(error)
    })
}

/// Reads a shared key, and logs a warning if other users can read its file too.
///
/// No error quotes the file's contents.
pub fn load(path: impl AsRef<Path>) -> Result<Key, FileError> {
    match load_any(&path)? {
        KeyFile::Shared(key) => Ok(key),
        other => {
            Err(other.misplaced(path.as_ref(), "this needs a shared key, from `pacer keygen --out FILE`"))
        }
    }
}

/// Like [`load`], for what a client dials with: a shared key or a credential.
pub fn load_client(path: impl AsRef<Path>) -> Result<ClientKey, FileError> {
    match load_any(&path)? {
        KeyFile::Shared(key) => Ok(key.into()),
        KeyFile::Credential(credential) => Ok(credential.into()),
        other => Err(other
            .misplaced(path.as_ref(), "keep it on the server, and give clients what `pacer issue` makes")),
    }
}

/// Like [`load`], for a server's own key.
pub fn load_server(path: impl AsRef<Path>) -> Result<ServerKey, FileError> {
    match load_any(&path)? {
        KeyFile::Server(key) => Ok(key),
        other => {
            Err(other.misplaced(path.as_ref(), "this needs a server's key, from `pacer keygen --server`"))
        }
    }
}

/// Like [`load`], for a key of any kind.
pub fn load_any(path: impl AsRef<Path>) -> Result<KeyFile, FileError> {
    let path = path.as_ref();
    let key = KeyFile::parse(path, &read_text(path)?)?;
    if private::others_can_read(path) == Some(true) {
        tracing::warn!("other users can read the key in {0}; run `chmod 600 {0}`", path.display());
    }
    Ok(key)
}
