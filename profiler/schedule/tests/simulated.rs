//! Recording in the simulator, fitting, and running the fitted classes on the real engine and guest core.

use fastrand::Rng;
use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, SECONDS, Schedule};
use pacer_schedule::log::{self, Header};
use pacer_schedule::{Goal, Model, Profile, Recipe, Recording, Shape};
use pacer_sim::{Flow, Setup, World};

/// Three epochs: the anchor falls on the grid, the guest polls, and a batch is filled before it leaves.
const MODEL: Model = Model { capacity: 1160, lead: 750 * MICROS };
const GOAL: Goal = Goal::new(MODEL, 1, 200 * MICROS);

fn class(name: &str, exchange: Exchange) -> Class {
    Class { name: Name::new(name).unwrap(), schedule: Schedule::Exchange(exchange) }
}

fn exchange(class: &Class) -> Exchange {
    let Schedule::Exchange(exchange) = class.schedule else { panic!("{class:?} is steady") };
    exchange
}

fn generous() -> Exchange {
    Exchange { request_cells: 8, ..Exchange::new(100 * MILLIS, 300 * MICROS, 120) }
}

/// Large files that are ready at once, and small pages that take time.
fn site(seed: u64, count: u64) -> Vec<Flow> {
    let mut random = Rng::with_seed(seed);
    let flow = |place| {
        let (size, think) = match random.bool() {
            true => (random.u64(1..100_000), 0),
            false => (random.u64(1..8000), random.u64(..30 * MILLIS)),
        };
        let mut flow = Flow::new(SECONDS + place * 200 * MILLIS, random.u64(50..2000), size);
        flow.rounds[0].think = think;
        flow
    };
    (0..count).map(flow).collect()
}

/// The log of a run, and how many of its flows failed.
fn run(classes: &[Class], script: &[Flow]) -> (Recording, usize) {
    let mut world =
        World::new(&Setup { classes: classes.to_vec(), ..Setup::new(classes[0]) }, script.to_vec());
    world.nodes[0].guest.start_trace(1 << 16).unwrap();
    world.finish(600 * SECONDS);
    let records: Vec<_> = std::iter::from_fn(|| world.nodes[0].guest.poll_trace()).collect();
    let log =
        Header { capacity: MODEL.capacity, classes: classes.to_vec() }.to_string() + &log::lines(&records);
    let failures = world.outcomes.iter().filter(|outcome| outcome.result != Some(Ok(()))).count();
    (Recording::read(log.as_bytes()).unwrap(), failures)
}

fn fitted(recording: &Recording, goal: &Goal) -> Profile {
    Profile::new(recording, Recipe::Replay, goal).unwrap()
}

#[test]
fn a_fitted_class_carries_its_requests_and_a_shorter_one_does_not() {
    for seed in 0..3 {
        let script = site(seed, 40);
        let (recording, failures) = run(&[class("default", generous())], &script);
        assert_eq!((recording.samples.len(), failures), (40, 0));
        let fitted = exchange(&fitted(&recording, &GOAL).fitted[0]);
        assert_eq!(fitted.request_cells, 2);
        assert_eq!(run(&[class("default", fitted)], &script).1, 0, "{fitted:?}");
        let headroom = Shape::from(fitted).duration_ns / 11;
        let sooner = Exchange { delay: fitted.delay - headroom - 2 * MILLIS, ..fitted };
        assert!(run(&[class("default", sooner)], &script).1 > 0, "{fitted:?}");
    }
}

#[test]
fn it_keeps_near_its_rate_on_new_requests_and_beats_the_paper() {
    let (recording, _) = run(&[class("default", generous())], &site(10, 300));
    let profile = fitted(&recording, &Goal { overruns_ppm: 50_000, ..GOAL });
    let failures = run(&profile.fitted, &site(11, 300)).1;
    assert!((1..=24).contains(&failures), "{failures} of 300");
    let (ours, papers) =
        (profile.classes[0].replay_at_papers_rate.unwrap(), profile.classes[0].paper.unwrap());
    assert!(ours.overruns <= papers.overruns, "{ours:?} {papers:?}");
    assert!(ours.shape.duration_ns < papers.shape.duration_ns, "{ours:?} {papers:?}");
}

#[test]
fn indicated_classes_are_fitted_apart_and_can_still_be_named() {
    let nameable = Exchange { nameable: true, ..generous() };
    let default = Exchange { indicator_at: Some(50 * MILLIS), ..generous() };
    let classes = [class("default", default), class("large", nameable), class("unused", nameable)];
    let mut script = site(20, 40);
    for round in script.iter_mut().map(|flow| &mut flow.rounds[0]).filter(|round| round.response >= 8000) {
        (round.indicator, round.think) = (Some((classes[1].name, 3 * MILLIS)), 3 * MILLIS);
    }
    let fitted = fitted(&run(&classes, &script).0, &GOAL).fitted;
    let [default, large, unused] = [0, 1, 2].map(|number| exchange(&fitted[number]));
    assert!(default.may_name(&large) && default.may_name(&unused));
    assert!(default.indicator_at < Some(5 * MILLIS) && large.delay < 7 * MILLIS, "{fitted:?}");
    assert!(default.cells < 12 && large.cells > 60, "{fitted:?}");
    assert_eq!(run(&fitted, &script).1, 0);
}

#[test]
fn a_site_that_extends_is_profiled_from_a_class_that_is_too_small() {
    let small = Exchange { cells: 4, delay: 5 * MILLIS, extend: Some(100_000), ..generous() };
    let script = site(30, 30);
    let (recording, failures) = run(&[class("default", small)], &script);
    assert_eq!(failures, 0);
    let fitted = Exchange { extend: None, ..exchange(&fitted(&recording, &GOAL).fitted[0]) };
    assert_eq!(run(&[class("default", fitted)], &script).1, 0);
}

#[test]
fn partial_cells_waste_slots_once_the_hold_is_over() {
    let client = Exchange { request_cells: 1, ..generous() };
    let writes = (0..4).map(|step| ((10 + 2 * step) * MILLIS, 100)).collect();
    let sample = pacer_schedule::Sample { writes, ..Default::default() };
    let slots = |delay, spacing| MODEL.slots(&sample, &client, delay * MILLIS, spacing * MILLIS);
    assert_eq!([slots(30, 1), slots(11, 2), slots(11, 20)], [Some(1), Some(4), Some(3)]);
}
