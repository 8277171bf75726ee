//! Judging the shape of traffic from an emulated shaper, whose clock is good to tens of milliseconds.

use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::admin::Admin;
use crate::http::Page;
use crate::pacer::Endpoint;
use crate::process::{TIMEOUT, wait_until};
use crate::shape::Shape;
use crate::wire::{CELL_SIZE, Direction, NOTE_SIZE, Observer, Packet};

// The first byte of a packet, as the protocol's description gives it.
const CELL: u8 = 3;
const NOTE: u8 = 4;

/// The cells of a request in [`Timing::class`].
pub const REQUEST_CELLS: usize = 2;
/// The cells of a response in [`Timing::class`].
pub const CELLS: usize = 16;
const QUIET: Duration = Duration::from_millis(100);
/// The silence after which a heartbeat is overdue by default, less 50 ms for the way from the observer to the client.
const OVERDUE: Duration = Duration::from_millis(1150);
/// Fetches of each page. Counts and sizes must be right in all. A leak of time shows in every one and a stall does not,
/// so a run whose times are noisy goes on for longer.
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

/// The cells that a client, and then its tenant's shaper, have declared lost.
pub fn cells_lost(client: &Endpoint, admin: &Admin<'_>, tenant: &str) -> Result<[u64; 2]> {
    Ok([client.count("/traffic/cells_lost")?, admin.traffic(tenant, "cells_lost")?])
}

/// Checks the counts and sizes of every exchange in [`Timing::class`].
///
/// When an emulator stalls, an acknowledgement is late, and the sender declares a cell lost and replaces it. That is
/// the network's doing, and it is counted. So a cell beyond the class's count passes only against such a loss.
pub struct Exchanges<'a, W, L> {
    wire: &'a W,
    lost: L,
    lost_before: [u64; 2],
    /// The cells beyond the class's counts so far, up and down.
    extra: [u64; 2],
}

impl<'a, W: Observer, L: FnMut() -> Result<[u64; 2]>> Exchanges<'a, W, L> {
    /// `lost` reads the counters of both ends, as [`cells_lost`] does.
    pub fn new(wire: &'a W, mut lost: L) -> Result<Self> {
        Ok(Self { wire, lost_before: lost()?, lost, extra: [0; 2] })
    }

    /// Returns the shape of the one exchange that `action` starts, or fails if its counts or sizes are wrong.
    pub fn observe(&mut self, action: impl FnOnce() -> Result<()>) -> Result<Shape> {
        let before = self.wire.packets()?.len();
        let packets = self.wire.during(QUIET, || {
            action()?;
            wait_until("all of the class's cells", || {
                let (up, down) = cells(&self.wire.packets()?[before..]).counts();
                Ok(up >= REQUEST_CELLS && down >= CELLS)
            })
        })?;
        let all = self.wire.packets()?;
        let last_heard = all[..before].iter().rposition(|packet| packet.direction == Direction::Down);
        self.judge(&packets, longest_silence(&all[last_heard.unwrap_or(before)..]), TIMEOUT)
    }

    /// `silence` is the server's longest meanwhile, and `patience` the time that the counters have to show a loss.
    fn judge(&mut self, packets: &[Packet], silence: Duration, patience: Duration) -> Result<Shape> {
        let odd = packets.iter().find(|packet| {
            packet.payload.len() != if packet.payload.first() == Some(&NOTE) { NOTE_SIZE } else { CELL_SIZE }
        });
        ensure!(odd.is_none(), "a packet has the wrong size for its kind: {odd:?}");
        let shape = cells(packets);
        let (up, down) = shape.counts();
        ensure!(up >= REQUEST_CELLS && down >= CELLS, "{up} cells up and {down} down are too few");
        self.extra[0] += (up - REQUEST_CELLS) as u64;
        self.extra[1] += (down - CELLS) as u64;
        // After a loss of its own or an overdue heartbeat, a client also asks by a handshake whether its server is there.
        let handshakes = packets.iter().filter(|packet| !packet.is_note()).count() - up - down;
        if (up, down, handshakes) == (REQUEST_CELLS, CELLS, 0) {
            return Ok(shape);
        }
        let (start, needs_loss) = (Instant::now(), handshakes > 0 && silence < OVERDUE);
        loop {
            let totals = (self.lost)()?;
            let lost = [0, 1].map(|way| totals[way].saturating_sub(self.lost_before[way]));
            if lost[0] >= self.extra[0].max(needs_loss.into()) && lost[1] >= self.extra[1] {
                return Ok(shape);
            }
            ensure!(
                start.elapsed() < patience,
                "{up} cells up, {down} down and {handshakes} handshake messages: that makes {:?} cells too many so \
                 far, and {lost:?} were declared lost; the server was silent for up to {silence:.1?}",
                self.extra
            );
            thread::sleep(QUIET);
        }
    }
}

fn longest_silence(packets: &[Packet]) -> Duration {
    let down = || packets.iter().filter(|packet| packet.direction == Direction::Down);
    down().zip(down().skip(1)).map(|(last, next)| next.at.saturating_sub(last.at)).max().unwrap_or_default()
}

fn cells(packets: &[Packet]) -> Shape {
    Shape::of(packets.iter().filter(|packet| packet.payload.first() == Some(&CELL)))
}

