//! Fields whose value is a comma-separated list (RFC 9110 §5.6.1).

use httparse::Header;

/// The elements of all fields called `name`, in order. `None` if there is no such field.
pub(super) fn field_elements<'a>(fields: &[Header<'a>], name: &str) -> Option<Vec<&'a [u8]>> {
    let mut named = fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name)).peekable();
    named.peek()?;
    Some(named.flat_map(|field| elements(field.value)).collect())
}

/// The elements of one value, without the white space around them. Empty ones do not count, and a comma in a quoted
/// string separates nothing.
pub(super) fn elements(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut place = Place::Unquoted;
    let is_separator = move |&byte: &u8| {
        place = match (place, byte) {
            (Place::Unquoted, b'"') | (Place::Escaped, _) => Place::Quoted,
            (Place::Quoted, b'"') => Place::Unquoted,
            (Place::Quoted, b'\\') => Place::Escaped,
            _ => place,
        };
        place == Place::Unquoted && byte == b','
    };
    value.split(is_separator).map(<[u8]>::trim_ascii).filter(|element| !element.is_empty())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Unquoted,
    Quoted,
    /// After a backslash in a quoted string.
    Escaped,
}
