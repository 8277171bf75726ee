//! Three replicas behind a load balancer.

use pacer_abi::{Class, ClientKey, Exchange, MILLIS, Name, Nanos, SECONDS};
use pacer_sim::{Balancer, Flow, Round, Setup, Start, World};

use crate::{CELL, UP, exchange, name, succeed, timetable};

const REPLICAS: usize = 3;
const CLIENTS: usize = 6;

/// A response lasts 100 ms.
fn setup(seed: u64, clients: usize) -> Setup {
    let mut setup = Setup::new(exchange(Exchange { spacing: 10 * MILLIS, cells: 10, ..timetable() }));
    setup.clients = vec![setup.clients[0]; clients];
    (setup.geometry.tunnels, setup.geometry.lanes) = (64, 512);
    Setup { replicas: REPLICAS, credentials: seed.is_multiple_of(2), seed, ..setup }
}

/// Each client opens a flow every `period` from `UP` to `end`, and no two at the same time.
fn busy(clients: usize, period: Nanos, end: Nanos, response: u64) -> Vec<Flow> {
    let starts = (0..).map(|n| UP + n * period / clients as u64).take_while(|&start| start < end);
    starts
        .zip((0..clients).cycle())
        .map(|(start, client)| Flow { client, ..Flow::new(start, 100, response) })
        .collect()
}

fn start(flow: &Flow) -> Nanos {
    let Start::At(time) = flow.start else { unreachable!() };
    time
}

fn replica_of(world: &World, client: usize) -> usize {
    let address = world.balancer.mappings[&world.nodes[REPLICAS + client].address];
    world.nodes.iter().position(|node| node.address == address).unwrap()
}

/// The flows that have reached any replica's application.
fn accepted(world: &World) -> usize {
    world.nodes[..REPLICAS].iter().map(|node| node.guest.counters().flows).sum::<u64>().try_into().unwrap()
}

/// The balancer hears of each drain late, as kube-proxy does.
fn roll(setup: &Setup, response: u64) -> World {
    let mut world = World::new(setup, busy(CLIENTS, 40 * MILLIS, 2 * UP + 9 * SECONDS, response));
    world.run_until(2 * UP);
    for replica in 0..REPLICAS {
        let (address, began) = (world.nodes[replica].address, world.now);
        world.set_draining(replica, true);
        world.run_until(began + 500 * MILLIS);
        world.balancer.rotation.retain(|&other| other != address);
        world.run_until(began + 3 * SECONDS);
        assert_eq!(world.nodes[replica].guest.tunnel_count(), 0);
        world.set_draining(replica, false);
        world.balancer.rotation.push(address);
    }
    world
}

#[test]
fn a_rolling_restart_fails_no_request_and_repeats_none() {
    for seed in 0..4 {
        let mut setup = setup(seed, CLIENTS);
        if seed >= 2 {
            (setup.link.loss, setup.link.jitter, setup.link.rtt) = (3, 5 * MILLIS, 40 * MILLIS);
        }
        let mut world = roll(&setup, 10 * CELL);
        world.finish(60 * SECONDS);
        // The flows that end as their tunnel closes have had their whole answer.
        assert_eq!(world.outcomes.iter().find(|outcome| outcome.answered.is_none()), None, "seed {seed}");
        assert_eq!(accepted(&world), world.script.len(), "seed {seed}");
        if seed < 2 {
            succeed(&mut world);
            let waits =
                world.script.iter().zip(&world.outcomes).map(|(flow, it)| it.answered.unwrap() - start(flow));
            assert!(waits.max() < Some(2 * SECONDS), "seed {seed}");
        }
    }
}

#[test]
fn a_rolling_restart_looks_the_same_whatever_the_secrets() {
    let [full, empty] = [10 * CELL, 1].map(|response| roll(&setup(1, CLIENTS), response).trace);
    assert!(full == empty);
}

#[test]
fn a_client_whose_guest_stalls_during_a_drain_still_gets_its_answer_once() {
    let steps = |step: Nanos, count| (0..count).map(move |n| n * step);
    for (drain, stall, length) in steps(9 * MILLIS, 4)
        .flat_map(|drain| steps(20 * MILLIS, 7).map(move |stall| (drain, stall)))
        .flat_map(|(drain, stall)| [30 * MILLIS, 400 * MILLIS].map(|length| (drain, stall, length)))
    {
        let mut world = World::new(&setup(1, 1), vec![Flow::new(UP, 100, 5 * CELL + 1)]);
        let mut events = [(UP + drain, true), (UP + stall + 1, false)];
        events.sort_unstable();
        for (time, is_drain) in events {
            world.run_until(time);
            if is_drain {
                world.set_draining(replica_of(&world, 0), true);
            } else {
                world.nodes[REPLICAS].paused_until = time + length;
            }
        }
        world.finish(5 * SECONDS);
        let outcome = world.outcomes[0];
        assert_eq!(
            (outcome.read, accepted(&world)),
            (5 * CELL + 1, 1),
            "{drain} {stall} {length}: {outcome:?}"
        );
    }
}

