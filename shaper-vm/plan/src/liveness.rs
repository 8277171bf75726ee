//! Whether a tunnel's peer is still there.
//!
//! Silence can be an outage, which the tunnel should outlast, or a server that has restarted or gone, which should be found at once.
//! A client tells them apart with a hello, which the engine sends. A server that answers that, and then does not answer
//! the tunnel, has lost the tunnel.

use pacer_vocabulary::{Ending, MILLIS, Nanos, SECONDS};

use crate::Instant;

/// Heartbeats without any packet for which a tunnel is always kept.
const MIN_PERIODS: u64 = 6;
/// Those for which it is kept through an outage, up to `MAX_OUTAGE`.
const OUTAGE_PERIODS: u64 = 90;
const MAX_OUTAGE: Nanos = 90 * SECONDS;
/// The least time without a packet that counts as silence.
const MIN_SILENCE: Nanos = 2 * SECONDS;
/// The least time from a probe timeout to suspicion, and between two challenges. A busy host can pause for less.
const MIN_PATIENCE: Nanos = 200 * MILLIS;
/// Challenges that a tunnel's server may leave unanswered once a probe has been answered.
const CHALLENGES: u8 = 5;
/// The least time between those, if another replica answered: the tunnel's server has then missed a probe as well.
const HURRIED_PATIENCE: Nanos = 80 * MILLIS;
/// Probe timeouts in a row, with a note before each, that end a tunnel.
const STALLED_TIMEOUTS: u8 = 8;
/// From so many of those on, each makes the peer suspect at once. Its heartbeats could otherwise come just after every
/// one, and a client that is not heard would never try another port.
const SUSPECT_TIMEOUTS: u8 = 3;

/// What is known of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// It was heard lately.
    Alive,
    /// Two attempts to get a cell to it have drawn no packet, or several have drawn only heartbeats. Or it is a server, and its
    /// heartbeat is overdue.
    Suspect,
    /// It has missed three heartbeats.
    Silent,
}

#[derive(Debug)]
pub(crate) struct Liveness {
    /// As the planner last reported it.
    pub(crate) health: Health,
    heartbeat: Nanos,
    last_received: Instant,
    /// When the peer becomes suspect, if a probe timeout has expired since it was last heard.
    suspect_at: Option<Instant>,
    is_client: bool,
    is_hurried: bool,
    stalled_timeouts: u8,
    /// When the next challenge is due and how many are left, once the server has answered a hello.
    challenges: Option<(Instant, u8)>,
}

impl Liveness {
    pub(crate) fn new(heartbeat: Nanos, is_client: bool, now: Instant) -> Self {
        Self {
            health: Health::Alive,
            heartbeat,
            last_received: now,
            suspect_at: None,
            is_client,
            is_hurried: false,
            stalled_timeouts: 0,
            challenges: None,
        }
    }

    #[inline]
    pub(crate) fn on_packet(&mut self, stamp: Instant) {
        (self.last_received, self.suspect_at, self.challenges) = (self.last_received.max(stamp), None, None);
    }

    /// `count` is that of the probe timeouts in a row, this one included.
    pub(crate) fn on_probe_timeout(&mut self, count: u32, pto: Nanos, now: Instant) {
        if self.suspect_at.is_none() {
            self.stalled_timeouts = if count == 1 { 1 } else { self.stalled_timeouts.saturating_add(1) };
            let patience = if self.stalled_timeouts < SUSPECT_TIMEOUTS { pto.max(MIN_PATIENCE) } else { 0 };
            self.suspect_at = Some(now + patience);
        }
    }

    /// A server has answered a probe, so the path works, and the tunnel's server can answer if it still has the tunnel.
    pub(crate) fn on_probe_answer(&mut self, is_stranger: bool, now: Instant) {
        self.is_hurried = is_stranger;
        self.challenges.get_or_insert((now, CHALLENGES));
    }

    /// When a note should next challenge the server.
    pub(crate) fn challenge_due(&self) -> Option<Instant> {
        self.challenges.filter(|&(_, left)| left > 0).map(|(due, _)| due)
    }

    /// Returns whether the note that leaves at `now` should challenge the server.
    pub(crate) fn take_challenge(&mut self, pto: Nanos, now: Instant) -> bool {
        let is_due = self.challenge_due().is_some_and(|due| due <= now);
        if is_due {
            let patience = pto.max(if self.is_hurried { HURRIED_PATIENCE } else { MIN_PATIENCE });
            self.challenges = self.challenges.map(|(_, left)| (now + patience, left - 1));
        }
        is_due
    }

    pub(crate) fn health_at(&self, now: Instant) -> Health {
        if now >= self.silent_at() {
            Health::Silent
        } else if self.suspect_from().is_some_and(|time| time <= now) {
            Health::Suspect
        } else {
            Health::Alive
        }
    }

    /// The next time at which its health changes, or it runs out of challenges. Each heartbeat checks the other endings.
    pub(crate) fn deadline(&self) -> Instant {
        let suspect = self.suspect_from().filter(|_| self.health < Health::Suspect);
        let silent = (self.health < Health::Silent).then(|| self.silent_at());
        suspect.into_iter().chain(silent).chain(self.gives_up_at()).min().unwrap_or(Instant::NEVER)
    }

    /// Why the tunnel cannot go on, if it cannot. `may_wait` says whether it may outlast an outage.
    pub(crate) fn failure(&self, may_wait: impl FnOnce() -> bool, now: Instant) -> Option<Ending> {
        let silence = now.since(self.last_received);
        let is_gone = silence >= MIN_PERIODS * self.heartbeat
            && (silence >= MAX_OUTAGE.min(OUTAGE_PERIODS * self.heartbeat) || !may_wait());
        if is_gone {
            return Some(Ending::Silence);
        }
        (self.stalled_timeouts >= STALLED_TIMEOUTS).then_some(Ending::Stalled)
    }

    /// Whether every challenge has gone unanswered.
    pub(crate) fn is_disowned(&self, now: Instant) -> bool {
        self.gives_up_at().is_some_and(|time| time <= now)
    }

    /// A client that only receives, or is idle, has no probe timeout to go by.
    fn suspect_from(&self) -> Option<Instant> {
        let overdue = self.is_client.then(|| self.last_received + self.heartbeat + MIN_PATIENCE);
        self.suspect_at.into_iter().chain(overdue).min()
    }

    fn silent_at(&self) -> Instant {
        self.last_received + (7 * self.heartbeat / 2).max(MIN_SILENCE)
    }

    fn gives_up_at(&self) -> Option<Instant> {
        self.challenges.filter(|&(_, left)| left == 0).map(|(time, _)| time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heartbeats_in_step_with_the_timeouts_do_not_hide_a_peer_that_hears_nothing() {
        let (mut liveness, mut suspicions) = (Liveness::new(SECONDS, true, Instant(0)), 0);
        for count in 1..STALLED_TIMEOUTS {
            let timeout = Instant(2 * SECONDS * u64::from(count));
            liveness.on_packet(timeout.saturating_sub(950 * MILLIS));
            liveness.on_probe_timeout(count.into(), 30 * MILLIS, timeout);
            suspicions += u32::from(liveness.health_at(timeout + 49 * MILLIS) == Health::Suspect);
            liveness.on_packet(timeout + 50 * MILLIS);
        }
        // A client takes a new port with its third probe.
        assert_eq!(suspicions, 5);
    }
}
