//! Durations, dates, sizes and numbers, as people and spreadsheets write them.

use std::time::{Duration, UNIX_EPOCH};

use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};

/// Reads a time with its unit, in any letter case: `200us`, `300 µs`, `1.5ms` or `1h 30m`.
pub fn duration(text: &str) -> Option<Nanos> {
    let text = text.trim().to_lowercase().replace(['µ', 'μ'], "u");
    humantime::parse_duration(&text).ok()?.as_nanos().try_into().ok()
}

/// Writes a time exactly, in the largest unit that allows that.
pub fn format_duration(nanos: Nanos) -> String {
    let units = [(SECONDS, "s"), (MILLIS, "ms"), (MICROS, "us")];
    let (size, unit) = units.into_iter().find(|&(size, _)| nanos.is_multiple_of(size)).unwrap_or((1, "ns"));
    format!("{}{unit}", nanos / size)
}

/// The last second of the year 9999.
pub(crate) const LAST_DATE: u64 = 253_402_300_799;

/// Reads a time in UTC, such as `2027-01-05T09:30:00Z`, as seconds since 1970.
pub fn date(text: &str) -> Option<u64> {
    Some(
        humantime::parse_rfc3339(&text.to_ascii_uppercase()).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs(),
    )
}

/// The inverse of [`date`].
pub fn format_date(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_DATE))).to_string()
}

/// The suffixes that a size may have, each with the bytes that it stands for.
pub type Units = [(&'static str, u64)];

/// The size of an object. A larger unit would mean that it had been rounded.
pub const BYTES: &Units = &[("bytes", 1), ("B", 1), ("", 1)];

/// An amount of memory, in lower case. As in QEMU, the units are binary.
pub const MEMORY: &Units =
    &[("m", 1 << 20), ("mb", 1 << 20), ("mib", 1 << 20), ("g", 1 << 30), ("gb", 1 << 30), ("gib", 1 << 30)];

/// Why a text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeError {
    /// It is no whole number of 0 or more, or lacks a unit that is allowed.
    Invalid,
    /// In `1.000`, the dot may or may not mark thousands.
    AmbiguousDot,
}

/// Reads a whole [`number`] and one of `units`, as bytes. A size that is too large is `u64::MAX`.
pub fn size(text: &str, units: &Units) -> Result<u64, SizeError> {
    let (digits, scale) = split_unit(text, units).ok_or(SizeError::Invalid)?;
    if let Ok(count) = digits.parse::<u64>() {
        return Ok(count.saturating_mul(scale));
    }
    let count = number(digits).filter(|n| *n >= 0.0 && n.fract() == 0.0).ok_or(SizeError::Invalid)?;
    if digits.matches('.').count() == 1 && is_grouped(digits, ".") {
        return Err(SizeError::AmbiguousDot);
    }
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "whole, and it saturates")]
    Ok((count as u64).saturating_mul(scale))
}

/// The text before the first of `units` that it ends with, and the bytes in that unit.
pub fn split_unit<'a>(text: &'a str, units: &Units) -> Option<(&'a str, u64)> {
    units.iter().find_map(|&(unit, scale)| Some((text.trim().strip_suffix(unit)?.trim(), scale)))
}

/// What may stand between thousands. The last is the no-break space of Latin-1, after `text::lossy`.
const GROUP_SEPARATORS: [&str; 9] = [",", ".", " ", "\u{a0}", "\u{202f}", "'", "\u{2019}", "_", "\u{fffd}a0"];

/// Reads a number with a decimal point or comma, an exponent, or separators between its thousands.
pub fn number(text: &str) -> Option<f64> {
    let text = text.strip_prefix(['+', '\'']).unwrap_or(text);
    if !text.starts_with(|first: char| first.is_ascii_digit() || first == '-' || first == '.') {
        return None;
    }
    let ungroup = |decimal: char| {
        let (whole, fraction) = text.split_once(decimal).unwrap_or((text, "0"));
        let separator = GROUP_SEPARATORS.into_iter().find(|separator| is_grouped(whole, separator))?;
        format!("{}.{fraction}", whole.replace(separator, "")).parse().ok()
    };
    text.parse()
        .ok()
        .or_else(|| ungroup('.'))
        .or_else(|| ungroup(','))
        .or_else(|| text.replace(',', ".").parse().ok())
}

/// Whether `separator` splits these digits into thousands.
fn is_grouped(text: &str, separator: &str) -> bool {
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    text.split_once(separator).is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && digits(first)
            && !first.starts_with('0')
            && rest.split(separator).all(|group| group.len() == 3 && digits(group))
    })
}
