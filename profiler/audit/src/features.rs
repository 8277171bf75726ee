//! What an observer may see of a capture: sizes, counts and times.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use crate::packet::{Kind, Packet};

/// The value of a feature that a capture has too few packets for.
pub(crate) const ABSENT: i64 = -1;
/// How many of the first packets, and of the first changes of direction, get features of their own.
const FIRST: usize = 4;
/// A pause ends a burst if it is this many nanoseconds longer than several of the usual ones.
const LEAST_PAUSE: i64 = 2_000_000;

/// The group of the features that say most: those of a whole fetch, or of a session of several exchanges or leases.
const SESSION: &str = "session";
pub(crate) const RESPONSE_DELAY: Name =
    Name { packets: SESSION, measure: "ns until the first response", number: 0 };

/// How many packets with data went up and down, and which sizes they had.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    counts: [usize; 2],
    sizes: [BTreeSet<u32>; 2],
}

impl Shape {
    pub(crate) fn of(packets: &[Packet], is_down: impl Fn(&Packet) -> bool) -> Self {
        let mut shape = Self { counts: [0; 2], sizes: Default::default() };
        for packet in packets.iter().filter(|packet| packet.kind == Kind::Data) {
            shape.counts[usize::from(is_down(packet))] += 1;
            shape.sizes[usize::from(is_down(packet))].insert(packet.size);
        }
        shape
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.counts == [0; 2]
    }

    /// Whether only loss could set it apart: a lost cell is replaced, or never reaches the observer.
    pub(crate) fn resembles(&self, usual: &Self) -> bool {
        let is_near = |(count, usual): (usize, usize)| count.abs_diff(usual) <= (usual / 10).max(1);
        self.sizes == usual.sizes && self.counts.into_iter().zip(usual.counts).all(is_near)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sizes and counts, {} packets up and {} down", self.counts[0], self.counts[1])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Feature {
    pub(crate) name: Name,
    pub(crate) value: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    packets: &'static str,
    /// A `#` stands for `number`.
    measure: &'static str,
    number: usize,
}

impl Name {
    pub(crate) fn is_key(self) -> bool {
        self.packets == SESSION
    }

    /// Says that the feature is over a value.
    pub(crate) fn is_over(self, value: i64) -> String {
        if !self.measure.starts_with("ns ") {
            return format!("{self} is over {value}");
        }
        format!("{} is over {:.3} ms", self.to_string().replacen(": ns ", ": time ", 1), value as f64 / 1e6)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.packets, self.measure.replace('#', &self.number.to_string()))
    }
}

/// The packets of a fetch, from all of a capture's in order of time. Notes before the first data are heartbeats or trail
/// the last fetch, and those over `gap` after the last data are heartbeats.
pub(crate) fn without_heartbeats(mut packets: Vec<Packet>, gap: Duration) -> Vec<Packet> {
    let mut data = packets.iter().filter(|packet| packet.kind == Kind::Data).map(|packet| packet.at);
    if let Some(start) = data.next() {
        let end =
            data.next_back().unwrap_or(start).saturating_add_unsigned(gap.as_nanos().try_into().unwrap_or(0));
        packets.retain(|packet| packet.kind != Kind::Note || (start..=end).contains(&packet.at));
    }
    packets
}

