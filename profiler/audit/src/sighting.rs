//! Judging packets that a program saw for itself, with no capture file.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::Audit;
use crate::classify::FOLDS;
use crate::dataset::{Dataset, Sample};
use crate::features::{self, Shape};
use crate::packet::{Kind, Packet};

/// The defaults of `pacer audit`.
const FALSE_ALARMS: f64 = 0.005;
const SEED: u64 = 1;
/// In nanoseconds.
const RESOLUTION: i64 = 1_000_000;

/// One packet of a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// When it passed, from any start.
    pub at: Duration,
    /// Its UDP payload.
    pub size: u32,
    /// Whether the server sent it.
    pub is_down: bool,
    /// Whether it is an acknowledgement or a heartbeat.
    pub is_note: bool,
}

impl Audit {
    /// Judges captures that were made in shuffled order. Each has the index of its label, and its packets in order of time.
    /// Notes that come over `gap` after the last cell are left out.
    ///
    /// Times count from each capture's first cell, to the nearest millisecond. Finer differences in what a program sees
    /// come from its own machine.
    pub fn of_sightings(
        labels: Vec<String>,
        captures: Vec<(usize, Vec<Sighting>)>,
        gap: Duration,
    ) -> Result<Self> {
        let packet = |start: Duration, Sighting { at, size, is_down, is_note }| Packet {
            at: i64::try_from(at.saturating_sub(start).as_nanos()).map_or(i64::MAX, round),
            from: (0, is_down),
            to: (0, !is_down),
            size,
            kind: if is_note { Kind::Note } else { Kind::Data },
        };
        let is_down = |packet: &Packet| packet.from.1;
        let sample = |(label, sightings): (usize, Vec<Sighting>)| {
            let mut sightings = sightings.into_iter().skip_while(|seen| seen.is_note).peekable();
            let start = sightings.peek().map(|first| first.at).unwrap_or_default();
            let packets =
                features::without_heartbeats(sightings.map(|seen| packet(start, seen)).collect(), gap);
            let (shape, features) = (Shape::of(&packets, is_down), features::of(&packets, is_down));
            Sample { label, start: 0, shape, features, row: Vec::new() }
        };
        let dataset =
            Dataset { labels, samples: captures.into_iter().map(sample).collect(), warnings: Vec::new() };
        let counts = dataset.counts();
        ensure!(
            counts.len() > 1
                && counts.iter().all(|&count| count >= FOLDS)
                && counts.iter().sum::<usize>() == dataset.samples.len(),
            "an audit takes 2 or more labels, and {FOLDS} or more captures of each"
        );
        let mut audit = Self::of(dataset, FALSE_ALARMS, SEED)?;
        audit.findings.sensitivity.delay =
            audit.findings.sensitivity.delay.map(|delay| delay.max(RESOLUTION));
        Ok(audit)
    }
}

fn round(nanos: i64) -> i64 {
    nanos.saturating_add(RESOLUTION / 2) / RESOLUTION * RESOLUTION
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Verdict;

    /// Two labels whose captures are a request and ten cells, with the second label's response so much later and longer.
    fn verdict(later_micros: u64, more_cells: u64) -> Verdict {
        let capture = |number: u64| {
            let (label, start) = (number % 2, number * 1_000_000);
            let cell = |micros, is_down| Sighting {
                at: Duration::from_micros(start + micros),
                size: 1232,
                is_down,
                is_note: false,
            };
            let response =
                (1..=10 + label * more_cells).map(|slot| cell(slot * 5000 + label * later_micros, true));
            (usize::from(label == 1), [cell(0, false)].into_iter().chain(response).collect())
        };
        let labels = vec!["a".into(), "b".into()];
        Audit::of_sightings(labels, (0..100).map(capture).collect(), Duration::from_secs(1)).unwrap().verdict
    }

    #[test]
    fn counts_and_milliseconds_show_and_microseconds_do_not() {
        assert_eq!(
            [verdict(20, 0), verdict(1000, 0), verdict(0, 10)],
            [Verdict::Pass, Verdict::Leak, Verdict::Leak]
        );
    }
}
