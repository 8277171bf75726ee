//! One running instance of a class: when its slots are due, and which of them have arrived.

use alloc::collections::VecDeque;

use pacer_vocabulary::{Exchange as Timetable, MILLIS, Nanos, Steady};

use crate::sets::Window;
use crate::{Label, Source};

/// Bounds what a guest that hangs while it wants more slots can cost.
const MOST_DOUBLINGS: u32 = 10;
/// Slots that the batch limit or a missed deadline held back catch up, but only by this much.
const LONGEST_DEBT: Nanos = 100 * MILLIS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// A server waits for the rest of the request.
    Listening,
    /// A server waits for the moment to read the indicator.
    Anchored,
    /// Slots are due at their spacing.
    Running,
    /// A lease has run out. A server asks its guest again each time that another would have.
    Dozing,
    /// Only replacement slots are left.
    Spent,
}

/// Which of the planner's lists holds an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// The timers, if it has a deadline.
    Waiting,
    /// The queue of those that are due.
    Ready,
    /// Its tunnel's queue for the congestion window.
    Blocked,
}

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) length: Nanos,
    pub(crate) linger: Nanos,
    slots: u64,
    /// Leases begun. Cells carry it, so that a lease that either end begins runs in both directions.
    term: u8,
    /// One more than the newest of the peer's slots, whose term alone counts.
    heard: u64,
}

/// Predictive mitigation of a response's length (Zhang, Askarov and Myers): each time that the prediction falls
/// short, it doubles. The schedule has one slot more than the prediction, and the guest is asked just before it.
#[derive(Clone, Copy, Debug)]
struct Extension {
    budget: u32,
    /// The first prediction.
    cells: u32,
    doublings: u32,
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub(crate) tunnel: u32,
    pub(crate) id: u32,
    pub(crate) phase: Phase,
    pub(crate) turn: Turn,
    /// When the next slot, or the next question to the guest, is due.
    pub(crate) next: Nanos,
    pub(crate) lease: Option<Lease>,
    /// The boundary at which its last slot left.
    last_sent: Option<Nanos>,
    /// Set while the response may still get more slots.
    extension: Option<Extension>,
    spacing: Nanos,
    slot: u64,
    /// The slot at which the schedule or the lease ends.
    end: u64,
    /// Replacement slots, in the order of their losses: when each is due, and which slot it replaces.
    repairs: VecDeque<(Nanos, u64)>,
    repairs_sent: u32,
    /// Our slots that the peer has.
    settled: Window,
    /// How far the schedule may run ahead of the oldest slot that has not.
    pub(crate) span: u64,
    /// The peer's slots that we have.
    arrived: Window,
    /// How many slots the peer has, once that is known.
    expected: Option<u64>,
}

impl Exchange {
    fn new(tunnel: u32, id: u32, phase: Phase) -> Self {
        Self {
            tunnel,
            id,
            phase,
            turn: Turn::Waiting,
            next: 0,
            lease: None,
            last_sent: None,
            extension: None,
            spacing: 0,
            slot: 0,
            end: u64::MAX,
            repairs: VecDeque::new(),
            repairs_sent: 0,
            settled: Window::default(),
            span: 0,
            arrived: Window::default(),
            expected: None,
        }
    }

    /// A client's half of an exchange that its application asked for at `now`.
    pub(crate) fn request(tunnel: u32, id: u32, class: &Timetable, now: Nanos) -> Self {
        let mut exchange = Self::new(tunnel, id, Phase::Running);
        exchange.run(now + class.request_delay, class.request_spacing, class.request_cells);
        exchange
    }

    /// A server's half, which a request cell opened.
    pub(crate) fn response(tunnel: u32, id: u32, class: &Timetable) -> Self {
        Self { expected: Some(class.request_cells.into()), ..Self::new(tunnel, id, Phase::Listening) }
    }

