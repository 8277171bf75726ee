//! Prints digests of 200 seeded runs, to compare two builds that should behave alike.
//!
//! Each line has a seed, the number of packets, and digests of their times, addresses and sizes, of their bytes, and
//! of what the applications saw. With a seed as its argument, it prints that run's packets instead.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Release, SECONDS, Schedule, Steady};
use pacer_sim::{Bottleneck, Flow, Link, Round, Setup, World};

fn main() {
    if let Some(seed) = std::env::args().nth(1) {
        for seen in run(seed.parse().expect("a seed is a number")).trace {
            println!("{} {} {} {}", seen.time, seen.from, seen.to, seen.len);
        }
        return;
    }
    for seed in 0..200 {
        let world = run(seed);
        let shapes = digest(world.trace.iter().map(|seen| (seen.time, seen.from, seen.to, seen.len)));
        let bytes = digest(world.recording.iter().flatten().map(|datagram| &datagram.bytes));
        let outcomes = digest(world.outcomes.iter().map(|outcome| format!("{outcome:?}")));
        println!("{seed} {} {shapes:016x} {bytes:016x} {outcomes:016x}", world.trace.len());
    }
}

fn digest(items: impl Iterator<Item: Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    items.for_each(|item| item.hash(&mut hasher));
    hasher.finish()
}

/// Two clients on a random path, and in half of the runs a guest that pauses or a process that restarts.
fn run(seed: u64) -> World {
    let rng = &mut Rng::with_seed(seed);
    let mut setup = Setup { seed, link: link(rng), ..Setup::new(class(rng)) };
    setup.clients.push(Name::DEFAULT);
    setup.config.batch_limit = [4, 128][rng.usize(..2)];
    let indicates =
        matches!(setup.classes[0].schedule, Schedule::Exchange(class) if class.indicator_at.is_some());
    let mut world = World::new(&setup, (0..rng.usize(1..10)).map(|_| flow(rng, indicates)).collect());
    world.recording = Some(Vec::new());
    world.nodes.iter_mut().for_each(|node| node.guest_latency = rng.u64(..2) * rng.u64(..6 * MILLIS));
    world.run_until(rng.u64(..3 * SECONDS));
    let node = rng.usize(..3);
    match rng.u8(..6) {
        0 => world.nodes[node].paused_until = world.now + rng.u64(..2 * SECONDS),
        1 => world.nodes[node].restart_shaper(),
        2 => world.restart_server_guest(),
        _ => {}
    }
    world.run_until(12 * SECONDS);
    world
}

fn link(rng: &mut Rng) -> Link {
    let bottleneck =
        Bottleneck { bits_per_second: rng.u64(1..50) * 1_000_000, queue: rng.u64(5..100) * MILLIS };
    let rtt = rng.u64(MILLIS..150 * MILLIS);
    Link {
        rtt,
        jitter: rng.u64(..2) * rng.u64(..rtt / 4),
        loss: rng.u32(..2) * rng.u32(..10),
        repeats: rng.u32(..5),
        bottleneck: rng.bool().then_some(bottleneck),
        ..Link::default()
    }
}

fn class(rng: &mut Rng) -> Class {
    let (delay, spacing) = (rng.u64(MILLIS..30 * MILLIS), rng.u64(100 * MICROS..2 * MILLIS));
    let steady = Steady::new(spacing, 3 * spacing);
    let schedule = match rng.u8(..4) {
        0 => Schedule::Steady(steady),
        1 => Schedule::Steady(Steady { lease: Some(10 * delay), linger: rng.u64(..delay), ..steady }),
        _ => Schedule::Exchange(Exchange {
            release: if rng.bool() { Release::Immediate } else { Release::End },
            indicator_at: rng.bool().then_some(delay / 2),
            nameable: true,
            extend: rng.bool().then_some(100),
            ..Exchange::new(delay, spacing, rng.u32(20..120))
        }),
    };
    Class { name: Name::DEFAULT, schedule }
}

fn flow(rng: &mut Rng, indicates: bool) -> Flow {
    let round = |rng: &mut Rng| Round {
        request: rng.u64(4..6000),
        think: rng.u64(..10 * MILLIS),
        response: rng.u64(1..60_000),
        indicator: (indicates && rng.bool()).then_some((Name::DEFAULT, 0)),
    };
    Flow {
        client: rng.usize(..2),
        rounds: (0..rng.usize(1..4)).map(|_| round(rng)).collect(),
        chunk: rng.usize(50..20_000),
        server_close: rng.bool().then_some((rng.u64(..SECONDS), rng.u64(..200))),
        half_close: rng.bool(),
        ..Flow::new(rng.u64(..3 * SECONDS), 0, 0)
    }
}
