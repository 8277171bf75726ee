//! A guest that wakes late, and a response that comes late.

use pacer_abi::{Class, Exchange, Leak, MILLIS, Nanos, SECONDS, Schedule};
use pacer_core::{Error, Notice, Overrun, Reason};
use pacer_sim::{Flow, Link, Round, Setup, World};

use crate::{CELL, UP, cell_times, exchange, name, succeed, timetable};

const OVERRUN: Option<Result<(), Error>> = Some(Err(Error::Reset(Reason::Overrun)));

fn near(class: Exchange) -> Setup {
    Setup { link: Link { rtt: MILLIS, ..Link::default() }, ..Setup::new(exchange(class)) }
}

/// Stops a node's guest for 800 ms, once its application has written so many bytes.
fn stop_after_writing(world: &mut World, node: usize, bytes: u64) {
    world.run_while(2 * UP, |world| world.nodes[node].guest.counters().bytes_written < bytes);
    world.nodes[node].paused_until = world.now + 800 * MILLIS;
}

#[test]
fn a_response_written_in_time_arrives_though_its_guest_then_sleeps() {
    for extend in [None, Some(100)] {
        for (response, chunk) in [(1, 1), (200, 7), (CELL + 200, 1000), (40 * CELL - 1, 1000)] {
            let setup = near(Exchange { extend, ..timetable() });
            let mut world = World::new(&setup, vec![Flow { chunk, ..Flow::new(UP, 4, response) }]);
            stop_after_writing(&mut world, 0, response);
            let wakes_at = world.nodes[0].paused_until;
            succeed(&mut world);
            assert!(world.outcomes[0].answered < Some(wakes_at));
            assert_eq!(cell_times(&world, 0).len(), 40 + extend.iter().len());
        }
    }
}

#[test]
fn so_it_does_on_a_path_that_loses_its_cells_meanwhile() {
    for (seed, response) in (0..20).zip([200, CELL + 200, 30 * CELL, 40 * CELL - 1].into_iter().cycle()) {
        let setup = Setup { seed, ..near(timetable()) };
        let mut world = World::new(&setup, vec![Flow::new(UP, 4, response)]);
        stop_after_writing(&mut world, 0, response);
        world.link.loss = 20;
        succeed(&mut world);
    }
}

#[test]
fn a_request_leaves_in_its_exchange_though_its_guest_then_sleeps() {
    let mut world = World::new(&near(timetable()), vec![Flow::new(UP, 100, 9)]);
    world.run_until(UP + MILLIS);
    world.nodes[1].paused_until = 2 * UP;
    succeed(&mut world);
    assert_eq!(cell_times(&world, 1).len(), 4);
}

#[test]
fn a_lost_standby_cell_is_sent_again() {
    let mut setup = near(Exchange { cells: 1, ..timetable() });
    setup.link.rtt = 10 * MILLIS;
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 200)]);
    stop_after_writing(&mut world, 0, 200);
    world.run_until(world.now + 5 * MILLIS);
    world.link.loss = 100;
    world.run_while(2 * UP, |world| cell_times(world, 0).is_empty());
    (world.link.loss, world.nodes[0].paused_until) = (0, 0);
    succeed(&mut world);
    assert_eq!(world.nodes[0].guest.counters().retransmissions, 1);
}

#[test]
fn a_guest_that_was_stopped_says_how_late_it_really_was() {
    let mut world = World::new(&near(timetable()), vec![Flow::new(UP, 4, 1000)]);
    world.run_until(UP);
    world.nodes[0].paused_until = UP + 840 * MILLIS;
    assert!(world.finish(5 * UP));
    let late = |notice: &Notice| {
        if let Notice::Overrun { kind: Overrun::Late { by }, .. } = *notice { Some(by) } else { None }
    };
    let by = world.nodes[0].notices.iter().find_map(late).unwrap();
    // An idle shaper's clock in the region is up to 50 ms old.
    assert!((750 * MILLIS..=804 * MILLIS).contains(&by), "{by}");
}

/// A response in two parts, with a pause before each.
fn paused(start: Nanos, pauses: [Nanos; 2], part: u64) -> Flow {
    let round = |request, think| Round { request, think, response: part, indicator: None };
    Flow { rounds: vec![round(4, pauses[0]), round(0, pauses[1])], ..Flow::new(start, 0, 0) }
}

#[test]
fn a_continuation_keeps_the_class_that_was_named_and_so_hides_the_size() {
    let [small, large] = [10, 35].map(|cells| {
        let named = Exchange { extend: Some(256), nameable: true, ..timetable() };
        let mut setup = near(Exchange { cells: 2, indicator_at: Some(4 * MILLIS), ..named });
        setup.classes.push(Class { name: name("named"), schedule: Schedule::Exchange(named) });
        let mut flow = paused(UP, [300 * MILLIS, 0], cells * CELL / 2);
        flow.rounds[0].indicator = Some((name("named"), 0));
        let mut world = World::new(&setup, vec![flow]);
        succeed(&mut world);
        cell_times(&world, 0)
    });
    assert_eq!((small.len(), &small), (2 * 41, &large));
}

#[test]
fn an_extending_class_delivers_a_response_however_it_is_late() {
    for pauses in [[0, 25 * MILLIS], [0, 300 * MILLIS], [300 * MILLIS, 0], [2 * SECONDS, 7 * SECONDS]] {
        for part in [50, 3 * CELL + 1, 100 * CELL] {
            for loss in [0, 5] {
                let mut setup = near(Exchange { extend: Some(256), ..timetable() });
                setup.link.loss = loss;
                let mut world = World::new(&setup, vec![paused(5 * UP, pauses, part)]);
                succeed(&mut world);
                assert_eq!(world.nodes[1].guest.ledger().entry(Leak::RequestSpill).count, 0);
            }
        }
    }
}

#[test]
fn a_continuation_is_one_more_exchange_and_goes_in_the_ledger() {
    let setup = near(Exchange { extend: Some(256), ..timetable() });
    let mut world = World::new(&setup, vec![paused(UP, [0, 300 * MILLIS], 1000)]);
    succeed(&mut world);
    world.run_until(world.now + 5 * SECONDS);
    assert_eq!(cell_times(&world, 0).len(), 2 * 41);
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::Extension).count, 1);

    let mut plain = World::new(&near(timetable()), vec![paused(UP, [0, 300 * MILLIS], 1000)]);
    assert!(plain.finish(10 * UP));
    assert_eq!(plain.outcomes[0].result, OVERRUN, "a class that does not ask still resets");
}

#[test]
fn each_client_has_a_budget_of_its_own_which_refills() {
    for late in [paused(0, [0, 300 * MILLIS], 1000), Flow::new(0, 4, 70 * CELL)] {
        let at =
            |client, seconds| Flow { client, start: pacer_sim::Start::At(seconds * SECONDS), ..late.clone() };
        let mut setup = near(Exchange { extend: Some(40), ..timetable() });
        (setup.keys, setup.clients, setup.config.heartbeat) = (2, vec![setup.clients[0]; 2], 10 * SECONDS);
        let mut script: Vec<_> = (1..=16).map(|turn| at(0, 30 * turn)).collect();
        script.extend([at(1, 510), at(0, 3000)]);
        let mut world = World::new(&setup, script);
        assert!(world.finish(3100 * SECONDS));
        let results: Vec<_> = world.outcomes.iter().map(|outcome| outcome.result).collect();
        assert!(results[0] == Some(Ok(())) && results[..16].contains(&OVERRUN), "{results:?}");
        assert_eq!(results[16..], [Some(Ok(())); 2]);
    }
}
