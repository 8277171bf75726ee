//! Interval mitigation, after Deterland (Wu and Ford): data crosses between a guest and its tunnels only at the
//! boundaries of a fixed interval.
//!
//! At each boundary the port takes a snapshot of what the guest has queued, and shows it what has arrived. Until
//! the next, it sends only what is in the snapshot. So a client learns in which interval its answer was ready,
//! and not when.

use alloc::vec;
use alloc::vec::Vec;

use pacer_abi::{Entry, Geometry, Leak, Ledger, MEMO_BYTES, Nanos, Offer};
use pacer_plan::Instant;

#[derive(Debug)]
pub(super) struct Interval {
    period: Nanos,
    /// The next boundary, once the first epoch has fixed where they lie.
    next: Option<Instant>,
    /// Whether the epoch being prepared is the first since a boundary.
    pub(super) is_boundary: bool,
    /// By lane, as of the last boundary.
    pub(super) offers: Vec<Offer>,
    /// By tunnel, likewise: the edition and the text.
    pub(super) memos: Vec<Option<(u32, [u8; MEMO_BYTES])>>,
    /// What the boundaries have been charged.
    pub(super) ledger: Ledger,
}

impl Interval {
    pub(super) fn new(period: Nanos, geometry: &Geometry) -> Self {
        let (offers, memos) =
            (vec![Offer::default(); geometry.lanes as usize], vec![None; geometry.tunnels as usize]);
        Self { period, next: None, is_boundary: false, offers, memos, ledger: Ledger::default() }
    }

    pub(super) fn next_due(&self) -> Instant {
        self.next.unwrap_or_default()
    }

    /// Moves to the epoch at `now`. Each boundary is charged the one bit that it can show of a deterministic
    /// guest: whether that had kept up.
    pub(super) fn advance(&mut self, now: Instant) {
        let next = *self.next.get_or_insert(now);
        self.is_boundary = next <= now;
        if self.is_boundary {
            let count = now.since(next) / self.period + 1;
            self.next = Some(next + count * self.period);
            self.ledger.add(Leak::Interval, Entry { count, bits: count });
        }
    }
}
