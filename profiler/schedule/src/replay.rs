//! Replaying an exchange on a schedule, cutting cells as the guest core does.

use pacer_abi::{Exchange, MILLIS, Nanos};

use crate::Sample;

/// The shaper's default `guest_delay`: how long before the first slot a guest stops waiting to fill a cell.
const GUEST_DELAY: Nanos = 5 * MILLIS;

/// What a replay assumes of the guest.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The bytes of a flow in one cell.
    pub capacity: u64,
    /// How long before its slot a cell must be cut: the guest's polling, the shaper's epoch and some slack.
    pub lead: Nanos,
}

impl Model {
    /// Whether `class` carries the response, to a client whose own class is `client`.
    pub fn carries(&self, sample: &Sample, client: &Exchange, class: &Exchange) -> bool {
        self.slots(sample, client, class.delay, class.spacing)
            .is_some_and(|slots| slots <= class.cells.into())
    }

    /// The slots that the response needs, with those that it misses or leaves part empty. `None` if no number
    /// is known to do, because it is censored or its indicator comes too late.
    pub fn slots(&self, sample: &Sample, client: &Exchange, delay: Nanos, spacing: Nanos) -> Option<u64> {
        let anchor = self.anchor(sample, client);
        let indicator = sample.indicator.map(|time| (time + self.lead).saturating_sub(anchor));
        if sample.censored || indicator > client.indicator_at {
            return None;
        }
        let first = client.indicator_at.unwrap_or(delay);
        let mut lane =
            Lane { delay, spacing, lead: self.lead, used: 0, hold: first - GUEST_DELAY.min(first / 2) };
        let (mut waiting, mut since) = (0, 0);
        for &(time, bytes) in &sample.writes {
            let time = time.saturating_sub(anchor);
            // The guest may poll between any two writes, even two with the same time.
            if waiting > 0 && lane.hold <= time {
                lane.cut_partial(since);
                waiting = 0;
            }
            lane.cut(time, (waiting + bytes) / self.capacity);
            (waiting, since) = ((waiting + bytes) % self.capacity, time);
        }
        if waiting > 0 {
            lane.cut_partial(since);
        }
        Some(lane.used.max(self.cells(sample.response())))
    }

    /// The anchor on a sample's clock: it waits for the request slots that the request does not need.
    pub(crate) fn anchor(&self, sample: &Sample, client: &Exchange) -> Nanos {
        u64::from(client.request_cells).saturating_sub(self.cells(sample.request)) * client.request_spacing
    }

    /// The full cells for this many bytes, and at least one.
    pub(crate) fn cells(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.capacity).max(1)
    }
}

struct Lane {
    delay: Nanos,
    spacing: Nanos,
    lead: Nanos,
    /// The slots up to the last one that has a cell.
    used: u64,
    /// No partial cell is cut before this: shortly before the first slot, then when the last one has left.
    hold: Nanos,
}

impl Lane {
    fn cut(&mut self, time: Nanos, cells: u64) {
        if cells > 0 {
            let missed = time.saturating_add(self.lead).saturating_sub(self.delay).div_ceil(self.spacing);
            self.used = self.used.max(missed) + cells;
        }
    }

    fn cut_partial(&mut self, written: Nanos) {
        self.cut(self.hold.max(written), 1);
        self.hold = (self.used - 1).saturating_mul(self.spacing).saturating_add(self.delay);
    }
}
