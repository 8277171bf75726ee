//! A class's options: phases, a cell size of its own and polls. Also how often a slow class is acknowledged.

use pacer_abi::{
    Class, ClassOptions, Exchange, Leak, MICROS, MILLIS, Nanos, Phase, Phases, SECONDS, Schedule,
};
use pacer_sim::{Bottleneck, Flow, Link, Setup, World};
use proptest::prelude::*;

use crate::{CELL, EPOCH, UP, cell_times, exchange, name, steady, succeed, timetable};

fn phases<const N: usize>(list: [(u32, Nanos); N]) -> Phases {
    Phases::new(list.map(|(cells, spacing)| Phase { cells, spacing })).unwrap()
}

fn setup(class: Class, set: impl FnOnce(&mut ClassOptions)) -> Setup {
    let mut options = ClassOptions::NONE;
    set(&mut options);
    Setup { options: vec![options], link: Link { rtt: MILLIS, ..Link::default() }, ..Setup::new(class) }
}

/// Any options that suit the class, with cells of one of these sizes.
pub(crate) fn any_options(class: Class, sizes: &'static [u16]) -> impl Strategy<Value = ClassOptions> {
    let phase = (1..30u32, 50 * MICROS..3 * MILLIS).prop_map(|(cells, spacing)| Phase { cells, spacing });
    let phases = prop::collection::vec(phase, 0..=4).prop_map(|list| Phases::new(list).unwrap());
    let poll = prop::option::of(10 * MILLIS..50 * MILLIS);
    (phases.clone(), phases, poll, prop::sample::select(sizes)).prop_map(move |(down, up, poll, size)| {
        let mut options = ClassOptions::NONE;
        options.cell_size = Some(size);
        let mut with_phases = options;
        (with_phases.phases, with_phases.up_phases) = (down, up);
        let mut with_poll = with_phases;
        with_poll.poll = poll;
        [with_poll, with_phases].into_iter().find(|it| it.validate(&class).is_ok()).unwrap_or(options)
    })
}

/// The gaps between a node's cells, as runs of equal ones in whole milliseconds.
fn gaps(world: &World, node: usize) -> Vec<(usize, Nanos)> {
    let times = cell_times(world, node);
    let gaps: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0] + EPOCH) / MILLIS).collect();
    gaps.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0])).collect()
}

fn run(setup: &Setup, flow: Flow) -> World {
    let mut world = World::new(setup, vec![flow]);
    succeed(&mut world);
    world.run_until(world.now + 5 * SECONDS);
    world
}

fn phased_lease() -> Setup {
    setup(steady(20 * MILLIS, 50 * MILLIS, Some(SECONDS)), |options| {
        options.phases = phases([(2, 10 * MILLIS), (180, MILLIS)]);
        options.up_phases = phases([(50, 2 * MILLIS)]);
    })
}

#[test]
fn a_lease_runs_through_its_phases_in_each_direction_and_fills_them() {
    let world = run(&phased_lease(), Flow::new(UP, 5 * CELL, 150 * CELL));
    assert_eq!(gaps(&world, 0), [(2, 10), (180, 1), (39, 20)]);
    assert_eq!(gaps(&world, 1), [(50, 2), (17, 50)]);
    let took = world.outcomes[0].answered.unwrap() - UP;
    assert!(took < 180 * MILLIS, "{took}");
}

#[test]
fn a_renewed_lease_begins_with_its_first_phase() {
    let world = run(&phased_lease(), Flow::new(UP, 100, 350 * CELL));
    assert_eq!(gaps(&world, 0), [(2, 10), (180, 1), (40, 20), (2, 10), (180, 1), (39, 20)]);
}

#[test]
fn a_slow_path_stretches_a_quick_phase_but_not_its_lease() {
    let bottleneck = Some(Bottleneck { bits_per_second: 3_000_000, queue: 50 * MILLIS });
    let link = Link { rtt: 40 * MILLIS, bottleneck, ..Link::default() };
    let world = run(&Setup { link, ..phased_lease() }, Flow::new(UP, 100, 150 * CELL));
    let times = cell_times(&world, 0);
    assert!(times[181] - times[0] > 400 * MILLIS && times[times.len() - 1] - times[0] < SECONDS);
    assert_eq!(world.nodes[0].guest.ledger().entry(Leak::LeaseRenewal).count, 0);
}

