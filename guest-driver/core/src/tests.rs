//! Tests that need the guest's private state.

use core::sync::atomic::AtomicU64;
use std::boxed::Box;

use pacer_abi::{Geometry, ShaperEnd};

use crate::{ALL, FlowIndex, Guest, Limits, Storage};

pub(crate) struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some(core::iter::repeat_with(T::default).take(len).collect())
    }
}

#[test]
fn a_free_entry_in_a_queue_of_flows_is_counted_as_a_broken_invariant() {
    let region = Heap.table::<AtomicU64>(1 << 17).unwrap();
    let mut shaper = ShaperEnd::format(&*region, Geometry::fitting(region.len(), 1184).unwrap(), 1).unwrap();
    let mut guest = Guest::new(&*region, Heap, Limits::default()).unwrap();
    guest.poll(0);
    assert!(shaper.poll_attach());
    guest.poll(0);
    assert_eq!(guest.broken_invariants(), 0);

    guest.flows.queues.ready.push(ALL, FlowIndex(3));
    assert_eq!(guest.poll_ready(), None);
    assert_eq!(guest.broken_invariants(), 1);

    guest.flows.queues.awaiting_exchange.push(ALL, FlowIndex(3));
    guest.poll(0);
    assert_eq!(guest.broken_invariants(), 2);
    assert!(guest.is_attached());
}
