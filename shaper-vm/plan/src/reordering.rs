//! How long to wait for a cell that a later one has overtaken (RFC 8985, section 6.2).
//!
//! TCP learns that it waited too little from a duplicate, and widens its window by steps. Here each cell has its own number,
//! so its acknowledgement says how late it was, and the window goes there at once.

use alloc::collections::VecDeque;

use pacer_vocabulary::Nanos;

use crate::rtt::{ACK_SLACK, GRANULARITY, RttEstimator};
use crate::{Ack, Instant};

/// The losses that are remembered, in case their cells arrive.
pub(crate) const MAX_LOSSES: usize = 64;
const SPARE_LOSSES: usize = 32;
/// Round trips with losses, none of them spurious, after which the window is measured afresh.
const PERSISTENCE: u8 = 16;

#[derive(Debug, Default)]
pub(crate) struct Reordering {
    /// The most by which an overtaken cell has been late, with a margin. `None` while the path keeps order.
    extent: Option<Nanos>,
    persistence: u8,
    /// The numbers of recent lost cells, and when each left.
    losses: VecDeque<(u64, Instant)>,
    /// The last *episode*: the first cell that was lost in a round trip, up to the next that had not left by then.
    episode: core::ops::Range<u64>,
    /// Its losses that have not proved spurious.
    genuine: u32,
}

impl Reordering {
    /// Whether a cell can be taken for lost by the number that have overtaken it.
    pub(crate) fn path_keeps_order(&self) -> bool {
        self.extent.is_none()
    }

    /// From a cell's departure to the time at which it is lost, if it has been overtaken.
    pub(crate) fn loss_delay(&self, rtt: &RttEstimator) -> Nanos {
        let window = match self.extent {
            None => rtt.expected() / 8,
            Some(extent) => extent.max(rtt.min() / 4).min(rtt.smoothed().max(ACK_SLACK)),
        };
        (rtt.expected() + window).max(GRANULARITY)
    }

    /// Records that an overtaken cell was acknowledged, `age` after it left.
    pub(crate) fn on_overtaken(&mut self, age: Nanos, rtt: &RttEstimator) {
        let lateness = age.saturating_sub(rtt.smoothed());
        self.extent = self.extent.max(Some(lateness + lateness / 4));
    }

    /// Records that a cell which left at `sent` is taken for lost.
    pub(crate) fn on_loss(&mut self, number: u64, sent: Instant, next_number: u64) {
        if number >= self.episode.end {
            (self.episode, self.genuine) = (number..next_number, 0);
            self.persistence = (self.persistence + 1) % PERSISTENCE;
            if self.persistence == 0 {
                self.extent = self.extent.map(|_| 0);
            }
        }
        self.genuine += 1;
        if self.losses.len() == MAX_LOSSES {
            self.losses.pop_front();
        }
        self.losses.push_back((number, sent));
    }

    /// Looks for lost cells in an acknowledgement. Returns whether the whole of the last episode has now proved spurious.
    pub(crate) fn on_ack(&mut self, ack: &Ack, rtt: &RttEstimator, now: Instant) -> bool {
        if self.losses.is_empty() {
            return false;
        }
        let (mut losses, before) = (core::mem::take(&mut self.losses), self.genuine);
        losses.retain(|&(number, sent)| {
            let has_arrived = ack.ranges().any(|range| range.contains(&number));
            if has_arrived {
                self.on_overtaken(now.since(sent), rtt);
                self.genuine -= u32::from(self.episode.contains(&number));
                self.persistence = 0;
            }
            !has_arrived && now < sent + 3 * rtt.pto()
        });
        // An idle tunnel keeps room for a few, and not for its worst burst.
        if !losses.is_empty() || losses.capacity() <= SPARE_LOSSES {
            self.losses = losses;
        }
        before > 0 && self.genuine == 0
    }
}
