//! Recording page loads in the simulator, sizing a lease, and running it on the real engine and guest core.

use fastrand::Rng;
use pacer_abi::{Class, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_schedule::log::{self, Header};
use pacer_schedule::{Goal, Model, Profile, Recipe, Recording};
use pacer_sim::{Flow, Round, Setup, World};

const MODEL: Model = Model { capacity: 1160, lead: 750 * MICROS };
const GOAL: Goal = Goal::new(MODEL, 1, 100 * MICROS);
const FAST: Steady = Steady { lease: Some(400 * MILLIS), ..Steady::new(200 * MICROS, MILLIS) };
/// From the start of one load to that of the next.
const PERIOD: Nanos = 3 * SECONDS;
const FLOWS: usize = 2;
const CELL: usize = 1232;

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
    recording: Recording,
    /// For each load, the cells in both directions.
    cells: Vec<u64>,
    mean_time: Nanos,
}

fn run(class: Steady, script: &[Flow]) -> Run {
    let class = Class { name: Name::DEFAULT, schedule: Schedule::Steady(class) };
    let mut world = World::new(&Setup::new(class), script.to_vec());
    world.nodes[0].guest.start_trace(1 << 16).unwrap();
    let loads = (script.len() / FLOWS) as u64;
    world.run_until((loads + 1) * PERIOD);
    assert!(world.outcomes.iter().all(|outcome| outcome.result == Some(Ok(()))));

    let records: Vec<_> = std::iter::from_fn(|| world.nodes[0].guest.poll_trace()).collect();
    let log = Header { capacity: MODEL.capacity, classes: vec![class] }.to_string() + &log::lines(&records);
    let cells =
        |load| world.trace.iter().filter(|seen| seen.len == CELL && seen.time / PERIOD == load).count();
    let ends = world.outcomes.chunks(FLOWS).map(|load| load.iter().filter_map(|flow| flow.answered).max());
    Run {
        recording: Recording::read(log.as_bytes()).unwrap(),
        cells: (1..=loads).map(|load| cells(load) as u64).collect(),
        mean_time: ends.map(|end| end.unwrap() % PERIOD).sum::<Nanos>() / loads,
    }
}

/// The fitted class, and the cells of one lease.
fn fit(recording: &Recording, goal: &Goal) -> (Steady, u64) {
    let profile = Profile::new(recording, Recipe::Replay, goal).unwrap();
    let Schedule::Steady(class) = profile.fitted[0].schedule else { panic!("{profile:?}") };
    (class, profile.leases[0].fitted.cells.unwrap())
}

#[test]
fn every_load_fits_one_lease_and_not_a_much_shorter_one() {
    for seed in 0..3 {
        let script = pages(seed, 12);
        let recorded = run(FAST, &script);
        let (class, cells) = fit(&recorded.recording, &GOAL);
        let fitted = run(class, &script);
        // The first lease loses some slots while the congestion window opens.
        assert!(
            fitted.cells[0] <= cells && fitted.cells[1..] == [cells; 11],
            "{:?} in {class:?}",
            fitted.cells
        );
        assert!(fitted.mean_time <= 2 * recorded.mean_time, "{class:?}");
        let shorter = Steady { lease: class.lease.map(|lease| lease / 2), ..class };
        let cells = run(shorter, &script).cells;
        assert!(cells.iter().min() < cells.iter().max(), "{class:?}");
    }
}

#[test]
fn it_keeps_to_its_rate_on_new_loads() {
    let recording = run(FAST, &pages(10, 60)).recording;
    let (class, cells) = fit(&recording, &Goal { overruns_ppm: 200_000, ..GOAL });
    assert!(cells < fit(&recording, &GOAL).1);
    let renewed = run(class, &pages(11, 60)).cells.iter().filter(|&&sent| sent != cells).count();
    assert!((1..=12).contains(&renewed), "{renewed} of 60 in {class:?}");
}

#[test]
fn patience_buys_a_cheaper_class() {
    let recording = run(FAST, &pages(20, 12)).recording;
    let costs = [1.0, 1.5, 4.0].map(|slowdown| fit(&recording, &Goal { slowdown, ..GOAL }).1);
    assert!(costs.is_sorted_by(|a, b| a > b), "{costs:?}");
}
