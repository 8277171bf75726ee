//! The estimate of the round-trip time (RFC 9002, section 5).

use pacer_vocabulary::{MILLIS, Nanos};

/// Section 6.1.2.
pub(crate) const GRANULARITY: Nanos = MILLIS;
/// Added to the peer's delay, as QUIC's default `max_ack_delay` is, for a peer that its host has descheduled or that sends
/// fewer notes on a long path.
pub(crate) const ACK_SLACK: Nanos = 25 * MILLIS;

#[derive(Debug)]
pub(crate) struct RttEstimator {
    latest: Nanos,
    smoothed: Nanos,
    rttvar: Nanos,
    /// `None` until the first sample of a path.
    min: Option<Nanos>,
    /// The peer's delay, unless it holds an acknowledgement for more cells.
    peer_ack_delay: Nanos,
    max_ack_delay: Nanos,
}

impl RttEstimator {
    pub(crate) fn new(initial: Nanos, peer_ack_delay: Nanos) -> Self {
        let max_ack_delay = peer_ack_delay + ACK_SLACK;
        Self {
            latest: initial,
            smoothed: initial,
            rttvar: initial / 2,
            min: None,
            peer_ack_delay,
            max_ack_delay,
        }
    }

    /// Allows for a peer that [holds](crate::ack_frequency) an acknowledgement for up to this long.
    pub(crate) fn with_hold(self, hold: Nanos) -> Self {
        Self { max_ack_delay: self.peer_ack_delay.max(hold) + ACK_SLACK, ..self }
    }

    /// Whether the peer waits for more cells before it acknowledges one.
    pub(crate) fn peer_holds_acks(&self) -> bool {
        self.max_ack_delay > self.peer_ack_delay + ACK_SLACK
    }

    pub(crate) fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    pub(crate) fn min(&self) -> Nanos {
        self.min.unwrap_or(self.smoothed)
    }

    /// The longest that the peer says it delays the acknowledgement of a whole window.
    pub(crate) fn peer_ack_delay(&self) -> Nanos {
        self.peer_ack_delay
    }

    /// Takes a sample (section 5.3).
    pub(crate) fn update(&mut self, rtt: Nanos, ack_delay: Nanos) {
        let Some(min) = self.min.map(|min| min.min(rtt)) else {
            // The RFC takes a first sample whole. But if a note was lost, this acknowledgement came with the next
            // heartbeat, and the wait for that would set the whole estimate.
            let rtt = rtt.saturating_sub(ack_delay.saturating_sub(self.max_ack_delay));
            (self.latest, self.smoothed, self.rttvar, self.min) = (rtt, rtt, rtt / 2, Some(rtt));
            return;
        };
        let ack_delay = ack_delay.min(self.max_ack_delay);
        let adjusted = if rtt >= min + ack_delay { rtt - ack_delay } else { rtt };
        self.rttvar = (3 * self.rttvar + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
        (self.latest, self.min) = (rtt, Some(min));
    }

    /// Lets the next sample replace the estimate.
    pub(crate) fn on_path_change(&mut self) {
        self.min = None;
    }

    /// The round trip that loss detection expects (section 6.1.2).
    pub(crate) fn expected(&self) -> Nanos {
        self.smoothed.max(self.latest)
    }

    /// The probe timeout, before any backoff (section 6.2.1). Like a tail loss probe's (RFC 8985, section 7.2), it is no
    /// more than two round trips and the peer's delay.
    pub(crate) fn pto(&self) -> Nanos {
        self.smoothed + (4 * self.rttvar).min(self.smoothed).max(GRANULARITY) + self.max_ack_delay
    }
}
