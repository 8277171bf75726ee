//! Decoding text, and reading times and sizes.

use std::io::{self, Read};

use pacer_config::text::{self, LineEnd, Lines};
use pacer_config::units::{self, BYTES, MEMORY, SizeError};

/// Gives one byte at each read, as a slow pipe may.
struct ByteByByte<'a>(&'a [u8]);

impl Read for ByteByByte<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}

#[test]
fn text_decodes_alike_wherever_its_reads_are_split() {
    let marked = "\u{feff}\u{e9}\r\n\r\n\u{1f600}\r\rb\n\nc";
    for bytes in [
        marked.as_bytes().to_vec(),
        marked.as_bytes()[3..].to_vec(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        for input in [&mut &bytes[..] as &mut dyn Read, &mut ByteByByte(&bytes)] {
            assert_eq!(io::read_to_string(text::decode(input)).unwrap(), "\u{e9}\n\n\u{1f600}\n\nb\n\nc");
        }
    }
}

#[test]
fn stray_bytes_are_marked_and_stay_different() {
    let [acute, grave] = [b"caf\xe9", b"caf\xe8"].map(|bytes| text::lossy(bytes));
    assert_ne!(acute, grave);
    assert!(text::check_decoded(&acute).is_err());
    text::check_decoded(&text::lossy("caf\u{e9}".as_bytes())).unwrap();
}

#[test]
fn a_long_line_is_cut_and_counts_once() {
    let (mut lines, mut found) = (Lines::new(&b"abc\ntoo long\nend"[..], 4), Vec::new());
    while let Some(line) = lines.next_line().unwrap() {
        found.push((line.number, line.bytes.to_vec(), line.end));
    }
    let expected =
        [(1, "abc\n", LineEnd::Newline), (2, "too ", LineEnd::TooLong), (3, "end", LineEnd::EndOfFile)];
    assert_eq!(found, expected.map(|(number, text, end)| (number, text.into(), end)));
}

#[test]
fn times_need_a_unit() {
    for (text, nanos) in
        [(" 1.5MS ", Some(1_500_000)), ("300 \u{b5}s", Some(300_000)), ("10", None), ("-1s", None)]
    {
        assert_eq!(units::duration(text), nanos, "{text}");
    }
}

#[test]
fn sizes_take_only_the_units_that_the_caller_allows() {
    for (text, allowed, size) in [
        ("1 500 bytes", BYTES, Ok(1500)),
        ("1.234.567,00", BYTES, Ok(1_234_567)),
        (&text::lossy(b"1\xa0500"), BYTES, Ok(1500)),
        ("9007199254740993", BYTES, Ok(9_007_199_254_740_993)),
        ("12.000", BYTES, Err(SizeError::AmbiguousDot)),
        ("12 kB", BYTES, Err(SizeError::Invalid)),
        ("64 mib", MEMORY, Ok(64 << 20)),
        ("99999999999999g", MEMORY, Ok(u64::MAX)),
        ("1.5g", MEMORY, Err(SizeError::Invalid)),
        ("64", MEMORY, Err(SizeError::Invalid)),
    ] {
        assert_eq!(units::size(text, allowed), size, "{text}");
    }
}