/// Fetches the pages over connections from `open`, and checks their bytes. Fails unless every fetch has the class's
/// counts and sizes, as [`Exchanges`] judges them, and the least delayed times of all pages agree.
pub fn one_shape(
    timing: Timing,
    wire: &impl Observer,
    lost: impl FnMut() -> Result<[u64; 2]>,
    open: impl Fn() -> Result<TcpStream>,
) -> Result<()> {
    let (pages, mut exchanges) = (timing.pages(), Exchanges::new(wire, lost)?);
    let mut runs = pages.map(|_| Vec::new());
    loop {
        let round = runs[0].len() + 1;
        for (page, runs) in pages.iter().zip(&mut runs) {
            let shape = exchanges.observe(|| page.fetch(open()?));
            runs.push(shape.with_context(|| format!("{} in round {round}", page.path))?);
        }
        match largest_difference(timing, &runs) {
            Ok(gap) if ROUNDS.contains(&round) => {
                let replaced: u64 = exchanges.extra.iter().sum();
                println!(
                    "   {REQUEST_CELLS} cells up and {CELLS} down in each of {round} rounds, and {replaced} for lost \
                     ones; times within {gap:.1?}"
                );
                return Ok(());
            }
            Err(error) if round == *ROUNDS.end() => {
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

/// The largest difference in time between the first page and any other. A fetch with a replaced cell gives no times.
fn largest_difference(timing: Timing, runs: &[Vec<Shape>; 3]) -> Result<Duration> {
    let [first, others @ ..] = runs.each_ref().map(|runs| {
        let undisturbed = runs.iter().filter(|run| run.counts() == (REQUEST_CELLS, CELLS));
        Shape::least_delayed(&undisturbed.cloned().collect::<Vec<_>>())
    });
    let tolerance = Duration::from_millis(timing.tolerance);
    others.iter().try_fold(Duration::ZERO, |largest, other| Ok(largest.max(first.compare(other, tolerance)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::ANY_PORT;

    struct NoWire;

    impl Observer for NoWire {
        fn packets(&self) -> Result<Vec<Packet>> {
            Ok(Vec::new())
        }
    }

    fn fetch(late_ms: u64, cells: usize) -> Vec<Packet> {
        let packet = |direction, ms| Packet {
            at: Duration::from_millis(ms),
            direction,
            client: ANY_PORT,
            payload: vec![CELL; CELL_SIZE],
        };
        [vec![packet(Direction::Up, 0); REQUEST_CELLS], vec![packet(Direction::Down, 700 + late_ms); cells]]
            .concat()
    }

    /// Whether all these fetches pass, if so many cells are declared lost meanwhile.
    fn pass(fetches: &[Vec<Packet>], lost: [u64; 2]) -> bool {
        let mut exchanges =
            Exchanges { wire: &NoWire, lost: || Ok(lost.map(|n| n + 5)), lost_before: [5; 2], extra: [0; 2] };
        fetches
            .iter()
            .all(|packets| exchanges.judge(packets, longest_silence(packets), Duration::ZERO).is_ok())
    }

    #[test]
    fn one_wrong_count_or_size_among_right_ones_fails() {
        let right = fetch(0, CELLS);
        let among = |wrong: &Vec<Packet>| [right.clone(), wrong.clone(), right.clone()];
        let with = |payload| [&right[..], &[Packet { payload, ..right[0].clone() }]].concat();
        assert!(pass(&among(&with(vec![NOTE; NOTE_SIZE])), [0, 0]));
        for wrong in [fetch(0, CELLS + 1), with(vec![1; CELL_SIZE])] {
            assert!(!pass(&among(&wrong), [0, 0]));
        }
        for wrong in [fetch(0, CELLS - 1), with(vec![CELL; NOTE_SIZE]), with(vec![NOTE; NOTE_SIZE + 1])] {
            assert!(!pass(&among(&wrong), [9, 9]));
        }
    }

    #[test]
    fn a_loss_excuses_one_cell_in_its_own_direction() {
        let longer = fetch(0, CELLS + 1);
        assert!(pass(std::slice::from_ref(&longer), [0, 1]));
        assert!(!pass(std::slice::from_ref(&longer), [1, 0]));
        assert!(!pass(&[longer.clone(), longer], [0, 1]));
    }

    #[test]
    fn an_overdue_heartbeat_excuses_a_handshake_and_no_cell() {
        let probed = |late_ms, cells| {
            let mut packets = fetch(late_ms, cells);
            let note =
                Packet { direction: Direction::Down, payload: vec![NOTE; NOTE_SIZE], ..packets[0].clone() };
            let hello = Packet { payload: vec![1; CELL_SIZE], ..packets[0].clone() };
            packets.splice(0..0, [note, hello]);
            pass(&[packets], [0, 0])
        };
        assert_eq!([probed(449, CELLS), probed(450, CELLS), probed(450, CELLS + 1)], [false, true, false]);
    }

    #[test]
    fn stalls_are_forgiven_and_leaks_are_not() {
        let verdict = |runs: [(u64, usize); 3]| {
            let prompt = vec![cells(&fetch(0, CELLS))];
            let runs = runs.map(|(late_ms, count)| cells(&fetch(late_ms, count))).into();
            largest_difference(Timing::EMULATED, &[prompt.clone(), runs, prompt])
        };
        assert!(verdict([(300, CELLS), (10, CELLS), (0, CELLS + 1)]).is_ok());
        assert!(verdict([(300, CELLS), (250, CELLS), (0, CELLS + 1)]).is_err());
        assert!(verdict([(0, CELLS + 1); 3]).is_err());
    }
}
