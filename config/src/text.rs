//! Turns the bytes of a file into text. Every reader of text in Pacer starts here.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::FileError;

/// Reads UTF-8, or UTF-16 with a byte order mark, as UTF-8 in which every line ends with `\n`.
///
/// Bytes that are not UTF-8 pass through, for the caller to refuse or to mark with [`lossy`].
pub fn decode(input: impl Read) -> impl BufRead {
    let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    BufReader::with_capacity(1 << 16, Newlines { input: utf8, after_cr: false })
}

/// Replaces CRLF and a lone CR with LF.
struct Newlines<R> {
    input: R,
    after_cr: bool,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (length, mut kept) = (self.input.read(buffer)?, 0);
            if length == 0 || !self.after_cr && !buffer[..length].contains(&b'\r') {
                return Ok(length);
            }
            for index in 0..length {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(self.after_cr && byte == b'\n'));
                self.after_cr = byte == b'\r';
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}

/// Reads a key or configuration file, of at most 1 MiB, with [`decode`]. All of it must be text.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    strict(path, read_file(path, 1, "is this the right file?")?)
}

/// Reads a whole file with [`decode`]. `fix` says what to do about one of over `mebibytes`.
pub fn read_file(path: &Path, mebibytes: u32, fix: &str) -> Result<Vec<u8>, FileError> {
    let unreadable = |error| FileError::new(path, None, format!("cannot read this file: {error}"));
    let too_long = || FileError::new(path, None, format!("longer than the limit of {mebibytes} MiB; {fix}"));
    let (file, limit) = (File::open(path).map_err(unreadable)?, u64::from(mebibytes) << 20);
    if file.metadata().map_err(unreadable)?.len() > limit {
        return Err(too_long());
    }
    // A pipe or a device has no length.
    let (mut file, mut bytes) = (file.take(limit + 1), Vec::new());
    decode(&mut file).read_to_end(&mut bytes).map_err(unreadable)?;
    if file.limit() == 0 { Err(too_long()) } else { Ok(bytes) }
}

/// The contents of the file at `path`, or an error on the first line that is not UTF-8.
pub fn strict(path: &Path, bytes: Vec<u8>) -> Result<String, FileError> {
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        FileError::new(path, Some(line), "not text; save it as UTF-8")
    })?;
    Ok(text.trim_start_matches(ZERO_WIDTH_SPACE).to_owned())
}

/// Writes each byte that is not UTF-8 as U+FFFD and two hexadecimal digits, so that different names
/// stay different. A reader calls [`check_decoded`] on the parts that it must get right.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    let marked = |chunk: std::str::Utf8Chunk<'_>| {
        chunk
            .invalid()
            .iter()
            .fold(chunk.valid().to_owned(), |text, byte| format!("{text}\u{fffd}{byte:02x}"))
    };
    str::from_utf8(bytes).map_or_else(|_| bytes.utf8_chunks().map(marked).collect(), Cow::Borrowed)
}

/// Fails if a path or a URL holds U+FFFD, which stands for bytes that could not be decoded.
pub fn check_decoded(path: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        !path.contains(char::REPLACEMENT_CHARACTER),
        "cannot decode {path:?}; save the file as UTF-8, or percent-encode the path's UTF-8 bytes"
    );
    Ok(())
}

/// What a byte order mark is anywhere but at the start, as in files that `cat` has joined.
const ZERO_WIDTH_SPACE: char = '\u{feff}';

/// Whether a character shows as nothing: white space, or the Ctrl-Z with which DOS ends a file.
pub fn is_blank(c: char) -> bool {
    c.is_whitespace() || c == ZERO_WIDTH_SPACE || c == '\u{1a}'
}

/// Splits the output of [`decode`] into lines, and holds only one of them in memory.
pub struct Lines<R> {
    input: R,
    max_length: u64,
    buffer: Vec<u8>,
    number: u64,
    last_end: LineEnd,
}

/// One line.
pub struct Line<'a> {
    /// Its number, from 1.
    pub number: u64,
    /// Its bytes, with the `\n` if it has one.
    pub bytes: &'a [u8],
    /// How it ends.
    pub end: LineEnd,
}

/// How a line ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineEnd {
    /// With `\n`.
    Newline,
    /// With the file. No line follows, even if the file grows.
    EndOfFile,
    /// At the limit on its length. The rest of it is skipped.
    TooLong,
}

impl<R: BufRead> Lines<R> {
    /// Lines of at most `max_length` bytes, the `\n` included.
    pub fn new(input: R, max_length: u64) -> Self {
        Self { input, max_length, buffer: Vec::new(), number: 0, last_end: LineEnd::Newline }
    }

    /// The next line, or `None` after the last.
    pub fn next_line(&mut self) -> io::Result<Option<Line<'_>>> {
        match self.last_end {
            LineEnd::Newline => {}
            LineEnd::EndOfFile => return Ok(None),
            LineEnd::TooLong => _ = self.input.skip_until(b'\n')?,
        }
        self.buffer.clear();
        let length = self.input.by_ref().take(self.max_length).read_until(b'\n', &mut self.buffer)?;
        self.number += 1;
        self.last_end = match self.buffer.last() {
            Some(b'\n') => LineEnd::Newline,
            _ if length as u64 == self.max_length => LineEnd::TooLong,
            _ => LineEnd::EndOfFile,
        };
        Ok((length > 0).then_some(Line { number: self.number, bytes: &self.buffer, end: self.last_end }))
    }
}
