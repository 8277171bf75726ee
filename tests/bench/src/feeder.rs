//! A guest on another core that keeps every lane supplied with freshly written cells, or is told to do otherwise.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use pacer_abi::{Event, GuestEnd, Handle, Incoming, Received};
use pacer_engine::{MAX_CELL_SIZE, payload_size};

use crate::machine::Core;
use crate::node::Region;

/// Each lane takes turns with this many cell buffers, and keeps all but one queued.
const BUFFERS: u32 = 4;

const LINE: usize = 64;

/// Twice a large last-level cache.
static HEAP: LazyLock<Vec<AtomicU64>> = LazyLock::new(|| (0..(64 << 20) / 8).map(AtomicU64::new).collect());

/// What the guest does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It keeps its lanes full. It starts so.
    Feed,
    /// It watches its lanes and queues nothing.
    Poll,
    /// It leaves its core idle.
    Sleep,
    /// It writes all over more memory than the caches hold, and to the lines that it shares with the shaper.
    Thrash,
}

#[derive(Default)]
struct Shared {
    activity: AtomicU8,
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
            Core::Guest.pin_thread()?;
            drop(moved);
            feed(guest, &theirs)
        });
        // The new thread starts on this core, and must get to run before it can move to its own.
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

    /// As [`Self::taken`], when the guest last looked.
    pub(crate) fn seen_taken(&self) -> u64 {
        self.shared.taken.load(Relaxed)
    }

    pub(crate) fn set(&self, activity: Activity) {
        LazyLock::force(&HEAP);
        self.shared.activity.store(activity as u8, Relaxed);
        self.thread.thread().unpark();
    }

    pub(crate) fn stop(self) -> Result<()> {
        self.shared.stop.store(true, Relaxed);
        self.thread.thread().unpark();
        self.thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    }
}

fn feed(guest: GuestEnd<Region>, shared: &Shared) -> Result<()> {
    let (mut lanes, mut line) = (Lanes::new(guest), 0);
    while !shared.stop.load(Relaxed) {
        let activity = shared.activity.load(Relaxed);
        if activity == Activity::Sleep as u8 {
            thread::park();
        } else if activity == Activity::Thrash as u8 {
            line = thrash(line);
            lanes.disturb();
        } else {
            let ahead = if activity == Activity::Feed as u8 { BUFFERS - 1 } else { 0 };
            shared.taken.store(lanes.top_up(ahead)?, Relaxed);
            shared.sweeps.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}

/// A guest's lanes, with the count of cells queued in each.
pub(crate) struct Lanes {
    guest: GuestEnd<Region>,
    queued: Vec<(Handle, u32)>,
    payload: Vec<u8>,
}

impl Lanes {
    pub(crate) fn new(guest: GuestEnd<Region>) -> Self {
        Self { guest, queued: Vec::new(), payload: vec![0; payload_size(MAX_CELL_SIZE)] }
    }

    /// Writes cells until each lane has so many waiting, and returns how many the shaper has taken.
    pub(crate) fn top_up(&mut self, ahead: u32) -> Result<u64> {
        let Self { guest, queued, payload } = self;
        while let Some(incoming) = guest.receive_any(&mut []).map_err(|trouble| anyhow!("{trouble}"))? {
            if let Received::Incoming(Incoming::Event(Event::Opened { lane, .. })) = incoming {
                queued.push((lane, 0));
            }
        }
        guest.release();
        let mut all_taken = 0;
        for (lane, queued) in queued {
            let taken = guest.progress(*lane).map_or(0, |progress| progress.taken);
            (*queued..taken + ahead).for_each(|position| queue(guest, *lane, position, payload));
            *queued = (*queued).max(taken + ahead);
            all_taken += u64::from(taken);
        }
        Ok(all_taken)
    }

    /// Queues each last cell again. That changes nothing, but takes the lane's lines from the shaper's cache.
    fn disturb(&mut self) {
        for &(lane, queued) in &self.queued {
            if let Some(last) = queued.checked_sub(1) {
                queue(&mut self.guest, lane, last, &mut self.payload);
            }
        }
    }
}

fn queue(guest: &mut GuestEnd<Region>, lane: Handle, position: u32, payload: &mut [u8]) {
    payload[..4].copy_from_slice(&position.to_le_bytes());
    guest.queue(lane, position, lane.index * BUFFERS + position % BUFFERS, payload);
}

/// Dirties some lines after `line`, a page and a line apart, and returns the last.
pub(crate) fn thrash(mut line: usize) -> usize {
    let (heap, words) = (&HEAP[..], LINE / 8);
    for _ in 0..1024 {
        line = (line + 65) % (heap.len() / words);
        heap[line * words].store(0, Relaxed);
    }
    line
}
