//! The profiler's trace.

use pacer_abi::{MICROS, MILLIS};
use pacer_core::{Record, Step};
use pacer_sim::{Flow, Setup, World};

use crate::{UP, exchange, succeed, timetable};

fn traced(room: usize) -> Vec<Record> {
    let mut flow = Flow { chunk: 600, server_close: Some((0, 0)), ..Flow::new(UP, 100, 1000) };
    flow.rounds[0].think = 3 * MILLIS;
    let mut world = World::new(&Setup::new(exchange(timetable())), vec![flow]);
    world.nodes[0].guest.start_trace(room).unwrap();
    succeed(&mut world);
    std::iter::from_fn(|| world.nodes[0].guest.poll_trace()).collect()
}

#[test]
fn it_has_each_arrival_and_write_with_its_time() {
    let records = traced(100);
    let steps: Vec<_> =
        records.iter().map(|r| ((r.time - records[0].time) / MICROS, r.step, r.value)).collect();
    let expected = [
        (0, Step::Open, 0),
        (0, Step::Arrival, 100),
        (1500, Step::Anchor, 0),
        (3000, Step::Write, 600),
        (3000, Step::Write, 400),
        (3000, Step::Close, 0),
    ];
    assert_eq!(steps, expected);
    assert!(records.iter().all(|record| record.flow == 1));
}

#[test]
fn a_full_trace_says_how_much_it_dropped() {
    let steps: Vec<_> = traced(2).iter().map(|record| (record.step, record.value)).collect();
    assert_eq!(steps, [(Step::Open, 0), (Step::Arrival, 100), (Step::Dropped, 4)]);
}
