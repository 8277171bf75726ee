//! Judging the shape of traffic from an emulated shaper, whose clock is good to tens of milliseconds.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::support::http::Page;
use crate::support::shape::Shape;
use crate::support::wire::{CELL_SIZE, Observer};

const REQUEST_CELLS: usize = 2;
const CELLS: usize = 16;
/// The full page takes every cell.
pub(super) const PAGES: [Page; 3] =
    [Page::new("/empty", 0, 0), Page::new("/slow", 2_000, 250), Page::new("/full", 18_000, 0)];

/// A leak would be the slow page's work, or the 300 ms that the full page fills.
const TOLERANCE: Duration = Duration::from_millis(80);
const QUIET: Duration = Duration::from_millis(100);
/// Fetches of each page. A leak shows in every one and noise does not, so a noisy run goes on for longer.
const ROUNDS: std::ops::RangeInclusive<usize> = 2..=9;

/// A default class for [`PAGES`], whose `delay` must cover the slow page on a slow machine.
pub(super) fn exchange_class(delay: &str) -> String {
    format!(
        "[class.default]\ndelay = \"{delay}\"\nspacing = \"20ms\"\ncells = {CELLS}\n\
         request_cells = {REQUEST_CELLS}\nrequest_delay = \"100ms\"\ngreeting_delay = \"5s\"\n"
    )
}

/// A default class that carries about 290 kB/s each way.
pub(super) const STEADY_CLASS: &str = "[class.default]\nsteady = true\nspacing = \"4ms\"\n";

/// Fetches [`PAGES`] over connections from `open`, and checks their bytes. Fails unless `wire` shows one shape
/// for all, with the class's counts.
pub(super) fn one_shape(wire: &impl Observer, open: impl Fn() -> Result<TcpStream>) -> Result<()> {
    let mut runs = PAGES.map(|_| Vec::new());
    loop {
        for (page, runs) in PAGES.iter().zip(&mut runs) {
            let packets = wire.during(QUIET, || page.fetch(open()?))?;
            let odd = packets.iter().find(|packet| !packet.is_note() && packet.payload.len() != CELL_SIZE);
            ensure!(odd.is_none(), "{} drew a packet that is neither a cell nor a note: {odd:?}", page.path);
            runs.push(Shape::of_cells(&packets));
        }
        let rounds = runs[0].len();
        let [empty, others @ ..] = runs.each_ref().map(|runs| least_delayed(runs));
        match agree(&empty, &others) {
            Ok(gap) if ROUNDS.contains(&rounds) => {
                println!(
                    "   {REQUEST_CELLS} cells up and {CELLS} down, within {gap:.1?} after {rounds} rounds"
                );
                return Ok(());
            }
            Err(error) if rounds == *ROUNDS.end() => bail!("the pages differ: {error}{}", describe(&runs)),
            _ => {}
        }
    }
}

/// The typical shape, with each response cell at the earliest that it was seen. A stall only ever delays one.
fn least_delayed(runs: &[Shape]) -> Shape {
    let mut shape = Shape::typical(runs);
    let counts = shape.counts();
    for run in runs.iter().filter(|run| run.counts() == counts) {
        for (earliest, mark) in shape.down.iter_mut().zip(&run.down) {
            earliest.at = earliest.at.min(mark.at);
        }
    }
    shape
}

/// For each fetch: its cells up and down, and when the response began and ended.
fn describe(runs: &[Vec<Shape>]) -> String {
    let fetch = |shape: &Shape| {
        let [first, last] =
            [shape.down.first(), shape.down.last()].map(|m| m.map_or(0, |m| m.at.as_millis()));
        format!(" {}+{} at {first}..{last} ms,", shape.up.len(), shape.down.len())
    };
    let line = |(page, runs): (&Page, &Vec<Shape>)| {
        format!("\n  {}:{}", page.path, runs.iter().map(fetch).collect::<String>())
    };
    PAGES.iter().zip(runs).map(line).collect()
}

/// The largest difference in time between `shape` and any of `others`.
fn agree(shape: &Shape, others: &[Shape]) -> Result<Duration> {
    let counts = shape.counts();
    ensure!(counts == (REQUEST_CELLS, CELLS), "{counts:?} cells are not the class's counts");
    others.iter().try_fold(Duration::ZERO, |largest, other| Ok(largest.max(shape.compare(other, TOLERANCE)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::shape::Mark;

    fn fetch(late_ms: u64, cells: usize) -> Shape {
        let mark = |ms| Mark { at: Duration::from_millis(ms), size: CELL_SIZE };
        Shape { up: vec![mark(0); REQUEST_CELLS], down: vec![mark(700 + late_ms); cells] }
    }

    #[test]
    fn stalls_are_forgiven_and_leaks_are_not() {
        let verdict = |runs: [Shape; 3]| agree(&fetch(0, CELLS), &[least_delayed(&runs)]);
        assert!(verdict([fetch(300, CELLS), fetch(10, CELLS), fetch(0, CELLS + 1)]).is_ok());
        assert!(verdict([fetch(300, CELLS), fetch(250, CELLS), fetch(250, CELLS)]).is_err());
        assert!(verdict([fetch(0, CELLS + 1), fetch(0, CELLS), fetch(0, CELLS + 1)]).is_err());
    }
}