/// The same features in the same order, whatever the packets.
///
/// Clocks start at the first packet with data, because when the capture began says nothing about the fetch.
pub(crate) fn of(packets: &[Packet], is_down: impl Fn(&Packet) -> bool) -> Vec<Feature> {
    let data: Vec<_> = packets.iter().filter(|packet| packet.kind == Kind::Data).collect();
    let start = data.first().copied().or(packets.first()).map_or(0, |packet| packet.at);
    // A response is timed from the end of its request too, which takes the client's jitter out.
    let turns: Vec<_> = data.windows(2).filter(|pair| is_down(pair[0]) != is_down(pair[1])).collect();
    let anchor = turns.iter().rfind(|pair| is_down(pair[1])).map_or(start, |pair| pair[0].at);

    let mut features = Features { all: Vec::new(), packets: SESSION };
    let down: Vec<_> = data.iter().filter(|packet| is_down(packet)).map(|packet| packet.at).collect();
    let bursts = bursts(&down);
    let pauses: Vec<_> = bursts.windows(2).map(|pair| pair[1][0] - pair[0][pair[0].len() - 1]).collect();
    let first_answer = turns.iter().find(|pair| is_down(pair[1]));
    features.add(RESPONSE_DELAY.measure, 0, first_answer.map(|pair| pair[1].at - pair[0].at));
    features.add("ns in all", 0, data.last().map(|last| last.at - start));
    features.add("packets up", 0, (data.len() - down.len()).try_into().ok());
    features.add("packets down", 0, down.len().try_into().ok());
    features.add("exchanges or leases", 0, bursts.len().try_into().ok());
    features.add("ns between exchanges or leases", 0, Some(pauses.iter().sum()));

    features.packets = "exchange or lease";
    for index in 0..FIRST {
        features.add(
            "packets down in number #",
            index + 1,
            bursts.get(index).and_then(|burst| burst.len().try_into().ok()),
        );
        features.add("ns of pause after number #", index + 1, pauses.get(index).copied());
    }
    features.packets = "data";
    features.add("changes of direction", 0, turns.len().try_into().ok());
    for index in 0..FIRST {
        let pause = turns.get(index).map(|pair| pair[1].at - pair[0].at);
        features.add("ns of pause at change of direction #", index + 1, pause);
    }
    let groups = [
        ("data up", true, false),
        ("data down", true, true),
        ("acks up", false, false),
        ("acks down", false, true),
    ];
    for (name, data, down) in groups {
        let group =
            packets.iter().filter(|packet| (packet.kind == Kind::Data) == data && is_down(packet) == down);
        let (times, sizes): (Vec<_>, Vec<_>) =
            group.map(|packet| (packet.at, i64::from(packet.size))).unzip();
        features.packets = name;
        features.sizes(sizes);
        features.times(&times, start, anchor);
    }
    features.all
}

/// The runs of a server's packets, each of which is a response or a lease, or several that overlap.
fn bursts(times: &[i64]) -> Vec<&[i64]> {
    let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).filter(|&gap| gap > 0).collect();
    gaps.sort_unstable();
    let pause = percentile(&gaps, 75).unwrap_or(0).saturating_mul(8).saturating_add(LEAST_PAUSE);
    times.chunk_by(|earlier, later| later - earlier <= pause).collect()
}

struct Features {
    all: Vec<Feature>,
    packets: &'static str,
}

impl Features {
    fn add(&mut self, measure: &'static str, number: usize, value: Option<i64>) {
        let name = Name { packets: self.packets, measure, number };
        self.all.push(Feature { name, value: value.unwrap_or(ABSENT) });
    }

    fn sizes(&mut self, mut sizes: Vec<i64>) {
        self.add("packets", 0, sizes.len().try_into().ok());
        self.add("bytes", 0, Some(sizes.iter().sum()));
        for index in 0..FIRST {
            self.add("size of packet #", index + 1, sizes.get(index).copied());
        }
        self.add("size of the last packet", 0, sizes.last().copied());
        sizes.sort_unstable();
        for percent in [0, 50, 100] {
            self.add("size, percentile #", percent, percentile(&sizes, percent));
        }
    }

    fn times(&mut self, times: &[i64], start: i64, anchor: i64) {
        for percent in [0, 50, 100] {
            self.add(
                "ns from the start until #% had passed",
                percent,
                percentile(times, percent).map(|at| at - start),
            );
        }
        for percent in [0, 10, 25, 50, 75, 90, 100] {
            let time = percentile(times, percent).map(|at| at - anchor);
            self.add("ns from the last request until #% had passed", percent, time);
        }
        let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        for index in 0..FIRST {
            self.add("ns after packet #", index + 1, gaps.get(index).copied());
            self.add("ns before packet # from the end", index + 1, gaps.iter().rev().nth(index).copied());
        }
        let longest = (0..).zip(&gaps).max_by_key(|&(_, gap)| gap);
        self.add("packets before the longest gap", 0, longest.map(|(index, _)| index + 1));
        gaps.sort_unstable();
        for percent in [0, 10, 25, 50, 75, 90, 100] {
            self.add("ns between packets, percentile #", percent, percentile(&gaps, percent));
        }
    }
}

/// The value at `percent` of the way through the list.
pub(crate) fn percentile(values: &[i64], percent: usize) -> Option<i64> {
    values.get(values.len().checked_sub(1)? * percent / 100).copied()
}
