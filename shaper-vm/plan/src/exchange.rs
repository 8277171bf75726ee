//! One running instance of a class: when its slots are due, and which of them have arrived.

use alloc::collections::VecDeque;

use pacer_vocabulary::{ClassOptions, Exchange as ExchangeClass, MILLIS, Nanos, Phases, SECONDS, Steady};

use crate::number_set::NumberSet;
use crate::{ClientId, Instant, Label, Source, TunnelId};

/// Limits the extensions of a guest that hangs while it says that data waits.
const MAX_DOUBLINGS: u32 = 10;
/// Slots that the batch limit or a missed deadline held back catch up, but only by this much.
const MAX_CATCH_UP: Nanos = 100 * MILLIS;
/// The least time for which a request waits at its client, and again in its server's queue, before it fails.
pub(crate) const MIN_PATIENCE: Nanos = 30 * SECONDS;

/// The time from a class's anchor to its last slot.
pub(crate) fn length(class: &ExchangeClass) -> Nanos {
    class.delay + class.spacing * Nanos::from(class.cells)
}

/// How long a request of this class waits before it fails.
pub(crate) fn patience(class: &ExchangeClass) -> Nanos {
    MIN_PATIENCE + 2 * length(class)
}

/// A response's place in the tenant's queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Turn {
    /// The exchange is a client's, or steady.
    #[default]
    None,
    Waiting {
        since: Instant,
    },
    Taken {
        /// What it counts for among the responses in progress.
        work: Nanos,
        /// The buffers that are reserved for it.
        cells: u32,
        /// How much later than its class says its slots start.
        postponed: Nanos,
    },
    /// It has waited too long.
    Missed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// A server waits for the rest of the request, and for its turn.
    #[default]
    AwaitingRequest,
    /// A server waits for the moment to read the indicator.
    AwaitingIndicator,
    /// Slots are due at their spacing.
    Running,
    /// A lease has run out. A server asks its guest for data again at each poll.
    Lapsed,
    /// Only replacement slots are left.
    Spent,
}

/// Which of the planner's queues holds an exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Queue {
    /// The timers, if it has a deadline.
    #[default]
    Timers,
    /// The queue of those that are due.
    Ready,
    /// Its tunnel's queue of those that congestion control holds back.
    Blocked,
    /// None: it is beyond the server's credit.
    Parked,
}

#[derive(Debug)]
pub(crate) struct Lease {
    /// The time between a resting server's questions to its guest.
    pub(crate) poll: Nanos,
    pub(crate) linger: Nanos,
    slots: u64,
    /// The running one's first slot.
    first_slot: u64,
    /// The spacing that the guest expects.
    announced: Nanos,
    /// When the running one ends.
    until: Instant,
    /// Leases begun. Cells carry it, so that a lease that either end begins runs in both directions.
    term: u8,
    /// One more than the peer's newest slot. The term in an older slot is out of date, and is ignored.
    peer_end: u64,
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

#[derive(Debug, Default)]
pub(crate) struct Exchange {
    pub(crate) tunnel: TunnelId,
    /// Its number in the tunnel, which its cells carry.
    pub(crate) id: u32,
    /// Its tunnel's client, at a server.
    pub(crate) client: Option<ClientId>,
    pub(crate) turn: Turn,
    pub(crate) phase: Phase,
    pub(crate) queue: Queue,
    /// When the next slot, or the next question to the guest, is due.
    pub(crate) next: Instant,
    pub(crate) lease: Option<Lease>,
    /// The boundary at which its last slot left.
    last_sent: Option<Instant>,
    /// Set while the response may still get more slots.
    extension: Option<Extension>,
    /// The spacing after the last phase.
    spacing: Nanos,
    phases: Phases,
    slot: u64,
    /// The slot at which the schedule or the lease ends.
    end: u64,
    /// Replacement slots, in the order of their losses: when each is due, and which slot it replaces.
    repairs: VecDeque<(Instant, u64)>,
    repairs_sent: u32,
    /// Our slots that are settled: the peer has acknowledged them or their replacements.
    settled: NumberSet,
    /// How far the schedule may run ahead of the oldest slot that is not settled.
    pub(crate) max_unsettled: u64,
    /// The peer's slots that we have.
    arrived: NumberSet,
    /// How many slots the peer has, once that is known.
    pub(crate) expected: Option<u64>,
    /// When to tell a client's guest that the response has arrived, if that has to wait.
    pub(crate) release_at: Option<Instant>,
}

/// The memory that an exchange needs once cells are lost or reordered.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    repairs: VecDeque<(Instant, u64)>,
    settled: NumberSet,
    arrived: NumberSet,
}

