//! BBR (draft-ietf-ccwg-bbr): it paces cells at the rate that the path has been seen to deliver, and keeps about one
//! round trip's worth in flight.
//!
//! It deviates from the draft in these ways:
//!
//! - The draft takes any loss for congestion, and more than 2% for too much. A radio link loses that at random, so here a
//!   loss counts only in a round that also shows a queue, or that loses more than a quarter.
//! - Its answer to loss is a bound on the rate, from which the window follows. There are no bounds on the cells in flight.
//!   Unless the loss is heavy, the bound stays at 70% or more, or Linux's BBR, which ignores loss, would take the link.
//! - Losses that soon end show that another flow has backed off. It then backs off too, or CUBIC would starve.
//! - A rate that stops growing ends a probe only if the path shows a queue or loss. Otherwise the limit is a schedule
//!   or a busy host. So on a path with room to spare it stays in Startup, and does not disturb the schedules.
//! - ProbeRTT is skipped while there is no queue to drain.
//! - A probe lasts one round, unless it finds room, and drains faster. A longer one would overflow a shallow queue before
//!   any news of it came.

mod model;

use pacer_vocabulary::{MILLIS, Nanos, SECONDS};

use self::model::{Model, Rate, Round};
use super::{Acknowledged, Controller, MAXIMUM_WINDOW, MINIMUM_WINDOW};
use crate::Instant;
use crate::rtt::RttEstimator;

/// The draft's MinPipeCwnd.
const MIN_PIPE_WINDOW: u32 = 4;
/// The percentage of its rate that is left when it backs off.
const BETA: u64 = 70;
/// A flow that reacts to loss ends it within so many rounds.
const REACTION_ROUNDS: u32 = 3;
/// Rounds without congestion that end an episode of it.
const CALM_ROUNDS: u32 = 2;
/// The percentage of the old rate that a probe of 125% must reach, to have found room.
const ROOM: u64 = 118;
/// The percentage of the path's rate that is left once others' headroom is taken off.
const WITH_HEADROOM: u64 = 85;
const PROBE_RTT_DURATION: Nanos = 200 * MILLIS;
/// The most round trips between two probes, which is how long Reno takes to fill a common path.
const MAX_PROBE_ROUNDS: u32 = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Startup,
    Drain,
    Down,
    Cruise,
    Refill,
    /// The first round of a probe.
    Up,
    /// The rest of a probe that has found room.
    Grow,
    /// `until` is set once few enough cells are in flight.
    ProbeRtt {
        until: Option<Instant>,
    },
}

impl State {
    /// The pacing gain and the window's, in percent.
    fn gains(self) -> (u64, u64) {
        match self {
            Self::Startup => (277, 200),
            Self::Drain => (50, 200),
            Self::Down => (75, 200),
            Self::Cruise | Self::Refill => (100, 200),
            Self::Up | Self::Grow => (125, 225),
            Self::ProbeRtt { .. } => (100, 50),
        }
    }
}

#[derive(Debug)]
pub(super) struct Bbr {
    model: Model,
    state: State,
    /// The rounds that have ended in this state.
    rounds: u32,
    cwnd: u32,
    /// The window before ProbeRTT.
    prior_cwnd: u32,
    pacing_interval: Nanos,
    /// The bound that loss has put on the rate, and what it was before the last round with a loss.
    bw_shortterm: Rate,
    undo_bw_shortterm: Rate,
    /// The rate after the last round in which a probe found a quarter more, and the saturated rounds since.
    full_bw: Rate,
    full_bw_count: u32,
    /// Whether Startup is over.
    full_bw_reached: bool,
    /// Whether the last round showed a queue.
    had_queue: bool,
    /// The rounds of this episode that had both a queue and losses, and the rounds since the last of them.
    congested_rounds: u32,
    calm_rounds: u32,
    /// Whether it has backed off since the last probe.
    has_backed_off: bool,
    next_probe: Instant,
}

impl Bbr {
    pub(super) fn new(initial_window: u32) -> Self {
        Self {
            model: Model::default(),
            state: State::Startup,
            rounds: 0,
            cwnd: initial_window,
            prior_cwnd: 0,
            // The first window may leave at once.
            pacing_interval: 0,
            bw_shortterm: Rate::UNLIMITED,
            undo_bw_shortterm: Rate::UNLIMITED,
            full_bw: Rate::default(),
            full_bw_count: 0,
            full_bw_reached: false,
            had_queue: false,
            congested_rounds: 0,
            calm_rounds: 0,
            has_backed_off: false,
            next_probe: Instant(0),
        }
    }

