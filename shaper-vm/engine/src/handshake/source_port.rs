//! When a client changes its source port.
//!
//! NATs and load balancers keep a mapping for each port. One can stick, or lead to a replica that has gone, and then only
//! another port gets through. But another port may also lead to another replica, so the port of a tunnel that could still be
//! alive is kept, to go back to.

use pacer_abi::{MILLIS, Nanos, SECONDS};
use pacer_plan::Instant;

/// The least time on one port outside a search, so that dials which race do not break each other's attempts.
const PORT_LIFE: Nanos = 2 * SECONDS;
/// The ports that a search tries. Its second half gives each twice as long.
const SEARCH_PORTS: u8 = 8;
/// The least time that the first gets.
const MIN_WAIT: Nanos = 200 * MILLIS;

/// What a client's platform should do with its UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortChange {
    /// Use a new one, and keep this one open in place of any that was kept before. It need not be read.
    Leave,
    /// Use a new one, and close this one.
    Replace,
    /// Use the one that was kept, and close this one.
    Return,
}

#[derive(Default)]
pub(super) struct SourcePort {
    /// The tunnels that are known to work on it. While there is one, it stays.
    working: u32,
    /// Whether it has left the port on which a tunnel last worked.
    is_away: bool,
    /// From when on an attempt may take a new port. `None` until the first port has been used.
    expiry: Option<Instant>,
    /// The latest estimate of a round trip.
    pub(super) rtt: Nanos,
    /// The ports that are left to try in quick succession, since the last tunnel stopped working.
    search: u8,
    /// When the search gives up the present port, once a hello has left from it.
    search_deadline: Option<Instant>,
    wanted: Option<PortChange>,
}

impl SourcePort {
    pub(super) fn is_away(&self) -> bool {
        self.is_away
    }

    pub(super) fn take_change(&mut self) -> Option<PortChange> {
        self.wanted.take()
    }

    /// A tunnel has come up, or has been heard again.
    pub(super) fn on_working(&mut self) {
        self.working += 1;
        (self.is_away, self.search, self.search_deadline) = (false, 0, None);
    }

    /// A tunnel has ended or fallen silent. If it was the last, a search begins, unless the guest has hung up.
    pub(super) fn on_not_working(&mut self, is_wanted: bool) {
        self.working -= 1;
        self.search = if self.working == 0 && is_wanted { SEARCH_PORTS } else { 0 };
    }

    /// A tunnel has ended, so the next attempt takes a new port, and a search begins again.
    pub(super) fn on_tunnel_down(&mut self, now: Instant) {
        self.expiry = Some(now);
        (self.search, self.search_deadline) = (if self.working == 0 { SEARCH_PORTS } else { 0 }, None);
    }

    /// A hello leaves. Returns when to give it up for one from another port, if there is a search.
    pub(super) fn on_hello(&mut self, now: Instant) -> Option<Instant> {
        let wait = MIN_WAIT.max(3 * self.rtt) << u8::from(self.search <= SEARCH_PORTS / 2);
        if self.search > 0 && wait < PORT_LIFE && self.search_deadline.is_none() {
            self.search_deadline = Some(now + wait);
            self.expiry = self.search_deadline;
        }
        self.search_deadline
    }

    /// A server has answered, so this port works.
    pub(super) fn on_answer(&mut self, now: Instant) {
        (self.search, self.search_deadline, self.expiry) = (0, None, Some(now + PORT_LIFE));
    }

    /// Moves on to the search's next port if it is time, and returns whether it has.
    pub(super) fn search_on(&mut self, now: Instant) -> bool {
        let is_due = self.search_deadline.is_some_and(|deadline| deadline <= now);
        if is_due {
            self.search -= 1;
            self.change(now);
        }
        is_due
    }

    /// Takes a new port, unless a tunnel works on this one or it is too new.
    pub(super) fn change(&mut self, now: Instant) {
        if self.working == 0 && self.expiry.is_none_or(|expiry| expiry <= now) {
            if self.expiry.replace(now + PORT_LIFE).is_some() {
                let was_away = core::mem::replace(&mut self.is_away, true);
                self.wanted = Some(if was_away { PortChange::Replace } else { PortChange::Leave });
            }
            self.search_deadline = None;
        }
    }

    /// Goes back to the port on which a tunnel last worked.
    pub(super) fn go_back(&mut self) {
        if core::mem::take(&mut self.is_away) {
            self.wanted = Some(PortChange::Return);
        }
    }
}
