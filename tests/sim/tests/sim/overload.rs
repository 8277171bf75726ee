//! The queue of responses: load costs latency, and no request.

use pacer_abi::{Exchange, Limit, MICROS, MILLIS, Nanos, SECONDS};
use pacer_core::{Error, Reason};
use pacer_sim::{Flow, Link, Setup, World};

use crate::{CELL, UP, cell_times, exchange, succeed, timetable};

fn near(class: Exchange, clients: u8) -> Setup {
    let setup = Setup::new(exchange(class));
    let link = Link { rtt: MILLIS, ..Link::default() };
    Setup { link, keys: clients, clients: vec![setup.clients[0]; clients.into()], ..setup }
}

fn burst(client: usize, count: usize, response: u64) -> Vec<Flow> {
    vec![Flow { client, ..Flow::new(UP, 4, response) }; count]
}

#[test]
fn a_light_load_does_not_wait() {
    let first_cell = |flows| {
        let mut world = World::new(&near(Exchange { cells: 1, ..timetable() }, 1), burst(0, flows, 9));
        succeed(&mut world);
        cell_times(&world, 0)
    };
    assert_eq!(first_cell(2), [first_cell(1)[0]; 2]);
}

#[test]
fn the_application_gets_its_requests_at_the_pace() {
    let mut setup = near(timetable(), 1);
    (setup.policy.per_response, setup.policy.per_cell) = (6 * MILLIS, 100 * MICROS);
    let mut world = World::new(&setup, burst(0, 12, 9));
    let mut times: Vec<Nanos> = Vec::new();
    for request in 1..=12 {
        world.run_while(5 * UP, |world| world.nodes[0].guest.counters().bytes_read < 4 * request);
        times.push(world.now);
    }
    assert!(times[1..].windows(2).all(|pair| pair[1] - pair[0] == 10 * MILLIS), "{times:?}");
    succeed(&mut world);
}

#[test]
fn responses_that_need_all_the_buffers_many_times_over_are_not_reset() {
    // Each fills its class, and a lane holds it whole. The guest sleeps for most of each schedule.
    let mut setup = near(Exchange { cells: 200, delay: 100 * MILLIS, ..timetable() }, 1);
    (setup.policy.per_response, setup.policy.per_cell) = (0, 0);
    let mut world = World::new(&setup, burst(0, 60, 200 * CELL));
    world.nodes[0].guest_latency = 60 * MILLIS;
    succeed(&mut world);
}

#[test]
fn a_flood_does_not_double_another_client_s_latency() {
    let latency = |flood| {
        let mut setup = near(timetable(), 2);
        setup.policy.per_response = 3 * MILLIS;
        let start = UP + 200 * MILLIS;
        let mut world =
            World::new(&setup, [vec![Flow::new(start, 4, 9)], burst(1, flood, 40 * CELL)].concat());
        succeed(&mut world);
        world.outcomes[0].answered.unwrap() - start
    };
    let (alone, beside) = (latency(0), latency(300));
    assert!(alone < beside && beside < 2 * alone, "{alone} and {beside}");
}

#[test]
fn clients_that_want_more_lanes_than_there_are_wait_and_lose_nothing() {
    let mut setup = near(timetable(), 7);
    (setup.geometry.lanes, setup.policy.per_response) = (16, 20 * MILLIS);
    let mut world = World::new(&setup, (0..7).flat_map(|client| burst(client, 20, 1000)).collect());
    succeed(&mut world);
    assert!(world.nodes[0].guest.refusals().get(Limit::Lanes).count > 0);
    assert!(world.nodes.iter().skip(1).all(|client| client.traffic().tunnels == 1));
}

#[test]
fn a_request_that_waits_too_long_fails_with_a_reason_and_the_rest_are_served() {
    let mut setup = near(timetable(), 1);
    setup.policy.per_response = 4 * SECONDS;
    let mut world = World::new(&setup, burst(0, 60, 9));
    assert!(world.finish(100 * SECONDS));
    let count = |result| world.outcomes.iter().filter(|outcome| outcome.result == Some(result)).count();
    let (served, failed) = (count(Ok(())), count(Err(Error::Reset(Reason::Unsent))));
    assert!(served >= 8 && served + failed == 60, "{served} and {failed}");

    world.run_until(world.now + SECONDS);
    let waits = [0, 1].map(|node| world.nodes[node].guest.refusals().get(Limit::Wait).count);
    assert!(!waits.contains(&0) && waits[0] + waits[1] == failed as u64, "{waits:?}");
    assert_eq!(
        world.nodes[0].guest.counters().bytes_read,
        4 * served as u64,
        "no failed request was acted on"
    );
}
