//! Interval mitigation, after Deterland (Wu and Ford): data crosses between a guest and its tunnels only at the
//! boundaries of a fixed interval.
//!
//! At each boundary the port takes a snapshot of what the guest has queued, and shows it what has arrived. Until
//! the next, it sends only what is in the snapshot. So a client learns in which interval its answer was ready,
//! and not when.
//!
//! A guest in a [mitigation domain](pacer_abi::domain) must have had a whole interval of its own time since the last crossing. If it has
//! not, it is *late*, and nothing crosses until the next boundary.

use alloc::vec;
use alloc::vec::Vec;

use pacer_abi::{Entry, Geometry, Leak, Ledger, MEMO_BYTES, Nanos, Offer};
use pacer_plan::Instant;

#[derive(Debug)]
pub(super) struct Interval {
    pub(super) period: Nanos,
    /// The next boundary, once the first epoch has fixed where they lie.
    next: Option<Instant>,
    /// Whether data crosses in the epoch being prepared, which is then the first since a boundary.
    pub(super) is_crossing: bool,
    /// The number of the boundary at which it last did.
    pub(super) crossed: u64,
    /// Whether the guest was in a domain at the last boundary.
    pub(super) is_gated: bool,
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
        let (next, is_crossing, crossed, is_gated, ledger) = Default::default();
        Self { period, next, is_crossing, crossed, is_gated, offers, memos, ledger }
    }

    pub(super) fn next_due(&self) -> Instant {
        self.next.unwrap_or_default()
    }

    /// Moves to the epoch at `now`. Each boundary is charged the one bit that it can show of a deterministic
    /// guest: whether that had kept up. `answered` gives the last crossing that its gate has answered, if it has one.
    pub(super) fn advance(&mut self, now: Instant, answered: impl FnOnce() -> Option<u64>) {
        let next = *self.next.get_or_insert(now);
        self.is_crossing = false;
        if now < next {
            return;
        }
        let count = now.since(next) / self.period + 1;
        self.next = Some(next + count * self.period);
        self.ledger.add(Leak::Interval, Entry { count, bits: count });

        let answered = answered();
        self.is_gated = answered.is_some();
        // Before the first crossing, an answer is one that an earlier shaper was given.
        self.is_crossing = self.crossed == 0 || answered.is_none_or(|answered| answered == self.crossed);
        if self.is_crossing {
            self.crossed = self.ledger.entry(Leak::Interval).count;
        }
    }
}
