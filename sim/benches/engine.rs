//! The engine's cost for each cell, beside a bare seal of the same bytes in the same run.
//!
//! A real server and client run on a virtual clock. Only the server's `prepare` is timed: commands, timers,
//! plan, fill and seal, with every cell full of payload.

use std::hint::black_box;
use std::time::{Duration, Instant};

use pacer_abi::{Class, Exchange, Geometry, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_core::cell_capacity;
use pacer_engine::{DEFAULT_CELL_SIZE, payload_size};
use pacer_sim::{Flow, Setup, World};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

const RUNS: usize = 9;
/// The virtual time that one run covers.
const RUN: Nanos = 50 * MILLIS;
/// All that is sealed in a cell: its size less the header and the tag.
const SEALED: usize = DEFAULT_CELL_SIZE - 36;

fn nanoseconds_each(total: Duration, count: u64) -> f64 {
    total.as_secs_f64() * 1e9 / count as f64
}

fn bare_seal() -> f64 {
    const SEALS: u64 = 20_000;
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[1; 16]).expect("a key of 16 bytes"));
    let mut body = [0; SEALED];
    let start = Instant::now();
    for count in 0..SEALS {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&count.to_le_bytes());
        let nonce = Nonce::assume_unique_for_key(nonce);
        let _ = black_box(key.seal_in_place_separate_tag(nonce, Aad::from([0; 20]), black_box(&mut body)));
    }
    nanoseconds_each(start.elapsed(), SEALS)
}

/// The server's cost for each cell over the next stretch of virtual time.
fn engine(world: &mut World) -> f64 {
    let read = |world: &World| {
        let server = &world.nodes[0];
        let cells = server.traffic().cells_sent;
        (server.shaper.borrow().preparing, cells, server.guest.counters().payload_cells)
    };
    let before = read(world);
    world.run_until(world.now + RUN);
    world.trace.clear();
    let after = read(world);
    let (cells, payloads) = (after.1 - before.1, after.2 - before.2);
    assert!(cells > 5000 && payloads * 100 >= cells * 98, "only {payloads} of {cells} cells had a payload");
    nanoseconds_each(after.0 - before.0, cells)
}

fn spread(mut values: Vec<f64>, digits: usize) -> String {
    values.sort_by(f64::total_cmp);
    format!("{:.digits$} ({:.digits$} to {:.digits$})", values[RUNS / 2], values[0], values[RUNS - 1])
}

fn measure(title: &str, schedule: Schedule, clients: usize, flows_each: usize, cells: u64) {
    let mut setup = Setup::new(Class { name: Name::DEFAULT, schedule });
    setup.clients = vec![Name::DEFAULT; clients];
    setup.geometry = Geometry { lanes: 1024, depth: 1024, ..Geometry::hosted(setup.geometry.payload) };
    (setup.limits.window, setup.limits.flows, setup.link.rtt) = (1 << 22, 1024, 200 * MICROS);
    let bytes = cells * cell_capacity(payload_size(DEFAULT_CELL_SIZE)) as u64;
    let script =
        (0..clients * flows_each).map(|n| Flow { client: n % clients, ..Flow::new(SECONDS, 4, bytes) });
    let mut world = World::new(&setup, script.collect());
    world.run_until(SECONDS + 150 * MILLIS);

    let (costs, seals): (Vec<f64>, Vec<f64>) = (0..RUNS).map(|_| (engine(&mut world), bare_seal())).unzip();
    let ratios = costs.iter().zip(&seals).map(|(cost, seal)| cost / seal).collect();
    println!("{title:<24}{:<22}{:<22}{}", spread(costs, 0), spread(seals, 0), spread(ratios, 2));
}

fn main() {
    println!("Plan, fill and seal of a full {DEFAULT_CELL_SIZE}-byte cell: median (range) of {RUNS} runs");
    println!("{:<24}{:<22}{:<22}ratio", "", "engine, ns", "bare ring seal, ns");
    let steady = Steady::new(4 * MICROS, 10 * MILLIS);
    measure("one steady tunnel", Schedule::Steady(steady), 1, 1, 1 << 20);
    let exchange = Exchange { request_cells: 1, ..Exchange::new(10 * MILLIS, 4 * MILLIS, 200) };
    measure("1,000 exchanges", Schedule::Exchange(exchange), 4, 250, 200);
}
