//! Captures as a NumPy archive, in the layout that WFlib's classifiers read.
//!
//! `X` has a row for each capture, and `y` the index of its label. An entry of a row is a packet's time in seconds,
//! positive from the client and negative from the server. Zeros end the row.

use std::io::{BufWriter, Cursor, Write};
use std::path::Path;

use anyhow::Result;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::dataset::Dataset;
use crate::packet::Packet;

/// Packets in a row. WFlib's models take no more.
const LONGEST: usize = 10_000;
/// The first packet's time, since 0 has no sign.
const FIRST_TIME: f64 = 1e-6;

/// A capture's row, without its zeros.
pub(crate) fn row(packets: &[Packet], is_down: impl Fn(&Packet) -> bool) -> Vec<f64> {
    let entry = |packet: &Packet| {
        let time = FIRST_TIME + (packet.at - packets[0].at) as f64 / 1e9;
        if is_down(packet) { -time } else { time }
    };
    packets.iter().take(LONGEST).map(entry).collect()
}

pub(crate) fn write(path: &Path, Dataset { samples, .. }: &Dataset) -> Result<()> {
    let (height, width) = (samples.len(), samples.iter().map(|sample| sample.row.len()).max().unwrap_or(0));
    let rows = samples
        .iter()
        .flat_map(|sample| sample.row.iter().copied().chain(std::iter::repeat(0.0)).take(width));
    let labels = samples.iter().map(|sample| (sample.label as u64).to_le_bytes());
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    add_array(&mut archive, "X", "<f8", &format!("{height}, {width}"), rows.map(f64::to_le_bytes))?;
    add_array(&mut archive, "y", "<i8", &format!("{height},"), labels)?;
    pacer_profiler::write_file(path, archive.finish()?.get_ref())
}

/// Writes an array in version 1.0 of the `.npy` format, whose header here takes 128 bytes.
fn add_array(
    archive: &mut ZipWriter<Cursor<Vec<u8>>>,
    name: &str,
    dtype: &str,
    shape: &str,
    mut entries: impl Iterator<Item = [u8; 8]>,
) -> Result<()> {
    archive.start_file(format!("{name}.npy"), SimpleFileOptions::default())?;
    let mut file = BufWriter::new(archive);
    file.write_all(b"\x93NUMPY\x01\x00\x76\x00")?;
    writeln!(file, "{:117}", format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape})}}"))?;
    entries.try_for_each(|entry| file.write_all(&entry))?;
    Ok(file.flush()?)
}
