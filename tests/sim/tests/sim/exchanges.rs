//! The schedule of an exchange, and what happens at its edges.

use pacer_abi::{Class, Exchange, Leak, Ledger, MICROS, MILLIS, Name, Nanos, Release, SECONDS, Schedule};
use pacer_core::{Error, Notice, Overrun, Reason};
use pacer_sim::{COPY_TIME, Flow, Link, Reading, Setup, World};

use crate::{CELL, EPOCH, UP, cell_times, exchange, name, succeed, timetable};

const OVERRUN: Option<Result<(), Error>> = Some(Err(Error::Reset(Reason::Overrun)));

/// A round trip short enough that the first congestion window never closes.
fn near(class: Class) -> Setup {
    Setup { link: Link { rtt: MILLIS, ..Link::default() }, ..Setup::new(class) }
}

fn run(setup: &Setup, flow: Flow) -> World {
    let mut world = World::new(setup, vec![flow]);
    assert!(world.finish(60 * SECONDS));
    world
}

fn overruns(world: &World) -> Vec<(Name, Overrun)> {
    let overrun = |notice: &Notice| {
        if let Notice::Overrun { class, kind } = *notice { Some((class, kind)) } else { None }
    };
    world.nodes[0].notices.iter().filter_map(overrun).collect()
}

fn slots(first: Nanos, spacing: Nanos, count: u64) -> Vec<Nanos> {
    (0..count).map(|slot| first + slot * spacing).collect()
}

#[test]
fn slots_leave_when_the_class_says() {
    let world = run(&near(exchange(timetable())), Flow::new(UP + 1, 100, 1000));
    let request = slots(UP + 250 * MICROS + 5 * MILLIS, 500 * MICROS, 4);
    assert_eq!(cell_times(&world, 1), request);
    let anchor = request[3] + 500 * MICROS;
    assert_eq!(cell_times(&world, 0), slots(anchor + 10 * MILLIS, 500 * MICROS, 40));
    assert_eq!(
        world.outcomes[0].answered,
        Some(anchor + 30 * MILLIS + EPOCH + 1000 * COPY_TIME),
        "the answer is held until the last slot"
    );
    assert!(world.nodes.iter().all(|node| node.guest.ledger() == Ledger::default()));
}

#[test]
fn a_class_carries_its_capacity_in_any_pieces_and_not_a_byte_more() {
    let setup = near(exchange(timetable()));
    for chunk in [7, 1000, 1 << 16] {
        let world = run(&setup, Flow { chunk, ..Flow::new(UP, 4 * CELL, 40 * CELL) });
        assert_eq!((world.outcomes[0].result, cell_times(&world, 1).len()), (Some(Ok(())), 4));
    }
    let world = run(&setup, Flow { server_close: Some((0, 0)), ..Flow::new(UP, 4, 40 * CELL + 1) });
    assert_eq!(world.outcomes[0].result, OVERRUN);
    let kind = Overrun::TooLarge { at_least: 40 * CELL + 1, capacity: 40 * CELL };
    assert_eq!(overruns(&world), [(Name::DEFAULT, kind)]);
    assert_eq!(cell_times(&world, 0).len(), 40);
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::Reset).count, 1);
}

#[test]
fn a_late_response_resets_its_flow_and_says_how_late() {
    for response in [10, 1000] {
        let mut flow = Flow::new(UP, 4, response);
        flow.rounds[0].think = 100 * MILLIS;
        let world = run(&near(exchange(timetable())), flow);
        assert_eq!(world.outcomes[0].result, OVERRUN);
        // The request is whole in its first cell, 1.5 ms before the anchor; the last slot is 29.5 ms after it.
        assert_eq!(overruns(&world), [(Name::DEFAULT, Overrun::Late { by: 69 * MILLIS + EPOCH })]);
    }
}

#[test]
fn a_response_that_starts_after_its_first_slots_is_late_by_those() {
    let mut flow = Flow::new(UP, 4 * CELL, 40 * CELL);
    flow.rounds[0].think = 11 * MILLIS + 100 * MICROS;
    let world = run(&near(exchange(timetable())), flow);
    assert_eq!(overruns(&world), [(Name::DEFAULT, Overrun::Late { by: 2 * MILLIS })]);
}

#[test]
fn a_trailing_close_is_no_overrun_and_costs_no_cell() {
    for tail in [0, 24, 96] {
        let world = run(
            &near(exchange(timetable())),
            Flow { server_close: Some((2 * SECONDS, tail)), ..Flow::new(UP, 4, 9) },
        );
        assert_eq!((world.outcomes[0].result, world.outcomes[0].read), (Some(Ok(())), 9 + tail));
        assert_eq!(cell_times(&world, 0).len(), 40);
    }
}

