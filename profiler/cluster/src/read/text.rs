//! A text file as a stream, whatever its byte order mark and line ends.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const CHUNK: u64 = 1 << 16;
const LONGEST_LINE: usize = 1 << 20;

pub(super) struct Text {
    head: String,
    stream: Box<dyn Read>,
}

impl Text {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut rest: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            let file = File::open(path).context("cannot open it")?;
            Box::new(pacer_profiler::progress("reading", file.metadata()?.len()).wrap_read(file))
        };
        let mut start = Vec::new();
        rest.by_ref().take(CHUNK).read_to_end(&mut start)?;
        if let [order @ 0xff, 0xfe, ..] | [order @ 0xfe, 0xff, ..] = start[..] {
            rest.read_to_end(&mut start)?;
            let unit = if order == 0xff { u16::from_le_bytes } else { u16::from_be_bytes };
            let units: Vec<u16> = start[2..].as_chunks().0.iter().copied().map(unit).collect();
            start = String::from_utf16(&units).context("it is not valid UTF-16; save it as UTF-8")?.into();
        }
        while start.starts_with("\u{feff}".as_bytes()) {
            start.drain(..3);
        }
        ensure!(!start.starts_with(&[0x1f, 0x8b]), "it is compressed; use `zcat FILE | pacer cluster -`");
        ensure!(!start.contains(&0), "it is not text; save it as CSV in UTF-8");
        let head = decode(&start[..start.len().min(1 << 16)]).replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { head, stream: Box::new(Cursor::new(start).chain(rest)) })
    }

    /// The first lines, to tell the format by.
    pub(super) fn head(&self) -> &str {
        &self.head
    }

    pub(super) fn into_reader(self) -> impl Read {
        self.stream
    }

    /// Visits each line that is neither blank nor a comment, trimmed, and adds its number to any error.
    pub(super) fn each_line(mut self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut buffer = Vec::new();
        let (mut number, mut after_return) = (1u64, false);
        loop {
            let ended = self.stream.by_ref().take(CHUNK).read_to_end(&mut buffer)? == 0;
            if ended {
                buffer.push(b'\n');
            }
            let mut rest = &buffer[..];
            while let Some(end) = rest.iter().position(|&byte| byte == b'\n' || byte == b'\r') {
                let line = rest[..end].trim_ascii();
                if line.first().is_some_and(|&first| first != b'#') {
                    visit(line).with_context(|| format!("line {number}"))?;
                }
                number += u64::from(!(after_return && end == 0 && rest[0] == b'\n'));
                after_return = rest[end] == b'\r';
                rest = &rest[end + 1..];
            }
            if ended {
                return Ok(());
            }
            ensure!(
                rest.len() <= LONGEST_LINE,
                "line {number} is longer than 1 MiB; put one entry on a line"
            );
            buffer.drain(..buffer.len() - rest.len());
        }
    }
}

/// UTF-8 or, failing that, Latin-1.
pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), Cow::Borrowed)
}
