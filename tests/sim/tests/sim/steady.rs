//! Steady classes, with and without leases.

use pacer_abi::{Class, Leak, Ledger, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_sim::{Flow, Link, Reading, Round, Setup, World};

use crate::{CELL, EPOCH, UP, cell_times, steady, succeed};

fn leased(script: Vec<Flow>) -> World {
    let link = Link { rtt: MILLIS, ..Link::default() };
    World::new(&Setup { link, ..Setup::new(steady(MILLIS, 10 * MILLIS, Some(100 * MILLIS))) }, script)
}

#[test]
fn bulk_data_fills_every_slot_across_key_renewals() {
    let mut setup = Setup::new(steady(100 * MICROS, 100 * MICROS, None));
    (setup.config.renew_packets, setup.link.rtt) = (500, 2 * MILLIS);
    let mut world = World::new(&setup, vec![Flow::new(UP, 5000 * CELL, 5000 * CELL)]);
    succeed(&mut world);
    let took = world.outcomes[0].answered.unwrap() - UP;
    assert!((SECONDS..SECONDS + 30 * MILLIS).contains(&took), "{took}");
    assert!(world.nodes.iter().all(|node| node.guest.traffic().key_renewals >= 20));
    assert!(world.nodes.iter().all(|node| node.guest.traffic().cells_lost == 0));
}

#[test]
fn a_slow_reader_holds_up_only_its_own_flow_and_bounds_memory() {
    let setup = Setup::new(steady(200 * MICROS, MILLIS, None));
    let slow = Flow { reading: Some(Reading(10_000, 100 * MILLIS)), ..Flow::new(UP, 4, 2_000_000) };
    let mut world = World::new(&setup, vec![slow, Flow::new(UP, 4, 2_000_000)]);
    world.run_until(UP + 2 * SECONDS);
    assert_eq!(world.outcomes.iter().map(|outcome| outcome.result).collect::<Vec<_>>(), [None, Some(Ok(()))]);
    assert!(
        world.nodes.iter().all(|node| node.guest.counters().memory <= u64::from(setup.limits.window) + 4096)
    );
    succeed(&mut world);
}

#[test]
fn a_lease_runs_from_the_first_byte_for_its_whole_length_and_no_longer() {
    let mut world = leased(vec![Flow::new(UP, 100, 1000)]);
    succeed(&mut world);
    world.run_until(10 * SECONDS);
    assert_eq!([0, 1].map(|node| cell_times(&world, node).len()), [100, 10]);
    assert!((UP..UP + MILLIS).contains(&cell_times(&world, 1)[0]));
    assert!(world.nodes.iter().all(|node| node.guest.ledger() == Ledger::default()));
}

#[test]
fn a_lease_renews_without_a_gap_while_data_waits_and_goes_in_the_ledger() {
    let mut world = leased(vec![Flow::new(UP, 100, 250 * CELL)]);
    succeed(&mut world);
    world.run_until(10 * SECONDS);
    let times = cell_times(&world, 0);
    assert_eq!((times.len(), times[299] - times[0]), (300, 299 * MILLIS - EPOCH));
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::LeaseRenewal).count, 2);
}

/// The lease ends in the middle of a batch. Its last cells must not pass for data that waits.
#[test]
fn a_lease_renews_only_for_data_that_its_last_slot_leaves_behind() {
    let run = |write: Option<(u64, u64)>| {
        let link = Link { rtt: 0, ..Link::default() };
        let setup = Setup { link, ..Setup::new(steady(10 * MICROS, 100 * MICROS, Some(20_100 * MICROS))) };
        let mut world = World::new(&setup, Vec::new());
        world.stop_applications();
        world.run_until(UP);
        let dial = world.dial(0);
        world.nodes[1].guest.connect(dial, UP).unwrap();
        world.nodes[1].poll_guest(UP);
        if let Some((slots, cells)) = write {
            // Once the window has opened, and the lease has few slots left.
            world.run_while(2 * UP, |world| world.nodes[0].traffic().cells_sent < slots - 60);
            let (now, left) = (world.now, slots - world.nodes[0].traffic().cells_sent);
            let server = &mut world.nodes[0];
            let (flow, bytes) =
                (server.guest.accept().unwrap(), vec![0; ((left + cells) * CELL).try_into().unwrap()]);
            assert_eq!(server.guest.write(flow, &bytes, now), Ok(bytes.len()));
            server.poll_guest(now);
        }
        world.run_until(2 * UP);
        cell_times(&world, 0).len() as u64
    };
    let slots = run(None);
    assert_eq!([0, 1].map(|cells| run(Some((slots, cells)))), [slots, slots + 2010]);
}

#[test]
fn a_server_begins_a_lease_only_on_the_grid_of_leases() {
    let starts = [210, 250, 290].map(|think| {
        let mut flow = Flow::new(UP, 100, 1000);
        flow.rounds[0].think = think * MILLIS;
        let mut world = leased(vec![flow]);
        succeed(&mut world);
        let times = cell_times(&world, 0);
        times[100] - times[0]
    });
    assert_eq!(starts, [starts[0]; 3]);
    assert!((300 * MILLIS..301 * MILLIS).contains(&(starts[0] + EPOCH)));
}

