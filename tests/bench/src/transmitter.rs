//! The most that one core sends through the masked release, in real time, to a device that does nothing.

use std::hint::black_box;

use anyhow::{Context, Result};
use pacer_abi::{MICROS, Nanos};
use pacer_rig::stats::Spread;
use pacer_timing::{Clock, CycleClock, Grid, Margin, ReleaseBarrier, Wait};

use crate::feeder::Feeder;
use crate::machine::{Core, bare_seal, cycle_clock, entropy};
use crate::script::{CELL_SIZE, EPOCH, Load, Script};

pub(crate) const MARGIN: Nanos = 35 * MICROS;
/// A spin that ends later than this has missed its boundary.
pub(crate) const TOLERANCE: Nanos = 10 * MICROS;
const RUNS: usize = 5;
const EPOCHS: usize = 4000;

struct Run {
    /// Of cells with a payload.
    gigabits: f64,
    of_bare_seal: f64,
    /// Shares of the batches: ready before the margin began, and sent at their own boundary.
    ready: f64,
    on_time: f64,
}

/// A barrier whose margin does not grow.
pub(crate) fn fixed_barrier(epoch: Nanos, margin: Nanos) -> Result<ReleaseBarrier> {
    // Off the kernel's tick, as a hosted shaper's is.
    let (grid, margin) = Grid::new(epoch, epoch / 2).zip(Margin::new(margin, margin)).context("a barrier")?;
    Ok(ReleaseBarrier::new(grid, margin, Wait::Spin, TOLERANCE))
}

pub(crate) fn run() -> Result<()> {
    Core::Shaper.pin_thread()?;
    let clock = cycle_clock()?;
    println!(
        "The masked transmitter, with a {} us epoch and a {} us margin, acknowledgements included: median (range) \
         of {RUNS} runs",
        EPOCH / MICROS,
        MARGIN / MICROS
    );
    println!(
        "{:<13}{:<24}{:<24}{:<22}% of a bare seal's rate",
        "batch limit", "% ready by the margin", "% on time", "Gbit/s"
    );
    let mut best = 0.0;
    for cells in (32..=256).step_by(32) {
        let script = Script::record(Load { tunnels: 10, exchanges: 1000, cells }, EPOCHS)?;
        let runs = (0..RUNS).map(|_| transmit(&script, &clock)).collect::<Result<Vec<_>>>()?;
        let column = |value: fn(&Run) -> f64| runs.iter().map(value).collect::<Spread>();
        let (ready, on_time) = (column(|run| 100.0 * run.ready), column(|run| 100.0 * run.on_time));
        let (rate, share) = (column(|run| run.gigabits), column(|run| 100.0 * run.of_bare_seal));
        println!("{cells:<13}{ready:<24.1}{on_time:<24.1}{rate:<22.1}{share:.0}");
        if rate.median() < best {
            break;
        }
        best = rate.median();
    }
    Ok(())
}

fn transmit(script: &Script, clock: &CycleClock) -> Result<Run> {
    let ((mut replay, guest), mut barrier) = (script.replay()?, fixed_barrier(EPOCH, MARGIN)?);
    let feeder = Feeder::start(guest);
    replay.warm_up();
    let (taken, mut ready, mut on_time) = (feeder.taken(), 0, 0);
    let start = barrier.grid().after(clock.now());
    let mut boundary = start;
    clock.spin_until(start);
    while replay.receive() {
        let noise = entropy().into();
        replay.node.prepare();
        boundary += EPOCH;
        ready += u32::from(clock.now() + MARGIN <= boundary);
        let release = || _ = black_box(replay.node.batch.bytes());
        let departure = barrier.release(clock, boundary, noise, release);
        on_time += u32::from(departure.epochs_late == 0);
        boundary = departure.boundary;
    }
    let nanos_each = (boundary - start) as f64 / (feeder.taken() - taken) as f64;
    feeder.stop()?;
    Ok(Run {
        gigabits: 8.0 * CELL_SIZE as f64 / nanos_each,
        of_bare_seal: bare_seal(CELL_SIZE) / nanos_each,
        ready: f64::from(ready) / EPOCHS as f64,
        on_time: f64::from(on_time) / EPOCHS as f64,
    })
}