impl Exchange {
    /// Leaves its buffers to a later exchange.
    pub(crate) fn into_buffers(self) -> Buffers {
        let Self { mut repairs, settled, arrived, .. } = self;
        repairs.clear();
        Buffers { repairs, settled: NumberSet::reusing(settled), arrived: NumberSet::reusing(arrived) }
    }

    /// Takes over an earlier exchange's buffers, before its own first slot.
    pub(crate) fn reuse(&mut self, Buffers { repairs, settled, arrived }: Buffers) {
        (self.repairs, self.settled, self.arrived) = (repairs, settled, arrived);
    }

    /// A client's half of an exchange whose first slot is at `start`.
    pub(crate) fn request(
        tunnel: TunnelId,
        id: u32,
        class: &ExchangeClass,
        phases: Phases,
        start: Instant,
    ) -> Self {
        let mut exchange = Self { tunnel, id, phases, ..Self::default() };
        exchange.run(start, class.request_spacing, class.request_cells);
        exchange
    }

    /// A server's half, which a request cell opened.
    pub(crate) fn response(tunnel: TunnelId, id: u32, class: &ExchangeClass) -> Self {
        Self { tunnel, id, end: u64::MAX, expected: Some(class.request_cells.into()), ..Self::default() }
    }

    /// Either half of the one exchange that a steady tunnel has.
    pub(crate) fn steady(
        tunnel: TunnelId,
        class: &Steady,
        options: &ClassOptions,
        is_client: bool,
        now: Instant,
    ) -> Self {
        let (spacing, phases) =
            if is_client { (class.up_spacing, options.up_phases) } else { (class.spacing, options.phases) };
        let lease = class.lease.map(|length| Lease {
            poll: options.poll.unwrap_or(length),
            linger: class.linger,
            slots: phases.slots_within(0, length, spacing),
            first_slot: 0,
            announced: phases.spacing_after(0, spacing),
            until: now,
            term: 0,
            peer_end: 0,
        });
        let phase = if lease.is_some() { Phase::Lapsed } else { Phase::Running };
        let next = match &lease {
            Some(_) if is_client => Instant::NEVER,
            Some(lease) => now + lease.poll,
            None => now,
        };
        Self {
            tunnel,
            phase,
            lease,
            spacing,
            phases,
            next,
            end: u64::MAX,
            expected: Some(u64::MAX),
            ..Self::default()
        }
    }

    /// Starts `cells` slots at `start`.
    pub(crate) fn run(&mut self, start: Instant, spacing: Nanos, cells: u32) {
        (self.phase, self.next, self.spacing, self.end) = (Phase::Running, start, spacing, cells.into());
    }

    /// Starts a response, whose request was complete at `anchor`.
    pub(crate) fn respond(&mut self, anchor: Instant, class: &ExchangeClass, phases: Phases) {
        self.phases = phases;
        self.extension = class.extend.map(|budget| Extension { budget, cells: class.cells, doublings: 0 });
        self.run(anchor + class.delay, class.spacing, class.cells + u32::from(self.extension.is_some()));
    }

    /// If the next slot will be the last unless the schedule is extended: the budget, and whether it would be
    /// the first extension.
    #[inline]
    pub(crate) fn extension_due(&self, now: Instant) -> Option<(u32, bool)> {
        let due = self.extension.filter(|_| self.slot + 1 == self.end && self.next <= now);
        due.map(|extension| (extension.budget, extension.doublings == 0))
    }