#[test]
fn a_request_on_a_flow_that_a_draining_replica_knows_fails_and_is_not_repeated() {
    let round = Round { request: 100, response: 100, ..Round::default() };
    let mut world = World::new(&setup(0, 1), vec![Flow { rounds: vec![round; 2], ..Flow::new(UP, 0, 0) }]);
    world.run_until(UP + 50 * MILLIS);
    world.set_draining(replica_of(&world, 0), true);
    world.run_until(UP + 5 * SECONDS);
    assert!(matches!(world.outcomes[0].result, Some(Err(_))));
    assert_eq!((world.outcomes[0].read, accepted(&world)), (100, 1));
}

#[test]
fn a_request_that_waits_out_a_long_drain_ends_no_running_exchange() {
    // The first response goes on in a class that lasts a minute.
    let long = Exchange { spacing: SECONDS, cells: 60, nameable: true, ..timetable() };
    let mut setup = setup(0, 1);
    setup.classes = vec![
        exchange(Exchange { indicator_at: Some(5 * MILLIS), ..timetable() }),
        Class { name: name("long"), ..exchange(long) },
    ];
    let mut script = vec![Flow::new(UP, 100, 60 * CELL), Flow::new(2 * UP, 100, 100)];
    script[0].rounds[0].indicator = Some((name("long"), 0));
    let mut world = World::new(&setup, script);
    world.run_until(2 * UP);
    world.set_draining(replica_of(&world, 0), true);
    succeed(&mut world);
}

#[test]
fn requests_wait_for_the_next_replica_even_if_the_closing_note_is_lost() {
    let mut world =
        World::new(&setup(0, 1), vec![Flow::new(UP, 100, 100), Flow::new(UP + 70 * MILLIS, 100, 100)]);
    world.run_until(UP + 50 * MILLIS);
    let replica = replica_of(&world, 0);
    world.set_draining(replica, true);
    world.run_while(2 * UP, |world| world.outcomes[0].result.is_none());
    world.nodes[replica].is_down = true;
    succeed(&mut world);
    assert_eq!(accepted(&world), 2);
}

/// The balancer goes on sending a third of all new ports to it, as when its host has died.
#[test]
fn a_killed_replica_costs_only_its_own_clients_their_flows_for_two_seconds() {
    // Clients that always have a request on its way, that are in a response, and that are idle.
    for (seed, period) in (0..).zip([40 * MILLIS, 700 * MILLIS, 2500 * MILLIS]) {
        let mut world = World::new(&setup(seed, CLIENTS), busy(CLIENTS, period, 8 * SECONDS, 10 * CELL));
        let killed_at = 3 * SECONDS;
        world.run_until(killed_at);
        let homes: Vec<_> = (0..CLIENTS).map(|client| replica_of(&world, client)).collect();
        world.nodes[homes[0]].is_down = true;
        assert!(world.finish(10 * SECONDS));
        for (flow, outcome) in world.script.iter().zip(&world.outcomes) {
            let may_fail = homes[flow.client] == homes[0] && start(flow) < killed_at + 2 * SECONDS;
            assert!(may_fail || outcome.result == Some(Ok(())), "seed {seed}: {flow:?} {outcome:?}");
        }
        assert!(world.outcomes.iter().any(|outcome| outcome.result != Some(Ok(()))));
    }
}

#[test]
fn a_client_that_is_moved_to_a_younger_replica_is_served_there_and_repeats_nothing() {
    for seed in 0..2 {
        let script = [5 * SECONDS, 5200 * MILLIS, 6 * SECONDS].map(|start| Flow::new(start, 100, 100));
        let mut world = World::new(&setup(seed, 1), script.into());
        world.run_until(2 * SECONDS);
        let (old, young) = (replica_of(&world, 0), (replica_of(&world, 0) + 1) % REPLICAS);
        world.nodes[young].restart_shaper();
        // The first request reaches the old replica's application, and nothing comes back.
        world.run_while(6 * SECONDS, |world| accepted(world) == 0);
        world.nodes[old].is_down = true;
        world.balancer.mappings.clear();
        world.balancer.rotation = vec![world.nodes[young].address];
        assert!(world.finish(6500 * MILLIS));
        let results = world.outcomes.iter().map(|outcome| outcome.result.unwrap().is_ok());
        assert_eq!((results.collect(), accepted(&world)), (vec![false, false, true], 2));
    }
}

#[test]
fn an_outage_moves_no_client_away_from_a_replica_that_is_still_there() {
    for (seed, outage) in (0..).zip([300 * MILLIS, 700 * MILLIS, 1500 * MILLIS, 9 * SECONDS]) {
        let setup = setup(seed, CLIENTS);
        let mut world = World::new(&setup, busy(CLIENTS, 200 * MILLIS, 4 * SECONDS, 10 * CELL));
        // Each client has a second tunnel, as for another class.
        for client in 0..CLIENTS {
            let key: ClientKey =
                if setup.credentials { world.credential(client).into() } else { world.key(client).into() };
            world.nodes[REPLICAS + client].guest.dial(Balancer::ADDRESS, key, Name::DEFAULT).unwrap();
        }
        world.run_until(2 * SECONDS);
        world.link.loss = 100;
        world.run_until(world.now + outage);
        world.link.loss = 0;
        succeed(&mut world);
        world.run_until(world.now + 5 * SECONDS);
        assert!(world.nodes[REPLICAS..].iter().all(|client| client.traffic().tunnels == 2), "seed {seed}");
    }
}