#[test]
fn a_server_that_closes_first_goes_in_the_ledger() {
    let mut world = World::new(&near(exchange(timetable())), Vec::new());
    world.stop_applications();
    let dial = world.dial(0);
    let flow = world.nodes[1].guest.connect(dial, 0).unwrap();
    world.run_until(UP);
    let accepted = world.nodes[0].guest.accept().unwrap();
    world.nodes[0].guest.close(accepted);
    world.run_until(3 * UP);
    assert_eq!(world.nodes[1].guest.read(flow, &mut [0]), Ok(0));
    assert_eq!(world.nodes[1].guest.ledger().entry(Leak::LateClose).count, 1);
}

#[test]
fn a_client_s_tls_close_starts_no_exchange_but_other_bytes_do() {
    let alert = [&[23, 3, 3, 0, 19][..], &[0xaa; 19]].concat();
    for (bytes, exchanges) in [(alert, 1), (vec![0xaa; 24], 2)] {
        let mut world = World::new(&near(exchange(timetable())), Vec::new());
        world.stop_applications();
        world.run_until(UP);
        let dial = world.dial(0);
        let flow = world.nodes[1].guest.connect(dial, UP).unwrap();
        world.run_until(2 * UP);
        assert_eq!(
            cell_times(&world, 0).len(),
            40,
            "a silent client still gets an exchange, for the server's greeting"
        );
        world.nodes[1].guest.write(flow, &bytes, world.now).unwrap();
        world.nodes[1].guest.close(flow);
        world.run_until(5 * UP);
        assert_eq!(cell_times(&world, 0).len(), 40 * exchanges);

        let (server, mut buffer) = (&mut world.nodes[0].guest, [0; 99]);
        let flow = server.accept().unwrap();
        assert_eq!(server.read(flow, &mut buffer).map(|len| &buffer[..len]), Ok(&bytes[..]));
        assert_eq!(server.read(flow, &mut buffer), Ok(0));
    }
}

#[test]
fn a_large_request_takes_whole_exchanges_and_goes_in_the_ledger() {
    let world = run(&near(exchange(timetable())), Flow::new(UP, 8 * CELL + 1, 100));
    assert_eq!((world.outcomes[0].result, cell_times(&world, 0).len()), (Some(Ok(())), 3 * 40));
    assert_eq!(world.nodes[1].guest.ledger().entry(Leak::RequestSpill).count, 2);
}

#[test]
fn a_request_that_keeps_missing_its_slots_fails_and_does_not_try_for_ever() {
    // With the default release, the second try would wait for its grid, and so be in time.
    let hasty = Exchange { request_delay: 0, request_cells: 1, release: Release::Immediate, ..timetable() };
    let mut world = run(&near(exchange(hasty)), Flow::new(UP, 100, 100));
    assert_eq!(world.outcomes[0].result, Some(Err(Error::Reset(Reason::Unsent))));
    world.run_until(5 * UP);
    assert_eq!(cell_times(&world, 1).len(), 8);
    assert!(world.nodes.iter().all(|node| node.guest.counters().open_flows == 0));
}

#[test]
fn a_slow_reader_cannot_cause_an_overrun() {
    let setup = near(exchange(Exchange { cells: 1000, ..timetable() }));
    assert!(1000 * CELL > setup.limits.window.into());
    let world =
        run(&setup, Flow { reading: Some(Reading(10_000, 50 * MILLIS)), ..Flow::new(UP, 4, 1000 * CELL) });
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
}

#[test]
fn immediate_release_shows_bytes_early_and_goes_in_the_ledger() {
    let world =
        run(&near(exchange(Exchange { release: Release::Immediate, ..timetable() })), Flow::new(UP, 4, 9));
    assert_eq!(
        world.outcomes[0].answered,
        Some(cell_times(&world, 0)[0] + 500 * MICROS + EPOCH + 9 * COPY_TIME)
    );
    let mut world = world;
    world.run_until(2 * UP);
    assert_eq!(world.nodes[1].guest.ledger().entry(Leak::ImmediateRelease).count, 1);
}

#[test]
fn a_closed_window_pauses_the_schedule_without_a_burst() {
    let setup =
        Setup { link: Link { rtt: 100 * MILLIS, ..Link::default() }, ..Setup::new(exchange(timetable())) };
    let times = cell_times(&run(&setup, Flow::new(UP, 4, 9)), 0);
    let gaps: Vec<Nanos> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(times.len(), 40);
    assert!(gaps[9] > 90 * MILLIS, "the first window is ten cells");
    // The slot that an acknowledgement frees is due at its arrival, and leaves an epoch later.
    let least = |before: Nanos| if before > MILLIS { 500 * MICROS - EPOCH } else { 500 * MICROS };
    assert!(gaps.windows(2).all(|pair| pair[1] >= least(pair[0])), "{gaps:?}");
}

