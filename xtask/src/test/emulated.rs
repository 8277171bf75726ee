//! Judging the shape of traffic from an emulated shaper, whose clock is good to tens of milliseconds.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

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
/// Fetches of each page. Noise averages out and a leak does not, so a noisy run goes on for longer.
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
/// for all, with the class's counts, and that shape is `earlier` where there is one.
pub(super) fn one_shape(
    wire: &impl Observer,
    open: impl Fn() -> Result<TcpStream>,
    earlier: Option<&Shape>,
) -> Result<Shape> {
    let mut runs = PAGES.map(|_| Vec::new());
    loop {
        for (page, runs) in PAGES.iter().zip(&mut runs) {
            let packets = wire.during(QUIET, || page.fetch(open()?))?;
            let odd = packets.iter().find(|packet| !packet.is_note() && packet.payload.len() != CELL_SIZE);
            ensure!(odd.is_none(), "{} drew a packet that is neither a cell nor a note: {odd:?}", page.path);
            runs.push(Shape::of_cells(&packets));
        }
        let rounds = runs[0].len();
        let [empty, others @ ..] = runs.each_ref().map(|runs| Shape::typical(runs));
        match agree(&empty, others.iter().chain(earlier)) {
            Ok(gap) if ROUNDS.contains(&rounds) => {
                println!(
                    "   {REQUEST_CELLS} cells up and {CELLS} down, within {gap:.1?} after {rounds} rounds"
                );
                return Ok(empty);
            }
            Err(error) if rounds == *ROUNDS.end() => return Err(error).context("the pages differ"),
            _ => {}
        }
    }
}

/// The largest difference in time between `shape` and any of `others`.
fn agree<'a>(shape: &Shape, mut others: impl Iterator<Item = &'a Shape>) -> Result<Duration> {
    let counts = shape.counts();
    ensure!(counts == (REQUEST_CELLS, CELLS), "{counts:?} cells are not the class's counts");
    others.try_fold(Duration::ZERO, |largest, other| Ok(largest.max(shape.compare(other, TOLERANCE)?)))
}
