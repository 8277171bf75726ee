//! Judging the shape of traffic from an emulated shaper, whose clock is good to tens of milliseconds.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::http::Page;
use crate::shape::Shape;
use crate::wire::{CELL_SIZE, Observer};

/// The cells of a request in [`Timing::class`].
pub const REQUEST_CELLS: usize = 2;
/// The cells of a response in [`Timing::class`].
pub const CELLS: usize = 16;
const QUIET: Duration = Duration::from_millis(100);
/// Fetches of each page. A leak shows in every one and noise does not, so a noisy run goes on for longer.
const ROUNDS: std::ops::RangeInclusive<usize> = 2..=9;

/// Times that suit an emulated machine, in milliseconds. The slow page's work, which a leak would show, is
/// well above the tolerance, and the class's delay well above that work.
#[derive(Clone, Copy)]
pub struct Timing {
    tolerance: u64,
    work: u64,
    delay: u64,
}

impl Timing {
    /// The shaper runs in an emulated machine.
    pub const EMULATED: Self = Self { tolerance: 100, work: 300, delay: 800 };
    /// The pages come from an emulated guest too.
    pub const GUEST: Self = Self { delay: 1500, ..Self::EMULATED };
    /// The shaper's emulator itself runs in an emulated machine.
    pub const NESTED: Self = Self { tolerance: 450, work: 1000, delay: 2000 };

    /// The full page takes every cell.
    pub fn pages(self) -> [Page; 3] {
        [Page::new("/empty", 0, 0), Page::new("/slow", 2_000, self.work), Page::new("/full", 18_000, 0)]
    }

    /// A default class for those pages.
    pub fn class(self) -> String {
        format!(
            "[class.default]\ndelay = \"{}ms\"\nspacing = \"20ms\"\ncells = {CELLS}\n\
             request_cells = {REQUEST_CELLS}\nrequest_delay = \"100ms\"\ngreeting_delay = \"5s\"\n",
            self.delay
        )
    }
}

/// A default class that carries about 290 kB/s each way.
pub const STEADY_CLASS: &str = "[class.default]\nsteady = true\nspacing = \"4ms\"\n";

/// Fetches the pages over connections from `open`, and checks their bytes. Fails unless `wire` shows one shape
/// for all, with the class's counts.
pub fn one_shape(timing: Timing, wire: &impl Observer, open: impl Fn() -> Result<TcpStream>) -> Result<()> {
    let pages = timing.pages();
    let mut runs = pages.map(|_| Vec::new());
    loop {
        for (page, runs) in pages.iter().zip(&mut runs) {
            let packets = wire.during(QUIET, || page.fetch(open()?))?;
            let odd = packets.iter().find(|packet| !packet.is_note() && packet.payload.len() != CELL_SIZE);
            ensure!(odd.is_none(), "{} drew a packet that is neither a cell nor a note: {odd:?}", page.path);
            runs.push(Shape::of_cells(&packets));
        }
        let rounds = runs[0].len();
        let [empty, others @ ..] = runs.each_ref().map(|runs| Shape::least_delayed(runs));
        match largest_difference(timing, &empty, &others) {
            Ok(gap) if ROUNDS.contains(&rounds) => {
                println!(
                    "   {REQUEST_CELLS} cells up and {CELLS} down, within {gap:.1?} after {rounds} rounds"
                );
                return Ok(());
            }
            Err(error) if rounds == *ROUNDS.end() => {
                bail!("the pages differ: {error}{}", describe(&pages, &runs))
            }
            _ => {}
        }
    }
}

/// For each fetch: its cells up and down, and when the response began and ended.
fn describe(pages: &[Page], runs: &[Vec<Shape>]) -> String {
    let fetch = |shape: &Shape| {
        let [first, last] =
            [shape.down.first(), shape.down.last()].map(|m| m.map_or(0, |m| m.at.as_millis()));
        format!(" {}+{} at {first}..{last} ms,", shape.up.len(), shape.down.len())
    };
    let line = |(page, runs): (&Page, &Vec<Shape>)| {
        format!("\n  {}:{}", page.path, runs.iter().map(fetch).collect::<String>())
    };
    pages.iter().zip(runs).map(line).collect()
}

/// The largest difference in time between `shape` and any of `others`.
fn largest_difference(timing: Timing, shape: &Shape, others: &[Shape]) -> Result<Duration> {
    let counts = shape.counts();
    ensure!(counts == (REQUEST_CELLS, CELLS), "{counts:?} cells are not the class's counts");
    let tolerance = Duration::from_millis(timing.tolerance);
    others.iter().try_fold(Duration::ZERO, |largest, other| Ok(largest.max(shape.compare(other, tolerance)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::TimedSize;

    fn fetch(late_ms: u64, cells: usize) -> Shape {
        let packet = |ms| TimedSize { at: Duration::from_millis(ms), size: CELL_SIZE };
        Shape { up: vec![packet(0); REQUEST_CELLS], down: vec![packet(700 + late_ms); cells] }
    }

    #[test]
    fn stalls_are_forgiven_and_leaks_are_not() {
        let verdict = |runs: [Shape; 3]| {
            largest_difference(Timing::EMULATED, &fetch(0, CELLS), &[Shape::least_delayed(&runs)])
        };
        assert!(verdict([fetch(300, CELLS), fetch(10, CELLS), fetch(0, CELLS + 1)]).is_ok());
        assert!(verdict([fetch(300, CELLS), fetch(250, CELLS), fetch(250, CELLS)]).is_err());
        assert!(verdict([fetch(0, CELLS + 1), fetch(0, CELLS), fetch(0, CELLS + 1)]).is_err());
    }
}