#[test]
fn an_exchange_has_phases_and_a_named_class_brings_its_own() {
    let mut setup = setup(exchange(Exchange { indicator_at: Some(4 * MILLIS), ..timetable() }), |options| {
        options.phases = phases([(30, MILLIS), (9, 3 * MILLIS)]);
        options.up_phases = phases([(3, 2 * MILLIS)]);
    });
    let named = Exchange { nameable: true, ..Exchange::new(10 * MILLIS, MILLIS, 9) };
    let mut options = ClassOptions::NONE;
    options.phases = phases([(3, 7 * MILLIS)]);
    setup.classes.push(Class { name: name("named"), schedule: Schedule::Exchange(named) });
    setup.options.push(options);

    let mut flow = Flow::new(UP, 100, 1000);
    let world = run(&setup, flow.clone());
    assert_eq!([0, 1].map(|node| gaps(&world, node)), [vec![(30, 1), (9, 3)], vec![(3, 2)]]);
    flow.rounds[0].indicator = Some((name("named"), 0));
    assert_eq!(gaps(&run(&setup, flow), 0), [(3, 7), (5, 1)]);
}

#[test]
fn a_class_s_cells_have_its_size_in_both_directions() {
    let capacity = 40 * pacer_core::cell_capacity(256) as u64;
    let world = run(
        &setup(exchange(timetable()), |options| options.cell_size = Some(304)),
        Flow::new(UP, 100, capacity),
    );
    let sizes: Vec<_> = world.trace.iter().filter(|seen| seen.header[0] == 3).map(|seen| seen.len).collect();
    assert_eq!(sizes, [304; 44]);
}

/// The classes that it could name would no longer hold their responses.
#[test]
fn a_tunnel_that_names_classes_starts_over_when_their_cells_change() {
    for (indicator_at, tunnels) in [(Some(MILLIS), 2), (None, 1)] {
        let setup = setup(exchange(Exchange { indicator_at, ..timetable() }), |options| {
            options.cell_size = Some(304)
        });
        let mut world = World::new(&setup, Vec::new());
        world.run_until(UP);
        world.nodes[0].guest.configure(&setup.classes, &[pacer_sim::KEY]).unwrap();
        world.nodes[0].poll_guest(UP);
        world.run_until(UP + 5 * SECONDS);
        assert_eq!(world.nodes[1].traffic().tunnels, tunnels);
    }
}

#[test]
fn a_resting_server_finds_data_at_its_next_poll_and_pays_for_the_finer_time() {
    let push = |think: Nanos, poll: Option<Nanos>| {
        let mut flow = Flow::new(UP, 100, 1000);
        flow.rounds[0].think = think * MILLIS;
        let world = run(
            &setup(steady(20 * MILLIS, 20 * MILLIS, Some(4 * SECONDS)), |options| options.poll = poll),
            flow,
        );
        let wait = world.outcomes[0].answered.unwrap() - UP - think * MILLIS;
        (wait / MILLIS, world.nodes[0].guest.ledger().entry(Leak::LeaseRenewal).bits, world.trace)
    };
    let [early, late] = [9010, 9240].map(|think| push(think, Some(250 * MILLIS)));
    // The lease's first slot comes before the guest has a lane to fill.
    assert!(early.0 <= 250 + 20 && late.0 <= 2 * 20 && early.2 == late.2, "{} {}", early.0, late.0);
    let unpolled = push(9010, None);
    assert!(unpolled.0 > 2900 && unpolled.1 < early.1);
}

#[test]
fn five_cells_of_a_slow_class_share_a_note_and_are_never_held_up_for_it() {
    for rtt in [MILLIS, 100 * MILLIS] {
        let link = Link { rtt, ..Link::default() };
        let mut world =
            World::new(&Setup { link, ..Setup::new(steady(20 * MILLIS, 20 * MILLIS, None)) }, Vec::new());
        world.run_until(UP);
        let before = world.nodes[0].traffic();
        world.run_until(UP + 10 * SECONDS);
        let after = world.nodes[0].traffic();
        let sent = (after.cells_sent - before.cells_sent, after.notes_sent - before.notes_sent);
        assert_eq!((sent, after.cells_lost), ((500, 100), 0));
    }
}
