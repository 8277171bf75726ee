//! The most that one core or two send through the masked release, in real time, to devices that do nothing.

use std::hint::black_box;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use pacer_abi::{MICROS, Nanos};
use pacer_cpu::{ForkJoin, Parking};
use pacer_engine::Mask;
use pacer_hosted::Settings;
use pacer_rig::figure::Figure;
use pacer_rig::stats::{Spread, median};
use pacer_timing::{Clock, CycleClock, Grid, Margin, ReleaseBarrier, Wait};

use crate::feeder::{Feeder, Lanes};
use crate::machine::{Core, bare_seal, cycle_clock, salt};
use crate::script::{Load, Replay, Script};

/// The paper's.
pub(crate) const MARGIN: Nanos = 35 * MICROS;
/// A spin that ends later than this has missed its boundary.
pub(crate) const TOLERANCE: Nanos = 10 * MICROS;

/// The share of batches that may be late, beyond an empty loop's.
const LATE: f64 = 0.01;
/// Blocks of so many epochs take turns with an empty loop's. Lanes that were filled beforehand last that long.
const BLOCK: usize = 32;
const BLOCKS: usize = 96;
/// The search tries multiples of the first, up to the second.
const BATCH_LIMITS: (usize, usize) = (16, 896);

const SCALING_BATCH: usize = 384;

/// Where the cells come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Guest {
    /// It writes them on the other core, just before they leave.
    Live,
    /// It fills its lanes before each block, and so needs no core.
    Ahead,
}

#[derive(Clone, Copy)]
struct Trial {
    batch_limit: usize,
    /// Shares of the epochs.
    late: f64,
    late_when_empty: f64,
    /// Of cells with a payload.
    gigabits: f64,
    of_bare_seal: f64,
}

/// A barrier whose margin does not grow.
pub(crate) fn fixed_barrier(epoch: Nanos, margin: Nanos) -> Result<ReleaseBarrier> {
    // Off the kernel's tick, as a hosted shaper's is.
    let (grid, margin) = Grid::new(epoch, epoch / 2).zip(Margin::new(margin, margin)).context("a barrier")?;
    Ok(ReleaseBarrier::new(grid, margin, Wait::Spin, TOLERANCE))
}

pub(crate) fn run() -> Result<Vec<Figure>> {
    Core::Shaper.pin_thread()?;
    let clock = cycle_clock()?;
    println!(
        "The masked transmitter, at the largest batch_limit with no more late batches than an empty loop plus 1%"
    );
    println!(
        "{:<7}{:<24}{:<13}{:<8}{:<19}{:<8}% of a bare seal's rate",
        "cores", "the guest", "batch_limit", "% late", "% late when empty", "Gbit/s"
    );
    let row = |cores, guest| -> Result<Trial> {
        let best @ Trial { batch_limit, late, late_when_empty, gigabits, of_bare_seal } =
            search(cores, guest, &clock)?;
        let guest = if guest == Guest::Live { "runs on another core" } else { "fills lanes beforehand" };
        let [late, empty, share] = [late, late_when_empty, of_bare_seal].map(|share| 100.0 * share);
        println!("{cores:<7}{guest:<24}{batch_limit:<13}{late:<8.1}{empty:<19.1}{gigabits:<8.1}{share:.0}");
        Ok(best)
    };
    let (live, _) = (row(1, Guest::Live)?, row(2, Guest::Ahead)?);
    let scaling = scaling(&clock)?;
    println!("Two cores prepare cells {scaling} times as fast as one, with a batch_limit of {SCALING_BATCH}");
    Ok(vec![
        Figure::at_least("One core's masked rate against a bare seal's", live.of_bare_seal, 0.4),
        Figure::at_least("Two cores against one", scaling.median(), 1.8),
    ])
}

/// How much faster two cores get full batches ready than one, in each pair of blocks. The host's speed changes within
/// seconds, so two searches could not be compared.
fn scaling(clock: &CycleClock) -> Result<Spread> {
    let record = |cores| {
        let mut load = Load { cores, ..Load::new(10, 1000) };
        load.config.batch_limit = SCALING_BATCH;
        Script::record(load, BLOCKS * BLOCK)
    };
    let (scripts, mut arms) = ([record(1)?, record(2)?], Vec::new());
    for script in &scripts {
        let (mut replay, guest) = script.replay()?;
        replay.warm_up();
        arms.push((script.load, replay, Lanes::new(guest)));
    }
    let rate = |(load, replay, lanes): &mut (Load, Replay<'_>, Lanes)| -> Result<f64> {
        let depth = load.geometry()?.depth;
        let before = lanes.top_up(depth)?;
        let work = Transmitter::start(*load, clock)?.block(Some(replay)).work;
        Ok((lanes.top_up(depth)? - before) as f64 / work as f64)
    };
    (0..BLOCKS).map(|_| Ok(rate(&mut arms[1])? / rate(&mut arms[0])?)).collect()
}

