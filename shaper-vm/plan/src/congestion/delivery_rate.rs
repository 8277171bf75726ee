//! Samples of the rate at which a path delivers cells (draft-ietf-ccwg-bbr, "Delivery Rate Samples").
//!
//! The draft's *application-limited* here means limited by the schedules. Whether cells carry anything plays no part.

use pacer_vocabulary::{MICROS, Nanos};

use crate::Instant;

/// The sampler's state when a cell left. Its times are in microseconds before then, to keep the cell's record small.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveryState {
    delivered: u32,
    since_delivered: u32,
    since_first_sent: u32,
}

/// So many cells were delivered in so much time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RateSample {
    pub(crate) delivered: u32,
    pub(crate) interval: Nanos,
    /// Whether the schedules left the path idle meanwhile, so that it may be faster than this.
    pub(crate) is_app_limited: bool,
}

#[derive(Debug, Default)]
pub(crate) struct RateSampler {
    /// It wraps.
    delivered: u32,
    delivered_time: Instant,
    first_sent_time: Instant,
    /// The first cell after the last idle time, until it is acknowledged.
    after_idle: Option<u64>,
    /// The cells below this number give application-limited samples.
    app_limited_end: u64,
}

impl RateSampler {
    /// Records a cell. `follows_idle` says that it could have left sooner, had a slot been due.
    #[inline]
    pub(crate) fn on_sent(
        &mut self,
        number: u64,
        in_flight: u32,
        follows_idle: bool,
        now: Instant,
    ) -> DeliveryState {
        if in_flight == 0 {
            (self.delivered_time, self.first_sent_time) = (now, now);
        }
        if follows_idle {
            self.after_idle = Some(number);
        }
        if self.after_idle.is_some() {
            self.app_limited_end = number + 1;
        }
        let age = |time| u32::try_from(now.since(time) / MICROS).unwrap_or(u32::MAX);
        DeliveryState {
            delivered: self.delivered,
            since_delivered: age(self.delivered_time),
            since_first_sent: age(self.first_sent_time),
        }
    }

    /// Records that `cells` more have arrived. The newest had this number, and left at `sent` with this state.
    pub(crate) fn on_ack(
        &mut self,
        cells: u32,
        (number, sent, state): (u64, Instant, DeliveryState),
        now: Instant,
    ) -> RateSample {
        self.delivered = self.delivered.wrapping_add(cells);
        (self.delivered_time, self.first_sent_time) = (now, self.first_sent_time.max(sent));
        self.after_idle.take_if(|first| *first <= number);
        let send_elapsed = Nanos::from(state.since_first_sent) * MICROS;
        let ack_elapsed = now.since(sent) + Nanos::from(state.since_delivered) * MICROS;
        RateSample {
            delivered: self.delivered.wrapping_sub(state.delivered),
            interval: send_elapsed.max(ack_elapsed),
            is_app_limited: number < self.app_limited_end,
        }
    }
}
