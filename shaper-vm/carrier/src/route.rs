//! A client's choice of carrier for one server. It goes by the times and sizes of datagrams, which are public.
//!
//! ```text
//!            no answer              an answer by TCP
//!     UDP ───────────────▶  both  ────────────────────▶  TCP
//!      ▲  ◀───────────────        ◀────────────────────   │
//!      │  an answer by UDP         no answer, or closed   │
//!      └──────────────────────────────────────────────────┘
//!                       an answer to a trial
//! ```
//!
//! A *trial* is one note that goes by UDP instead. If it arrives, the server challenges the new address, and that is the
//! answer. If it does not, the next note makes up for it.

use pacer_abi::{MILLIS, Nanos, SECONDS};
use pacer_engine::NOTE_SIZE;

/// How long UDP may leave a datagram unanswered. The third hello goes both ways.
const UDP_PATIENCE: Nanos = 750 * MILLIS;
/// The same for a connection, which may be repairing a loss.
const TCP_PATIENCE: Nanos = 4 * SECONDS;
/// The least time between two connections.
const RECONNECT_PERIOD: Nanos = SECONDS;
/// How long a connection outlasts the return to UDP, for what the server sends before it has followed.
const LINGER: Nanos = 3 * SECONDS;

/// The time between trials doubles, from the first of these to the second.
const FIRST_TRIAL_PERIOD: Nanos = 2 * SECONDS;
const LONGEST_TRIAL_PERIOD: Nanos = 128 * SECONDS;
/// How long a trial's answer may take.
const TRIAL_TIMEOUT: Nanos = 2 * SECONDS;
/// UDP that has worked for this long starts the doubling over. Some firewalls pass the start of each flow, and no more.
const SETTLED: Nanos = 60 * SECONDS;

/// How one datagram travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Udp,
    Both,
    Tcp,
}

/// What to do about the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Make one, in place of any other.
    Connect,
    Close,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Udp { since: Nanos },
    Both,
    Tcp { next_trial: Nanos, trial_ends: Nanos },
}

#[derive(Debug)]
pub(crate) struct Route {
    state: State,
    /// When the oldest datagram left that calls for an answer and has had none. All do, except notes.
    waiting_since: Option<Nanos>,
    last_connect: Option<Nanos>,
    trial_period: Nanos,
}

impl Route {
    pub(crate) fn new(now: Nanos) -> Self {
        let state = State::Udp { since: now };
        Self { state, waiting_since: None, last_connect: None, trial_period: FIRST_TRIAL_PERIOD }
    }

    /// A datagram of so many bytes leaves at `now`.
    pub(crate) fn on_send(&mut self, size: usize, now: Nanos) -> Way {
        let is_note = size <= NOTE_SIZE;
        let waited = self.waiting_since.map_or(0, |since| now.saturating_sub(since));
        if !is_note {
            self.waiting_since.get_or_insert(now);
        }
        match self.state {
            State::Udp { .. } if waited < UDP_PATIENCE => return Way::Udp,
            State::Udp { since } if now >= since + SETTLED => self.trial_period = FIRST_TRIAL_PERIOD,
            State::Tcp { next_trial, .. } if waited < TCP_PATIENCE => {
                if !is_note || now < next_trial {
                    return Way::Tcp;
                }
                self.trial_period = (2 * self.trial_period).min(LONGEST_TRIAL_PERIOD);
                self.state =
                    State::Tcp { next_trial: now + self.trial_period, trial_ends: now + TRIAL_TIMEOUT };
                return Way::Udp;
            }
            State::Udp { .. } | State::Both | State::Tcp { .. } => {}
        }
        self.state = State::Both;
        Way::Both
    }

    /// Asked after each [`on_send`](Self::on_send), so that a server which is no longer dialled gets no connection.
    pub(crate) fn action(&mut self, has_connection: bool, now: Nanos) -> Option<Action> {
        let wait = if has_connection { TCP_PATIENCE } else { RECONNECT_PERIOD };
        match self.state {
            State::Udp { since } if has_connection && now >= since + LINGER => Some(Action::Close),
            State::Both if self.last_connect.is_none_or(|last| now >= last + wait) => {
                self.last_connect = Some(now);
                Some(Action::Connect)
            }
            _ => None,
        }
    }

