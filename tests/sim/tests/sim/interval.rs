//! Interval mitigation: what a tenant's own client can time.

use std::collections::BTreeSet;

use pacer_abi::{Class, Exchange, Leak, MICROS, MILLIS, Name, Nanos, SECONDS};
use pacer_engine::TenantConfig;
use pacer_sim::{Flow, Link, Setup, World};

use crate::{CELL, UP, exchange, steady, succeed, timetable};

const INTERVAL: Nanos = 10 * MILLIS;
const SERVER: usize = 1;

fn world(class: Class, interval: Option<Nanos>, loss: u32, script: Vec<Flow>) -> World {
    let link = Link { rtt: MILLIS, loss, ..Link::default() };
    let setup = Setup { clients: Vec::new(), link, ..Setup::new(class) };
    let mut world = World::new(&setup, script);
    world.add_server(None, TenantConfig { interval, ..TenantConfig::new(setup.geometry) }, &[class]);
    world.add_client(SERVER, Name::DEFAULT);
    world
}

/// The different times at which a client has its answer, for each of 30 starts and times of work.
fn answers(interval: Option<Nanos>, times: impl Fn(u64) -> (Nanos, Nanos)) -> Vec<Nanos> {
    let answered = |(start, think)| {
        let mut flow = Flow::new(UP + start, 4, 100);
        flow.rounds[0].think = think;
        let mut world = world(steady(250 * MICROS, 250 * MICROS, None), interval, 0, vec![flow]);
        succeed(&mut world);
        world.outcomes[0].answered.unwrap()
    };
    (0..30).map(times).map(answered).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_client_sees_only_in_which_interval_its_request_was_taken_and_its_answer_was_ready() {
    for times in [|n| (0, n * MILLIS), |n| (n * MILLIS, 0)] {
        assert_eq!(answers(None, times).len(), 30);
        let seen = answers(Some(INTERVAL), times);
        assert!((3..=4).contains(&seen.len()), "{seen:?}");
        assert!(seen.windows(2).all(|pair| pair[1] - pair[0] == INTERVAL), "{seen:?}");
    }
}

#[test]
fn every_byte_crosses_despite_loss_and_each_boundary_costs_a_bit() {
    let patient = exchange(Exchange { delay: 5 * INTERVAL, ..timetable() });
    for class in [patient, steady(MILLIS, MILLIS, None), steady(MILLIS, MILLIS, Some(100 * MILLIS))] {
        let script = (0..5).map(|n| Flow::new(3 * SECONDS + n * 7 * MILLIS, 3 * CELL, 38 * CELL));
        let mut world = world(class, Some(INTERVAL), 5, script.collect());
        succeed(&mut world);
        let server = &world.nodes[SERVER].guest;
        assert!(server.counters().retransmissions > 0 && server.counters().repairs == 0);
        let bits = server.ledger().entry(Leak::Interval).bits;
        assert!(bits.abs_diff(world.now / INTERVAL) <= 6, "{bits} in {}", world.now);
    }
}

#[test]
fn the_ledger_keeps_what_a_shaper_had_charged_before_it_restarted() {
    let mut world = world(steady(MILLIS, MILLIS, None), Some(INTERVAL), 0, Vec::new());
    for seconds in 1..=3 {
        world.run_until(seconds * SECONDS);
        let bits = world.nodes[SERVER].guest.ledger().entry(Leak::Interval).bits;
        // Each shaper's last heartbeat was up to five boundaries ago.
        assert!((95 * seconds..=100 * seconds).contains(&bits), "{bits} after {seconds} s");
        world.nodes[SERVER].restart_shaper();
    }
}
