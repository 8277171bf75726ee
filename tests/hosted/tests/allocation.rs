//! The epoch threads allocate nothing per packet.

#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};

use common::{Pair, US, start, steady};
use pacer_hosted::Settings;
use rustix::thread::gettid;

static WATCHED: [AtomicI32; 2] = [const { AtomicI32::new(0) }; 2];
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// Counts the allocations, and so the reallocations, of the watched threads.
struct Counting;

// SAFETY: every call is passed unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let thread = gettid().as_raw_pid();
        if WATCHED.iter().any(|watched| watched.load(SeqCst) == thread) {
            ALLOCATIONS.fetch_add(1, SeqCst);
        }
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

#[test]
fn allocations_do_not_follow_packets_or_batches() {
    let (server, client) = (start(Settings::server()), start(Settings::client()));
    WATCHED[0].store(server.status().thread, SeqCst);
    WATCHED[1].store(client.status().thread, SeqCst);
    let mut pair = Pair::new(&server, "0.0.0.0:0", &client, "0.0.0.0:0", steady(50 * US, 50 * US));
    pair.dial(([127, 0, 0, 1], pair.server.attachment.address.port()).into());
    pair.converse(1 << 20, 1 << 20);
    assert!(ALLOCATIONS.swap(0, SeqCst) > 0, "adding a tenant allocates, so the counter must have seen it");

    // The engine's queues double when more is in flight than ever before, which scheduling decides.
    // That can happen only a few times, against 28,000 cells in over 200 batches.
    pair.converse(16 << 20, 16 << 20);
    let allocations = ALLOCATIONS.load(SeqCst);
    assert!(allocations < 50, "{allocations} allocations");
}
