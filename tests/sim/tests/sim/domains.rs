//! A guest behind the gate of a mitigation domain.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use pacer_abi::layout::Layout;
use pacer_abi::word::split;
use pacer_abi::{Class, Exchange, Geometry, Leak, MICROS, MILLIS, Nanos, SECONDS};
use pacer_sim::{Domain, Flow, Host, Link, Setup, World};

use crate::{CELL, exchange, steady, succeed, timetable};

const INTERVAL: Nanos = 10 * MILLIS;
const START: Nanos = 3 * SECONDS;

fn classes() -> [Class; 3] {
    let patient = exchange(Exchange { delay: 30 * INTERVAL, ..timetable() });
    [patient, steady(MILLIS, MILLIS, None), steady(MILLIS, MILLIS, Some(100 * MILLIS))]
}

fn flows(start: Nanos) -> impl Iterator<Item = Flow> {
    (0..5).map(move |n| Flow::new(start + n * 7 * MILLIS, 3 * CELL, 38 * CELL - n))
}

fn geometry() -> Geometry {
    Geometry { lanes: 8, depth: 64, cells: 512, event_words: 1 << 14, ..Setup::new(classes()[0]).geometry }
}

fn world(class: Class, (loss, seed): (u32, u64), host: Host) -> World {
    let link = Link { rtt: 20 * MILLIS, jitter: MILLIS, loss, ..Link::default() };
    let setup = Setup { link, seed, geometry: geometry(), domain: Some(INTERVAL), ..Setup::new(class) };
    let mut world = World::new(&setup, flows(START).collect());
    domain(&mut world).host = host;
    world
}

fn domain(world: &mut World) -> &mut Domain {
    world.nodes[0].domain.as_mut().unwrap()
}

fn host(late: u32, lateness: u64, speed: u64) -> Host {
    Host { late, lateness: Rng::with_seed(lateness), speed: Rng::with_seed(speed) }
}

#[test]
fn every_byte_crosses_despite_loss_and_a_guest_that_is_often_late() {
    for (class, seed) in classes().into_iter().flat_map(|class| (0..8).map(move |seed| (class, seed))) {
        let mut world = world(class, (5, seed), host(20, seed, seed));
        succeed(&mut world);
        let server = &world.nodes[0];
        assert!(
            server.traffic().cells_lost > 0 && server.guest.ledger().entry(Leak::MissedDeadline).count > 0
        );
    }
}

#[test]
fn an_answer_that_comes_after_its_lease_gets_another() {
    let mut world = world(steady(MILLIS, MILLIS, Some(100 * MILLIS)), (0, 0), Host::default());
    world.script.iter_mut().for_each(|flow| flow.rounds[0].think = 30 * SECONDS);
    succeed(&mut world);
}

/// All that the guest can read, and each packet with its time and its bytes.
fn observe(mut world: World) -> impl PartialEq {
    (domain(&mut world).views, world.recording) = (Some(Vec::new()), Some(Vec::new()));
    // This is after the gate's look for one crossing, and before the next.
    world.run_until(START + 2 * SECONDS + INTERVAL / 2);
    assert!(world.nodes[0].guest.counters().payload_cells > 100);
    let views = domain(&mut world).views.take();
    let bytes: Vec<_> = world.recording.into_iter().flatten().map(|datagram| datagram.bytes).collect();
    (views, world.trace, bytes)
}

#[test]
fn neither_the_guest_nor_its_client_learns_more_of_the_host_than_when_it_was_late() {
    for class in classes() {
        let observe = |host| observe(world(class, (5, 1), host));
        let seen = observe(host(20, 1, 1));
        assert!((2..6).all(|speed| observe(host(20, 1, speed)) == seen));
        assert!(observe(host(20, 2, 1)) != seen);
    }
}

#[test]
fn nor_does_a_guest_that_lets_its_ring_of_events_fill() {
    let observe = |speed| {
        // The client sends more in four intervals than the ring holds.
        let mut world = world(steady(MILLIS, 250 * MICROS, None), (0, 1), host(40, 1, speed));
        world.script.iter_mut().for_each(|flow| flow.rounds[0].request = 100 * CELL);
        observe(world)
    };
    let seen = observe(1);
    assert!((2..6).all(|speed| observe(speed) == seen));
}

