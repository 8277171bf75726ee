//! The shape of a fetch, which is the size, time and count of its packets, and comparing two of them.
//!
//! A busy machine delays packets, and a long stall draws a probe cell, whatever is being fetched. A leak
//! instead shows in every fetch of a page. So pages are fetched several times, and their *typical* shapes
//! are compared: counts and sizes exactly, times within a tolerance.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::stats::median;
use crate::wire::{Direction, Packet};

/// What an observer learns from one encrypted packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedSize {
    /// The time since the shape's first packet.
    pub at: Duration,
    /// The length of its payload, in bytes.
    pub size: usize,
}

/// The packets of one fetch, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// From the client to the server.
    pub up: Vec<TimedSize>,
    /// From the server to the client.
    pub down: Vec<TimedSize>,
}

impl Shape {
    /// The shape of all these packets.
    pub fn of<'a>(packets: impl IntoIterator<Item = &'a Packet>) -> Self {
        let (mut shape, mut start) = (Self { up: Vec::new(), down: Vec::new() }, None);
        for packet in packets {
            let at = packet.at.saturating_sub(*start.get_or_insert(packet.at));
            let seen = TimedSize { at, size: packet.payload.len() };
            match packet.direction {
                Direction::Up => shape.up.push(seen),
                Direction::Down => shape.down.push(seen),
            }
        }
        shape
    }

    /// The shape of all but the notes, whose number follows the heartbeat's phase and the times of arrival.
    /// A packet of any other size counts, so a cell of the wrong size shows.
    pub fn of_cells(packets: &[Packet]) -> Self {
        Self::of(packets.iter().filter(|packet| !packet.is_note()))
    }

    /// The commonest packet counts among `runs`, and for each packet its median time and size in those runs.
    pub fn typical(runs: &[Self]) -> Self {
        let alike = |counts| runs.iter().filter(move |run| run.counts() == counts);
        // Noise only adds packets, so a tie goes to the shorter run.
        let counts = (runs.iter().map(Self::counts))
            .min_by_key(|&counts| (runs.len() - alike(counts).count(), counts))
            .unwrap_or_default();
        let typical = |count: usize, packets: fn(&Self) -> &[TimedSize]| {
            let column = |index: usize| alike(counts).map(move |run| packets(run)[index]);
            (0..count)
                .map(|i| TimedSize {
                    at: median(column(i).map(|m| m.at)),
                    size: median(column(i).map(|m| m.size)),
                })
                .collect()
        };
        Self { up: typical(counts.0, |run| &run.up), down: typical(counts.1, |run| &run.down) }
    }

    /// The typical shape, with each packet down at the earliest that it was seen. This suits an emulated
    /// server, which stalls in most runs: a stall only ever delays a packet.
    pub fn least_delayed(runs: &[Self]) -> Self {
        let mut shape = Self::typical(runs);
        let counts = shape.counts();
        for run in runs.iter().filter(|run| run.counts() == counts) {
            for (earliest, packet) in shape.down.iter_mut().zip(&run.down) {
                earliest.at = earliest.at.min(packet.at);
            }
        }
        shape
    }

    /// How many packets went up, and how many down.
    pub fn counts(&self) -> (usize, usize) {
        (self.up.len(), self.down.len())
    }

    /// Fails, with the first difference, unless both have the same packets at the same times. Otherwise
    /// returns the largest difference in time.
    pub fn compare(&self, other: &Self, tolerance: Duration) -> Result<Duration> {
        let mut largest = Duration::ZERO;
        for (way, ours, theirs) in [("up", &self.up, &other.up), ("down", &self.down, &other.down)] {
            ensure!(!ours.is_empty(), "no packet went {way}");
            ensure!(
                ours.len() == theirs.len(),
                "counts differ: {} and {} packets {way}",
                ours.len(),
                theirs.len()
            );
            for (index, (a, b)) in ours.iter().zip(theirs).enumerate() {
                ensure!(
                    a.size == b.size,
                    "sizes differ: packet {index} {way} has {} and {} bytes",
                    a.size,
                    b.size
                );
                let gap = a.at.abs_diff(b.at);
                ensure!(
                    gap <= tolerance,
                    "times differ: packet {index} {way} at {:.1?} and {:.1?}",
                    a.at,
                    b.at
                );
                largest = largest.max(gap);
            }
        }
        Ok(largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOLERANCE: Duration = Duration::from_millis(2);

    fn shape(down_ms: &[u64]) -> Shape {
        let packet = |&ms| TimedSize { at: Duration::from_millis(ms), size: 1232 };
        Shape { up: vec![packet(&0)], down: down_ms.iter().map(packet).collect() }
    }

    #[test]
    fn each_kind_of_difference_is_found() {
        let base = shape(&[10, 20]);
        let mut resized = base.clone();
        resized.up[0].size -= 1;
        for (other, kind) in
            [(shape(&[10, 20, 30]), "counts"), (resized, "sizes"), (shape(&[10, 23]), "times")]
        {
            assert!(base.compare(&other, TOLERANCE).unwrap_err().to_string().starts_with(kind));
        }
        assert_eq!(base.compare(&shape(&[11, 22]), TOLERANCE).unwrap(), TOLERANCE);
    }

    #[test]
    fn two_empty_recordings_prove_nothing() {
        assert!(shape(&[]).compare(&shape(&[]), TOLERANCE).is_err());
    }

    #[test]
    fn the_typical_shape_drops_noise_and_keeps_what_repeats() {
        let runs = [shape(&[10, 90]), shape(&[10, 20, 21]), shape(&[50, 20]), shape(&[10, 20])];
        assert_eq!(Shape::typical(&runs), shape(&[10, 20]));
        let leaky = [shape(&[10, 20]), shape(&[10, 40, 50]), shape(&[10, 40, 50])];
        assert_eq!(Shape::typical(&leaky), shape(&[10, 40, 50]));
    }
}
