//! `pacer audit`, and labelled captures for it of any program's traffic.
//!
//! A [`Survey`] runs one tcpdump, and cuts what it saw into a capture for each sample. A verdict needs 20 samples
//! of each label and about 80 in all, in [`shuffled`] order.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{fmt, mem};

use anyhow::{Context, Result, ensure};
use etherparse::{LaxSlicedPacket, TransportSlice};
use serde_json::Value;

use super::capture::{FILE_HEADER, RECORD_HEADER};
use super::netns::Namespace;
use super::pacer::Pacer;
use super::process::{Process, wait_until};
use super::scratch::Scratch;
use super::tools::TCPDUMP;

/// The length of a note with its UDP header.
const NOTE: u16 = 208;

/// What `pacer audit --json` printed. It displays as one line.
pub(crate) struct Audit {
    /// `pass`, `leak` or `inconclusive`.
    pub(crate) verdict: String,
    /// A share of 1, like the next two.
    pub(crate) accuracy: f64,
    pub(crate) interval: [f64; 2],
    pub(crate) chance: f64,
    pub(crate) json: Value,
}

impl Audit {
    /// Runs a `pacer audit`. A leak is no error.
    pub(crate) fn run(command: &mut Command) -> Result<Self> {
        let output = command.arg("--json").output()?;
        let json: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| format!("pacer audit failed: {}", String::from_utf8_lossy(&output.stderr)))?;
        let fields = ["verdict", "accuracy", "interval", "chance"].map(|field| json[field].clone());
        let (verdict, accuracy, interval, chance) = serde_json::from_value(fields.into_iter().collect())?;
        Ok(Self { verdict, accuracy, interval, chance, json })
    }

    /// Fails unless the verdict on `what` is `verdict`.
    pub(crate) fn expect(&self, what: &str, verdict: &str) -> Result<()> {
        ensure!(self.verdict == verdict, "the audit of {what} should say {verdict}: {self}");
        Ok(())
    }

    /// The accuracy, the ends of its interval, and chance.
    pub(crate) fn percents(&self) -> [f64; 4] {
        [self.accuracy, self.interval[0], self.interval[1], self.chance].map(|share| 100.0 * share)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([accuracy, low, high, chance], clue) = (self.percents(), &self.json["clues"][0]);
        write!(f, "{accuracy:.1}% ({low:.1}% to {high:.1}%), chance {chance:.1}%: {}", self.verdict)?;
        match clue["feature"].as_str() {
            Some(feature) => write!(f, "; differs most: {feature}, with medians {}", clue["medians"]),
            None => Ok(()),
        }
    }
}

/// Each item `rounds` times, in one seeded shuffle, so that drift does not look like a leak.
pub(crate) fn shuffled<T>(items: &[T], rounds: usize) -> Vec<&T> {
    let mut order: Vec<_> = items.iter().cycle().take(items.len() * rounds).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order
}

struct Frame {
    at: SystemTime,
    ports: [u16; 2],
    is_note: bool,
    length: u32,
    /// As a pcap file has it.
    record: Vec<u8>,
}

/// Watches one server's port, over TCP or UDP.
pub(crate) struct Survey {
    tcpdump: Process,
    file: File,
    dir: PathBuf,
    port: u16,
    gap: Duration,
    header: Vec<u8>,
    pending: Vec<u8>,
    frames: Vec<Frame>,
    samples: Vec<(String, Range<SystemTime>, Option<u16>)>,
}

impl Survey {
    /// The wire counts as quiet after `gap` with nothing but notes.
    pub(crate) fn start(
        scratch: &Scratch,
        host: &Namespace,
        device: &str,
        port: u16,
        gap: Duration,
    ) -> Result<Self> {
        let (path, dir) = (scratch.write("survey.pcap", [])?, scratch.path("captures"));
        let mut command = host.enter(&TCPDUMP.command());
        command.args(["-i", device, "-Z", "root", "-s", "160", "-B", "32768", "-U", "--immediate-mode"]);
        command.args(["--time-stamp-precision=nano", "-w"]).arg(&path).args(["port", &port.to_string()]);
        let mut tcpdump = Process::spawn(scratch, "tcpdump", &mut command)?;
        tcpdump.wait_for_line("listening on")?;
        let (file, (header, pending, frames, samples)) = (File::open(path)?, Default::default());
        Ok(Self { tcpdump, file, dir, port, gap, header, pending, frames, samples })
    }

