//! Replaying an exchange on a schedule, cutting cells as the guest core does.

use std::ops::Range;

use pacer_abi::{Exchange, MILLIS, Nanos, Phases};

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
        Some(self.run(sample, client, Timetable::flat(delay, spacing))?.slots)
    }

    /// Like [`slots`](Self::slots), for a schedule that may have phases.
    pub(crate) fn run(&self, sample: &Sample, client: &Exchange, slots: Timetable) -> Option<Run> {
        let anchor = self.anchor(sample, client);
        let indicator = sample.indicator.map(|time| (time + self.lead).saturating_sub(anchor));
        if sample.censored || indicator > client.indicator_at {
            return None;
        }
        let first = client.indicator_at.unwrap_or(slots.delay);
        let hold = first - GUEST_DELAY.min(first / 2);
        let mut lane = Lane { slots, model: *self, used: 0, hold, departures: 0 };
        let (mut waiting, mut since) = (0, 0);
        for &(time, bytes) in &sample.writes {
            let time = time.saturating_sub(anchor);
            // The guest may poll between any two writes, even two with the same time.
            if waiting > 0 && lane.hold <= time {
                lane.cut_partial(since, waiting);
                waiting = 0;
            }
            let all = waiting + bytes;
            (waiting, since) = (all % self.capacity, time);
            lane.cut(time, all - waiting);
        }
        if waiting > 0 {
            lane.cut_partial(since, waiting);
        }
        let mean_departure =
            (lane.departures / u128::from(sample.response().max(1))).try_into().unwrap_or(Nanos::MAX);
        Some(Run { slots: lane.used.max(self.cells(sample.response())), mean_departure })
    }

    /// The least delay at which the response's first `cells` are all written in time for their slots.
    pub(crate) fn start(&self, sample: &Sample, client: &Exchange, spacing: Nanos, cells: u64) -> Nanos {
        let (mut written, mut start) = (0, 0);
        for &(time, bytes) in &sample.writes {
            let slot = written / self.capacity;
            if slot >= cells {
                break;
            }
            start = (time + self.lead).saturating_sub(slot.saturating_mul(spacing)).max(start);
            written += bytes;
        }
        start.saturating_sub(self.anchor(sample, client))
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

/// When a response's slots leave, from its anchor.
#[derive(Clone, Copy)]
pub(crate) struct Timetable {
    pub(crate) delay: Nanos,
    pub(crate) phases: Phases,
    pub(crate) spacing: Nanos,
}

impl Timetable {
    pub(crate) fn flat(delay: Nanos, spacing: Nanos) -> Self {
        Self { delay, phases: Phases::NONE, spacing }
    }

    pub(crate) fn time_of(&self, slot: u64) -> Nanos {
        self.phases.time_of(slot, self.spacing).saturating_add(self.delay)
    }

    /// The mean time of some slots. Within a phase, that is halfway between the first and the last.
    fn mean_time_of(&self, slots: Range<u64>) -> u128 {
        let (mut first, mut phase_end, mut sum) = (slots.start, 0u64, 0);
        for cells in self.phases.iter().map(|phase| phase.cells.into()).chain([u64::MAX]) {
            phase_end = phase_end.saturating_add(cells);
            let end = phase_end.min(slots.end);
            if first < end {
                sum +=
                    u128::from(end - first) * u128::from(self.time_of(first).midpoint(self.time_of(end - 1)));
                first = end;
            }
        }
        sum / u128::from(slots.end - slots.start)
    }
}

/// What became of a response on a schedule.
pub(crate) struct Run {
    pub(crate) slots: u64,
    /// When its bytes left, on average.
    pub(crate) mean_departure: Nanos,
}

struct Lane {
    slots: Timetable,
    model: Model,
    /// The slots up to the last one that has a cell.
    used: u64,
    /// No partial cell is cut before this: shortly before the first slot, then when the last one has left.
    hold: Nanos,
    /// The sum over all bytes of when they leave.
    departures: u128,
}

impl Lane {
    fn cut(&mut self, time: Nanos, bytes: u64) {
        if bytes > 0 {
            let late = time.saturating_add(self.model.lead).saturating_sub(self.slots.delay);
            let (missed, cells) =
                (self.slots.phases.slots_within(0, late, self.slots.spacing), self.model.cells(bytes));
            self.used = self.used.max(missed) + cells;
            self.departures += u128::from(bytes) * self.slots.mean_time_of(self.used - cells..self.used);
        }
    }

    fn cut_partial(&mut self, written: Nanos, bytes: u64) {
        self.cut(self.hold.max(written), bytes);
        self.hold = self.slots.time_of(self.used - 1);
    }
}
