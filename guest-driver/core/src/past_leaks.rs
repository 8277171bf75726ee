//! What earlier shapers had in their ledgers. A restart clears the region's ledger, and undoes no leak.

use pacer_abi::{GuestEnd, Ledger};

use crate::Region;

#[derive(Default)]
pub(crate) struct PastLeaks {
    earlier: Ledger,
    /// The region's ledger when it was last read, and its shaper's generation and heartbeat then.
    last: Ledger,
    generation: u64,
    heartbeat: u64,
}

impl PastLeaks {
    /// Reads the region's ledger, if that can have changed.
    pub(crate) fn observe(&mut self, end: &GuestEnd<impl Region>) {
        let (generation, heartbeat) = (end.generation(), end.heartbeat());
        if generation == 0 || (generation, heartbeat) == (self.generation, self.heartbeat) {
            return;
        }
        let ledger = end.ledger();
        if end.generation() == generation {
            if generation != self.generation {
                self.earlier.merge(&self.last);
            }
            (self.last, self.generation, self.heartbeat) = (ledger, generation, heartbeat);
        }
    }

    /// Adds them to the ledger that the region has now.
    pub(crate) fn add_to(&self, ledger: &mut Ledger, end: &GuestEnd<impl Region>) {
        ledger.merge(&self.earlier);
        if end.generation() != self.generation {
            ledger.merge(&self.last);
        }
    }
}
