//! A tenant's share of the engine's heap stays within what its configuration promises.

#![allow(unsafe_code, reason = "it counts allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use pacer_abi::{Class, Exchange, Geometry, MICROS, MILLIS, Name, SECONDS, Schedule};
use pacer_engine::{Engine, TenantConfig};
use pacer_sim::{Flow, Setup, World};

thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What the server's engine holds after `busy` of its 8 clients have each in turn filled their lanes on a long path,
/// and the bound on that.
fn held_after(busy: usize) -> (usize, usize) {
    let schedule = Schedule::Exchange(Exchange::new(MILLIS, 20 * MICROS, 2000));
    let mut setup = Setup::new(Class { name: Name::DEFAULT, schedule });
    (setup.clients, setup.link.rtt) = (vec![Name::DEFAULT; 8], 40 * MILLIS);
    setup.geometry = Geometry { lanes: 8, depth: 1024, ..setup.geometry };
    let flow = |n: usize| Flow { client: n / 2, ..Flow::new((1 + n as u64 / 2) * SECONDS, 4, 4) };
    let mut world = World::new(&setup, (0..2 * busy).map(flow).collect());
    world.run_until(11 * SECONDS);
    assert!(world.outcomes.iter().all(|outcome| outcome.result == Some(Ok(()))), "{:?}", world.outcomes);

    let (empty, before) = (Engine::new(setup.config).unwrap(), FREED.get());
    world.nodes[0].shaper.borrow_mut().engine = empty;
    (FREED.get() - before, TenantConfig { max_classes: 1, ..TenantConfig::new(setup.geometry) }.heap())
}

#[test]
fn tunnels_that_were_busy_in_turn_keep_little_more_than_one() {
    let [(one, _), (all, bound)] = [1, 8].map(held_after);
    // Each had 1,536 cells in flight, whose records took 64 KiB.
    assert!(one > 8 << 10 && all < one + 7 * (8 << 10), "{one} and {all} bytes");
    assert!(all <= bound, "{all} of {bound} bytes");
}