    fn bw(&self) -> Rate {
        self.model.max_bw().min(self.bw_shortterm)
    }

    fn enter(&mut self, state: State) {
        (self.state, self.rounds) = (state, 0);
        self.model.start_round();
    }

    /// Ends a probe, and picks the time of the next.
    fn enter_down(&mut self, now: Instant) {
        // The low digits of an arrival time are as good as random, and public.
        self.next_probe = now + 2 * SECONDS + now.0 % MILLIS * 1000;
        self.enter(State::Down);
    }

    /// Whether the queue has overflowed, or the rate has stopped growing because the path is full.
    fn is_full(&mut self, round: &Round, patience: u32, min_rtt: Nanos) -> bool {
        if self.had_queue && round.lost_more_than_one_in(10) {
            return true;
        }
        if round.is_app_limited {
            return false;
        }
        let is_saturated = self.had_queue || round.lost_more_than_one_in(10);
        if round.rate >= self.full_bw.percent(125) || !is_saturated {
            (self.full_bw, self.full_bw_count) = (round.rate, 0);
            return false;
        }
        self.full_bw_count += 1;
        self.full_bw_count >= patience || round.queue > min_rtt / 2 + 10 * MILLIS
    }

    fn adapt_to_loss(&mut self, round: &Round) {
        let [floor, with_headroom] =
            [BETA, WITH_HEADROOM].map(|percent| self.model.max_bw().percent(percent));
        if round.lost > 0 {
            self.undo_bw_shortterm = self.bw_shortterm;
        }
        if round.lost_more_than_one_in(4) {
            self.bw_shortterm = round.rate.max(self.bw().percent(BETA));
        } else if !self.had_queue && self.bw_shortterm < floor {
            // The path was slow for a while, and has recovered.
            self.bw_shortterm = Rate::UNLIMITED;
        } else if self.had_queue && round.lost > 0 {
            self.bw_shortterm = self.bw_shortterm.min(round.rate.clamp(floor, with_headroom));
        }
    }

    /// Lowers the model's rate after a short episode of congestion, at most once between two probes.
    fn back_off_with_others(&mut self, round: &Round) {
        if self.had_queue && round.lost > 0 {
            (self.congested_rounds, self.calm_rounds) = (self.congested_rounds.saturating_add(1), 0);
            return;
        }
        self.calm_rounds = self.calm_rounds.saturating_add(1);
        if self.calm_rounds == CALM_ROUNDS {
            let was_short = (1..=REACTION_ROUNDS).contains(&core::mem::take(&mut self.congested_rounds));
            if was_short && self.full_bw_reached && !core::mem::replace(&mut self.has_backed_off, true) {
                self.model.scale_max_bw(BETA);
            }
        }
    }

    fn on_round(&mut self, round: &Round, min_rtt: Nanos, now: Instant) {
        self.had_queue = self.model.has_queue(round);
        self.rounds = self.rounds.saturating_add(1);
        self.back_off_with_others(round);
        match self.state {
            State::Startup => {
                if self.is_full(round, 3, min_rtt) {
                    self.full_bw_reached = true;
                    self.enter(State::Drain);
                }
            }
            State::Refill => self.enter(State::Up),
            State::Up => {
                self.full_bw = self.model.max_bw();
                self.enter_down(now);
            }
            // A state's first round brings news of the cells that left before it.
            State::Grow if self.rounds == 1 => {}
            State::Grow => {
                if self.is_full(round, 1, min_rtt) {
                    self.enter_down(now);
                }
            }
            State::Down
                if self.rounds == 1 && !self.had_queue && round.rate >= self.full_bw.percent(ROOM) =>
            {
                (self.full_bw, self.full_bw_count) = (round.rate, 0);
                self.enter(State::Grow);
            }
            State::Down if self.rounds == 1 && !round.is_app_limited => self.model.advance_max_bw(),
            State::Drain | State::Down | State::Cruise | State::ProbeRtt { .. } => self.adapt_to_loss(round),
        }
    }

