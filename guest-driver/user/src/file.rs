//! Reads the small text files that people edit, and reports where one is wrong.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// No key or configuration file is anywhere near this long.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// A key file or a configuration file that cannot be used. The message says how to fix it.
#[derive(Debug)]
pub struct FileError {
    /// The file at fault.
    pub path: PathBuf,
    /// The line at fault, counted from 1, when there is one.
    pub line: Option<usize>,
    /// What is wrong.
    pub message: String,
}

impl FileError {
    pub(crate) fn new(path: &Path, line: Option<usize>, message: impl Into<String>) -> Self {
        Self { path: path.to_owned(), line, message: message.into() }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.path.display(), self.message),
            None => write!(f, "{}: {}", self.path.display(), self.message),
        }
    }
}

impl std::error::Error for FileError {}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Reads UTF-8, or UTF-16 with a byte order mark, and ends every line with `\n`.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::new(path, None, format!("cannot read this file: {error}")))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(FileError::new(path, None, "longer than the limit of 1 MiB; is this the right file?"));
    }
    let text = decode(&bytes).ok_or_else(|| FileError::new(path, None, "not text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