#[test]
fn a_lease_that_a_slow_reader_s_credit_starts_goes_in_the_ledger() {
    let link = Link { rtt: MILLIS, ..Link::default() };
    let setup = Setup { link, ..Setup::new(steady(MILLIS, 100 * MICROS, Some(100 * MILLIS))) };
    let flow = Flow { reading: Some(Reading(1 << 14, 500 * MILLIS)), ..Flow::new(UP, 300_000, 1) };
    let mut world = World::new(&setup, vec![flow]);
    succeed(&mut world);
    assert_eq!(world.nodes[1].guest.ledger().entry(Leak::LeaseRenewal).count, 1);
}

#[test]
fn a_lease_that_lingers_outlasts_pauses_and_shows_only_how_many_leases_passed() {
    let run = |thinks: &[u64]| {
        let class =
            Steady { lease: Some(100 * MILLIS), linger: 60 * MILLIS, ..Steady::new(MILLIS, 10 * MILLIS) };
        let class = Class { name: Name::DEFAULT, schedule: Schedule::Steady(class) };
        let mut flow = Flow::new(UP, 100, 10);
        // Each answer comes unasked, a pause after the last.
        let answer = |&think| Round { request: 0, think: think * MILLIS, response: think, indicator: None };
        flow.rounds.extend(thinks.iter().map(answer));
        let link = Link { rtt: MILLIS, ..Link::default() };
        let mut world = World::new(&Setup { link, ..Setup::new(class) }, vec![flow]);
        succeed(&mut world);
        world.run_until(3 * SECONDS);
        let charged = world.nodes.iter().map(|node| node.guest.ledger().entry(Leak::LeaseRenewal).count);
        let renewals: u64 = charged.sum();
        (cell_times(&world, 0), renewals, world.trace)
    };
    let (times, renewals, trace) = run(&[50, 50, 50]);
    // Data has passed both ends, so each renews twice before it hears that the other has.
    assert_eq!((times.len(), times[299] - times[0], renewals), (300, 299 * MILLIS - EPOCH, 4));
    assert!(run(&[10, 45, 20, 55, 55, 40]).2 == trace);
    assert_eq!(run(&[20]).0.len(), 100);
}

#[test]
fn a_trickle_waits_one_slow_slot_and_the_guest_s_delay() {
    let setup =
        Setup { link: Link { rtt: 0, ..Link::default() }, ..Setup::new(steady(20 * MILLIS, MILLIS, None)) };
    let mut world = World::new(&setup, Vec::new());
    world.stop_applications();
    world.run_until(UP);
    let dial = world.dial(0);
    let reader = world.nodes[1].guest.connect(dial, UP).unwrap();
    world.nodes[1].poll_guest(UP);
    world.run_until(2 * UP);
    let writer = world.nodes[0].guest.accept().unwrap();
    let (mut rng, mut written, mut waits) = (fastrand::Rng::with_seed(1), Vec::new(), Vec::new());
    while waits.len() < 300 {
        let now = world.now;
        if rng.u8(..16) == 0 {
            written.push(now);
            world.nodes[0].guest.write(writer, b"t", now).unwrap();
            world.nodes[0].poll_guest(now);
        }
        world.run_until(now + MILLIS);
        while world.nodes[1].guest.read(reader, &mut [0]) == Ok(1) {
            waits.push(world.now - written[waits.len()]);
        }
    }
    assert!(waits.iter().all(|&wait| wait <= 40 * MILLIS), "{waits:?}");
    // The reader looks once a millisecond.
    assert_eq!(waits[5..].iter().max(), Some(&(25 * MILLIS)));
}

/// The ledgers of the server and the client, and the times of the client's cells, if it asks again as soon as a slow
/// answer has come.
fn polling(think: Nanos, grid: Nanos) -> ([Ledger; 2], Vec<Nanos>) {
    // The close comes in a note, after the lease has lapsed, and the client waits for it.
    let first = Flow { server_close: Some((think, 1)), half_close: true, ..Flow::new(UP, 4, 4) };
    let mut world = leased(vec![first]);
    let dial = world.dial(0);
    world.nodes[1].guest.set_lease_grid(dial, grid).unwrap();
    succeed(&mut world);
    world.script.push(Flow::new(world.now + 200 * MILLIS, 4, 4));
    world.run_until(10 * SECONDS);
    assert_eq!(world.outcomes[1].result, Some(Ok(())));
    ([0, 1].map(|node| world.nodes[node].guest.ledger()), cell_times(&world, 1))
}

#[test]
fn a_later_lease_shows_when_the_server_acted_unless_on_a_grid_and_both_ledgers_are_charged() {
    let [early, late] = [0, 1200 * MILLIS].map(|think| polling(think, 0));
    assert_ne!(early.1, late.1);
    let [server, client] = early.0.map(|ledger| ledger.entry(Leak::LeaseRenewal));
    assert!(client.count == 1 && client.bits > 20 && server == client, "{server:?} {client:?}");

    let [early, late] = [0, 50 * MILLIS].map(|think| polling(think, 2 * SECONDS));
    assert_eq!(early, late);
    assert!(early.0[1].entry(Leak::LeaseRenewal).bits < 10);
}
