//! The epoch loop, on a shaper that loses its processor.

use pacer_abi::{Leak, MICROS, MILLIS, Nanos};
use pacer_core::{Error, Reason};
use pacer_sim::{Flow, Setup, Stall, Step, World};
use proptest::prelude::*;

use crate::{CELL, EPOCH, UP, cell_times, exchange, seeded, steady, timetable};

/// A server that sends a cell in every epoch, and stalls once. Returns it a little after the stall.
fn stalled_while_busy(step: Step, length: Nanos) -> World {
    let mut world = World::new(&Setup::new(steady(EPOCH, EPOCH, None)), Vec::new());
    world.nodes[0].shaper.borrow_mut().stall(Stall { step, after: UP, length });
    world.run_until(UP + 50 * MILLIS);
    world
}

/// The server's late batches, which its counter and its ledger must agree on.
#[track_caller]
fn missed(world: &World) -> u64 {
    let shaper = world.nodes[0].shaper.borrow();
    assert_eq!(shaper.control().missed, shaper.engine.ledger().entry(Leak::MissedDeadline).count);
    shaper.control().missed
}

pub(crate) fn stall(from: Nanos, to: Nanos) -> impl Strategy<Value = Stall> {
    (prop::sample::select(&Step::ALL[..]), from..to, prop_oneof![0..EPOCH, 0..30 * MILLIS])
        .prop_map(|(step, after, length)| Stall { step, after, length })
}

#[test]
fn a_batch_that_a_stall_holds_back_leaves_on_a_later_boundary_and_is_counted() {
    for step in [Step::Wake, Step::Receive, Step::Prepare, Step::Spin, Step::WakeGuest] {
        let world = stalled_while_busy(step, 1100 * MICROS);
        assert!(cell_times(&world, 0).iter().all(|time| time % EPOCH == 0), "{step:?}");
        assert_eq!(missed(&world), 1, "{step:?}");
    }
}

#[test]
fn a_stall_between_the_spin_and_the_wire_is_counted() {
    assert_eq!(missed(&stalled_while_busy(Step::Send, 30 * MICROS)), 1);
}

#[test]
fn a_stall_of_an_idle_shaper_is_counted_if_it_moves_a_response() {
    let responses = |stall: Option<Stall>| {
        let mut world = World::new(&Setup::new(exchange(timetable())), vec![Flow::new(UP, 4, CELL)]);
        stall.into_iter().for_each(|stall| world.nodes[0].shaper.borrow_mut().stall(stall));
        world.finish(2 * UP);
        (cell_times(&world, 0), missed(&world))
    };
    let (punctual, mut moved) = (responses(None), 0);
    assert_eq!(punctual.1, 0);
    for step in [Step::Wake, Step::Receive] {
        for after in (0..40).map(|millis| UP + millis * MILLIS) {
            let (times, missed) = responses(Some(Stall { step, after, length: 18 * MILLIS }));
            assert!(times == punctual.0 || missed > 0, "{step:?} at {after}");
            moved += usize::from(times != punctual.0);
        }
    }
    assert!(moved > 20, "only {moved} stalls moved the response");
}

#[test]
fn slow_preparing_that_ends_before_the_boundary_changes_nothing() {
    let [quick, slow] = [0, 230 * MICROS].map(|length| stalled_while_busy(Step::Prepare, length));
    assert_eq!(quick.trace, slow.trace);
    assert_eq!(missed(&slow), 0);
}

#[test]
fn a_late_empty_batch_is_counted_too() {
    let mut world =
        World::new(&Setup { clients: Vec::new(), ..Setup::new(exchange(timetable())) }, Vec::new());
    world.nodes[0].shaper.borrow_mut().stall(Stall { step: Step::Prepare, after: UP, length: MILLIS });
    world.run_until(2 * UP);
    assert_eq!((world.trace.len(), missed(&world)), (0, 1));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn after_stalls_at_any_step_a_flow_is_whole_or_reset(
        stalls in prop::collection::vec((0..2usize, stall(UP, UP + 100 * MILLIS)), 1..10),
        class in prop_oneof![Just(exchange(timetable())), Just(steady(MILLIS, MILLIS, Some(20 * MILLIS)))],
    ) {
        let mut world = World::new(&Setup::new(class), vec![Flow::new(UP, 100, 40 * CELL)]);
        for (node, stall) in stalls {
            world.nodes[node].shaper.borrow_mut().stall(stall);
        }
        prop_assert!(world.finish(10 * UP), "the flow hangs");
        // Slots that catch up after a stall can overtake a guest, which only an exchange cannot wait for.
        let (outcome, may_reset) = (world.outcomes[0], class == exchange(timetable()));
        prop_assert!(outcome.result == Some(Ok(())) && outcome.read == 40 * CELL
            || may_reset && outcome.result == Some(Err(Error::Reset(Reason::Overrun))), "{outcome:?}");
    }
}
