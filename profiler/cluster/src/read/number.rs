//! Numbers as people and spreadsheets write them.

use anyhow::{Context, Result, ensure};

use crate::MAX_SIZE;

/// The usual case, quickly: digits alone, too few to pass the limit.
pub(super) fn plain(text: &[u8]) -> Option<u64> {
    if !(1..=14).contains(&text.len()) {
        return None;
    }
    text.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + u64::from(byte - b'0')))
}

/// Whether this was meant as a number, though perhaps not as a valid one.
pub(super) fn is_numeric(text: &str) -> bool {
    real(bare(text)).is_some()
}

pub(super) fn size(text: &str) -> Result<u64> {
    if let Some(size) = plain(text.as_bytes()) {
        return Ok(size);
    }
    let digits = bare(text);
    let advice = || format!("{} is not a size; write a whole number of bytes, such as 12345", quoted(text));
    let value = real(digits).filter(|value| *value >= 0.0 && value.fract() == 0.0).with_context(advice)?;
    ensure!(value <= MAX_SIZE as f64, "{} is above the limit of 256 TiB", quoted(text));
    ensure!(
        !(digits.matches('.').count() == 1 && is_grouped(digits, '.')),
        "in {}, the dot may or may not mark thousands; write digits alone",
        quoted(text)
    );
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "whole and in range")]
    Ok(value as u64)
}

pub(super) fn weight(text: &str) -> Result<f64> {
    real(text)
        .filter(|value| (0.0..=1e30).contains(value))
        .map(f64::abs)
        .with_context(|| format!("{} is not a weight; write a number of 0 or more", quoted(text)))
}

fn bare(text: &str) -> &str {
    ["bytes", "B"].iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text).trim()
}

fn real(text: &str) -> Option<f64> {
    let text = text.strip_prefix(['+', '\'']).unwrap_or(text);
    if !text.starts_with(|first: char| first.is_ascii_digit() || first == '-' || first == '.') {
        return None;
    }
    let ungroup = |decimal: char| {
        let (whole, fraction) = text.split_once(decimal).unwrap_or((text, "0"));
        let marks = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_'];
        let mark = marks.into_iter().find(|&mark| is_grouped(whole, mark))?;
        format!("{}.{fraction}", whole.replace(mark, "")).parse().ok()
    };
    text.parse()
        .ok()
        .or_else(|| ungroup('.'))
        .or_else(|| ungroup(','))
        .or_else(|| text.replace(',', ".").parse().ok())
}

/// Whether `mark` parts these digits into thousands.
fn is_grouped(text: &str, mark: char) -> bool {
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    text.split_once(mark).is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && digits(first)
            && !first.starts_with('0')
            && rest.split(mark).all(|group| group.len() == 3 && digits(group))
    })
}

/// Short and escaped, for a message.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}
