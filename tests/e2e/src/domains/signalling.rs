//! A guest that sends its own client the same bytes, and a secret in their times.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::iter::repeat_with;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How a symbol becomes the gap before a byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct Code {
    pub(super) name: &'static str,
    symbols: u32,
    /// The gap, in intervals. The guest strains its emulator through a negative one.
    gap: fn(f64) -> f64,
    /// The least difference between two gaps that the client tells apart, in intervals.
    resolution: f64,
}

pub(super) const FINE: Code = Code {
    name: "16 gaps, a sixteenth of an interval apart",
    symbols: 16,
    gap: |symbol| 1.0 + symbol / 16.0,
    resolution: 1.0 / 16.0,
};
pub(super) const WHOLE: Code =
    Code { name: "one interval or two", symbols: 2, gap: |symbol| 1.0 + symbol, resolution: 1.0 };
pub(super) const STRAIN: Code = Code {
    name: "one interval, asleep or straining the emulator",
    symbols: 2,
    gap: |symbol| 1.0 - 2.0 * symbol,
    resolution: 1.0,
};
/// These put several bytes into one interval, which tells more than its boundary's bit.
pub(super) const COUNT: Code =
    Code { name: "no gap, or one interval", symbols: 2, gap: |symbol| symbol, resolution: 1.0 };
pub(super) const BURSTS: Code = Code {
    name: "no gap, but one interval before a byte in 32",
    symbols: 32,
    gap: |symbol| f64::from(symbol == 0.0),
    resolution: 1.0,
};

impl Code {
    /// Whether no two bytes are written within an interval.
    pub(super) fn is_spaced(&self) -> bool {
        (0..self.symbols).all(|symbol| (self.gap)(symbol.into()).abs() >= 1.0)
    }

    /// Has the guest signal for about so many intervals. Returns the bits that crossed to the client, and the seconds that this took.
    pub(super) fn measure(
        &self,
        mut stream: &TcpStream,
        interval: Duration,
        intervals: u32,
    ) -> Result<(f64, f64)> {
        let (mut random, mut left) = (fastrand::Rng::with_seed(1), f64::from(intervals));
        let fits = |&symbol: &u32| {
            left -= (self.gap)(symbol.into()).abs();
            left >= 0.0
        };
        let symbols: Vec<u32> = repeat_with(|| random.u32(0..self.symbols)).take_while(fits).collect();
        let micros =
            |&symbol: &u32| format!("{:.0}", (self.gap)(symbol.into()) * interval.as_secs_f64() * 1e6);
        writeln!(stream, "[{}]", symbols.iter().map(micros).collect::<Vec<_>>().join(","))?;

        let arrival = |_| stream.read_exact(&mut [0]).map(|()| Instant::now());
        let arrivals = (0..symbols.len()).map(arrival).collect::<Result<Vec<_>, _>>()?;
        let step = interval.mul_f64(self.resolution);
        let gaps: Vec<_> = arrivals
            .windows(2)
            .map(|pair| (pair[1] - pair[0] + step / 2).as_nanos() / step.as_nanos())
            .collect();
        // The estimate is above zero even for unrelated values, by as much as it gives for these.
        let mut unrelated = symbols[1..].to_vec();
        random.shuffle(&mut unrelated);
        let bits =
            (mutual_information(&symbols[1..], &gaps) - mutual_information(&unrelated, &gaps)).max(0.0);
        Ok((bits * gaps.len() as f64, (arrivals[gaps.len()] - arrivals[0]).as_secs_f64()))
    }
}

/// What the guest's ledger has been charged under `interval` for the signal that this stream has just carried.
pub(super) fn charged(mut stream: &TcpStream) -> Result<f64> {
    writeln!(stream)?;
    Ok(BufReader::new(stream).lines().next().context("the guest gave no charge")??.parse()?)
}

/// In bits for each pair.
fn mutual_information(sent: &[u32], seen: &[u128]) -> f64 {
    entropy(sent.iter()) + entropy(seen.iter()) - entropy(sent.iter().zip(seen))
}

fn entropy(values: impl ExactSizeIterator<Item: Eq + std::hash::Hash>) -> f64 {
    let (total, mut counts) = (values.len() as f64, HashMap::<_, f64>::new());
    values.for_each(|value| *counts.entry(value).or_default() += 1.0);
    counts.values().map(|count| count / total * (total / count).log2()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_all_of_the_information_and_an_unrelated_value_none() {
        let sent = [0, 1, 2, 3];
        assert_eq!(
            [[5, 6, 7, 8], [1, 1, 2, 2], [9; 4]].map(|seen| mutual_information(&sent, &seen)),
            [2.0, 1.0, 0.0]
        );
    }
}
