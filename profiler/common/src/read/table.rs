//! Splits CSV and its relatives into rows and cells. What the columns mean is up to the caller.

use std::io::Read;
use std::iter;

use anyhow::Result;
use csv::{ByteRecord, Position, ReaderBuilder};
use pacer_config::text;

/// The bytes that may separate cells.
pub const DELIMITERS: [u8; 4] = *b",|;\t";

/// A row that is not blank.
pub struct Row {
    /// The line on which it starts, from 1.
    pub line: u64,
    /// Its cells, trimmed, without empty ones at its end. Stray bytes are marked by [`text::lossy`].
    pub cells: Vec<String>,
}

/// The rows of a stream from [`text::decode`].
pub fn rows(stream: impl Read, delimiter: u8) -> impl Iterator<Item = Result<Row>> {
    // Every row must end with a newline, since its line is counted back from its end.
    let stream = stream.chain(&b"\n"[..]);
    let mut reader =
        ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(stream);
    let mut record = ByteRecord::new();
    let mut next = move || {
        while reader.read_byte_record(&mut record)? {
            let mut cells: Vec<String> =
                record.iter().map(|cell| text::lossy(cell).trim_matches(text::is_blank).into()).collect();
            while cells.pop_if(|cell| cell.is_empty()).is_some() {}
            if !cells.is_empty() {
                let lines = record.as_slice().split(|&byte| byte == b'\n').count() as u64;
                // The record's own position is before any blank lines above it, so it is only a lower bound.
                let line =
                    (reader.position().line() - lines).max(record.position().map_or(1, Position::line));
                return Ok(Some(Row { line, cells }));
            }
        }
        Ok(None)
    };
    iter::from_fn(move || next().transpose())
}

/// The cells of a single line.
pub fn cells(line: &str, delimiter: u8) -> Vec<String> {
    rows(line.as_bytes(), delimiter).flatten().flat_map(|row| row.cells).collect()
}

/// A column's name as it is compared: in lower case, with letters and digits only.
pub fn column_name(cell: &str) -> String {
    cell.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether a row with this label sums up the others, as in a spreadsheet or from `wc`.
pub fn is_total(label: &str) -> bool {
    ["total", "sum", "grand total"].iter().any(|word| label.trim_end_matches(':').eq_ignore_ascii_case(word))
}

/// Whether a heading such as `size_kb` or `Size (MiB)` ends with a unit other than bytes.
pub(super) fn names_other_unit(heading: &str) -> bool {
    const UNITS: [&str; 11] =
        ["kb", "kib", "mb", "mib", "gb", "gib", "bits", "blocks", "kbytes", "kilobytes", "megabytes"];
    let name = column_name(heading);
    UNITS.iter().any(|unit| name.ends_with(unit))
}
