//! Sizing a leased steady class: replaying loads at slower rates, and choosing the cheapest that is quick enough.

use std::collections::VecDeque;

use pacer_abi::{Class, MICROS, MILLIS, Name, Nanos, Schedule, Steady};
use serde::Serialize;

use crate::profile::divide;
use crate::{Goal, Load, Model};

/// The bytes of framing that a transfer may add to a cell.
const FRAMING: u64 = 16;
/// The spacings that are tried in each direction. Each is a fifth longer than the last.
const SPACINGS: usize = 48;

impl Model {
    /// How long a load that was recorded under one class takes under another that is no faster: from the start
    /// of its lease until its last byte has left.
    ///
    /// The log does not say what caused what. So a request is taken to wait for all that had been sent before
    /// it, and a write for all that had arrived, which errs on the long side.
    pub fn load_time(&self, load: &Load, recorded: &Steady, class: &Steady) -> Nanos {
        let (mut sent_before, mut sent, mut arrived) = (0u64, 0u64, 0u64);
        // How much later than in the log the client acts, and the server.
        let (mut client, mut server) = (0, 0);
        // For each write that the client has yet to act on: when it had left in the log, and when it does now.
        let mut unseen = VecDeque::new();
        for transfer in &load.0 {
            let (time, bytes) = (transfer.time, transfer.bytes + FRAMING);
            let pass = |queue: Nanos, ready: Nanos, spacing: Nanos| {
                queue.max(ready).saturating_add(bytes.saturating_mul(spacing) / self.capacity)
            };
            let later = |shift: Nanos, wait: Nanos| time.saturating_add(shift).saturating_add(wait);
            if transfer.is_down {
                let wait = class.spacing.saturating_sub(recorded.spacing);
                sent_before = pass(sent_before, time, recorded.spacing);
                sent = pass(sent, later(server, wait), class.spacing);
                unseen.push_back((sent_before, sent));
            } else {
                while let Some((was, is)) = unseen.pop_front_if(|(was, _)| *was <= time + recorded.spacing) {
                    client = is.saturating_sub(was).max(client);
                }
                let wait = class.up_spacing.saturating_sub(recorded.up_spacing);
                arrived = pass(arrived, 0, class.up_spacing).max(later(client, wait));
                server = arrived - time;
            }
        }
        // The first slot up may be too soon for the first bytes, and the last bytes down wait for theirs.
        sent.max(arrived).saturating_add(recorded.up_spacing + class.spacing + self.lead)
    }
}

/// One steady class that had loads.
#[derive(Debug, Serialize)]
pub struct LeaseProfile {
    /// Its name.
    pub name: String,
    /// Its loads.
    pub loads: usize,
    /// Its bursts that were one-sided, or that dropped records may have cut.
    pub left_out: usize,
    /// The mean bytes of a load, in both directions.
    pub mean_bytes: u64,
    /// The schedule that it had.
    pub recorded: Lease,
    /// The schedule fitted to all of its loads.
    pub fitted: Lease,
    /// One fitted to two thirds of them and replayed on the rest, if there are enough to divide.
    pub trial: Option<Lease>,
    /// Each load's time under the fitted schedule, and its bytes down.
    #[serde(skip)]
    pub(crate) points: Vec<(Nanos, u64)>,
}

/// A steady schedule's figures, on some loads.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lease {
    /// Between the server's slots.
    pub spacing_ns: Nanos,
    /// Between the client's slots.
    pub up_spacing_ns: Nanos,
    /// The lease, if it has one.
    pub lease_ns: Option<Nanos>,
    /// Data that passes this shortly before its end renews a lease.
    pub linger_ns: Nanos,
    /// The slots of one lease, in both directions.
    pub cells: Option<u64>,
    /// The mean time of a load.
    pub load_ns: Nanos,
    /// The loads that it was judged on.
    pub loads: usize,
    /// Those that need more than one lease.
    pub renewals: usize,
}

/// Fits a steady class to loads, of which there is at least one.
pub(crate) struct Fitter<'a> {
    pub(crate) recorded: Steady,
    pub(crate) goal: &'a Goal,
}

