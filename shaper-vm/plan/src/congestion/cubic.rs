//! CUBIC (RFC 9438), with the slow start and the recovery period of NewReno (RFC 9002, section 7.3).
//!
//! It deviates from RFC 9438 in these ways:
//!
//! - Beta is Reno's 0.5, not 0.7, and the Reno-friendly region adds two thirds of a cell in a round trip. Evenly
//!   spaced cells find a queue full less often than TCP's bursts of larger segments do, so at Reno's whole cell a
//!   tunnel takes twice a TCP flow's share.
//! - The Reno-friendly rate applies whenever the window is on or above the curve, which saves keeping `W_est`.
//! - The target is the curve's present value, not that of a round trip later, and there is no fast convergence.
//!   The curve is only there so that a long, fast path is not lost to TCP's CUBIC.

use pacer_vocabulary::{MILLIS, Nanos};

use super::{Acknowledged, Controller, MAXIMUM_WINDOW, MINIMUM_WINDOW};
use crate::Instant;
use crate::rtt::RttEstimator;

/// 1 / C (RFC 9438, section 5.1), in cubic milliseconds for each cell.
const INVERSE_C: i64 = 2_500_000_000;
/// The curve has passed the largest window this many milliseconds after K, and its cube is far from overflow.
const MAX_PAST_K: i32 = 60_000;

#[derive(Debug)]
pub(super) struct Cubic {
    cwnd: u32,
    ssthresh: u32,
    /// The window before the last reduction.
    w_max: u32,
    /// K - t: the milliseconds until the curve is back at `w_max`, or since then if negative.
    until_k: i32,
    /// When `until_k` was last brought up to date.
    updated: Instant,
    /// Cells acknowledged since the last increase.
    acked: u32,
    /// Cells below this number left before the last reduction, so they neither widen nor reduce the window.
    recovery_end: u64,
    /// `cwnd` and `ssthresh` before that reduction.
    undo: (u32, u32),
}

impl Cubic {
    pub(super) fn new(initial_window: u32, next_number: u64) -> Self {
        Self {
            cwnd: initial_window,
            ssthresh: MAXIMUM_WINDOW,
            w_max: 0,
            until_k: 0,
            updated: Instant(0),
            acked: 0,
            recovery_end: next_number,
            undo: (0, 0),
        }
    }

    /// Moves along the curve (section 4.2), and returns `cwnd / (target - cwnd)`. A pause counts as one round trip
    /// at most, since the curve must not grow while the sender is idle.
    fn follow_curve(&mut self, rtt: Nanos, now: Instant) -> u32 {
        let passed = (now.0 / MILLIS).saturating_sub(self.updated.0 / MILLIS).min(rtt.div_ceil(MILLIS));
        self.until_k =
            self.until_k.saturating_sub_unsigned(passed.try_into().unwrap_or(u32::MAX)).max(-MAX_PAST_K);
        self.updated = self.updated.max(now);
        let target = i64::from(self.w_max) - i64::from(self.until_k).pow(3) / INVERSE_C;
        let cubic =
            u32::try_from(target - i64::from(self.cwnd)).ok().and_then(|gap| self.cwnd.checked_div(gap));
        // At 2, the window grows by half in a round trip, which is the RFC's limit.
        cubic.map_or(self.cwnd + self.cwnd / 2, |acks| acks.max(2))
    }
}

impl Controller for Cubic {
    fn window(&self) -> u32 {
        self.cwnd
    }

    fn on_ack(&mut self, ack: &Acknowledged, rtt: &RttEstimator, now: Instant) {
        // RFC 9002, section 7.8: a window that the schedule does not use does not grow.
        if 2 * ack.prior_in_flight < self.cwnd {
            return;
        }
        let acks_per_increase = self.follow_curve(rtt.smoothed(), now);
        for _ in 0..u64::from(ack.cells).min((ack.newest + 1).saturating_sub(self.recovery_end)) {
            self.acked += 1;
            if self.cwnd < self.ssthresh || self.acked >= acks_per_increase {
                (self.cwnd, self.acked) = ((self.cwnd + 1).min(MAXIMUM_WINDOW), 0);
            }
        }
    }

    fn on_loss(&mut self, number: u64, next_number: u64, now: Instant) {
        if number >= self.recovery_end {
            (self.recovery_end, self.undo) = (next_number, (self.cwnd, self.ssthresh));
            (self.w_max, self.updated) = (self.cwnd, now);
            self.until_k = cube_root(i64::from(self.cwnd / 2) * INVERSE_C);
            self.cwnd = (self.cwnd / 2).max(MINIMUM_WINDOW);
            (self.ssthresh, self.acked) = (self.cwnd, 0);
        }
    }

    /// RFC 9438, section 4.9.2.
    fn on_spurious_losses(&mut self) {
        (self.cwnd, self.ssthresh) = (self.cwnd.max(self.undo.0), self.ssthresh.max(self.undo.1));
        (self.until_k, self.recovery_end) = (0, 0);
    }

    fn on_persistent_congestion(&mut self) {
        self.cwnd = MINIMUM_WINDOW;
    }
}

/// Rounds down. The root must be below 2^16.
fn cube_root(cube: i64) -> i32 {
    (0..16).rev().fold(0, |root, bit| {
        let larger = root | 1 << bit;
        if i64::from(larger).pow(3) <= cube { larger } else { root }
    })
}

#[cfg(test)]
mod tests {
    use pacer_vocabulary::SECONDS;

    use super::*;

    fn after_loss(w_max: u32, cwnd: u32) -> Cubic {
        let mut cubic = Cubic::new(w_max, 0);
        cubic.on_loss(0, 1, Instant(0));
        Cubic { cwnd, ..cubic }
    }

    #[test]
    fn a_halved_window_regrows_at_the_faster_pace_and_not_while_idle() {
        let rtt = 100 * MILLIS;
        assert_eq!(after_loss(20, 16).follow_curve(rtt, Instant(rtt)), 24);
        let mut cubic = after_loss(800, 400);
        assert_eq!(cubic.until_k, 10_000);
        assert_eq!(cubic.follow_curve(rtt, Instant(3600 * SECONDS)), 400 / 12);
        assert_eq!(after_loss(MAXIMUM_WINDOW, MAXIMUM_WINDOW).follow_curve(Nanos::MAX, Instant::NEVER), 2);
    }
}
