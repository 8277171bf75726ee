//! `pacer audit`, and labelled captures for it of any program's traffic.
//!
//! A [`Sampler`] runs one tcpdump, and cuts what it saw into a capture for each sample. A verdict needs 20 samples
//! of each label and about 80 in all, in [`shuffled`] order.

use std::ops::Range;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use etherparse::{LaxSlicedPacket, TransportSlice, UdpHeader};
use serde_json::Value;

use crate::netns::Namespace;
use crate::pacer::Pacer;
use crate::process::wait_until;
use crate::scratch::Scratch;
use crate::tcpdump::{Record, Tcpdump};
use crate::wire::NOTE_SIZE;

/// What `pacer audit --json` printed. It displays as one line.
pub struct Audit {
    /// `pass`, `leak` or `inconclusive`.
    pub verdict: String,
    /// A share of 1, like the next two.
    pub accuracy: f64,
    /// The confidence interval of the accuracy.
    pub interval: [f64; 2],
    /// The accuracy of guessing.
    pub chance: f64,
    /// The whole report.
    pub json: Value,
}

impl Audit {
    /// Runs a `pacer audit`. A leak is no error.
    pub fn run(command: &mut Command) -> Result<Self> {
        let output = command.arg("--json").output()?;
        let json: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| format!("pacer audit failed: {}", String::from_utf8_lossy(&output.stderr)))?;
        let fields = ["verdict", "accuracy", "interval", "chance"].map(|field| json[field].clone());
        let (verdict, accuracy, interval, chance) = serde_json::from_value(fields.into_iter().collect())?;
        Ok(Self { verdict, accuracy, interval, chance, json })
    }

    /// Fails unless the verdict on `what` is `verdict`.
    pub fn expect(&self, what: &str, verdict: &str) -> Result<()> {
        ensure!(self.verdict == verdict, "the audit of {what} should say {verdict}: {self}");
        Ok(())
    }

    /// The accuracy, the ends of its interval, and chance.
    pub fn percents(&self) -> [f64; 4] {
        [self.accuracy, self.interval[0], self.interval[1], self.chance].map(|share| 100.0 * share)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([accuracy, low, high, chance], clue) = (self.percents(), &self.json["clues"][0]);
        write!(f, "{accuracy:.1}% ({low:.1}% to {high:.1}%), chance {chance:.1}%: {}", self.verdict)?;
        if let Some(difference) = self.json["differences"].get(0) {
            return write!(f, "; {difference}");
        }
        if self.verdict == "pass" {
            return write!(f, "; would have seen {}", self.json["sensitivity"]);
        }
        if let Some(doubt) = self.json["doubt"].as_str() {
            return write!(f, "; {doubt}");
        }
        match clue["feature"].as_str() {
            Some(feature) => write!(f, "; differs most: {feature}, with medians {}", clue["medians"]),
            None => Ok(()),
        }
    }
}

/// Each item `rounds` times, in one seeded shuffle, so that drift does not look like a leak.
pub fn shuffled<T>(items: &[T], rounds: usize) -> Vec<&T> {
    let mut order: Vec<_> = items.iter().cycle().take(items.len() * rounds).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order
}

/// The label of the samples in which a leak is planted.
pub const PLANTED: &str = "planted";
/// How many of those there are.
const PLANTED_SAMPLES: usize = 12;

