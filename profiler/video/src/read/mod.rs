//! Reads a segment table, or a folder of streams.

mod dash;
mod folder;
mod hls;
mod table;

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::corpus::Corpus;

const LARGEST_FILE: u64 = 256 << 20;
/// A table's header lies within this many bytes of its start.
const HEAD: u64 = 16 << 10;

/// Whether this is a table with `video` and `segment` columns, or a folder that mostly holds DASH or HLS streams.
pub fn recognises(input: &Path) -> bool {
    if input.is_dir() {
        return folder::recognises(input);
    }
    // A look into a pipe would take bytes from its next reader.
    input.is_file() && start(input, HEAD).is_ok_and(|bytes| table::recognises(&decode(bytes)))
}

pub(crate) fn corpus(input: &Path) -> Result<Corpus> {
    let corpus = match input.is_dir() {
        true => folder::read(input),
        false => text(input).and_then(|text| Corpus::new(table::read(&text)?, Vec::new())),
    };
    corpus.with_context(|| input.display().to_string())
}

fn start(path: &Path, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn text(path: &Path) -> Result<String> {
    let bytes = start(path, LARGEST_FILE + 1)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "the file is above the limit of 256 MiB; split it");
    Ok(decode(bytes))
}

/// UTF-16 by its mark, or else UTF-8, or else Latin-1; with `\n` for every line end.
fn decode(bytes: Vec<u8>) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, ..] => String::from_utf8_lossy(&bytes).into_owned(),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|e| e.as_bytes().iter().copied().map(char::from).collect()),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
