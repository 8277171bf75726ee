//! Names in arrays of a fixed size, padded with zeros.

pub(crate) fn pad<const N: usize>(text: &str) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    bytes.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
    (!text.contains('\0')).then_some(bytes)
}

pub(crate) fn unpad(bytes: &[u8]) -> &str {
    core::str::from_utf8(bytes.split(|&b| b == 0).next().unwrap_or_default()).unwrap_or_default()
}

/// Whether the bytes are one or more ASCII letters, digits and `punctuation`, and then zeros.
pub(crate) fn is_name(bytes: &[u8], punctuation: &[u8]) -> bool {
    let len = bytes.iter().take_while(|b| b.is_ascii_alphanumeric() || punctuation.contains(b)).count();
    len > 0 && bytes.iter().skip(len).all(|&b| b == 0)
}
