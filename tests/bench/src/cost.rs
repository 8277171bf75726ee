//! The cost of planning, filling and sealing a cell, beside a bare seal in the same run.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pacer_engine::DEFAULT_CELL_SIZE;
use pacer_rig::figure::Figure;
use pacer_rig::stats::Spread;

use crate::feeder::Feeder;
use crate::machine::{Core, bare_seal};
use crate::script::{Load, Script};

const RUNS: usize = 15;
const EPOCHS_EACH: usize = 800;

pub(crate) fn run() -> Result<Vec<Figure>> {
    Core::Shaper.pin_thread()?;
    println!(
        "Plan, fill and seal of a full {DEFAULT_CELL_SIZE}-byte cell from another core: median (range) of {RUNS} runs"
    );
    println!("{:<12}{:<10}{:<22}{:<22}ratio", "exchanges", "tunnels", "engine, ns", "bare ring seal, ns");
    let mut figures = Vec::new();
    for (tunnels, exchanges, target) in
        [(100, 1000, Some(1.3)), (1000, 10_000, None), (1000, 100_000, Some(1.8))]
    {
        let runs = measure(Load::new(tunnels, exchanges))?;
        let column = |value: fn(&(f64, f64)) -> f64| runs.iter().map(value).collect::<Spread>();
        let (cost, seal, ratio) = (column(|run| run.0), column(|run| run.1), column(|run| run.0 / run.1));
        println!("{exchanges:<12}{tunnels:<10}{cost:<22.0}{seal:<22.0}{ratio:.2}");
        let name = format!("A cell against a bare seal, {},000 exchanges", exchanges / 1000);
        figures.extend(target.map(|target| Figure::at_most(name, ratio.median(), target)));
    }
    Ok(figures)
}

/// For each run, the engine's nanoseconds for a cell, and the bare seal's.
fn measure(load: Load) -> Result<Vec<(f64, f64)>> {
    let script = Script::record(load, RUNS * EPOCHS_EACH)?;
    let (mut replay, guest) = script.replay()?;
    let feeder = Feeder::start(guest);
    replay.warm_up();
    let (taken, sent) = (feeder.taken(), replay.node.cells_sent());
    let run = |_| {
        let (before, mut spent) = (replay.node.cells_sent(), Duration::ZERO);
        for epoch in 0..EPOCHS_EACH {
            // The guest catches up before any lane could run dry.
            if epoch % (2 * load.exchanges as usize / load.cells()) == 0 {
                feeder.taken();
            }
            replay.receive();
            let start = Instant::now();
            replay.node.prepare();
            spent += start.elapsed();
        }
        (
            spent.as_secs_f64() * 1e9 / (replay.node.cells_sent() - before) as f64,
            bare_seal(load.config.cell_size),
        )
    };
    let runs = (0..RUNS).map(run).collect();
    let (payloads, cells) = (feeder.taken() - taken, replay.node.cells_sent() - sent);
    feeder.stop()?;
    ensure!(
        payloads * 100 >= cells * 99,
        "only {payloads} of {cells} cells had a payload: is the machine busy?"
    );
    Ok(runs)
}