#[test]
fn each_lost_cell_earns_one_replacement_whether_or_not_it_was_a_dummy() {
    let mut setup = Setup::new(exchange(Exchange { cells: 400, ..timetable() }));
    setup.link.loss = 5;
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 200 * CELL)]);
    succeed(&mut world);
    world.run_until(world.now + SECONDS);
    let (traffic, counters) = (world.nodes[0].guest.traffic(), world.nodes[0].guest.counters());
    assert_eq!(traffic.cells_sent, 400 + traffic.cells_lost);
    assert!((1..traffic.cells_lost).contains(&counters.retransmissions), "{traffic:?} {counters:?}");
}

fn indicated(after: Nanos, response: u64) -> World {
    let mut setup = near(exchange(Exchange { indicator_at: Some(4 * MILLIS), ..timetable() }));
    let large = Exchange { nameable: true, ..Exchange::new(4 * MILLIS, 250 * MICROS, 90) };
    setup.classes.push(Class { name: name("large"), schedule: Schedule::Exchange(large) });
    let mut flow = Flow::new(UP, 4 * CELL, response);
    flow.rounds[0].indicator = Some((name("large"), after));
    run(&setup, flow)
}

#[test]
fn the_guest_names_the_class() {
    let world = indicated(MILLIS, 90 * CELL);
    assert_eq!(world.outcomes[0].result, Some(Ok(())));
    let anchor = cell_times(&world, 1)[3] + 500 * MICROS;
    assert_eq!(cell_times(&world, 0), slots(anchor + 4 * MILLIS, 250 * MICROS, 90));
    assert_eq!(overruns(&indicated(MILLIS, 91 * CELL))[0].0, name("large"));
}

#[test]
fn a_late_indicator_is_ignored_and_goes_in_the_ledger() {
    let world = indicated(5 * MILLIS, 100);
    assert_eq!((world.outcomes[0].result, cell_times(&world, 0).len()), (Some(Ok(())), 40));
    assert!(world.nodes[0].notices.contains(&Notice::LateIndicator { class: name("large") }));
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::LateIndicator).count, 1);
}

#[test]
fn each_client_gets_the_class_that_it_names() {
    let mut setup = near(exchange(timetable()));
    setup.classes.push(Class { name: name("small"), ..exchange(Exchange { cells: 3, ..timetable() }) });
    setup.clients.push(name("small"));
    let mut world = World::new(&setup, vec![Flow::new(UP, 4, 9), Flow { client: 1, ..Flow::new(UP, 4, 9) }]);
    succeed(&mut world);
    world.run_until(2 * UP);
    assert_eq!([1, 2].map(|client| world.nodes[client].guest.traffic().cells_received), [40, 3]);
}

fn extended(budget: u32, flows: Vec<Flow>) -> World {
    let mut world = World::new(
        &near(exchange(Exchange { extend: Some(budget), spacing: 100 * MICROS, ..timetable() })),
        flows,
    );
    assert!(world.finish(60 * SECONDS));
    world.run_until(world.now + SECONDS);
    world
}

#[test]
fn an_extension_doubles_the_slots_until_the_response_fits() {
    for (response, think, cells, doublings) in [
        (1, 0, 41, 0),
        (40 * CELL, 0, 41, 0),
        (40 * CELL + 1, 0, 81, 1),
        (300 * CELL, 0, 321, 3),
        // Nothing waits at the last slot, so this one comes in a second exchange.
        (9, 30 * MILLIS, 82, 1),
    ] {
        let mut flow = Flow::new(UP, 4, response);
        flow.rounds[0].think = think;
        let world = extended(100, vec![flow]);
        assert_eq!((world.outcomes[0].result, cell_times(&world, 0).len()), (Some(Ok(())), cells));
        assert_eq!(world.nodes[0].guest.ledger().entry(Leak::Extension).count, doublings);
    }
}

#[test]
fn once_the_leak_budget_is_spent_responses_overrun_again() {
    let world = extended(9, (1..=3).map(|n| Flow::new(n * UP, 4, 60 * CELL)).collect());
    assert_eq!(
        world.outcomes.iter().map(|outcome| outcome.result).collect::<Vec<_>>(),
        [Some(Ok(())), Some(Ok(())), OVERRUN]
    );
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::Extension).bits, 4);
    assert_eq!(
        overruns(&world),
        [(Name::DEFAULT, Overrun::TooLarge { at_least: 60 * CELL, capacity: 41 * CELL })]
    );
}
