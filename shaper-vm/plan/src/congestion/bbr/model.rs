//! What BBR knows of a path: its rate, its round trip, and how its acknowledgements bunch.

use pacer_vocabulary::{MILLIS, Nanos, SECONDS};

use crate::Instant;
use crate::congestion::{Acknowledged, MAXIMUM_WINDOW};

/// How long a least round trip is believed.
const MIN_RTT_LIFE: Nanos = 10 * SECONDS;
/// How long the least of the recent round trips may stand before it is measured again.
const PROBE_RTT_INTERVAL: Nanos = 5 * SECONDS;
/// Round trips in each half of the filter of acknowledgement aggregation.
const EXTRA_ACKED_ROUNDS: u32 = 5;

/// Cells in a thousand seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rate(u64);

impl Rate {
    pub(super) const UNLIMITED: Self = Self(u64::MAX);
    const UNIT: Nanos = 1000 * SECONDS;

    pub(super) fn new(cells: u32, time: Nanos) -> Self {
        Self(u64::from(cells).saturating_mul(Self::UNIT) / time.max(1))
    }

    pub(super) fn percent(self, gain: u64) -> Self {
        Self(self.0.saturating_mul(gain) / 100)
    }

    /// The cells in so much time, up to the largest window.
    pub(super) fn cells_in(self, time: Nanos) -> u32 {
        u32::try_from(self.0.saturating_mul(time) / Self::UNIT)
            .map_or(MAXIMUM_WINDOW, |n| n.min(MAXIMUM_WINDOW))
    }

    /// The time between two cells, up to a second.
    pub(super) fn interval(self) -> Nanos {
        (Self::UNIT / self.0.max(1)).min(SECONDS)
    }
}

/// What happened in one round trip.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Round {
    /// The best sample.
    pub(super) rate: Rate,
    pub(super) is_app_limited: bool,
    delivered: u32,
    pub(super) lost: u32,
    least_rtt: Option<Nanos>,
    /// How much longer than the path's least round trip even its quickest was. Jitter alone leaves this near 0.
    pub(super) queue: Nanos,
}

impl Round {
    /// Whether it lost more than one cell in `n`, and too many for that to be chance.
    pub(super) fn lost_more_than_one_in(&self, n: u32) -> bool {
        self.lost >= 4 && self.lost.saturating_mul(n) > self.lost.saturating_add(self.delivered)
    }
}

#[derive(Debug, Default)]
pub(super) struct Model {
    /// The best samples of the last cycle of probing, and of this one.
    max_bw: [Rate; 2],
    /// The least round trip and when it was seen: of the last `MIN_RTT_LIFE`, and of the last `PROBE_RTT_INTERVAL`.
    min_rtt: Option<[(Nanos, Instant); 2]>,
    pub(super) round: Round,
    /// The cells delivered since the round began.
    since_round_start: u32,
    rounds: u32,
    /// The most cells that were acknowledged ahead of the rate, in the last rounds and in those before.
    extra_acked: [u32; 2],
    /// Since when acknowledgements have been ahead of the rate, and for how many cells.
    aggregate: (Instant, u32),
}

impl Model {
    pub(super) fn max_bw(&self) -> Rate {
        self.max_bw[0].max(self.max_bw[1])
    }

    /// Forgets the samples of the cycle before the last.
    pub(super) fn advance_max_bw(&mut self) {
        if self.max_bw[1] > Rate::default() {
            self.max_bw = [self.max_bw[1], Rate::default()];
        }
    }

    /// Lowers the rate to a percentage of itself.
    pub(super) fn scale_max_bw(&mut self, percent: u64) {
        let cap = self.max_bw().percent(percent);
        self.max_bw = self.max_bw.map(|bw| bw.min(cap));
    }

    pub(super) fn min_rtt(&self) -> Option<Nanos> {
        self.min_rtt.map(|[(rtt, _), _]| rtt)
    }

    pub(super) fn extra_acked(&self) -> u32 {
        self.extra_acked[0].max(self.extra_acked[1])
    }

    /// Whether a round's cells all waited in a queue.
    pub(super) fn has_queue(&self, round: &Round) -> bool {
        self.min_rtt().is_some_and(|min_rtt| round.queue > 2 * MILLIS + min_rtt / 16)
    }

    /// Takes a round trip, and returns whether it is time to measure the least one again.
    pub(super) fn update_min_rtt(&mut self, rtt: Nanos, now: Instant) -> bool {
        let [least, recent] = self.min_rtt.get_or_insert([(rtt, now); 2]);
        let has_expired = now > recent.1 + PROBE_RTT_INTERVAL;
        if rtt < recent.0 || has_expired {
            *recent = (rtt, now);
        }
        if recent.0 < least.0 || now > least.1 + MIN_RTT_LIFE {
            *least = *recent;
        }
        has_expired
    }

    /// Begins a round with the next cell to leave.
    pub(super) fn start_round(&mut self) {
        self.since_round_start = 0;
    }

    /// Takes an acknowledgement's samples, and returns the round that it ends, if it ends one.
    pub(super) fn update(&mut self, ack: &Acknowledged, window: u32, now: Instant) -> Option<Round> {
        let sample = ack.sample;
        if self.min_rtt().is_some_and(|min_rtt| sample.interval >= min_rtt) {
            let rate = Rate::new(sample.delivered, sample.interval);
            self.round.rate = self.round.rate.max(rate);
            if !sample.is_app_limited || rate >= self.max_bw() {
                self.max_bw[1] = self.max_bw[1].max(rate);
            }
        }
        self.update_aggregation(ack.cells, window, now);
        self.round.delivered = self.round.delivered.saturating_add(ack.cells);
        self.round.least_rtt = self.round.least_rtt.into_iter().chain(ack.rtt).min();
        self.since_round_start = self.since_round_start.saturating_add(ack.cells);
        // The round goes on while the newest cell is one that left before it began.
        if sample.delivered > self.since_round_start {
            return None;
        }
        self.start_round();
        self.rounds = self.rounds.wrapping_add(1);
        if self.rounds.is_multiple_of(EXTRA_ACKED_ROUNDS) {
            self.extra_acked = [self.extra_acked[1], 0];
        }
        let round = core::mem::take(&mut self.round);
        let queue = round.least_rtt.zip(self.min_rtt()).map_or(0, |(least, min)| least.saturating_sub(min));
        Some(Round { queue, is_app_limited: sample.is_app_limited, ..round })
    }

    fn update_aggregation(&mut self, cells: u32, window: u32, now: Instant) {
        let mut expected = self.max_bw().cells_in(now.since(self.aggregate.0));
        if self.aggregate.1 <= expected || self.aggregate.1 >= MAXIMUM_WINDOW {
            (self.aggregate, expected) = ((now, 0), 0);
        }
        self.aggregate.1 += cells;
        self.extra_acked[1] = self.extra_acked[1].max((self.aggregate.1 - expected).min(window));
    }
}
