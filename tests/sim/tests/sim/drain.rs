//! A shaper that winds down.

use pacer_abi::{Ending, Exchange, MILLIS, Name, SECONDS};
use pacer_core::Notice;
use pacer_sim::{Flow, Setup, World};

use crate::{CELL, UP, cell_times, exchange, steady, succeed, timetable};

fn drain(world: &World) -> usize {
    world.nodes[0].shaper.borrow_mut().engine.drain()
}

/// A drain begins in the middle of a response of 20 s, whose real length is `response`. Then come more requests
/// than a first congestion window holds, and a new client.
fn drained(response: u64) -> World {
    let setup = Setup::new(exchange(Exchange { spacing: 500 * MILLIS, ..timetable() }));
    let mut script = vec![Flow::new(UP + 2 * SECONDS, 4, 4); 13];
    script[0] = Flow::new(UP, 4, response);
    let mut world = World::new(&setup, script);
    world.run_until(UP + SECONDS);
    assert_eq!(drain(&world), 1);
    world.add_client(0, Name::DEFAULT);
    world.run_until(UP + 19 * SECONDS);
    assert_eq!(drain(&world), 1);
    world.run_until(UP + 21 * SECONDS);
    assert_eq!(drain(&world), 0);
    // The late requests wait for the next shaper, and none comes.
    assert!(world.outcomes[1..].iter().all(|late| late.result.is_none()));
    world.run_until(UP + 29 * SECONDS);
    world
}

#[test]
fn a_running_exchange_finishes_and_nothing_new_starts_whatever_the_secrets() {
    let [full, empty] = [40 * CELL, 1].map(drained);
    for world in [&full, &empty] {
        assert_eq!(world.outcomes[0].result, Some(Ok(())));
        assert!(world.outcomes[1..].iter().all(|late| matches!(late.result, Some(Err(_))) && late.read == 0));
        let traffic = world.nodes[0].traffic();
        assert_eq!((traffic.tunnels, traffic.exchanges, cell_times(world, 0).len()), (1, 1, 40));
        let told = Notice::TunnelDown { peer: world.nodes[0].address, reason: Ending::PeerClosed };
        assert!(world.nodes[1].notices.contains(&told), "{:?}", world.nodes[1].notices);
    }
    assert!(full.trace == empty.trace);
}

#[test]
fn a_request_during_a_drain_finds_the_next_shaper_within_half_a_second() {
    let mut world = World::new(&Setup::new(exchange(timetable())), Vec::new());
    world.run_until(UP);
    drain(&world);
    world.script.push(Flow::new(world.now, 4, 40 * CELL));
    world.run_until(2 * UP);
    assert_eq!(drain(&world), 0);
    world.nodes[0].restart_shaper();
    world.run_until(2 * UP + 500 * MILLIS);
    assert_eq!(world.nodes[0].traffic().tunnels, 1);
    succeed(&mut world);
}

#[test]
fn a_steady_tunnel_is_waited_for_until_its_lease_lapses() {
    for (lease, left) in [(Some(SECONDS), 0), (None, 1)] {
        let setup = Setup::new(steady(5 * MILLIS, 50 * MILLIS, lease));
        let mut world = World::new(&setup, vec![Flow::new(UP, 4, 300 * CELL)]);
        world.run_until(UP + 500 * MILLIS);
        assert_eq!(drain(&world), 1);
        succeed(&mut world);
        world.run_until(world.now + 5 * SECONDS);
        assert_eq!(drain(&world), left);
    }
}
