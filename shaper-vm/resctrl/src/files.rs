//! The formats of resctrl's files.

use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

use crate::L3_RESOURCES;

/// Parses the file at `path`, less the space around its text. An error names the file.
pub(crate) fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Option<T>) -> io::Result<T> {
    let text = fs::read_to_string(path).map_err(|error| naming(path, &error))?;
    let text = text.trim();
    parse(text).ok_or_else(|| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{}: cannot understand {text:.200?}", path.display()),
        )
    })
}

pub(crate) fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

pub(crate) fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

/// A capacity bitmask, such as `7f0`.
pub(crate) fn mask(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

/// A cache's size in bytes, from a text such as `32768K`.
pub(crate) fn cache_size(text: &str) -> Option<u64> {
    decimal::<u64>(text.strip_suffix('K')?)?.checked_mul(1 << 10)
}

/// The value for `cache` in a list such as `0=7f0;1=7ff`.
fn value_of(list: &str, cache: u32) -> Option<&str> {
    let mut entries = list.split(';').filter_map(|entry| entry.split_once('='));
    entries.find_map(|(id, value)| (decimal(id) == Some(cache)).then_some(value))
}

/// The mask for `cache` in such a list.
pub(crate) fn mask_of(masks: &str, cache: u32) -> Option<u64> {
    mask(value_of(masks, cache)?)
}

/// The ways of `cache` that no group has, from a `bit_usage` file such as `0=HXSSEE00;1=XXSSSSSS`.
pub(crate) fn unused_ways(bit_usage: &str, cache: u32) -> Option<u64> {
    value_of(bit_usage, cache)?.chars().try_fold(0, |ways, usage| match usage {
        '0' | 'H' => Some(ways << 1 | 1),
        'X' | 'S' | 'E' | 'P' => Some(ways << 1),
        _ => None,
    })
}

/// The ways of L3 cache `cache` that a `schemata` file allows, for code or for data.
pub(crate) fn schemata(text: &str, cache: u32) -> Option<u64> {
    text.lines()
        // The kernel pads the resources' names to one width.
        .filter_map(|line| line.trim().split_once(':'))
        .filter(|(resource, _)| L3_RESOURCES.contains(resource))
        .map(|(_, masks)| mask_of(masks, cache))
        .reduce(|code, data| Some(code? | data?))?
}

/// A `tasks` file: a thread id on each line.
pub(crate) fn tasks(text: &str) -> Option<Vec<u32>> {
    text.lines().map(decimal).collect()
}

/// A `cpus_list` file, such as `2-3,8`.
pub(crate) fn cpus_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in text.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend((decimal::<u16>(first)?..=decimal(last)?).map(usize::from));
    }
    Some(cpus)
}
