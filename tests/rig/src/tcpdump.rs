//! tcpdump on an Ethernet device, read while it runs.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_build::tools::TCPDUMP;

use crate::netns::Namespace;
use crate::process::Process;
use crate::scratch::Scratch;

const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// Marks a pcap file in this machine's byte order, with times in nanoseconds.
const MAGIC: u32 = 0xa1b2_3c4d;

pub(crate) struct Tcpdump {
    process: Process,
    file: File,
    parser: Parser,
}

impl Tcpdump {
    /// Keeps the first `snap` bytes of each frame that passes `filter`.
    pub(crate) fn start(
        scratch: &Scratch,
        host: &Namespace,
        device: &str,
        snap: u32,
        filter: &str,
    ) -> Result<Self> {
        let path = scratch.write("wire.pcap", [])?;
        let mut command = host.enter(&TCPDUMP.command());
        command.args(["-i", device, "-Z", "root", "-s", &snap.to_string(), "-B", "65536", "-U"]);
        command.args(["--immediate-mode", "--time-stamp-precision=nano", "-w"]).arg(&path).arg(filter);
        let mut process = Process::spawn(scratch, "tcpdump", &mut command)?;
        process.wait_for_line("listening on")?;
        Ok(Self { process, file: File::open(path)?, parser: Parser::default() })
    }

    /// The records since the last call.
    pub(crate) fn read(&mut self) -> Result<Vec<Record>> {
        self.file.read_to_end(&mut self.parser.pending)?;
        self.parser.advance()
    }

    /// What a pcap file of its records starts with.
    pub(crate) fn header(&self) -> &[u8] {
        &self.parser.header
    }

    /// Fails if it missed any packet.
    pub(crate) fn stop(&mut self) -> Result<()> {
        self.process.stop()?;
        ensure!(self.process.log()?.contains("\n0 packets dropped by kernel"), "tcpdump missed packets");
        Ok(())
    }
}

pub(crate) struct Record {
    /// Since the Unix epoch.
    pub(crate) at: Duration,
    /// Of the frame on the wire.
    pub(crate) length: u32,
    /// As a pcap file has it.
    pub(crate) bytes: Vec<u8>,
}

impl Record {
    /// As much of the frame as was kept.
    pub(crate) fn frame(&self) -> &[u8] {
        &self.bytes[RECORD_HEADER..]
    }
}

#[derive(Default)]
struct Parser {
    header: Vec<u8>,
    pending: Vec<u8>,
}

impl Parser {
    /// Takes the whole records from `pending`.
    fn advance(&mut self) -> Result<Vec<Record>> {
        let (mut rest, mut records) = (&self.pending[..], Vec::new());
        if self.header.is_empty() {
            let Some((header, tail)) = rest.split_at_checked(FILE_HEADER) else { return Ok(records) };
            ensure!(header.starts_with(&MAGIC.to_ne_bytes()), "not a pcap file with nanosecond times");
            (self.header, rest) = (header.into(), tail);
        }
        while let Some(header) = rest.get(..RECORD_HEADER) {
            let [seconds, nanos, kept, length] =
                [0, 1, 2, 3].map(|i| u32::from_ne_bytes(header.as_chunks().0[i]));
            let Some((bytes, tail)) = rest.split_at_checked(RECORD_HEADER + kept as usize) else { break };
            records.push(Record { at: Duration::new(seconds.into(), nanos), length, bytes: bytes.into() });
            rest = tail;
        }
        self.pending = rest.to_vec();
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_parses_the_same_byte_by_byte() -> Result<()> {
        let mut file = [&MAGIC.to_ne_bytes()[..], &[0; FILE_HEADER - 4]].concat();
        for (nanos, frame) in [(5, b"cell"), (9, b"note")] {
            file.extend([1, nanos, 4, 70].map(u32::to_ne_bytes).as_flattened().iter().chain(frame));
        }
        let (mut parser, mut records) = (Parser::default(), Vec::new());
        for byte in file {
            parser.pending.push(byte);
            records.extend(parser.advance()?);
        }
        let seen: Vec<_> = records.iter().map(|r| (r.at.as_nanos(), r.length, r.frame())).collect();
        assert_eq!(seen, [(1_000_000_005, 70, &b"cell"[..]), (1_000_000_009, 70, b"note")]);
        Ok(())
    }
}
