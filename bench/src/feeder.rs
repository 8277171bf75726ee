//! A guest on another core that keeps every lane supplied with freshly written cells.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use pacer_abi::{Event, GuestEnd, Handle, Incoming};
use pacer_engine::payload_size;

use crate::machine::Core;
use crate::node::Region;
use crate::script::CELL_SIZE;

/// Each lane takes turns with this many cell buffers, and keeps all but one queued.
pub(crate) const BUFFERS: u32 = 4;

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    /// Cells that the shaper has taken.
    taken: AtomicU64,
    sweeps: AtomicU64,
}

pub(crate) struct Feeder {
    shared: Arc<Shared>,
    thread: JoinHandle<Result<()>>,
}

impl Feeder {
    pub(crate) fn start(guest: GuestEnd<Region>) -> Self {
        let shared = Arc::<Shared>::default();
        let theirs = Arc::clone(&shared);
        let (moved, arrival) = mpsc::channel::<()>();
        let thread = thread::spawn(move || {
            Core::Guest.enter()?;
            drop(moved);
            feed(guest, &theirs)
        });
        // It starts on this core, and needs a turn to leave it.
        let _ = arrival.recv();
        Self { shared, thread }
    }

    /// How many cells the shaper has taken. It waits until every lane is full again.
    pub(crate) fn taken(&self) -> u64 {
        let sweeps = self.shared.sweeps.load(Relaxed);
        while self.shared.sweeps.load(Relaxed) < sweeps + 2 && !self.thread.is_finished() {
            std::hint::spin_loop();
        }
        self.shared.taken.load(Relaxed)
    }

    pub(crate) fn stop(self) -> Result<()> {
        self.shared.stop.store(true, Relaxed);
        self.thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    }
}

fn feed(mut guest: GuestEnd<Region>, shared: &Shared) -> Result<()> {
    let mut payload = vec![0; payload_size(CELL_SIZE)];
    let mut lanes: Vec<(Handle, u32)> = Vec::new();
    while !shared.stop.load(Relaxed) {
        while let Some(incoming) = guest.receive(&mut []).map_err(|trouble| anyhow!("{trouble}"))? {
            if let Incoming::Event(Event::Opened { lane, .. }) = incoming {
                lanes.push((lane, 0));
            }
        }
        guest.release();
        let mut all_taken = 0;
        for (lane, queued) in &mut lanes {
            let taken = guest.progress(*lane).map_or(0, |progress| progress.taken);
            for position in *queued..taken + BUFFERS - 1 {
                payload[..4].copy_from_slice(&position.to_le_bytes());
                guest.queue(*lane, position, lane.index * BUFFERS + position % BUFFERS, &payload);
            }
            *queued = taken + BUFFERS - 1;
            all_taken += u64::from(taken);
        }
        shared.taken.store(all_taken, Relaxed);
        shared.sweeps.fetch_add(1, Relaxed);
    }
    Ok(())
}