    /// Either half of the one exchange that a steady tunnel has.
    pub(crate) fn steady(tunnel: u32, class: &Steady, is_client: bool, now: Nanos) -> Self {
        let spacing = if is_client { class.up_spacing } else { class.spacing };
        let lease = class.lease.map(|length| Lease {
            length,
            linger: class.linger,
            slots: length.div_ceil(spacing),
            term: 0,
            heard: 0,
        });
        let phase = if lease.is_some() { Phase::Dozing } else { Phase::Running };
        let next = match class.lease {
            Some(_) if is_client => Nanos::MAX,
            lease => now + lease.unwrap_or(0),
        };
        Self { lease, spacing, next, expected: Some(u64::MAX), ..Self::new(tunnel, 0, phase) }
    }

    /// Starts `cells` slots at `start`.
    pub(crate) fn run(&mut self, start: Nanos, spacing: Nanos, cells: u32) {
        (self.phase, self.next, self.spacing, self.end) = (Phase::Running, start, spacing, cells.into());
    }

    /// Starts a response, whose request was complete at `anchor`.
    pub(crate) fn respond(&mut self, anchor: Nanos, class: &Timetable) {
        self.extension = class.extend.map(|budget| Extension { budget, cells: class.cells, doublings: 0 });
        self.run(anchor + class.delay, class.spacing, class.cells + u32::from(self.extension.is_some()));
    }

    /// If the next slot will be the last unless the schedule is extended: the budget, and whether it would be
    /// the first extension.
    #[inline]
    pub(crate) fn extension_due(&self, now: Nanos) -> Option<(u32, bool)> {
        let due = self.extension.filter(|_| self.slot + 1 == self.end && self.next <= now);
        due.map(|extension| (extension.budget, extension.doublings == 0))
    }

    /// Doubles the prediction, or lets it stand for good.
    pub(crate) fn extend(&mut self, granted: bool) {
        let doubled =
            self.extension.take().filter(|_| granted).map(|e| Extension { doublings: e.doublings + 1, ..e });
        if let Some(Extension { cells, doublings, .. }) = doubled {
            self.end = (u64::from(cells) << doublings) + 1;
        }
        self.extension = doubled.filter(|extension| extension.doublings < MOST_DOUBLINGS);
    }

    /// The next time that anything is due.
    pub(crate) fn deadline(&self) -> Option<Nanos> {
        let next = match self.phase {
            Phase::Running if !self.is_within_span() => None,
            Phase::Anchored | Phase::Running | Phase::Dozing => Some(self.next).filter(|&t| t != Nanos::MAX),
            Phase::Listening | Phase::Spent => None,
        };
        next.into_iter().chain(self.repairs.front().map(|&(due, _)| due)).min()
    }

    /// Whether it is time to ask the guest if data waits for another lease.
    #[inline]
    pub(crate) fn lease_is_up(&self, now: Nanos) -> bool {
        let has_run_out =
            self.phase == Phase::Dozing || self.phase == Phase::Running && self.slot == self.end;
        self.lease.is_some() && has_run_out && self.next <= now && self.may_ask(now)
    }

    /// Whether the guest may be asked if data waits. Cells that are planned for this batch are not taken yet,
    /// and would pass for such data.
    pub(crate) fn may_ask(&self, now: Nanos) -> bool {
        self.last_sent != Some(now)
    }

    /// Begins a lease of our own.
    pub(crate) fn begin_lease(&mut self, now: Nanos) {
        if let Some(term) = self.lease.as_ref().map(|lease| lease.term.wrapping_add(1)) {
            self.join_lease(term, now);
        }
    }

    fn join_lease(&mut self, term: u8, now: Nanos) {
        let Some(lease) = &mut self.lease else { return };
        lease.term = term;
        self.end = self.slot + lease.slots;
        if self.phase == Phase::Dozing {
            (self.phase, self.next) = (Phase::Running, now);
        }
    }

