//! Every flow delivers exactly its bytes or an error, and none hangs. The applications check each byte, and
//! panic at a clean end that comes too soon.

use pacer_abi::{
    Class, Congestion, Exchange, MICROS, MILLIS, Name, Nanos, Release, SECONDS, Schedule, Steady,
};
use pacer_core::{Error, Reason};
use pacer_sim::{Bottleneck, Flow, Link, Reading, Round, Setup, World};
use proptest::prelude::*;

use crate::options::any_options;
use crate::{CELL, UP, exchange, seeded, steady, succeed, timetable};

/// Slow guests on the worst path need a quarter of an hour.
const PATIENCE: Nanos = 3600 * SECONDS;

fn link(most_loss: u32) -> impl Strategy<Value = (Link, u64)> {
    let bottleneck = (1..50u64, 5..100u64).prop_map(|(megabits, queue)| Bottleneck {
        bits_per_second: megabits * 1_000_000,
        queue: queue * MILLIS,
    });
    (
        prop_oneof![1..20u64, 1..=600u64],
        0..50u64,
        0..=most_loss,
        0..10u32,
        prop::option::of(bottleneck),
        any::<u64>(),
    )
        .prop_map(|(rtt, jitter, loss, repeats, bottleneck, seed)| {
            let (rtt, jitter) = (rtt * MILLIS, rtt * MILLIS * jitter / 100);
            (Link { rtt, jitter, loss, repeats, bottleneck, ..Link::default() }, seed)
        })
}

fn class() -> impl Strategy<Value = Class> {
    prop_oneof![
        2 => Just(exchange(timetable())),
        1 => Just(steady(2 * MILLIS, 5 * MILLIS, None)),
        1 => Just(steady(2 * MILLIS, 5 * MILLIS, Some(200 * MILLIS))),
    ]
}

/// Those, or one with any settings, however badly they suit the flows.
fn any_class() -> impl Strategy<Value = Class> {
    let (delay, spacing) = (|| prop_oneof![Just(0), 0..20 * MILLIS], || 20 * MICROS..3 * MILLIS);
    let slots = |most| (delay(), spacing(), 1..=most);
    let options = (delay(), any::<[bool; 2]>(), prop::option::of(0..200u32));
    let timed =
        (slots(80u32), slots(6), options).prop_map(|(down, up, (greeting, [early, named], extend))| {
            Schedule::Exchange(Exchange {
                request_delay: up.0,
                request_spacing: up.1,
                request_cells: up.2,
                greeting_delay: greeting,
                release: if early { Release::Immediate } else { Release::End },
                indicator_at: named.then_some(down.0 / 2),
                extend,
                ..Exchange::new(down.0, down.1, down.2)
            })
        });
    let leased =
        (spacing(), spacing(), 3 * MILLIS..100 * MILLIS, delay()).prop_map(|(down, up, lease, linger)| {
            Schedule::Steady(Steady { lease: Some(lease), linger, ..Steady::new(down, up) })
        });
    prop_oneof![
        class(),
        prop_oneof![timed, leased].prop_map(|schedule| Class { name: Name::DEFAULT, schedule })
    ]
}

fn flows(largest_response: u64, longest_think: Nanos, longest_tail: u64) -> impl Strategy<Value = Vec<Flow>> {
    let round = (4..=10 * CELL, 0..=longest_think, prop_oneof![1..=largest_response, Just(largest_response)])
        .prop_map(|(request, think, response)| Round { request, think, response, indicator: None });
    let flow = (
        (0..2 * SECONDS, prop::collection::vec(round, 1..3), prop_oneof![50..3000usize, Just(1 << 16)]),
        prop::option::of((prop_oneof![Just(0), 0..3 * SECONDS], 0..=longest_tail)),
        any::<bool>(),
    );
    let flow = flow.prop_map(|((start, rounds, chunk), server_close, half_close)| Flow {
        rounds,
        chunk,
        server_close,
        half_close,
        ..Flow::new(start, 0, 0)
    });
    prop::collection::vec(flow, 1..8)
}

/// After the last flow, neither guest holds anything.
fn assert_tidy(world: &mut World) -> Result<(), TestCaseError> {
    let holds = |world: &World| world.nodes.iter().any(|node| node.guest.counters().open_flows > 0);
    prop_assert!(!world.run_while(world.now + 120 * SECONDS, holds), "a flow's state was never freed");
    prop_assert!(world.nodes.iter().all(|node| node.guest.counters().memory == 0));
    Ok(())
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn with_a_punctual_guest_no_flow_errs_up_to_ten_percent_loss(
        (link, seed) in link(10),
        class in class(),
        flows in flows(40 * CELL, 4 * MILLIS, 0),
    ) {
        let mut world = World::new(&Setup { link, seed, ..Setup::new(class) }, flows);
        succeed(&mut world);
        assert_tidy(&mut world)?;
    }

    #[test]
    fn whatever_goes_wrong_every_flow_ends(
        (link, seed) in link(20),
        (class, options) in any_class().prop_flat_map(|class| {
            (Just(class), prop::option::of(any_options(class, &[304, 1000, 1232])))
        }),
        mut flows in flows(60 * CELL, 40 * MILLIS, 200),
        slow_reader in any::<bool>(),
        latencies in [prop_oneof![Just(0), 0..30 * MILLIS], prop_oneof![Just(0), 0..30 * MILLIS]],
        (node, mishap, at, pause) in (0..2usize, 0..6u8, 0..4 * SECONDS, 0..5 * SECONDS),
    ) {
        let mut setup = Setup { link, seed, options: options.into_iter().collect(), ..Setup::new(class) };
        (setup.geometry.event_words, setup.geometry.cells) = (1 << 13, 128);
        flows[0].reading = slow_reader.then_some(Reading(700, 3 * MILLIS));
        let mut world = World::new(&setup, flows);
        world.nodes.iter_mut().zip(latencies).for_each(|(node, latency)| node.guest_latency = latency);
        world.run_until(at);
        match mishap {
            0 => world.nodes[node].paused_until = at + pause,
            1 => world.nodes[node].restart_shaper(),
            2 => world.restart_server_guest(),
            3 => world.nodes[0].paused_until = at + PATIENCE,
            _ => {}
        }
        prop_assert!(world.finish(PATIENCE), "a flow hangs: {:?}", world.outcomes);
        if mishap != 3 {
            assert_tidy(&mut world)?;
        }
    }
}

