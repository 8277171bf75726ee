//! Fitting a steady class to the page loads in a log, and the figures of the result.

use std::collections::VecDeque;

use pacer_abi::{Name, Nanos, Phases, Steady};
use serde::Serialize;

use crate::lease_fit::mean_time;
use crate::profile::divide;
use crate::{Goal, LeaseGoal, Link, Load, Machine, Model, Replay, SteadyClass, Transfer};

/// The bytes of framing that a transfer may add to a cell.
const FRAMING: u64 = 16;

impl Model {
    /// How long a load that was recorded under one class takes under another that is no faster: from the start
    /// of its lease until its last byte has left.
    ///
    /// The log does not say what caused what. So a request is taken to wait for all that had been sent before
    /// it, and a write for all that had arrived, which errs on the long side.
    pub fn load_time(&self, load: &Load, recorded: &Steady, class: &Steady) -> Nanos {
        let [recorded, class] =
            [recorded, class].map(|&schedule| SteadyClass::plain(schedule, self.capacity));
        class.time(&Recorded::new(load, &recorded, self.lead), Machine::Usual)
    }
}

/// A load from a log, with what the class that it was recorded in did to it.
struct Recorded {
    steps: Vec<Step>,
    lead: Nanos,
}

struct Step {
    /// With its framing.
    transfer: Transfer,
    /// For how long before it the tunnel had nothing to send.
    pause: Nanos,
    /// How long it spent in the tunnel: after its time if it is a write, and before if it is an arrival.
    transit: Nanos,
    /// For an arrival, how many of the load's writes the client had seen.
    seen: usize,
}

impl Recorded {
    fn new(load: &Load, class: &SteadyClass, lead: Nanos) -> Self {
        let mut link = Link::new(class, Machine::Usual);
        let (mut last, mut seen, mut unseen) = (0, 0, VecDeque::new());
        let step = |&Transfer { time, bytes, is_down }: &Transfer| {
            let (bytes, pause) = (bytes + FRAMING, time.saturating_sub(link.down.busy_until().max(last)));
            let transit = if is_down {
                let left = link.down.send(time, bytes);
                unseen.push_back(link.down.busy_until());
                left.saturating_sub(time)
            } else {
                while unseen.pop_front_if(|sent| *sent <= time + link.down.spacing_at(time)).is_some() {
                    seen += 1;
                }
                link.up.spacing_at(time).saturating_mul(class.capacity + bytes) / class.capacity
            };
            last = time;
            Step { transfer: Transfer { time, bytes, is_down }, pause, transit, seen }
        };
        Self { steps: load.0.iter().map(step).collect(), lead }
    }
}

impl Replay for Recorded {
    fn replay(&self, link: &mut Link) -> Nanos {
        // How much later than in the log the client acts, and the server. The first slot up may be too soon for the first bytes.
        let (mut client, mut server) = (link.up.spacing_at(0) + self.lead, 0);
        // For each write so far, the most by which it or an earlier one was late.
        let (mut lateness, mut end) = (vec![0], 0);
        for &Step { transfer: Transfer { time, bytes, is_down }, pause, transit, seen } in &self.steps {
            let longer = link.pause(pause) - pause;
            if is_down {
                server = longer.saturating_add(server);
                let left = link.down.send(time.saturating_add(server), bytes);
                lateness.push(
                    left.saturating_sub(time.saturating_add(transit)).max(lateness[lateness.len() - 1]),
                );
                end = left.max(end);
            } else {
                client = client.max(lateness[seen]).saturating_add(longer);
                let unhindered = time.saturating_add(client);
                let arrived = link.up.send(unhindered.saturating_sub(transit), bytes).max(unhindered);
                server = server.max(arrived - time);
                end = arrived.max(end);
            }
        }
        end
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
    /// The bytes of a flow in one of its cells.
    pub(crate) cell_capacity: u64,
    /// Each load's time in the fitted class on a busy machine, and its bytes down.
    #[serde(skip)]
    pub(crate) points: Vec<(Nanos, u64)>,
}

/// A steady schedule's figures, on some loads.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lease {
    /// Between the server's slots, in its quickest phase.
    pub spacing_ns: Nanos,
    /// Between the client's slots, likewise.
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
    /// Those that need more than one lease on a busy machine.
    pub renewals: usize,
}

impl LeaseProfile {
    /// The fitted class and its figures, unless the loads are too long for any lease. There is at least one load.
    pub(crate) fn new(
        name: Name,
        recorded: &SteadyClass,
        (loads, left_out): (Vec<Load>, usize),
        goal: &Goal,
    ) -> Option<(SteadyClass, Self)> {
        let replays: Vec<_> =
            loads.iter().map(|load| Recorded::new(load, recorded, goal.model.lead)).collect();
        let all: Vec<_> = replays.iter().collect();
        let (held_out, training) = divide(&all);
        let fitted = fit(recorded, &all, goal)?;
        let trial = (!held_out.is_empty()).then(|| fit(recorded, &training, goal)).flatten();
        let bytes: u64 = loads.iter().map(|load| load.bytes(true) + load.bytes(false)).sum();
        let point =
            |(replay, load): (&Recorded, &Load)| (fitted.time(replay, Machine::Busy), load.bytes(true));
        let profile = Self {
            name: name.to_string(),
            loads: loads.len(),
            left_out,
            mean_bytes: bytes / loads.len() as u64,
            recorded: judge(recorded, &all),
            fitted: judge(&fitted, &all),
            trial: trial.map(|class| judge(&class, &held_out)),
            cell_capacity: recorded.capacity,
            points: replays.iter().zip(&loads).map(point).collect(),
        };
        Some((fitted, profile))
    }
}

fn fit(recorded: &SteadyClass, loads: &[&Recorded], goal: &Goal) -> Option<SteadyClass> {
    let Steady { spacing, up_spacing, .. } = recorded.quickest();
    let schedule = Steady::new(spacing.max(goal.least_spacing), up_spacing.max(goal.least_spacing));
    let mut fastest = SteadyClass { schedule, ..*recorded };
    (fastest.options.phases, fastest.options.up_phases) = (Phases::NONE, Phases::NONE);
    LeaseGoal { fastest, slowdown: goal.slowdown, renewals: goal.allowance(loads.len()).unwrap_or(0) }
        .fit(loads)
}

fn judge(class: &SteadyClass, loads: &[&Recorded]) -> Lease {
    let Steady { spacing, up_spacing, .. } = class.quickest();
    Lease {
        spacing_ns: spacing,
        up_spacing_ns: up_spacing,
        lease_ns: class.schedule.lease,
        linger_ns: class.schedule.linger,
        cells: class.cells(),
        load_ns: mean_time(class, loads),
        loads: loads.len(),
        renewals: loads.iter().filter(|load| class.leases(**load) > 1).count(),
    }
}