    /// Whether a slot is due.
    #[inline]
    pub(crate) fn is_due(&self, now: Nanos) -> bool {
        self.repair_is_due(now)
            || self.phase == Phase::Running
                && self.next <= now
                && self.slot < self.end
                && self.is_within_span()
    }

    /// A guest keeps a cell in its lane until the slot settles. Were the schedule to outrun the lane, even a
    /// punctual guest would have nothing for its slots, so it pauses as it does for a closed window.
    fn is_within_span(&self) -> bool {
        self.slot - self.settled.floor() < self.span
    }

    fn repair_is_due(&self, now: Nanos) -> bool {
        self.repairs.front().is_some_and(|&(due, _)| due <= now)
    }

    /// Uses up the slot that [`is_due`](Self::is_due).
    #[inline]
    pub(crate) fn take_slot(&mut self, now: Nanos) -> (Label, Source) {
        let (slot, source) = match self.repairs.pop_front_if(|(due, _)| *due <= now) {
            Some((_, slot)) => {
                let number = self.repairs_sent;
                self.repairs_sent = number.wrapping_add(1);
                (slot, Source::Repair(number))
            }
            None => {
                self.next = (self.next + self.spacing).max(now.saturating_sub(LONGEST_DEBT));
                self.slot += 1;
                (self.slot - 1, Source::Fresh)
            }
        };
        self.last_sent = Some(now);
        let last = self.lease.is_none() && slot + 1 == self.end;
        if last {
            self.phase = Phase::Spent;
        }
        let term = self.lease.as_ref().map_or(0, |lease| lease.term);
        (Label { exchange: self.id, slot, last, term }, source)
    }

    /// Goes on after a closed window: at its own spacing, without catching up.
    pub(crate) fn resume(&mut self, now: Nanos) {
        if self.phase == Phase::Running {
            self.next = self.next.max(now);
        }
    }

    /// Notes that one of our slots has arrived.
    pub(crate) fn settle(&mut self, slot: u64, now: Nanos) {
        if !self.is_within_span() {
            self.resume(now);
        }
        self.settled.insert(slot);
    }

    /// Every slot of ours below this one has arrived.
    pub(crate) fn settled(&self) -> u64 {
        self.settled.floor()
    }

    /// Adds a replacement slot, and returns the number of its loss.
    pub(crate) fn replace(&mut self, slot: u64, due: Nanos) -> u32 {
        #[expect(clippy::cast_possible_truncation, reason = "the numbers wrap")]
        let number = self.repairs_sent.wrapping_add(self.repairs.len() as u32);
        self.repairs.push_back((due, slot));
        number
    }

    /// Whether a cell with this label can belong to the exchange.
    pub(crate) fn accepts(&self, label: &Label) -> bool {
        self.arrived.reaches(label.slot) && self.expected.is_none_or(|expected| label.slot < expected)
    }

    /// Whether the slot, or its replacement, is already here.
    pub(crate) fn has(&self, slot: u64) -> bool {
        self.arrived.contains(slot)
    }

    /// Takes in a slot of the peer that it [`accepts`](Self::accepts).
    pub(crate) fn arrive(&mut self, label: &Label, stamp: Nanos) {
        self.arrived.insert(label.slot);
        if label.last {
            self.expected.get_or_insert(label.slot + 1);
        }
        if let Some(lease) = self.lease.as_mut().filter(|lease| label.slot >= lease.heard) {
            lease.heard = label.slot + 1;
            if label.term.wrapping_sub(lease.term).cast_signed() > 0 {
                self.join_lease(label.term, stamp);
            }
        }
    }

    /// Whether every slot of the peer is here.
    pub(crate) fn is_heard(&self) -> bool {
        self.expected.is_some_and(|expected| self.arrived.floor() >= expected)
    }

    /// Whether every slot has arrived, in both directions.
    pub(crate) fn is_over(&self) -> bool {
        self.phase == Phase::Spent && self.settled.floor() == self.end && self.is_heard()
    }
}
