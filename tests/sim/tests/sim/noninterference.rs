//! The rule itself: with the same public inputs and the same network, different secrets give the same packets
//! at the same times, in both directions.

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Nanos, Release, SECONDS, Schedule};
use pacer_engine::{MAX_CORES, TenantConfig};
use pacer_sim::{Bottleneck, Flow, Link, Reading, Round, Setup, Sighting, Start, Step, World};
use proptest::prelude::*;
use proptest::test_runner::{TestError, TestRunner};

use crate::options::any_options;
use crate::stalls::stall;
use crate::{CELL, exchange, name, seeded, steady, timetable};

const FLOWS: usize = 4;
const CAPACITY: u64 = 40 * CELL;
const FIRST: Nanos = 3 * SECONDS;
const END: Nanos = 8 * SECONDS;

/// What befalls the server's guest.
#[derive(Clone, Copy, Debug)]
enum Mishap {
    None,
    Slow(Nanos),
    Paused(Nanos),
    Hung,
    Restarted,
    Garbage { seed: u64, one_in: u32, then_hung: bool },
}

#[derive(Clone, Debug)]
struct Secrets {
    flows: Vec<Flow>,
    mishap: Mishap,
    at: Nanos,
}

fn link() -> impl Strategy<Value = (Link, u64)> {
    let narrow = prop::option::of(Just(Bottleneck { bits_per_second: 5_000_000, queue: 10 * MILLIS }));
    (1..60u64, 0..3u64, prop_oneof![Just(0), 0..10u32], 0..5u32, narrow, any::<u64>()).prop_map(
        |(rtt, jitter, loss, repeats, bottleneck, seed)| {
            (
                Link {
                    rtt: rtt * MILLIS,
                    jitter: jitter * MILLIS,
                    loss,
                    repeats,
                    bottleneck,
                    ..Link::default()
                },
                seed,
            )
        },
    )
}

fn mishap() -> impl Strategy<Value = Mishap> {
    prop_oneof![
        Just(Mishap::None),
        (0..50 * MILLIS).prop_map(Mishap::Slow),
        (0..2 * SECONDS).prop_map(Mishap::Paused),
        Just(Mishap::Hung),
        Just(Mishap::Restarted),
        (any::<u64>(), prop_oneof![Just(1), 2..200u32], any::<bool>())
            .prop_map(|(seed, one_in, then_hung)| Mishap::Garbage { seed, one_in, then_hung }),
    ]
}

/// Any one request: empty, oversized, late, read slowly, and closed early or late by either side.
fn any_flow(largest_request: u64, largest_response: u64) -> impl Strategy<Value = Flow> {
    (
        (4..=largest_request, prop_oneof![Just(0), 0..=largest_response]),
        prop_oneof![0..5 * MILLIS, 0..500 * MILLIS],
        prop_oneof![100..2000usize, Just(1 << 16)],
        prop::option::of((100..5000usize, 0..20 * MILLIS).prop_map(|(bytes, rest)| Reading(bytes, rest))),
        prop::option::of((prop_oneof![Just(0), 0..SECONDS], 0..200u64)),
        any::<bool>(),
    )
        .prop_map(|((request, response), think, chunk, reading, server_close, half_close)| Flow {
            rounds: vec![Round { request, think, response, indicator: None }],
            chunk,
            reading,
            server_close,
            half_close,
            ..Flow::new(0, 0, 0)
        })
}

fn secrets(flow: impl Strategy<Value = Flow>) -> impl Strategy<Value = Secrets> {
    (prop::collection::vec(flow, FLOWS), mishap(), FIRST..FIRST + 400 * MILLIS)
        .prop_map(|(flows, mishap, at)| Secrets { flows, mishap, at })
}

