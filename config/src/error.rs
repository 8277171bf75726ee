//! Says where a file is wrong.

use std::io;
use std::path::{Path, PathBuf};

/// A key file or a configuration file that cannot be used. The message says how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", path.display(), line.map_or(String::new(), |line| format!(":{line}")))]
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

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}