    /// Doubles the prediction if an extension was granted. Otherwise none is offered again.
    pub(crate) fn extend(&mut self, granted: bool) {
        let doubled =
            self.extension.take().filter(|_| granted).map(|e| Extension { doublings: e.doublings + 1, ..e });
        if let Some(Extension { cells, doublings, .. }) = doubled {
            self.end = (u64::from(cells) << doublings) + 1;
        }
        self.extension = doubled.filter(|extension| extension.doublings < MAX_DOUBLINGS);
    }

    /// The next time that anything is due.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let next = match self.phase {
            Phase::Running if !self.is_within_lane() => None,
            Phase::AwaitingIndicator | Phase::Running | Phase::Lapsed => {
                Some(self.next).filter(|&t| t != Instant::NEVER)
            }
            Phase::AwaitingRequest | Phase::Spent => None,
        };
        next.into_iter().chain(self.repairs.front().map(|&(due, _)| due)).chain(self.release_at).min()
    }

    /// Whether it is time to ask the guest if data waits for another lease.
    #[inline]
    pub(crate) fn lease_is_up(&self, now: Instant) -> bool {
        let has_run_out =
            self.phase == Phase::Lapsed || self.phase == Phase::Running && self.slot == self.end;
        self.lease.is_some() && has_run_out && self.next <= now && self.may_ask(now)
    }

    /// Whether the guest may be asked if data waits. It may not once a slot is planned for this batch: that
    /// cell is still in the lane, and would be mistaken for waiting data.
    pub(crate) fn may_ask(&self, now: Instant) -> bool {
        self.last_sent != Some(now)
    }

    /// Begins a lease of our own.
    pub(crate) fn begin_lease(&mut self, now: Instant) {
        if let Some(term) = self.lease.as_ref().map(|lease| lease.term.wrapping_add(1)) {
            self.join_lease(term, now);
        }
    }

    fn join_lease(&mut self, term: u8, now: Instant) {
        let Some(lease) = &mut self.lease else { return };
        (lease.term, lease.first_slot) = (term, self.slot);
        self.end = self.slot + lease.slots;
        if self.phase == Phase::Lapsed {
            (self.phase, self.next) = (Phase::Running, now);
        }
        lease.until = self.next + self.phases.time_of(lease.slots, self.spacing);
    }

    /// The time from a slot to the next.
    #[inline]
    fn spacing_after(&self, slot: u64) -> Nanos {
        if self.phases.is_empty() {
            return self.spacing;
        }
        let first_slot = self.lease.as_ref().map_or(0, |lease| lease.first_slot);
        self.phases.spacing_after(slot.saturating_sub(first_slot), self.spacing)
    }

    /// The spacing of a lease's present phase. A lease that has lapsed gives the one that the next will begin with.
    pub(crate) fn lease_spacing(&self) -> Option<Nanos> {
        self.lease.as_ref().filter(|_| !self.phases.is_empty())?;
        Some(match self.phase {
            Phase::Lapsed => self.phases.spacing_after(0, self.spacing),
            _ => self.spacing_after(self.last_slot()),
        })
    }

    /// The [`lease_spacing`](Self::lease_spacing), if it has changed since the last call.
    #[inline]
    pub(crate) fn take_new_spacing(&mut self) -> Option<Nanos> {
        let spacing = self.lease_spacing()?;
        (core::mem::replace(&mut self.lease.as_mut()?.announced, spacing) != spacing).then_some(spacing)
    }

    /// Whether a slot is due.
    #[inline]
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.repair_is_due(now)
            || self.phase == Phase::Running
                && self.next <= now
                && self.slot < self.end
                && self.is_within_lane()
    }

    /// A guest keeps a cell in its lane until the slot settles. Were the schedule to outrun the lane, even a
    /// punctual guest would have nothing for its slots, so it pauses as it does for a closed window.
    fn is_within_lane(&self) -> bool {
        self.slot - self.settled.floor() < self.max_unsettled
    }

    fn repair_is_due(&self, now: Instant) -> bool {
        self.repairs.front().is_some_and(|&(due, _)| due <= now)
    }

    /// Uses up the slot that [`is_due`](Self::is_due).
    #[inline]
    pub(crate) fn take_slot(&mut self, now: Instant) -> (Label, Source) {
        let (slot, source) = match self.repairs.pop_front_if(|(due, _)| *due <= now) {
            Some((_, slot)) => {
                let number = self.repairs_sent;
                self.repairs_sent = number.wrapping_add(1);
                (slot, Source::Repair(number))
            }
            None => {
                self.next = self.next + self.spacing_after(self.slot);
                self.slot += 1;
                self.skip_to(now.saturating_sub(MAX_CATCH_UP));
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

    /// Goes on after congestion control has held it back: at its own spacing, without catching up.
    pub(crate) fn resume(&mut self, now: Instant) {
        if self.phase == Phase::Running {
            self.skip_to(now);
        }
    }

    /// Puts the next slot no sooner than `time`. A lease is a time, so it loses the slots that no longer fit.
    #[inline]
    fn skip_to(&mut self, time: Instant) {
        if self.next < time {
            self.next = time;
            if let Some(lease) = &self.lease {
                let (sent, left) = (self.slot - lease.first_slot, lease.until.since(time));
                self.end = self.end.min(self.slot + self.phases.slots_within(sent, left, self.spacing));
            }
        }
    }

    /// Records that the peer has acknowledged one of our slots.
    pub(crate) fn settle(&mut self, slot: u64, now: Instant) {
        if !self.is_within_lane() {
            self.resume(now);
        }
        self.settled.insert(slot);
    }

    /// Every slot of ours below this one is settled.
    pub(crate) fn settled(&self) -> u64 {
        self.settled.floor()
    }

    /// Whether every slot that has left is settled.
    pub(crate) fn is_settled(&self) -> bool {
        self.settled.floor() == self.slot
    }

    /// The slots that are not settled or have yet to leave, once the schedule is fixed and can no longer grow.
    pub(crate) fn slots_to_settle(&self) -> Option<u32> {
        let is_fixed = self.extension.is_none() && matches!(self.phase, Phase::Running | Phase::Spent);
        u32::try_from(self.end - self.settled.floor()).ok().filter(|_| is_fixed)
    }

    /// The number of the slot that left last.
    pub(crate) fn last_slot(&self) -> u64 {
        self.slot.saturating_sub(1)
    }

    /// Adds a replacement slot, and returns the number of its loss.
    pub(crate) fn replace(&mut self, slot: u64, due: Instant) -> u32 {
        #[expect(clippy::cast_possible_truncation, reason = "the numbers wrap")]
        let number = self.repairs_sent.wrapping_add(self.repairs.len() as u32);
        self.repairs.push_back((due, slot));
        number
    }

    /// Whether a cell with this label can belong to the exchange.
    pub(crate) fn accepts(&self, label: &Label) -> bool {
        self.arrived.is_in_window(label.slot) && self.expected.is_none_or(|expected| label.slot < expected)
    }

    /// Whether the slot, or its replacement, is already here.
    pub(crate) fn has(&self, slot: u64) -> bool {
        self.arrived.contains(slot)
    }

    /// Records a slot of the peer that it [`accepts`](Self::accepts).
    pub(crate) fn arrive(&mut self, label: &Label, stamp: Instant) {
        self.arrived.insert(label.slot);
        if label.last {
            self.expected.get_or_insert(label.slot + 1);
        }
        if let Some(lease) = self.lease.as_mut().filter(|lease| label.slot >= lease.peer_end) {
            lease.peer_end = label.slot + 1;
            if label.term.wrapping_sub(lease.term).cast_signed() > 0 {
                self.join_lease(label.term, stamp);
            }
        }
    }

    /// Whether every slot of the peer is here.
    pub(crate) fn is_received(&self) -> bool {
        self.expected.is_some_and(|expected| self.arrived.floor() >= expected)
    }

    /// Whether every slot has arrived, in both directions, and the guest knows.
    pub(crate) fn is_over(&self) -> bool {
        self.phase == Phase::Spent
            && self.settled.floor() == self.end
            && self.is_received()
            && self.release_at.is_none()
    }
}