    /// A datagram has come by UDP. Returns whether that is the carrier now.
    pub(crate) fn on_udp(&mut self, now: Nanos) -> bool {
        match self.state {
            // The server has yet to follow, or only its own direction passes.
            State::Tcp { trial_ends, .. } if now >= trial_ends => return false,
            State::Tcp { .. } | State::Both => self.state = State::Udp { since: now },
            State::Udp { .. } => {}
        }
        self.waiting_since = None;
        true
    }

    /// A datagram has come by TCP. Returns whether that is the carrier now.
    pub(crate) fn on_tcp(&mut self, now: Nanos) -> bool {
        match self.state {
            State::Udp { .. } => return false,
            State::Both => self.state = State::Tcp { next_trial: now + self.trial_period, trial_ends: 0 },
            State::Tcp { .. } => {}
        }
        self.waiting_since = None;
        true
    }

    /// The connection has ended.
    pub(crate) fn on_closed(&mut self) {
        if let State::Tcp { .. } = self.state {
            self.state = State::Both;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CELL: usize = 1232;

    /// Fell back at 800 ms.
    fn on_tcp() -> Route {
        let mut route = Route::new(0);
        let ways = [0, 400, 800].map(|millis| route.on_send(CELL, millis * MILLIS));
        assert_eq!(ways, [Way::Udp, Way::Udp, Way::Both]);
        assert_eq!(route.action(false, 800 * MILLIS), Some(Action::Connect));
        assert!(route.on_tcp(800 * MILLIS));
        route
    }

    #[test]
    fn neither_unanswered_notes_nor_answered_cells_cause_a_connection() {
        let mut route = Route::new(0);
        for now in (0..100).map(|step| step * 10 * SECONDS) {
            assert_eq!(route.on_send(CELL, now), Way::Udp);
            assert!(route.on_udp(now + 700 * MILLIS));
            assert_eq!([1, 5, 9].map(|later| route.on_send(NOTE_SIZE, now + later * SECONDS)), [Way::Udp; 3]);
            assert_eq!(route.action(false, now + 9 * SECONDS), None);
        }
    }

    #[test]
    fn trials_take_single_notes_at_times_that_double() {
        let mut route = on_tcp();
        let is_trial = |&second: &u64| {
            assert_eq!(route.on_send(CELL, second * SECONDS), Way::Tcp);
            route.on_tcp(second * SECONDS);
            route.on_send(NOTE_SIZE, second * SECONDS) == Way::Udp
        };
        assert_eq!((1..400).filter(is_trial).collect::<Vec<_>>(), [3, 7, 15, 31, 63, 127, 255, 383]);
    }

    #[test]
    fn only_the_answer_to_a_trial_leads_back_to_udp() {
        let mut route = on_tcp();
        assert!(!route.on_udp(SECONDS));
        assert_eq!(route.on_send(NOTE_SIZE, 3 * SECONDS), Way::Udp);
        assert!(route.on_udp(4 * SECONDS) && !route.on_tcp(4 * SECONDS));
        assert_eq!([6, 7].map(|second| route.action(true, second * SECONDS)), [None, Some(Action::Close)]);
    }

    #[test]
    fn udp_that_fails_again_at_once_is_not_tried_sooner() {
        for (fails_at, next_trial) in [(4, 9), (100, 103)] {
            let mut route = on_tcp();
            route.on_send(NOTE_SIZE, 3 * SECONDS);
            route.on_udp(3 * SECONDS);
            route.on_send(CELL, fails_at * SECONDS);
            assert_eq!(route.on_send(CELL, (fails_at + 1) * SECONDS), Way::Both);
            route.on_tcp((fails_at + 1) * SECONDS);
            let trial =
                (fails_at + 1..).find(|second| route.on_send(NOTE_SIZE, second * SECONDS) == Way::Udp);
            assert_eq!(trial, Some(next_trial));
        }
    }

    #[test]
    fn a_connection_that_stalls_or_ends_is_replaced_at_a_bounded_rate() {
        let connects = |mut route: Route, has_connection| {
            let is_connect = |&millis: &u64| {
                route.on_send(CELL, millis * MILLIS);
                route.action(has_connection, millis * MILLIS) == Some(Action::Connect)
            };
            (10_000..19_000).step_by(100).filter(is_connect).collect::<Vec<_>>()
        };
        assert_eq!(connects(on_tcp(), true), [14_000, 18_000]);
        let mut route = on_tcp();
        route.on_closed();
        assert_eq!(connects(route, false), (10_000..19_000).step_by(1000).collect::<Vec<_>>());
    }
}