    /// Takes as a sample all that passes from now until `work` is done and the wire is quiet.
    pub(crate) fn sample<T>(&mut self, label: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = SystemTime::now();
        let result = work()?;
        self.wait_for_quiet()?;
        self.add(label, start..SystemTime::now(), None);
        Ok(result)
    }

    /// Takes as a sample what passed during `time`. Where samples overlap, `client` is this one's port.
    pub(crate) fn add(&mut self, label: &str, time: Range<SystemTime>, client: Option<u16>) {
        self.samples.push((label.into(), time, client));
    }

    pub(crate) fn wait_for_quiet(&mut self) -> Result<()> {
        wait_until("the wire to go quiet", || {
            self.read()?;
            let last = self.frames.iter().rfind(|frame| !frame.is_note);
            Ok(last.is_some_and(|frame| frame.at.elapsed().is_ok_and(|quiet| quiet > self.gap)))
        })
    }

    /// Stops watching, and writes the samples. Fails if tcpdump missed any packet.
    pub(crate) fn finish(mut self) -> Result<Samples> {
        self.tcpdump.stop()?;
        ensure!(self.tcpdump.log()?.contains("\n0 packets dropped by kernel"), "tcpdump missed packets");
        self.read()?;
        let mut bytes = 0;
        for (number, (label, time, client)) in self.samples.iter().enumerate() {
            let mut file = self.header.clone();
            let is_client = |frame: &Frame| client.is_none_or(|port| frame.ports.contains(&port));
            for frame in self.frames.iter().filter(|frame| time.contains(&frame.at) && is_client(frame)) {
                file.extend(&frame.record);
                bytes += u64::from(frame.length);
            }
            fs::create_dir_all(self.dir.join(label))?;
            fs::write(self.dir.join(label).join(format!("{number:05}.pcap")), file)?;
        }
        Ok(Samples { bytes, dir: self.dir, port: self.port, gap: self.gap })
    }

    fn read(&mut self) -> Result<()> {
        self.file.read_to_end(&mut self.pending)?;
        if self.header.is_empty() {
            let Some(records) = self.pending.get(FILE_HEADER..).map(Vec::from) else { return Ok(()) };
            self.header = mem::replace(&mut self.pending, records)[..FILE_HEADER].to_vec();
        }
        let mut rest = &self.pending[..];
        while let Some(header) = rest.get(..RECORD_HEADER) {
            let [seconds, nanos, kept, length] =
                [0, 1, 2, 3].map(|i| u32::from_ne_bytes(header.as_chunks().0[i]));
            let Some((record, tail)) = rest.split_at_checked(RECORD_HEADER + kept as usize) else { break };
            let (ports, is_note) = match LaxSlicedPacket::from_ethernet(&record[RECORD_HEADER..])?.transport {
                Some(TransportSlice::Udp(udp)) => {
                    ([udp.source_port(), udp.destination_port()], udp.length() == NOTE)
                }
                Some(TransportSlice::Tcp(tcp)) => ([tcp.source_port(), tcp.destination_port()], false),
                _ => anyhow::bail!("a frame that is neither TCP nor UDP"),
            };
            let at = SystemTime::UNIX_EPOCH + Duration::new(seconds.into(), nanos);
            self.frames.push(Frame { at, ports, is_note, length, record: record.to_vec() });
            rest = tail;
        }
        self.pending = rest.to_vec();
        Ok(())
    }
}

/// A directory of labelled captures.
pub(crate) struct Samples {
    /// Of all their frames, in both directions.
    pub(crate) bytes: u64,
    dir: PathBuf,
    port: u16,
    gap: Duration,
}

impl Samples {
    pub(crate) fn audit(&self, pacer: &Pacer) -> Result<Audit> {
        let (port, gap) = (self.port.to_string(), self.gap.as_millis().to_string());
        Audit::run(
            Command::new(pacer.path()).arg("audit").arg(&self.dir).args(["--port", &port, "--gap", &gap]),
        )
    }
}
