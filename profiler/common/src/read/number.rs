//! The sizes and weights of objects, with their limits and their error messages.

use anyhow::{Context, Result, bail};
use pacer_config::units::{self, BYTES, SizeError};

/// The largest size of an object: 256 TiB.
pub const MAX_SIZE: u64 = 1 << 48;

/// The usual case, quickly: digits alone, too few to pass the limit.
pub(super) fn plain(text: &[u8]) -> Option<u64> {
    if !(1..=14).contains(&text.len()) {
        return None;
    }
    text.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + u64::from(byte - b'0')))
}

/// Whether this was meant as a number, though perhaps not as a valid one.
pub(super) fn is_numeric(text: &str) -> bool {
    units::split_unit(text, BYTES).and_then(|(digits, _)| units::number(digits)).is_some()
}

pub(super) fn size(text: &str) -> Result<u64> {
    match units::size(text, BYTES) {
        Ok(size @ ..=MAX_SIZE) => Ok(size),
        Ok(_) => bail!("{} is above the limit of 256 TiB", quoted(text)),
        Err(SizeError::Invalid) => {
            bail!("{} is not a size; write a whole number of bytes, such as 12345", quoted(text))
        }
        Err(SizeError::AmbiguousDot) => {
            bail!("in {}, the dot may or may not mark thousands; write digits alone", quoted(text))
        }
    }
}

pub(super) fn weight(text: &str) -> Result<f64> {
    units::number(text)
        .filter(|value| (0.0..=1e30).contains(value))
        .map(f64::abs)
        .with_context(|| format!("{} is not a weight; write a number of 0 or more", quoted(text)))
}

/// Short and escaped, for a message.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}
