//! Loss, reordering, slow links, outages and restarts.

use pacer_abi::{DialError, Ending, Exchange, MICROS, MILLIS, Nanos, SECONDS};
use pacer_core::Error;
use pacer_sim::{Bottleneck, Flow, Link, Round, Setup, World};

use crate::{CELL, UP, cell_times, exchange, steady, succeed, timetable};

/// The median time of nine responses in the README's class, and the cells that were sent again.
fn readme_responses(link: Link) -> (Nanos, u64) {
    let mut setup = Setup { link, ..Setup::new(exchange(Exchange::new(20 * MILLIS, 200 * MICROS, 400))) };
    setup.geometry.depth = 1024;
    let starts = (1..=9).map(|round| 3 * round * SECONDS);
    let mut world = World::new(&setup, starts.clone().map(|start| Flow::new(start, 100, 100_000)).collect());
    succeed(&mut world);
    let mut times: Vec<_> =
        world.outcomes.iter().zip(starts).map(|(outcome, start)| outcome.answered.unwrap() - start).collect();
    times.sort_unstable();
    (times[4], world.nodes[0].traffic().cells_lost)
}

#[test]
fn reordering_is_not_taken_for_loss_for_long() {
    for jitter in [MILLIS, 10 * MILLIS] {
        let (time, lost) = readme_responses(Link { rtt: 50 * MILLIS, jitter, ..Link::default() });
        assert!(time < 200 * MILLIS && lost < 36, "{time} ns and {lost} of 3,600 cells, with {jitter} ns");
    }
}

#[test]
fn random_loss_costs_only_the_round_trips_that_repair_it() {
    for loss in [1, 5] {
        let (time, _) = readme_responses(Link { rtt: 100 * MILLIS, loss, ..Link::default() });
        assert!(time < (105 + 4 * 110) * MILLIS, "{time} ns at {loss}%");
    }
}

#[test]
fn on_a_slow_path_a_lease_sends_fewer_cells_and_ends_on_time() {
    let mut setup = Setup::new(steady(500 * MICROS, 5 * MILLIS, Some(4 * SECONDS)));
    setup.link.bottleneck = Some(Bottleneck { bits_per_second: 3_000_000, queue: 4 * SECONDS });
    let mut world = World::new(&setup, vec![Flow::new(UP, 100, 13_000)]);
    world.run_until(30 * SECONDS);
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
    let times = cell_times(&world, 0);
    let (cells, length) = (times.len(), times[times.len() - 1] - times[0]);
    assert!(
        (1000..1250).contains(&cells) && length.abs_diff(4 * SECONDS) < 20 * MILLIS,
        "{cells} in {length} ns"
    );
}

/// One flow, which is idle at its server for `outage` and a little more, while the network is gone.
fn after_outage(setup: &Setup, outage: Nanos) -> World {
    let mut flow = Flow::new(UP, 4, 10);
    flow.server_close = Some((outage + 10 * SECONDS, 10));
    let mut world = World::new(setup, vec![flow]);
    world.run_until(3 * UP);
    world.link.loss = 100;
    world.run_until(world.now + outage);
    assert_eq!(world.nodes[1].guest.dial_error(world.dial(0)), Some(DialError::Silence));
    world.link.loss = 0;
    world.nodes[1].address.set_port(50_000);
    assert!(world.finish(world.now + 30 * SECONDS));
    world
}

#[test]
fn an_idle_flow_outlasts_eighty_seconds_without_a_network_but_not_a_hundred() {
    for class in
        [exchange(timetable()), steady(MILLIS, MILLIS, Some(SECONDS)), steady(20 * MILLIS, 20 * MILLIS, None)]
    {
        for (seconds, result) in [(80, Ok(())), (100, Err(Error::TunnelEnded(Ending::Silence)))] {
            let world = after_outage(&Setup::new(class), seconds * SECONDS);
            assert_eq!(world.outcomes[0].result, Some(result), "{seconds} s in {class:?}");
        }
    }
}

#[test]
fn an_outage_and_a_restart_show_nothing_of_what_the_flows_carry() {
    let observe = |request, response, think| {
        let flow = |start| Flow {
            rounds: vec![Round { request, response, think, indicator: None }],
            ..Flow::new(start, 0, 0)
        };
        let mut world = World::new(&Setup::new(exchange(timetable())), vec![flow(UP), flow(20 * SECONDS)]);
        for (until, loss) in [(UP + 25 * MILLIS, 0), (10 * SECONDS, 100), (19 * SECONDS, 0)] {
            world.link.loss = loss;
            world.run_until(until);
        }
        world.nodes[0].restart_shaper();
        succeed(&mut world);
        world.run_until(30 * SECONDS);
        world.trace
    };
    assert_eq!(observe(4, 1, 0), observe(1000, 40 * CELL, 2 * MILLIS));
}

#[test]
fn a_request_after_a_restart_is_served_at_once_and_one_before_it_is_not_repeated() {
    for class in [exchange(timetable()), steady(MILLIS, MILLIS, Some(SECONDS))] {
        let mut slow = Flow::new(5 * SECONDS, 4, 10);
        slow.rounds[0].think = 8 * MILLIS;
        let mut world = World::new(&Setup::new(class), vec![slow, Flow::new(5200 * MILLIS, 4, 1000)]);
        world.run_until(5 * SECONDS + 12 * MILLIS);
        world.nodes[0].restart_shaper();
        assert!(world.finish(9 * SECONDS));
        let [before, after] = [0, 1].map(|flow| world.outcomes[flow]);
        assert_eq!(
            (before.result, after.result),
            (Some(Err(Error::TunnelEnded(Ending::Silence))), Some(Ok(())))
        );
        assert!(after.answered < Some(6 * SECONDS), "{after:?}");
    }
}