    /// The changes of state that need not wait for the end of a round. `bdp` is the cells that the path holds.
    fn advance(&mut self, in_flight: u32, bdp: u32, now: Instant) {
        let is_drained = in_flight <= bdp.max(MIN_PIPE_WINDOW);
        match self.state {
            State::Drain if is_drained || self.rounds > 3 => self.enter_down(now),
            State::Down if is_drained && self.rounds > 0 || self.rounds > 1 => self.enter(State::Cruise),
            State::Cruise if now >= self.next_probe || self.rounds >= bdp.clamp(6, MAX_PROBE_ROUNDS) => {
                (self.bw_shortterm, self.has_backed_off) = (Rate::UNLIMITED, false);
                self.enter(State::Refill);
            }
            State::ProbeRtt { until: None } if in_flight <= self.cwnd => {
                self.enter(State::ProbeRtt { until: Some(now + PROBE_RTT_DURATION) });
            }
            State::ProbeRtt { until: Some(until) } if now >= until && self.rounds > 0 => {
                (self.cwnd, self.bw_shortterm) = (self.cwnd.max(self.prior_cwnd), Rate::UNLIMITED);
                self.enter(if self.full_bw_reached { State::Cruise } else { State::Startup });
            }
            _ => {}
        }
    }

    /// Sets the window and the pace. `round_trip` includes the time for which the peer holds an acknowledgement.
    fn set_controls(&mut self, acked: u32, min_rtt: Nanos, round_trip: Nanos) {
        let (pacing_gain, cwnd_gain) = self.state.gains();
        let target = self.bw().percent(cwnd_gain).cells_in(round_trip);
        let max_in_flight = target + self.model.extra_acked() + MIN_PIPE_WINDOW;
        let mut rate = self.bw().percent(pacing_gain).percent(99);
        self.cwnd = match self.state {
            State::Startup => {
                let cwnd = if self.cwnd < max_in_flight { self.cwnd + acked } else { self.cwnd };
                // Short schedules give low samples. They must not slow the pace below what the window allows.
                rate = rate.max(Rate::new(cwnd, min_rtt).percent(pacing_gain * 100 / cwnd_gain));
                cwnd
            }
            State::ProbeRtt { .. } => self.cwnd.min(target),
            _ => max_in_flight.min(self.cwnd + acked),
        }
        .clamp(MIN_PIPE_WINDOW, MAXIMUM_WINDOW);
        self.pacing_interval = rate.interval();
    }
}

impl Controller for Bbr {
    fn window(&self) -> u32 {
        self.cwnd
    }

    fn pacing_interval(&self) -> Nanos {
        self.pacing_interval
    }

    fn on_ack(&mut self, ack: &Acknowledged, rtt: &RttEstimator, now: Instant) {
        let is_probing_rtt = matches!(self.state, State::ProbeRtt { .. });
        let has_expired = ack.rtt.is_some_and(|rtt| self.model.update_min_rtt(rtt, now));
        let mut ack = *ack;
        // A schedule that keeps half of a congested path busy is not the limit, though it pauses for its repairs.
        let half_bdp = self.model.max_bw().cells_in(rtt.min() / 2);
        ack.sample.is_app_limited &= !(self.congested_rounds > 0 && ack.prior_in_flight >= half_bdp);
        ack.sample.is_app_limited |= is_probing_rtt;
        let round = self.model.update(&ack, self.cwnd, now);
        let min_rtt = self.model.min_rtt().unwrap_or(rtt.smoothed());
        if let Some(round) = round {
            self.on_round(&round, min_rtt, now);
        }
        let round_trip = min_rtt + rtt.peer_ack_delay() + MILLIS;
        self.advance(ack.in_flight, self.model.max_bw().cells_in(round_trip), now);
        if has_expired && self.had_queue && !ack.sample.is_app_limited {
            self.prior_cwnd = self.cwnd;
            self.enter(State::ProbeRtt { until: None });
        }
        self.set_controls(ack.cells, min_rtt, round_trip);
    }

    fn on_loss(&mut self, _: u64, _: u64, _: Instant) {
        self.model.round.lost = self.model.round.lost.saturating_add(1);
    }

    fn on_spurious_losses(&mut self) {
        (self.model.round.lost, self.bw_shortterm) = (0, self.bw_shortterm.max(self.undo_bw_shortterm));
    }

    fn on_persistent_congestion(&mut self) {
        self.cwnd = MINIMUM_WINDOW;
    }
}
