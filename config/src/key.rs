//! Key files: one pre-shared key each, as the line `pacer-key-v1` and 64 hexadecimal digits.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use pacer_abi::Key;

use crate::error::FileError;
use crate::private;
use crate::text::read_text;

const PREFIX: &str = "pacer-key-";
const VERSION: &str = "v1";

/// Draws a new key from the operating system's generator.
pub fn generate() -> io::Result<Key> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(Key(bytes))
}

/// Writes `key` to a new file that only its owner can read. An existing file is never replaced.
pub fn save(path: impl AsRef<Path>, key: &Key) -> Result<(), FileError> {
    let path = path.as_ref();
    let fail = |error: io::Error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            FileError::new(path, None, "already exists; choose another name, or remove it first")
        }
        _ => FileError::new(path, None, format!("cannot write this file: {error}")),
    };
    let text = format!(
        "# A secret shared by one Pacer client and its server.\n{PREFIX}{VERSION} {}\n",
        hex::encode(key.0)
    );
    let mut file = private::create(path).map_err(fail)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(|error| {
        // A partly written file would make the next attempt fail.
        let _ = fs::remove_file(path);
        fail(error)
    })
}

/// Reads a key file, and logs a warning if other users can read it too.
///
/// No error quotes the file's contents.
pub fn load(path: impl AsRef<Path>) -> Result<Key, FileError> {
    let path = path.as_ref();
    let key = parse(path, &read_text(path)?)?;
    if private::others_can_read(path) == Some(true) {
        tracing::warn!("other users can read the key in {0}; run `chmod 600 {0}`", path.display());
    }
    Ok(key)
}

fn parse(path: &Path, text: &str) -> Result<Key, FileError> {
    const MAKE_ONE: &str = "make one with `pacer keygen --out FILE`";
    let mut lines = (1..)
        .zip(text.lines())
        .map(|(number, line)| (number, line.split('#').next().unwrap_or(line).trim().to_ascii_lowercase()))
        .filter(|(_, line)| !line.is_empty());
    let Some((number, line)) = lines.next() else {
        return Err(FileError::new(path, None, format!("holds no key; {MAKE_ONE}")));
    };
    let fail = |message: &str| FileError::new(path, Some(number), message);
    let Some(line) = line.strip_prefix(PREFIX) else {
        return Err(fail(&format!("not a Pacer key, which starts with `{PREFIX}{VERSION}`; {MAKE_ONE}")));
    };
    let (version, digits) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    if version != VERSION {
        return Err(fail(&format!(
            "this Pacer reads only `{PREFIX}{VERSION}` keys; upgrade it, or {MAKE_ONE}"
        )));
    }
    let mut bytes = [0; 32];
    hex::decode_to_slice(digits.trim(), &mut bytes)
        .map_err(|_| fail("the key is not 64 hexadecimal digits; copy the file again"))?;
    match lines.next() {
        Some((number, _)) => {
            Err(FileError::new(path, Some(number), "text after the key; keep each key in a file of its own"))
        }
        None => Ok(Key(bytes)),
    }
}
