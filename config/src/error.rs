//! Says where a file is wrong.

use std::path::{Path, PathBuf};
use std::{fmt, io};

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
