//! Recording page loads in the simulator, sizing a lease, and running it on the real engine and guest core.

use fastrand::Rng;
use pacer_abi::{Class, ClassOptions, Leak, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_config::ClassSet;
use pacer_schedule::{Goal, Model, Profile, Recipe, Recording, Server, SteadyClass, capacity_of, log};
use pacer_sim::{Flow, Round, Setup, World};

const MODEL: Model = Model { capacity: 1160, lead: 750 * MICROS };
const GOAL: Goal = Goal::new(MODEL, 1, 100 * MICROS);
const FAST: SteadyClass = SteadyClass::plain(
    Steady { lease: Some(400 * MILLIS), ..Steady::new(200 * MICROS, MILLIS) },
    MODEL.capacity,
);
/// From the start of one load to that of the next.
const PERIOD: Nanos = 3 * SECONDS;
const FLOWS: usize = 2;
const NOTE: usize = 200;

/// Each load has two connections at once, each with a chain of requests.
fn pages(seed: u64, count: u64) -> Vec<Flow> {
    let mut random = Rng::with_seed(seed);
    let flow = |place: u64| {
        let length = random.usize(1..5);
        let round = |_| Round {
            request: random.u64(100..1500),
            think: random.u64(..8 * MILLIS),
            response: random.u64(500..60_000),
            indicator: None,
        };
        Flow {
            rounds: (0..length).map(round).collect(),
            ..Flow::new((1 + place / FLOWS as u64) * PERIOD, 4, 0)
        }
    };
    (0..count * FLOWS as u64).map(flow).collect()
}

struct Run {
    log: (Recording, Server),
    /// For each load, the cells in both directions.
    cells: Vec<u64>,
    mean_time: Nanos,
    /// The leases in the server's ledger.
    charged: u64,
}

fn run(SteadyClass { schedule, options, .. }: SteadyClass, script: &[Flow]) -> Run {
    let class = Class { name: Name::DEFAULT, schedule: Schedule::Steady(schedule) };
    let mut world = World::new(&Setup { options: vec![options], ..Setup::new(class) }, script.to_vec());
    world.nodes[0].guest.start_trace(1 << 16).unwrap();
    let loads = (script.len() / FLOWS) as u64;
    world.run_until((loads + 1) * PERIOD);
    assert!(world.outcomes.iter().all(|outcome| outcome.result == Some(Ok(()))));

    let records: Vec<_> = std::iter::from_fn(|| world.nodes[0].guest.poll_trace()).collect();
    let mut classes = ClassSet::default();
    classes.push(class, options);
    let log = Server::new(classes.classes_toml(), MODEL.capacity, false).unwrap().to_string()
        + &log::lines(&records);
    let cells =
        |load| world.trace.iter().filter(|seen| seen.len > NOTE && seen.time / PERIOD == load).count();
    let ends = world.outcomes.chunks(FLOWS).map(|load| load.iter().filter_map(|flow| flow.answered).max());
    Run {
        log: Recording::read_with_server(log.as_bytes(), |_| {}).unwrap(),
        cells: (1..=loads).map(|load| cells(load) as u64).collect(),
        mean_time: ends.map(|end| end.unwrap() % PERIOD).sum::<Nanos>() / loads,
        charged: world.nodes[0].guest.ledger().entry(Leak::LeaseRenewal).count,
    }
}

/// The fitted class, and the cells of one lease.
fn fit(Run { log: (recording, server), .. }: &Run, goal: &Goal) -> (SteadyClass, u64) {
    let (profile, classes) = Profile::with_classes(recording, server, Recipe::Replay, goal).unwrap();
    let Some((Class { schedule: Schedule::Steady(schedule), .. }, options)) = classes.iter().next() else {
        panic!("{profile:?}")
    };
    let capacity = options.cell_size.map_or(MODEL.capacity, |size| capacity_of(size.into()));
    (SteadyClass { schedule, options, capacity }, profile.leases[0].fitted.cells.unwrap())
}

/// The first lease loses some slots while the congestion window opens.
fn assert_one_lease_each(class: SteadyClass, script: &[Flow]) -> Run {
    let (run, cells) = (run(class, script), class.cells().unwrap());
    let alike = run.cells[0] <= cells && run.cells[1..].iter().all(|&sent| sent == cells);
    assert!(alike, "{:?}, and not {cells}, in {class:?}", run.cells);
    run
}

#[test]
fn every_load_fits_one_lease_even_if_the_server_takes_twice_as_long() {
    for seed in 0..3 {
        let mut script = pages(seed, 12);
        let recorded = run(FAST, &script);
        let (class, cells) = fit(&recorded, &GOAL);
        let mut flat = class;
        (flat.schedule, flat.options) =
            (Steady { lease: class.schedule.lease, ..class.quickest() }, ClassOptions::NONE);
        assert!(class.cells() == Some(cells) && 4 * cells < 3 * flat.cells().unwrap(), "{class:?}");
        assert!(assert_one_lease_each(class, &script).mean_time <= 2 * recorded.mean_time, "{class:?}");
        script.iter_mut().flat_map(|flow| &mut flow.rounds).for_each(|round| round.think *= 2);
        assert_one_lease_each(class, &script);
    }
}

#[test]
fn the_ledger_shows_each_lease_after_the_first_whichever_end_begins_it() {
    // The load outlasts its lease with data waiting, with the server at work, and with the client yet to ask again.
    let round = |think, response| Round { request: 100, think, response, indicator: None };
    let (large, slow, small) = (round(0, 150_000), round(150 * MILLIS, 100), round(0, 100));
    let class = SteadyClass::plain(
        Steady { lease: Some(100 * MILLIS), ..Steady::new(MILLIS, MILLIS) },
        MODEL.capacity,
    );
    for (round, second_start, leases) in
        [(&small, 0, 1), (&large, 0, 2), (&slow, 0, 2), (&small, 200 * MILLIS, 2)]
    {
        let first = Flow { rounds: vec![*round], ..Flow::new(PERIOD, 4, 0) };
        let run = run(class, &[first, Flow::new(PERIOD + second_start, 100, 100)]);
        assert_eq!(
            (run.cells[0].div_ceil(class.cells().unwrap()), run.charged),
            (leases, leases - 1),
            "{round:?}"
        );
    }
}

#[test]
fn a_class_with_small_cells_and_phases_is_recorded_and_fitted_as_it_is() {
    let mut small = FAST;
    (small.options.cell_size, small.options.poll) = (Some(480), Some(20 * MILLIS));
    let script = pages(30, 12);
    let (class, _) = fit(&run(small, &script), &GOAL);
    assert_eq!((class.options.cell_size, class.options.poll), (Some(480), Some(20 * MILLIS)));
    let (again, _) = fit(&assert_one_lease_each(class, &script), &Goal { slowdown: 1.0, ..GOAL });
    assert_eq!(again.quickest(), class.quickest());
    assert_one_lease_each(again, &script);
}

#[test]
fn it_keeps_to_its_rate_on_new_loads() {
    let recorded = run(FAST, &pages(10, 60));
    let (class, cells) = fit(&recorded, &Goal { overruns_ppm: 200_000, ..GOAL });
    assert!(cells < fit(&recorded, &GOAL).1);
    let renewed = run(class, &pages(11, 60)).cells.iter().filter(|&&sent| sent > cells).count();
    assert!(renewed <= 12, "{renewed} of 60 in {class:?}");
}

#[test]
fn patience_buys_a_cheaper_class() {
    let recorded = run(FAST, &pages(20, 12));
    let costs = [1.0, 1.5, 4.0].map(|slowdown| fit(&recorded, &Goal { slowdown, ..GOAL }).1);
    assert!(costs.is_sorted_by(|a, b| a > b), "{costs:?}");
}
