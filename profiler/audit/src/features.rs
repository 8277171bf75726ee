//! What the classifier may see of a capture: sizes, counts and times.

use std::fmt;
use std::time::Duration;

use crate::frame::{Kind, Packet};

/// The value of a feature that a capture has too few packets for.
const ABSENT: i64 = -1;
/// How many of the first packets, and of the first changes of direction, get features of their own.
const FIRST: usize = 4;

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

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.packets, self.measure.replace('#', &self.number.to_string()))
    }
}

/// The same features in the same order, whatever the packets. These are in order of time.
///
/// Clocks start at the first packet with data, because when the capture began says nothing about the fetch. Notes
/// before it are heartbeats or trail the last fetch, and those over `gap` after the last data are heartbeats.
pub(crate) fn of(packets: &[Packet], is_down: impl Fn(&Packet) -> bool, gap: Duration) -> Vec<Feature> {
    let data: Vec<_> = packets.iter().filter(|packet| packet.kind == Kind::Data).collect();
    let start = data.first().copied().or(packets.first()).map_or(0, |packet| packet.at);
    let end = data
        .last()
        .map_or(i64::MAX, |last| last.at.saturating_add_unsigned(gap.as_nanos().try_into().unwrap_or(0)));
    // A response is timed from the end of its request too, which takes the client's jitter out.
    let turns: Vec<_> = data.windows(2).filter(|pair| is_down(pair[0]) != is_down(pair[1])).collect();
    let anchor = turns.iter().rfind(|pair| is_down(pair[1])).map_or(start, |pair| pair[0].at);

    let mut features = Features { all: Vec::new(), packets: "data" };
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
        let group = (packets.iter())
            .filter(|packet| (packet.kind == Kind::Data) == data && is_down(packet) == down)
            .filter(|packet| packet.kind != Kind::Note || (start..=end).contains(&packet.at));
        let (times, sizes): (Vec<_>, Vec<_>) =
            group.map(|packet| (packet.at, i64::from(packet.size))).unzip();
        features.packets = name;
        features.sizes(sizes);
        features.times(&times, start, anchor);
    }
    features.all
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
            self.add("ns from the request until #% had passed", percent, time);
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