/// A client that sends its next request, on this flow or a new one, as soon as it has an answer.
fn eager_client() -> impl Strategy<Value = Secrets> {
    let round = (4..=4 * CELL, 0..4 * MILLIS, 1..=CAPACITY).prop_map(|(request, think, response)| Round {
        request,
        think,
        response,
        indicator: None,
    });
    let flow = (prop::collection::vec(round, 3), 100..70_000usize, any::<bool>()).prop_map(
        |(rounds, chunk, early)| Flow {
            start: Start::AfterPrevious,
            rounds,
            chunk,
            server_close: early.then_some((0, 0)),
            ..Flow::new(0, 0, 0)
        },
    );
    prop::collection::vec(flow, FLOWS).prop_map(|mut flows| {
        flows[0].start = Start::At(FIRST);
        Secrets { flows, mishap: Mishap::None, at: FIRST }
    })
}

/// `machines` sets up what the two runs have in common besides `setup`.
fn observe(setup: &Setup, secrets: &Secrets, machines: impl Fn(&mut World)) -> Vec<Sighting> {
    let mut world = World::new(setup, secrets.flows.clone());
    // Which core finishes first depends on the secrets.
    world.nodes.iter().for_each(|node| node.shaper.borrow_mut().seed_races(secrets.at));
    machines(&mut world);
    world.run_until(secrets.at);
    let server = &mut world.nodes[0];
    if let Some(domain) = &mut server.domain {
        domain.host.late = 30;
        domain.host.lateness.seed(secrets.at);
    }
    match secrets.mishap {
        Mishap::None => {}
        Mishap::Slow(latency) => server.guest_latency = latency,
        Mishap::Paused(duration) => server.paused_until = secrets.at + duration,
        Mishap::Hung => server.paused_until = Nanos::MAX,
        Mishap::Restarted => world.restart_server_guest(),
        Mishap::Garbage { seed, one_in, then_hung } => {
            server.scribble(seed, one_in);
            server.paused_until = if then_hung { Nanos::MAX } else { 0 };
            // A guest that ruins its own cells sends wrong bytes. The wire is what counts here.
            world.stop_checking();
        }
    }
    world.run_until(END);
    world.trace
}

fn compare(
    setup: &Setup,
    a: &Secrets,
    b: &Secrets,
    machines: impl Fn(&mut World),
) -> Result<(), TestCaseError> {
    let (first, second) = (observe(setup, a, &machines), observe(setup, b, &machines));
    let cells = first.iter().filter(|seen| seen.header[0] == 3).count();
    let difference = (0..first.len().max(second.len())).find(|&at| first.get(at) != second.get(at));
    prop_assert!(
        difference.is_none(),
        "the traces differ: {:?}",
        difference.map(|at| (first.get(at), second.get(at)))
    );
    // Another case takes the place of one that proves little, and the test fails if most do.
    prop_assume!(cells >= 40 * FLOWS, "only {} cells were sent", cells);
    Ok(())
}

fn setup(class: Class, (link, seed): (Link, u64)) -> Setup {
    let mut setup = Setup { link, seed, ..Setup::new(class) };
    // So that renewals, a full batch and a full ring of events are all part of each run.
    setup.config.renew_packets = 50;
    (setup.credentials, setup.config.renew_after) = (seed % 2 == 1, SECONDS);
    setup.config.batch_limit = 2;
    setup.geometry.event_words = 1 << 13;
    setup
}

/// When exchanges start is public.
fn starting(mut secrets: Secrets, starts: &[Nanos]) -> Secrets {
    secrets.flows.iter_mut().zip(starts).for_each(|(flow, &start)| flow.start = Start::At(FIRST + start));
    secrets
}

