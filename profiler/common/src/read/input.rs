//! A text file or standard input, as a stream whose start can be inspected first.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pacer_config::text::{self, LineEnd, Lines};

use super::foreign;

const HEAD: u64 = 1 << 16;
const MAX_LINE: u64 = 1 << 20;

pub(super) struct Input {
    /// The first lines, to tell the format by.
    pub head: String,
    /// All of the text, from its start.
    pub stream: Box<dyn Read>,
}

impl Input {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut rest = text::decode(if path == Path::new("-") {
            Box::new(io::stdin()) as Box<dyn Read>
        } else {
            let file = File::open(path).context("cannot open it")?;
            Box::new(crate::output::progress("reading", file.metadata()?.len()).wrap_read(file))
        });
        let mut start = Vec::new();
        rest.by_ref().take(HEAD).read_to_end(&mut start)?;
        foreign::refuse_binary(&start)?;
        Ok(Self { head: text::lossy(&start).into(), stream: Box::new(Cursor::new(start).chain(rest)) })
    }

    /// Visits each line that is not blank, trimmed, and adds its number to any error.
    pub(super) fn each_line(self, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        self.each_line_and_end(|number, line, _| visit(number, line))
    }

    /// Like [`each_line`](Self::each_line), and also says how each line ends.
    pub(super) fn each_line_and_end(
        self,
        mut visit: impl FnMut(u64, &[u8], LineEnd) -> Result<()>,
    ) -> Result<()> {
        let mut lines = Lines::new(BufReader::new(self.stream), MAX_LINE + 1);
        while let Some(text::Line { number, bytes, end }) = lines.next_line()? {
            ensure!(end != LineEnd::TooLong, "line {number} is longer than 1 MiB; put one entry on a line");
            let line = bytes.trim_ascii();
            if !line.is_empty() {
                visit(number, line, end).with_context(|| format!("line {number}"))?;
            }
        }
        Ok(())
    }
}
