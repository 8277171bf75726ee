//! Reads a segment table, or a folder of streams.

mod dash;
mod folder;
mod hls;
mod table;
mod title;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use pacer_config::text;

pub use self::folder::is_manifest;
use crate::corpus::Corpus;

/// A table's header lies within this many bytes of its start.
const HEAD: u64 = 16 << 10;

/// Whether this is a table with `video` and `segment` columns, or a folder that mostly holds DASH or HLS streams.
pub fn recognises(input: &Path) -> bool {
    if input.is_dir() {
        return folder::recognises(input);
    }
    let mut head = Vec::new();
    // Reading from a pipe would take bytes from its next reader.
    input.is_file()
        && File::open(input).and_then(|file| text::decode(file).take(HEAD).read_to_end(&mut head)).is_ok()
        && table::recognises(&text::lossy(&head))
}

/// A path that cannot be decoded is an error if it would go into a map, and otherwise gets a note.
pub(crate) fn corpus(input: &Path, for_map: bool) -> Result<Corpus> {
    let read = || {
        if input.is_dir() {
            return folder::read(input);
        }
        let (videos, undecodable) = table::read(&folder::read_text(input)?)?;
        match undecodable {
            Some(problem) if for_map => bail!(problem),
            Some(problem) => eprintln!("note: {}: {problem}", input.display()),
            None => {}
        }
        Corpus::new(videos, Vec::new())
    };
    read().with_context(|| input.display().to_string())
}
