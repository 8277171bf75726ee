//! Once its buffers have grown to fit a load, the epoch loop does not allocate.

#![allow(unsafe_code, reason = "it counts allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use pacer_abi::{Class, Exchange, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule, Steady};
use pacer_sim::{Flow, Setup, World, is_in_epoch_loop};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + usize::from(is_in_epoch_loop()));
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of all four shapers in each second. In each, three clients make so many requests.
fn allocations(schedule: Schedule, requests: usize, loss: u32, seconds: u64) -> Vec<usize> {
    let mut setup = Setup { cores: 2, ..Setup::new(Class { name: Name::DEFAULT, schedule }) };
    (setup.clients, setup.link.rtt, setup.link.loss) = (vec![Name::DEFAULT; 3], 20 * MILLIS, loss);
    (setup.geometry.cells, setup.config.renew_packets) = (1 << 13, 1000);
    let round = |second: Nanos| {
        (0..3 * requests).map(move |n| Flow { client: n % 3, ..Flow::new(second * SECONDS, 100, 20_000) })
    };
    let mut world = World::new(&setup, (1..seconds).flat_map(round).collect());
    let count = |second| {
        world.run_until(second * SECONDS - 1);
        ALLOCATIONS.take()
    };
    let counts: Vec<_> = (1..=seconds).map(count).collect();
    assert!(world.finish(2 * seconds * SECONDS) && world.outcomes.iter().all(|it| it.result == Some(Ok(()))));
    assert!(counts[0] > 0, "a handshake allocates, so the counter must have seen that");
    counts
}

fn exchange() -> Schedule {
    Schedule::Exchange(Exchange::new(10 * MILLIS, 100 * MICROS, 100))
}

#[test]
fn exchanges_and_leases_come_and_go_without_allocating() {
    let lease = Schedule::Steady(Steady { lease: Some(300 * MILLIS), ..Steady::new(200 * MICROS, MILLIS) });
    for (schedule, requests) in [(exchange(), 1), (exchange(), 14), (lease, 4)] {
        let counts = allocations(schedule, requests, 0, 24);
        assert_eq!(counts[12..], [0; 12], "{counts:?}");
    }
}

/// A buffer still doubles when chance brings it more gaps than ever before.
#[test]
fn losses_allocate_ever_more_seldom() {
    let counts = allocations(exchange(), 4, 3, 100);
    let late: usize = counts[50..].iter().sum();
    assert!(late <= 12, "{counts:?}: {late} allocations for 600 exchanges, with some 1,800 losses");
}