#[test]
fn no_event_tells_the_guest_when_in_an_interval_it_happened() {
    let views = |start| {
        let class = exchange(Exchange::new(30 * INTERVAL, 250 * MICROS, 4));
        let mut world = world(class, (0, 0), Host::default());
        (world.script, world.link.jitter) = (vec![Flow::new(start, 4, 4)], 0);
        domain(&mut world).views = Some(Vec::new());
        world.run_until(START + 32 * INTERVAL + INTERVAL / 2);
        assert_eq!(world.nodes[0].traffic().cells_sent, 4);
        domain(&mut world).views.take()
    };
    assert!(views(START) == views(START + MILLIS));
    assert!(views(START) != views(START + INTERVAL / 2 + MILLIS / 2));
}

#[test]
fn the_ledger_charges_a_bit_for_each_boundary_and_more_for_each_frame() {
    let mut world = world(steady(MILLIS, MILLIS, None), (0, 0), Host::default());
    let beyond_boundaries = |world: &World| {
        let entry = world.nodes[0].guest.ledger().entry(Leak::Interval);
        assert!(entry.count.abs_diff(world.now / INTERVAL) <= 7, "{entry:?} in {}", world.now);
        entry.bits - entry.count
    };
    world.run_until(START);
    assert!(beyond_boundaries(&world) < 10);
    succeed(&mut world);
    let for_each_cell = beyond_boundaries(&world) / world.nodes[0].guest.counters().payload_cells;
    assert!((25..50).contains(&for_each_cell), "{for_each_cell}");
}

#[test]
fn a_guest_that_ruins_its_region_is_served_again_once_it_restarts() {
    for (class, seed) in classes().into_iter().flat_map(|class| (0..12).map(move |seed| (class, seed))) {
        let mut world = world(class, (0, seed), Host::default());
        world.stop_checking();
        for round in 0..20 {
            world.run_until(START + round * 23 * MILLIS);
            world.nodes[0].scribble(seed * 20 + round, [1, 7, 300][usize::try_from(seed % 3).unwrap()]);
        }
        world.restart_server_guest();
        assert_serves_again(&mut world);
    }
}

#[test]
fn a_guest_and_its_ledger_outlast_a_restart_of_the_shaper_and_a_new_tenancy() {
    for (class, mishap) in classes().into_iter().flat_map(|class| (1..4).map(move |mishap| (class, mishap))) {
        let mut world = world(class, (0, 0), Host::default());
        world.run_until(START + 50 * MILLIS);
        let charged = |world: &World| world.nodes[0].guest.ledger().entry(Leak::Interval);
        let before = charged(&world);
        if mishap & 1 != 0 {
            world.nodes[0].restart_shaper();
        }
        if mishap & 2 != 0 {
            world.run_until(world.now + MILLIS);
            domain(&mut world).rejoin();
        }
        world.run_until(world.now + SECONDS);
        let after = charged(&world);
        assert!(
            after.bits > before.bits && (after.count - before.count).abs_diff(100) < 3,
            "{before:?}, then {after:?}"
        );
        assert_serves_again(&mut world);
    }
}

#[test]
fn the_cells_of_an_earlier_shaper_s_client_never_reach_a_later_one() {
    let mut world = world(steady(MILLIS, MILLIS, None), (0, 0), Host::default());
    world.script.truncate(1);
    let layout = Layout::new(geometry()).unwrap();
    // The serial of the tunnel's lane, and how many of its cells have left.
    let taken =
        |world: &mut World| split(layout.receipts(&domain(world).real, 0).unwrap().head.load(Relaxed));
    succeed(&mut world);
    assert_eq!(taken(&mut world), (1, 38));
    world.nodes[0].restart_shaper();
    world.run_until(world.now + 20 * SECONDS);
    assert!(world.nodes[0].traffic().cells_sent > 1000);
    assert_eq!(taken(&mut world), (1, 0));
}

/// The flows that were running must have ended, one way or the other, and new ones succeed.
#[track_caller]
fn assert_serves_again(world: &mut World) {
    assert!(world.finish(world.now + 120 * SECONDS), "{:?}", world.outcomes);
    let old = world.script.len();
    world.script.extend(flows(world.now + 20 * SECONDS));
    world.finish(world.now + 120 * SECONDS);
    assert!(
        world.outcomes[old..].iter().all(|outcome| outcome.result == Some(Ok(()))),
        "{:?}",
        world.outcomes
    );
}