/// Finds the largest punctual batch limit by bisection. A limit gets two tries, since the host stalls in spells.
fn search(cores: usize, guest: Guest, clock: &CycleClock) -> Result<Trial> {
    let (step, most) = BATCH_LIMITS;
    let (mut low, mut high, mut best) = (0, most / step + 1, None);
    while high - low > 1 {
        let (middle, mut load) = (low.midpoint(high), Load { cores, ..Load::new(10, 1000) });
        load.config.batch_limit = middle * step;
        let script = Script::record(load, BLOCKS * BLOCK)?;
        let mut tries = (0..2).map(|_| trial(&script, guest, clock));
        match tries.find(|trial| !trial.as_ref().is_ok_and(|it| it.late > it.late_when_empty + LATE)) {
            Some(trial) => (low, best) = (middle, Some(trial?)),
            None => high = middle,
        }
    }
    best.context("even the smallest batches were late: is the machine busy?")
}

fn trial(script: &Script, guest: Guest, clock: &CycleClock) -> Result<Trial> {
    let (load, (mut replay, end)) = (script.load, script.replay()?);
    let mut transmitter = Transmitter::start(load, clock)?;
    // Fills the lanes, and returns how many cells have been taken from them.
    let (mut feeder, mut lanes) = (None, None);
    match guest {
        Guest::Live => feeder = Some(Feeder::start(end)),
        Guest::Ahead => lanes = Some(Lanes::new(end)),
    }
    let depth = load.geometry()?.depth;
    let mut top_up =
        || lanes.as_mut().map_or_else(|| Ok(feeder.as_ref().map_or(0, Feeder::taken)), |it| it.top_up(depth));
    replay.warm_up();

    let (before, mut late, mut empty, mut time, mut seals) = (top_up()?, 0, 0, 0, Vec::new());
    for block in 0..BLOCKS {
        empty += transmitter.block(None).late;
        top_up()?;
        let full = transmitter.block(Some(&mut replay));
        (late, time) = (late + full.late, time + full.time);
        seals.extend((block % 16 == 0).then(|| bare_seal(load.config.cell_size)));
    }
    let (payloads, epochs) = (top_up()? - before, BLOCKS * BLOCK);
    feeder.map_or(Ok(()), Feeder::stop)?;
    ensure!(payloads > 0, "no cell had a payload");
    let nanos_each = time as f64 / payloads as f64;
    Ok(Trial {
        batch_limit: load.config.batch_limit,
        late: f64::from(late) / epochs as f64,
        late_when_empty: f64::from(empty) / epochs as f64,
        gigabits: 8.0 * load.config.cell_size as f64 / nanos_each,
        of_bare_seal: median(seals) / nanos_each,
    })
}

/// What a run of epochs took.
struct Block {
    /// A count of epochs.
    late: u32,
    time: Nanos,
    /// From each boundary until the next batches were ready.
    work: Nanos,
}

/// Cores that have nothing else to do.
struct Spin;

impl Parking for Spin {
    fn park(&self, _: usize, _: &dyn Fn() -> bool) {}

    fn unpark(&self, _: usize) {}
}

/// The steps of the epoch loop. The engine keeps the script's time, so that a late batch does not spoil the recording.
struct Transmitter<'a> {
    clock: &'a CycleClock,
    pool: ForkJoin<Spin>,
    /// By core: its barrier, and the boundary at which its last batch left.
    releases: Vec<(ReleaseBarrier, Nanos)>,
}

impl<'a> Transmitter<'a> {
    fn start(load: Load, clock: &'a CycleClock) -> Result<Self> {
        let (pool, workers) = ForkJoin::new(load.cores, Arc::new(Spin));
        for worker in workers {
            // A thread starts on its parent's core.
            Core::Guest.pin_thread()?;
            thread::spawn(|| worker.serve(|| {}));
            Core::Shaper.pin_thread()?;
        }
        let barrier = fixed_barrier(load.config.epoch, Settings::server().margin)?;
        Ok(Self { clock, pool, releases: vec![(barrier, 0); load.cores] })
    }

    /// Runs a block of epochs, with work or empty.
    fn block(&mut self, mut replay: Option<&mut Replay<'_>>) -> Block {
        let Self { clock, pool, releases } = self;
        let grid = releases[0].0.grid();
        let (start, mut late, mut work) = (grid.after(clock.now()), 0, 0);
        let mut left = clock.spin_until(start).min(start);
        for _ in 0..BLOCK {
            let (boundary, noise) = (left + grid.epoch(), salt());
            if let Some(replay) = &mut replay {
                replay.receive();
                replay.node.prepare_with(|engine, batches| {
                    pool.run(batches.iter_mut().map(Some), |it| engine.fill_and_seal(it, salt, Mask::NONE));
                });
            }
            work += clock.now() - left;
            let batches = replay.as_ref().map(|replay| &replay.node.batches);
            pool.run(releases.iter_mut().map(Some), |(barrier, left)| {
                *left = barrier.release(*clock, boundary, noise.into(), || _ = black_box(batches)).boundary;
            });
            left = releases.iter().fold(boundary, |latest, &(_, left)| latest.max(left));
            late += u32::from(left > boundary);
        }
        Block { late, time: left - start, work }
    }
}