fn starts() -> impl Strategy<Value = Vec<Nanos>> {
    prop::collection::vec(0..300 * MILLIS, FLOWS)
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn exchanges_hide_all_that_a_guest_does(
        link in link(),
        starts in starts(),
        a in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
        b in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
    ) {
        compare(&setup(exchange(timetable()), link), &starting(a, &starts), &starting(b, &starts), |_| ())?;
    }

    #[test]
    fn an_eager_client_does_not_show_when_its_answers_ended(link in link(), a in eager_client(), b in eager_client()) {
        compare(&setup(exchange(timetable()), link), &a, &b, |_| ())?;
    }

    #[test]
    fn a_named_class_shows_nothing_but_its_name(
        link in link(),
        starts in starts(),
        named in prop::collection::vec(any::<bool>(), FLOWS),
        mut pair in [secrets(any_flow(CELL, 4 * CAPACITY)), secrets(any_flow(CELL, 4 * CAPACITY))],
        delays in [0..2 * MILLIS, 0..2 * MILLIS],
    ) {
        let mut setup = setup(exchange(Exchange { indicator_at: Some(4 * MILLIS), ..timetable() }), link);
        let large = Exchange { nameable: true, ..Exchange::new(6 * MILLIS, 300 * MICROS, 90) };
        setup.classes.push(Class { name: name("large"), schedule: Schedule::Exchange(large) });
        for (secrets, delay) in pair.iter_mut().zip(delays) {
            secrets.mishap = Mishap::None;
            for (flow, &named) in secrets.flows.iter_mut().zip(&named) {
                flow.rounds[0].indicator = named.then_some((name("large"), delay));
                flow.reading = None;
            }
        }
        let [a, b] = pair.map(|secrets| starting(secrets, &starts));
        compare(&setup, &a, &b, |_| ())?;
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_server_s_shaper_that_stalls_still_hides_it(
        link in link(),
        starts in starts(),
        stalls in prop::collection::vec(stall(FIRST, FIRST + 400 * MILLIS), 10),
        a in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
        b in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
    ) {
        compare(&setup(exchange(timetable()), link), &starting(a, &starts), &starting(b, &starts), |world| {
            // A guest is also woken for its own commands, so whether that step runs is no public input.
            let public = stalls.iter().filter(|stall| stall.step != Step::WakeGuest);
            public.for_each(|&stall| world.nodes[0].shaper.borrow_mut().stall(stall));
        })?;
    }

    #[test]
    fn a_domain_s_gate_hides_as_much_however_late_its_guest_is(
        link in link(),
        starts in starts(),
        class in prop_oneof![Just(exchange(timetable())), Just(steady(2 * MILLIS, 5 * MILLIS, None))],
        a in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
        b in secrets(any_flow(4 * CELL, 2 * CAPACITY)),
    ) {
        let setup = Setup { domain: Some(2 * MILLIS), ..setup(class, link) };
        compare(&setup, &starting(a, &starts), &starting(b, &starts), |_| ())?;
    }

    #[test]
    fn the_queue_and_the_shares_hide_it_under_overload(
        link in link(),
        starts in prop::collection::vec(0..20 * MILLIS, FLOWS),
        mut pair in [secrets(any_flow(4 * CELL, 2 * CAPACITY)), secrets(any_flow(4 * CELL, 2 * CAPACITY))],
        (per_response, lanes) in (0..40 * MILLIS, prop::option::of(1..4u32)),
    ) {
        // Three clients want 36 exchanges of a server with 8 lanes, buffers for two responses, and few flows.
        let mut setup = setup(exchange(timetable()), link);
        (setup.keys, setup.clients) = (3, vec![setup.clients[0]; 3]);
        (setup.geometry.lanes, setup.geometry.cells) = (8, 128);
        (setup.policy.per_response, setup.policy.lanes) = (per_response, lanes);
        (setup.policy.flows, setup.policy.memory) = (Some(6), Some(1 << 17));
        for secrets in &mut pair {
            let flows = starting(secrets.clone(), &starts).flows;
            let of_client = |client| flows.iter().map(move |flow| Flow { client, ..flow.clone() });
            secrets.flows = (0..9).flat_map(|turn| of_client(turn % 3)).collect();
        }
        compare(&setup, &pair[0], &pair[1], |_| ())?;
    }

    #[test]
    fn any_number_of_cores_hides_as_much(
        cores in prop_oneof![2..=4usize, 5..=MAX_CORES],
        link in link(),
        starts in prop::collection::vec(0..20 * MILLIS, FLOWS),
        stalls in prop::collection::vec(stall(FIRST, FIRST + 100 * MILLIS), 0..4),
        mut pair in [secrets(any_flow(4 * CELL, 2 * CAPACITY)), secrets(any_flow(4 * CELL, 2 * CAPACITY))],
        has_neighbour in any::<bool>(),
    ) {
        // Every core has a tunnel, and some have two.
        let mut setup = Setup { cores, ..setup(exchange(timetable()), link) };
        (setup.clients, setup.geometry.tunnels) = (vec![setup.clients[0]; cores + 1], 32);
        (setup.geometry.depth, setup.limits.flows, setup.policy.per_response) = (64, 32, 0);
        for secrets in &mut pair {
            let flows = starting(secrets.clone(), &starts).flows.into_iter().cycle().take(FLOWS + cores);
            secrets.flows = flows.zip((0..=cores).cycle()).map(|(flow, client)| Flow { client, ..flow }).collect();
        }
        compare(&setup, &pair[0], &pair[1], |world| {
            if has_neighbour {
                let node = world.add_server(Some(0), TenantConfig::new(setup.geometry), &setup.classes);
                world.add_client(node, setup.clients[0]);
            }
            let public = stalls.iter().filter(|stall| stall.step != Step::WakeGuest);
            public.for_each(|&stall| world.nodes[0].shaper.borrow_mut().stall(stall));
        })?;
    }

    #[test]
    fn phases_and_small_cells_hide_as_much(
        link in link(),
        starts in starts(),
        options in any_options(exchange(timetable()), &[304, 555, 1232]),
        a in secrets(any_flow(900, CAPACITY)),
        b in secrets(any_flow(900, CAPACITY)),
    ) {
        let setup = Setup { options: vec![options], ..setup(exchange(timetable()), link) };
        compare(&setup, &starting(a, &starts), &starting(b, &starts), |_| ())?;
    }

    #[test]
    fn a_lease_with_options_hides_all_that_ends_within_it(
        link in link(),
        options in any_options(steady(2 * MILLIS, 5 * MILLIS, Some(END)), &[304, 555, 1232]),
        mut pair in [secrets(any_flow(20_000, 50_000)), secrets(any_flow(20_000, 50_000))],
        starts in [starts(), starts()],
    ) {
        for (secrets, mut starts) in pair.iter_mut().zip(starts) {
            starts[0] = 0;
            *secrets = starting(secrets.clone(), &starts);
        }
        let setup = Setup { options: vec![options], ..setup(steady(2 * MILLIS, 5 * MILLIS, Some(END)), link) };
        compare(&setup, &pair[0], &pair[1], |_| ())?;
    }

    #[test]
    fn a_steady_class_also_hides_how_many_flows_there_are_and_when(
        link in link(),
        mut a in (secrets(any_flow(200_000, 500_000)), starts()).prop_map(|(secrets, starts)| starting(secrets, &starts)),
        b in (secrets(any_flow(200_000, 500_000)), starts()).prop_map(|(secrets, starts)| starting(secrets, &starts)),
        flows in 0..=FLOWS,
    ) {
        a.flows.truncate(flows);
        compare(&setup(steady(2 * MILLIS, 5 * MILLIS, None), link), &a, &b, |_| ())?;
    }
}

/// Runs the eager client's property on a variant, and asserts that it finds a difference.
fn assert_caught(class: Class, unmasked_cost: Nanos) {
    let config = proptest::test_runner::Config { max_shrink_iters: 0, ..seeded(8) };
    let result = TestRunner::new(config).run(&(link(), eager_client(), eager_client()), |(link, a, b)| {
        compare(&setup(class, link), &a, &b, |world| world.unmasked_cost = unmasked_cost)
    });
    assert!(
        matches!(&result, Err(TestError::Fail(why, _)) if why.message().contains("the traces differ")),
        "{result:?}"
    );
}

#[test]
fn the_property_catches_a_client_that_sees_its_answers_early() {
    assert_caught(exchange(Exchange { release: Release::Immediate, ..timetable() }), 0);
}

#[test]
fn the_property_catches_a_nanosecond_of_unmasked_copying() {
    assert_caught(exchange(timetable()), 1);
}
