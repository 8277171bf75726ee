//! The real engine and guest core, end to end on a virtual clock.

mod acknowledgements;
mod congestion;
mod cores;
mod credentials;
mod delivery;
mod domains;
mod drain;
mod exchanges;
mod floods;
mod interval;
mod lateness;
mod noninterference;
mod options;
mod overload;
mod paths;
mod replicas;
mod shares;
mod stalls;
mod steady;
mod tenants;
mod tiers;
mod trace;
mod tunnels;

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_engine::DEFAULT_CELL_SIZE;
use pacer_sim::World;
use proptest::test_runner::{Config, RngSeed};

/// The bytes of a stream in one cell.
const CELL: u64 = pacer_core::cell_capacity(pacer_engine::payload_size(DEFAULT_CELL_SIZE)) as u64;

/// The default epoch. What arrives on a boundary is too late for that batch, and waits this long for the next.
const EPOCH: Nanos = 250 * MICROS;

/// A time by which a tunnel on a clean network is up.
const UP: Nanos = SECONDS;

/// The same cases every time. `PACER_SEED` and `PROPTEST_CASES` explore others.
fn seeded(cases: u32) -> Config {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u32>().expect("a number"));
    Config {
        cases: number("PROPTEST_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(number("PACER_SEED").unwrap_or(1).into()),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

/// 40 cells, from 10 ms after the request.
fn timetable() -> Exchange {
    Exchange::new(10 * MILLIS, 500 * MICROS, 40)
}

fn exchange(timetable: Exchange) -> Class {
    Class { name: Name::DEFAULT, schedule: Schedule::Exchange(timetable) }
}

fn steady(spacing: Nanos, up_spacing: Nanos, lease: Option<Nanos>) -> Class {
    Class {
        name: Name::DEFAULT,
        schedule: Schedule::Steady(Steady { spacing, up_spacing, lease, linger: 0 }),
    }
}

/// When a node's cells left.
fn cell_times(world: &World, node: usize) -> Vec<Nanos> {
    let from = world.nodes[node].address;
    world.trace.iter().filter(|seen| seen.from == from && seen.header[0] == 3).map(|seen| seen.time).collect()
}

/// Runs to the end, and asserts that every flow was clean.
#[track_caller]
fn succeed(world: &mut World) {
    world.finish(world.now + 600 * SECONDS);
    let bad = world.outcomes.iter().enumerate().find(|(_, outcome)| outcome.result != Some(Ok(())));
    assert_eq!(bad, None, "{:?}", world.nodes[0].notices);
}