#[test]
fn two_tunnels_share_a_bottleneck_fairly() {
    let controllers = [(Congestion::Bbr, 33), (Congestion::Cubic, 40)];
    for (seed, (congestion, percent)) in
        (0..3).flat_map(|seed| controllers.map(|controller| (seed, controller)))
    {
        let mut setup = Setup { seed, ..Setup::new(steady(200 * MICROS, 20 * MILLIS, None)) };
        setup.policy.congestion = congestion;
        setup.clients.push(setup.clients[0]);
        let bottleneck = Some(Bottleneck { bits_per_second: 10_000_000, queue: 30 * MILLIS });
        setup.link = Link { rtt: 30 * MILLIS, jitter: 300 * MICROS, bottleneck, ..Link::default() };
        let download = |client| Flow { client, ..Flow::new(UP, 4, 1 << 30) };
        let mut world = World::new(&setup, vec![download(0), download(1)]);
        world.run_until(UP + 30 * SECONDS);
        let (a, b) = (world.outcomes[0].read, world.outcomes[1].read);
        assert!(a.min(b) * 100 >= (a + b) * percent, "each should have {percent}% or more: {a} and {b}");
        assert!(
            (a + b) * 8 >= 30 * 8_000_000,
            "together they should fill four fifths of the link: {a} and {b}"
        );
    }
}

/// A client whose guest sleeps through part of a download, with a small ring of events.
fn overflowed(class: Class) -> World {
    let mut setup = Setup::new(class);
    setup.geometry.event_words = 1 << 13;
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 150 * CELL)]);
    world.run_while(2 * UP, |world| world.nodes[0].guest.counters().payload_cells < 5);
    world.nodes[1].paused_until = world.now + 200 * MILLIS;
    world
}

#[test]
fn a_steady_class_repairs_what_a_full_ring_dropped() {
    let mut world = overflowed(steady(MILLIS, MILLIS, None));
    succeed(&mut world);
    assert!(world.nodes[0].guest.counters().repairs > 0);
}

#[test]
fn an_exchange_reports_what_a_full_ring_dropped() {
    let mut world = overflowed(exchange(Exchange { cells: 150, ..timetable() }));
    assert!(world.finish(10 * SECONDS));
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Reset(Reason::Gap))));
}

#[test]
fn a_thousand_flows_at_once_all_arrive() {
    let mut setup = Setup::new(exchange(Exchange { cells: 4, ..timetable() }));
    setup.limits.flows = 1000;
    let mut world = World::new(&setup, (0..1000).map(|n| Flow::new(UP, 100, 4 * CELL - n)).collect());
    succeed(&mut world);
    assert!(world.now < UP + 10 * SECONDS, "closes must not queue behind the heartbeat: {}", world.now);
}

#[test]
fn a_response_longer_than_its_lane_fits_on_a_long_path() {
    let mut setup = Setup::new(exchange(Exchange::new(10 * MILLIS, 20 * MICROS, 3000)));
    setup.link.rtt = 50 * MILLIS;
    succeed(&mut World::new(&setup, vec![Flow::new(UP, 4, 3000 * CELL)]));
}

#[test]
fn hanging_up_is_not_taken_for_delivery() {
    let mut world = World::new(&Setup::new(steady(MILLIS, MILLIS, None)), Vec::new());
    world.stop_applications();
    let dial = world.dial(0);
    let asked = world.nodes[1].guest.connect(dial, 0).unwrap();
    world.nodes[1].guest.shutdown(asked).unwrap();
    world.run_until(UP);
    let server = &mut world.nodes[0].guest;
    let answering = server.accept().unwrap();
    assert_eq!(server.write(answering, b"never read", UP), Ok(10));
    server.shutdown(answering).unwrap();
    world.nodes[1].guest.hang_up(dial);
    world.run_until(2 * UP);
    let ended = Error::TunnelEnded(pacer_abi::Ending::PeerClosed);
    assert_eq!(world.nodes[0].guest.delivered(answering), Err(ended));
}

#[test]
fn flows_that_must_share_little_memory_still_arrive() {
    let mut setup = Setup::new(steady(200 * MICROS, MILLIS, None));
    setup.limits.memory = 96 << 10;
    let flow = |start| Flow { chunk: 3000, ..Flow::new(start, 4, 1_000_000) };
    succeed(&mut World::new(&setup, vec![flow(UP), flow(UP)]));
}
