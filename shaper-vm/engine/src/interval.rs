//! Interval mitigation, after Deterland (Wu and Ford): data crosses between a guest and its tunnels only at the
//! boundaries of a fixed interval.
//!
//! At each boundary the port notes what the guest has on offer, and shows it what has arrived. Until the next, it
//! sends only what it noted. So a client learns in which interval its answer was ready, and not when.

use alloc::vec;
use alloc::vec::Vec;

use pacer_abi::{Entry, Geometry, Leak, Ledger, MEMO_BYTES, Nanos, Offer};

#[derive(Debug)]
pub(crate) struct Interval {
    period: Nanos,
    /// The next boundary, once the first epoch has fixed where they lie.
    next: Option<Nanos>,
    /// Whether the epoch being prepared is the first since a boundary.
    pub(crate) is_open: bool,
    /// By lane, as of the last boundary.
    pub(crate) offers: Vec<Offer>,
    /// By tunnel, likewise: the edition and the text.
    pub(crate) memos: Vec<Option<(u32, [u8; MEMO_BYTES])>>,
    /// What the boundaries have been charged.
    pub(crate) ledger: Ledger,
}

impl Interval {
    pub(crate) fn new(period: Nanos, geometry: &Geometry) -> Self {
        let (offers, memos) =
            (vec![Offer::default(); geometry.lanes as usize], vec![None; geometry.tunnels as usize]);
        Self { period, next: None, is_open: false, offers, memos, ledger: Ledger::default() }
    }

    pub(crate) fn next_due(&self) -> Nanos {
        self.next.unwrap_or(0)
    }

    /// Moves to the epoch at `now`. Each boundary is charged the one bit that it can show of a deterministic
    /// guest: whether that had kept up.
    pub(crate) fn advance(&mut self, now: Nanos) {
        let next = *self.next.get_or_insert(now);
        self.is_open = next <= now;
        if self.is_open {
            let count = (now - next) / self.period + 1;
            self.next = Some(next + count * self.period);
            self.ledger.add(Leak::Interval, Entry { count, bits: count });
        }
    }
}
