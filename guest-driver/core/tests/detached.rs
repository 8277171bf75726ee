//! When a shaper restarts, all its guests wait for it at once, on the processors that it needs.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;

use pacer_abi::MILLIS;
use pacer_core::{Guest, Limits, Storage};

thread_local!(static VISITS: Cell<u64> = const { Cell::new(0) });

/// Storage that counts each use of a table.
struct Counting;
struct Counted<T>(Box<[T]>);

impl Storage for Counting {
    type Table<T> = Counted<T>;

    fn table<T: Default>(&self, len: usize) -> Option<Counted<T>> {
        Some(Counted((0..len).map(|_| T::default()).collect()))
    }
}

impl<T> Deref for Counted<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        VISITS.set(VISITS.get() + 1);
        &self.0
    }
}

impl<T> DerefMut for Counted<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        VISITS.set(VISITS.get() + 1);
        &mut self.0
    }
}

#[test]
fn waiting_for_a_shaper_costs_the_same_however_many_flows_there_is_room_for() {
    let [few, many] = [4, 4096].map(|flows| {
        let unformatted: Box<[AtomicU64]> = (0..512).map(|_| AtomicU64::new(0)).collect();
        let mut guest = Guest::new(unformatted, Counting, Limits { flows, ..Limits::default() }).unwrap();
        VISITS.set(0);
        for step in 0..1000 {
            guest.poll(step * 10 * MILLIS);
        }
        assert!(!guest.is_attached());
        assert_eq!(guest.broken_invariants(), 0);
        VISITS.get()
    });
    assert_eq!(few, many);
}
