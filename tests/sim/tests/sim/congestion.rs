//! Sharing a bottleneck with TCP, and the congestion window between exchanges.

use pacer_abi::{Exchange, MICROS, MILLIS, Nanos, SECONDS};
use pacer_sim::{Bottleneck, COPY_TIME, Flow, Link, Setup, Tcp, World};

use crate::{CELL, UP, exchange, steady, succeed};

/// The goodput of Pacer and of its rival, in percent of the link, when the class asks for twice the link.
fn shares(tcp: Tcp, megabits: u64, rtt: Nanos, queue: Nanos) -> [u64; 2] {
    const TIME: u64 = 40;
    let mut setup = Setup::new(steady(5 * MILLIS / megabits, 20 * MILLIS, None));
    (setup.geometry.depth, setup.geometry.cells, setup.limits.window) = (2048, 4096, 1 << 22);
    let bottleneck = Some(Bottleneck { bits_per_second: megabits * 1_000_000, queue });
    setup.link = Link { rtt, bottleneck, rival: Some(tcp), ..Link::default() };
    let mut world = World::new(&setup, vec![Flow::new(0, 4, 1 << 30)]);
    world.run_until(TIME * SECONDS);
    [world.outcomes[0].read, world.rival_bytes()].map(|bytes| 100 * 8 * bytes / (TIME * megabits * 1_000_000))
}

fn assert_fair(tcp: Tcp) {
    let paths = [(10, 20, 50), (20, 20, 50), (20, 2, 10)];
    let results = paths.map(|(megabits, rtt, queue)| shares(tcp, megabits, rtt * MILLIS, queue * MILLIS));
    assert!(results.as_flattened().iter().all(|&share| 3 * share >= 100), "{results:?} on {paths:?}");
}

#[test]
fn pacer_and_reno_each_keep_a_third_of_a_bottleneck() {
    assert_fair(Tcp::Reno);
}

#[test]
fn pacer_and_cubic_each_keep_a_third_of_a_bottleneck() {
    assert_fair(Tcp::Cubic);
}

/// The lane holds less than the path and its repairs, so the schedule often pauses.
#[test]
fn a_long_fast_path_is_not_overrun_while_the_lane_is_the_limit() {
    let mut setup = Setup::new(steady(66 * MICROS, 20 * MILLIS, None));
    setup.geometry.depth = 2048;
    let bottleneck = Some(Bottleneck { bits_per_second: 100_000_000, queue: 50 * MILLIS });
    setup.link = Link { rtt: 100 * MILLIS, bottleneck, rival: Some(Tcp::Cubic), ..Link::default() };
    let mut world = World::new(&setup, Vec::new());
    world.run_until(20 * SECONDS);
    let traffic = world.nodes[0].traffic();
    assert!(traffic.cells_lost < traffic.cells_sent / 30, "{traffic:?}");
}

#[test]
fn once_the_window_is_open_a_response_takes_one_round_trip_even_after_a_pause() {
    let mut setup = Setup::new(exchange(Exchange::new(5 * MILLIS, 20 * MICROS, 200)));
    (setup.link.rtt, setup.geometry.depth) = (20 * MILLIS, 512);
    let starts = [UP, 2 * UP, 3 * UP, 60 * UP];
    let mut world = World::new(&setup, starts.map(|start| Flow::new(start, 100, 150 * CELL)).into());
    succeed(&mut world);
    let [first, third, last] =
        [0, 2, 3].map(|flow| world.outcomes[flow].answered.unwrap() - starts[flow] - 150 * CELL * COPY_TIME);
    // A request that follows an answer waits for a point of their grid.
    let step = setup.config.guest_delay + 4 * 200 * setup.config.cell_size as u64;
    assert!(first > 80 * MILLIS && third.max(last) < 40 * MILLIS + step, "{first}, {third} and {last} ns");
}