/// As [`shuffled`], with some more of the first item, marked `true`, in which to plant a leak.
pub fn shuffled_with_plants<T>(items: &[T], rounds: usize) -> Vec<(&T, bool)> {
    let honest = items.iter().cycle().take(items.len() * rounds).map(|item| (item, false));
    let mut order: Vec<_> = honest.chain([(&items[0], true); PLANTED_SAMPLES]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order
}

struct Frame {
    at: SystemTime,
    ports: [u16; 2],
    is_note: bool,
    record: Record,
}

/// Watches one server's port, over TCP or UDP.
pub struct Sampler {
    tcpdump: Tcpdump,
    dir: PathBuf,
    port: u16,
    gap: Duration,
    frames: Vec<Frame>,
    samples: Vec<(String, Range<SystemTime>, Option<u16>)>,
}

impl Sampler {
    /// The wire counts as quiet after `gap` with nothing but notes.
    pub fn start(
        scratch: &Scratch,
        host: &Namespace,
        device: &str,
        port: u16,
        gap: Duration,
    ) -> Result<Self> {
        let tcpdump = Tcpdump::start(scratch, host, device, 160, &format!("port {port}"))?;
        Ok(Self {
            tcpdump,
            dir: scratch.path("captures"),
            port,
            gap,
            frames: Vec::new(),
            samples: Vec::new(),
        })
    }

    /// Takes as a sample all that passes from now until `work` is done and the wire is quiet.
    pub fn sample<T>(&mut self, label: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = SystemTime::now();
        let result = work()?;
        self.wait_for_quiet()?;
        self.add(label, start..SystemTime::now(), None);
        Ok(result)
    }

    /// Takes as a sample what passed during `time`. Where samples overlap, `client` is this one's port.
    pub fn add(&mut self, label: &str, time: Range<SystemTime>, client: Option<u16>) {
        self.samples.push((label.into(), time, client));
    }

    /// Waits until something has passed, and then nothing but notes for the gap.
    pub fn wait_for_quiet(&mut self) -> Result<()> {
        wait_until("the wire to go quiet", || {
            self.read()?;
            let last = self.frames.iter().rfind(|frame| !frame.is_note);
            Ok(last.is_some_and(|frame| frame.at.elapsed().is_ok_and(|quiet| quiet > self.gap)))
        })
    }

    /// Stops watching, and writes the samples. Fails if tcpdump missed any packet.
    pub fn finish(mut self) -> Result<Samples> {
        self.tcpdump.stop()?;
        self.read()?;
        let mut bytes = 0;
        for (number, (label, time, client)) in self.samples.iter().enumerate() {
            let mut file = self.tcpdump.header().to_vec();
            let is_client = |frame: &Frame| client.is_none_or(|port| frame.ports.contains(&port));
            for frame in self.frames.iter().filter(|frame| time.contains(&frame.at) && is_client(frame)) {
                file.extend(&frame.record.bytes);
                bytes += if label == PLANTED { 0 } else { frame.record.length.into() };
            }
            fs::create_dir_all(self.dir.join(label))?;
            fs::write(self.dir.join(label).join(format!("{number:05}.pcap")), file)?;
        }
        Ok(Samples { bytes, dir: self.dir, port: self.port, gap: self.gap })
    }

    fn read(&mut self) -> Result<()> {
        for record in self.tcpdump.read()? {
            let (ports, is_note) = match LaxSlicedPacket::from_ethernet(record.frame())?.transport {
                Some(TransportSlice::Udp(udp)) => {
                    let is_note = usize::from(udp.length()) == UdpHeader::LEN + NOTE_SIZE;
                    ([udp.source_port(), udp.destination_port()], is_note)
                }
                Some(TransportSlice::Tcp(tcp)) => ([tcp.source_port(), tcp.destination_port()], false),
                _ => anyhow::bail!("a frame that is neither TCP nor UDP"),
            };
            self.frames.push(Frame { at: SystemTime::UNIX_EPOCH + record.at, ports, is_note, record });
        }
        Ok(())
    }
}

/// A directory of labelled captures.
pub struct Samples {
    /// Of all their frames, in both directions, except those of a planted leak.
    pub bytes: u64,
    dir: PathBuf,
    port: u16,
    gap: Duration,
}

impl Samples {
    /// Runs `pacer audit` on them.
    pub fn audit(&self, pacer: &Pacer) -> Result<Audit> {
        self.audit_dir(pacer, &self.dir)
    }

    /// Audits the samples with these labels, and fails unless an audit of the first against the [`PLANTED`] finds a leak.
    pub fn audit_beside_plant(&self, pacer: &Pacer, labels: &[&str]) -> Result<Audit> {
        let planted = self.audit_labels(pacer, &[labels[0], PLANTED])?;
        println!("   planted leak: {planted}");
        planted.expect("the planted leak", "leak")?;
        self.audit_labels(pacer, labels)
    }

    fn audit_labels(&self, pacer: &Pacer, labels: &[&str]) -> Result<Audit> {
        let dir = tempfile::tempdir()?;
        labels.iter().try_for_each(|label| symlink(self.dir.join(label), dir.path().join(label)))?;
        self.audit_dir(pacer, dir.path())
    }

    fn audit_dir(&self, pacer: &Pacer, dir: &Path) -> Result<Audit> {
        let (port, gap) = (self.port.to_string(), self.gap.as_millis().to_string());
        Audit::run(pacer.command().arg("audit").arg(dir).args(["--port", &port, "--gap", &gap]))
    }
}
