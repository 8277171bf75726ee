//! A directory of labelled captures: `DIR/LABEL/*.pcap`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_profiler::progress;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::capture::{self, MAX_PACKETS};
use crate::classify::FOLDS;
use crate::export;
use crate::features::{self, Feature, Shape};
use crate::packet::{Datagram, End, Packet, Wire};

pub(crate) const MAX_LABELS: usize = 256;
pub(crate) const MAX_CAPTURES: usize = 20_000;

pub(crate) struct Dataset {
    pub(crate) labels: Vec<String>,
    pub(crate) samples: Vec<Sample>,
    pub(crate) warnings: Vec<String>,
}

pub(crate) struct Sample {
    /// An index into [`Dataset::labels`].
    pub(crate) label: usize,
    /// The time of its first packet.
    pub(crate) start: i64,
    pub(crate) shape: Shape,
    pub(crate) features: Vec<Feature>,
    /// Its row in an export.
    pub(crate) row: Vec<f64>,
}

/// The name of the directory for a label, which may be a URL.
pub(crate) fn directory_name(label: &str) -> String {
    const ENCODED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');
    let name = utf8_percent_encode(label, ENCODED).to_string();
    name.strip_prefix('.').map_or_else(|| name.clone(), |rest| format!("%2E{rest}"))
}

impl Dataset {
    pub(crate) fn load(dir: &Path, wire: Wire, gap: Duration) -> Result<Self> {
        let (mut labels, mut files, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for folder in entries(dir)?.into_iter().filter(|entry| entry.is_dir()) {
            let (captures, others): (Vec<_>, Vec<_>) =
                entries(&folder)?.into_iter().partition(|path| is_capture(path));
            ensure!(
                captures.len() >= FOLDS,
                "{} has {} .pcap or .pcapng files, too few to train on: a label needs {FOLDS}, one for each fetch",
                folder.display(),
                captures.len()
            );
            if let Some(other) = others.first() {
                warnings.push(format!(
                    "Left out {} that are not captures, such as {}.",
                    others.len(),
                    other.display()
                ));
            }
            files.extend(captures.into_iter().map(|path| (labels.len(), path)));
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            labels.push(percent_decode_str(&name).decode_utf8_lossy().into_owned());
        }
        ensure!(
            (2..=MAX_LABELS).contains(&labels.len()),
            "{} has {} labels, and an audit takes 2 to {MAX_LABELS}: lay captures out as DIR/LABEL/*.pcap",
            dir.display(),
            labels.len()
        );
        ensure!(files.len() <= MAX_CAPTURES, "{} has over {MAX_CAPTURES} captures", dir.display());

        let bar = progress("reading", files.len() as u64);
        let too_many = || format!("{} has over {MAX_PACKETS} packets", dir.display());
        let (mut captures, mut total) = (Vec::new(), 0);
        for (_, path) in bar.wrap_iter(files.iter()) {
            let datagrams = capture::read(path, wire.port)?;
            total += datagrams.len();
            ensure!(total <= MAX_PACKETS, too_many());
            captures.push(datagrams);
        }
        let wire = wire.fitted_to(captures.iter().flatten());
        let split = |datagram: Datagram| datagram.packets(wire);
        ensure!(captures.iter().flatten().copied().flat_map(split).nth(MAX_PACKETS).is_none(), too_many());
        let captures: Vec<Vec<_>> =
            captures.into_iter().map(|datagrams| datagrams.into_iter().flat_map(split).collect()).collect();
        let ports = Ports::of(&captures, wire.port);
        let is_down = |packet: &Packet| ports.is_down(packet);
        let sample = |(&(label, _), packets): (&(usize, PathBuf), Vec<Packet>)| {
            let (start, packets) = (packets[0].at, features::without_heartbeats(packets, gap));
            let (shape, row) = (Shape::of(&packets, is_down), export::row(&packets, is_down));
            Sample { label, start, shape, features: features::of(&packets, is_down), row }
        };
        let samples: Vec<_> = files.iter().zip(captures).map(sample).collect();
        warnings.extend(order_warning(&samples, labels.len()));
        Ok(Self { labels, samples, warnings })
    }

    /// The number of captures of each label.
    pub(crate) fn counts(&self) -> Vec<usize> {
        let count = |label| self.samples.iter().filter(|sample| sample.label == label).count();
        (0..self.labels.len()).map(count).collect()
    }
}

/// In order of name, without hidden ones.
fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot read the directory {}", dir.display()))?;
    let shown = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    Ok(shown.map(fs::DirEntry::path).collect::<BTreeSet<_>>().into_iter().collect())
}

fn is_capture(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".pcap", ".pcapng", ".cap"].iter().any(|ending| name.trim_end_matches(".gz").ends_with(ending))
}

/// How much each port looks like a server's: it was named, else it recurs in more captures, else it sends more.
/// The first packet would not do: it may be a heartbeat from either end.
struct Ports(BTreeMap<End, (bool, usize, u64)>);

impl Ports {
    fn of(captures: &[Vec<Packet>], named: Option<u16>) -> Self {
        let mut ranks = BTreeMap::new();
        for packets in captures {
            let mut sent = BTreeMap::<End, u64>::new();
            for packet in packets {
                *sent.entry(packet.from).or_default() += u64::from(packet.size);
                sent.entry(packet.to).or_default();
            }
            for (port, bytes) in sent {
                let rank = ranks.entry(port).or_insert((named == Some(port.0), 0, 0));
                (rank.1, rank.2) = (rank.1 + 1, rank.2 + bytes);
            }
        }
        Self(ranks)
    }

    fn is_down(&self, packet: &Packet) -> bool {
        self.0.get(&packet.from) > self.0.get(&packet.to)
    }
}

/// Whatever drifts while labels are captured one after another looks like a leak, and so do copies of a file.
fn order_warning(samples: &[Sample], labels: usize) -> Option<String> {
    let mut order: Vec<_> = samples.iter().map(|sample| (sample.start, sample.label)).collect();
    order.sort_unstable();
    let same_start = order.windows(2).filter(|pair| pair[0].0 == pair[1].0).count();
    if same_start > 0 {
        return Some(format!(
            "{same_start} captures start at the same instant as another. Copies of a capture look like a leak."
        ));
    }
    let total = order.len() as f64;
    let count = |label| order.iter().filter(|entry| entry.1 == label).count() as f64;
    let expected: f64 = (0..labels).map(count).map(|count| count * (count - 1.0) / total).sum();
    let repeats = order.windows(2).filter(|pair| pair[0].1 == pair[1].1).count() as f64;
    (repeats > expected + 4.0 * (expected * (1.0 - expected / total)).sqrt()).then(|| {
        "The labels were captured in runs, so any drift of the machine or the network looks like a leak. \
         Capture them in shuffled order."
            .into()
    })
}
