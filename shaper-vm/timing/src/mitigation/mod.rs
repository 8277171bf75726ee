//! Predictive mitigation (Zhang, Askarov and Myers, CCS 2011): an output leaves at a predicted time.
//!
//! While predictions hold, the time of an output says nothing of the work behind it. Each one that fails
//! raises the next, so few can fail, and all that an observer learns is which ones did.

mod bound;
mod steps;

pub use self::bound::Bits;
pub use self::steps::Steps;
use crate::Nanos;

/// Whose predictions a misprediction raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Penalty {
    /// Those of its own request type: the least delay.
    Local,
    /// Those of every type: the least leak.
    Global,
    /// A type is penalised locally for this many of its own, and globally once it has had more.
    Grace(u32),
}

/// Requests that share a prediction. Which type a request has must be public.
#[derive(Clone, Copy, Debug)]
pub struct RequestType {
    steps: Steps,
    misses: u32,
}

impl From<Steps> for RequestType {
    fn from(steps: Steps) -> Self {
        Self { steps, misses: 0 }
    }
}

/// One request that is being mitigated.
#[derive(Debug)]
pub struct Ticket {
    kind: usize,
    start: Nanos,
    /// The steps below this one have gone by.
    level: u32,
}

/// What to do with an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// Send it now.
    Release,
    /// Ask again at this time.
    Wait(Nanos),
}

/// The predictions for some request types, which the caller stores in an array or a vector.
#[derive(Clone, Debug)]
pub struct Mitigator<T> {
    types: T,
    penalty: Penalty,
    worst: Nanos,
    requests: u64,
    mispredictions: u64,
}

impl<T: AsRef<[RequestType]> + AsMut<[RequestType]>> Mitigator<T> {
    /// Predictions stop growing once they cover `worst`, the longest that a request is assumed to take.
    pub fn new(types: T, penalty: Penalty, worst: Nanos) -> Self {
        Self { types, penalty, worst, requests: 0, mispredictions: 0 }
    }

    /// Begins a request of the type with index `kind`, which arrived at `now`.
    ///
    /// # Panics
    ///
    /// If there is no such type.
    pub fn start(&mut self, kind: usize, now: Nanos) -> Ticket {
        self.requests += 1;
        Ticket { kind, start: now, level: self.level(kind) }
    }

    /// When to call [`end`](Self::end). Another request's misprediction can put it off.
    pub fn due(&self, ticket: &Ticket) -> Nanos {
        ticket.start.saturating_add(self.steps(ticket.kind).at(self.level(ticket.kind).max(ticket.level)))
    }

    /// Ends a request if it is due and its output `is_ready`.
    ///
    /// Call this when the request is due, ready or not. Were a penalty to wait for the late output, other
    /// requests would show just when that came.
    pub fn end(&mut self, ticket: &mut Ticket, now: Nanos, is_ready: bool) -> Verdict {
        while self.due(ticket) <= now {
            if is_ready {
                return Verdict::Release;
            }
            self.defer(ticket);
            self.learn(ticket);
            self.charge(1);
            if self.due(ticket) == Nanos::MAX {
                break;
            }
        }
        Verdict::Wait(self.due(ticket))
    }

    /// Moves one request to its next step, at no cost to others: for when an output may never be owed.
    pub fn defer(&self, ticket: &mut Ticket) {
        ticket.level = self.level(ticket.kind).max(ticket.level).saturating_add(1);
    }

    /// Raises a type's prediction to the step that a deferred request reached, unless that is past the worst case.
    pub fn learn(&mut self, ticket: &Ticket) {
        while ticket.level <= self.top(ticket.kind) && self.level(ticket.kind) < ticket.level {
            self.types.as_mut()[ticket.kind].misses += 1;
        }
    }

    /// Counts steps that a request was deferred by as mispredictions.
    pub fn charge(&mut self, steps: u64) {
        self.mispredictions += steps;
    }

    /// How long a request of this type is now held.
    pub fn prediction(&self, kind: usize) -> Nanos {
        self.steps(kind).at(self.level(kind))
    }

    /// The predictions that have failed.
    pub fn mispredictions(&self) -> u64 {
        self.mispredictions
    }

    /// What it takes to say which predictions have failed so far.
    pub fn leaked(&self) -> Bits {
        Bits::of_epochs(self.mispredictions, self.requests)
    }

    /// The most epochs, or runs of predictions that hold, if no request outlasts the worst case.
    ///
    /// With doubling from one unit of time, that is log `worst` + 2 for the global policy, and
    /// (R − 1)·(l + 1) more for R types with a grace period of l.
    pub fn most_epochs(&self) -> u64 {
        let fallible = self.types.as_ref().iter().map(|kind| u64::from(kind.steps.within(self.worst)));
        let (local, global) = (fallible.clone().sum::<u64>(), fallible.max().unwrap_or(0));
        let others = self.types.as_ref().len().saturating_sub(1) as u64;
        1 + match self.penalty {
            Penalty::Local => local,
            Penalty::Global => global,
            Penalty::Grace(grace) => local.min(global + others * (u64::from(grace) + 1)),
        }
    }

    /// The most that so many requests can leak, if none outlasts the worst case.
    pub fn bound(&self, requests: u64) -> Bits {
        Bits::of_epochs(self.most_epochs(), requests)
    }

    fn steps(&self, kind: usize) -> &Steps {
        &self.types.as_ref()[kind].steps
    }

    /// The first step that covers the worst case.
    fn top(&self, kind: usize) -> u32 {
        self.steps(kind).within(self.worst.saturating_sub(1))
    }

    fn level(&self, kind: usize) -> u32 {
        let own = self.types.as_ref()[kind].misses;
        let level = match self.penalty {
            Penalty::Local => own,
            Penalty::Grace(grace) if own <= grace => own,
            Penalty::Global | Penalty::Grace(_) => self.types.as_ref().iter().map(|kind| kind.misses).sum(),
        };
        level.min(self.top(kind))
    }
}