impl Fitter<'_> {
    /// The fitted class and its figures, unless the loads are too long for any lease.
    pub(crate) fn profile(
        &self,
        name: Name,
        loads: &[Load],
        left_out: usize,
    ) -> Option<(Class, LeaseProfile)> {
        let all: Vec<_> = loads.iter().collect();
        let (held_out, training) = divide(&all);
        let fitted = self.fit(&all)?;
        let trial = (!held_out.is_empty() && !training.is_empty()).then(|| self.fit(&training)).flatten();
        let bytes: u64 = loads.iter().map(|load| load.bytes(true) + load.bytes(false)).sum();
        let sizes = loads.iter().map(|load| load.bytes(true));
        let profile = LeaseProfile {
            name: name.to_string(),
            loads: loads.len(),
            left_out,
            mean_bytes: bytes / loads.len() as u64,
            recorded: self.judge(&self.recorded, &all),
            fitted: self.judge(&fitted, &all),
            trial: trial.map(|class| self.judge(&class, &held_out)),
            points: self.times(&fitted, &all).into_iter().zip(sizes).collect(),
        };
        Some((Class { name, schedule: Schedule::Steady(fitted) }, profile))
    }

    /// The class with the fewest cells in a lease, of those that keep to the slowdown. The fastest is always a candidate.
    fn fit(&self, loads: &[&Load]) -> Option<Steady> {
        let spacings = |recorded: Nanos| {
            let longer = |spacing: &Nanos| Some((spacing + spacing / 5).next_multiple_of(MICROS));
            std::iter::successors(Some(recorded.max(self.goal.least_spacing)), longer).take(SPACINGS)
        };
        let limit = mean(&self.times(&self.recorded, loads)) as f64 * self.goal.slowdown;
        let answer = loads.iter().map(|load| load.longest_answer()).max()?;
        let mut candidates = Vec::new();
        for spacing in spacings(self.recorded.spacing) {
            let before = candidates.len();
            for up_spacing in spacings(self.recorded.up_spacing) {
                let class = Steady::new(spacing, up_spacing);
                let times = self.times(&class, loads);
                if mean(&times) as f64 > limit && !candidates.is_empty() {
                    break;
                }
                candidates.push(self.leased(class, times, answer));
            }
            if candidates.len() == before {
                break;
            }
        }
        candidates.retain(|&class| {
            Class { name: Name::DEFAULT, schedule: Schedule::Steady(class) }.validate().is_ok()
        });
        candidates.into_iter().min_by_key(cells)
    }

    /// Gives `class` the shortest lease that keeps to the rate.
    ///
    /// A lease that lapses while the server works on a request holds the answer back for a whole lease. So it
    /// lingers for the server's longest `answer`, but for at most a tenth of the longest load.
    fn leased(&self, class: Steady, mut times: Vec<Nanos>, answer: Nanos) -> Steady {
        let allowed = self.goal.allowance(times.len()).unwrap_or(0);
        let longest = *times.select_nth_unstable_by(allowed, |a, b| b.cmp(a)).1;
        let headroom = if allowed == 0 { longest / 10 } else { 0 };
        let linger = (answer + self.goal.model.lead).min(longest / 10) / MILLIS * MILLIS;
        let lease = longest.saturating_add(headroom + linger).div_ceil(MILLIS).saturating_mul(MILLIS);
        Steady { lease: Some(lease), linger, ..class }
    }

    fn judge(&self, class: &Steady, loads: &[&Load]) -> Lease {
        let times = self.times(class, loads);
        let renews =
            |time: &&Nanos| class.lease.is_some_and(|lease| **time > lease.saturating_sub(class.linger));
        Lease {
            spacing_ns: class.spacing,
            up_spacing_ns: class.up_spacing,
            lease_ns: class.lease,
            linger_ns: class.linger,
            cells: cells(class),
            load_ns: mean(&times),
            loads: loads.len(),
            renewals: times.iter().filter(renews).count(),
        }
    }

    fn times(&self, class: &Steady, loads: &[&Load]) -> Vec<Nanos> {
        loads.iter().map(|load| self.goal.model.load_time(load, &self.recorded, class)).collect()
    }
}

fn cells(class: &Steady) -> Option<u64> {
    class.lease.map(|lease| lease.div_ceil(class.spacing) + lease.div_ceil(class.up_spacing))
}

fn mean(times: &[Nanos]) -> Nanos {
    times.iter().fold(0, |sum: Nanos, &time| sum.saturating_add(time)) / times.len() as u64
}
