//! A flow's life: how it begins and ends, and what it needs after each change.
//!
//! Whatever touches a flow calls [`Guest::review`] afterwards, which draws every consequence in one place.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Leak, MILLIS, Nanos, code_bits};

use crate::buffer::Storage;
use crate::flow::{Check, Flow, Owed, Owner, Turn};
use crate::list::NONE;
use crate::state::{INITIAL_CREDIT, Lease, Mode};
use crate::stream::TAIL;
use crate::{Error, FlowId, Guest, Notice, Overrun, Readiness, Reason, Step};

/// How long a few bytes on an idle flow wait for the close that would make them its tail.
const TAIL_GRACE: Nanos = 100 * MILLIS;

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Takes a free place for a new flow.
    pub(crate) fn create(&mut self) -> Option<FlowId> {
        let index = self.vacant.pop(&mut self.flows)?;
        let flow = self.flows.get_mut(index as usize)?;
        let serial = flow.serial.wrapping_add(1).max(1);
        *flow = Flow::default();
        (flow.serial, flow.owner, flow.window) = (serial, Owner::Application, self.window);
        (flow.born, flow.idle_since) = (self.now, self.now);
        self.counters.flows = self.counters.flows.wrapping_add(1);
        flow.ordinal = self.counters.flows;
        self.counters.open_flows = self.counters.open_flows.wrapping_add(1);
        self.occasions = self.occasions.wrapping_add(1);
        Some(FlowId { index, serial })
    }

    /// Puts a flow into a tunnel, under a number.
    pub(crate) fn bind(&mut self, index: u32, tunnel_index: u32, number: u32) -> Option<()> {
        let (flow, tunnel) = (self.flows.get_mut(index as usize)?, self.tables.tunnel(tunnel_index)?);
        let (up, down) = tunnel.initial_credit();
        (flow.tx.credit, flow.rx.granted) = if tunnel.is_client() { (up, down) } else { (down, up) };
        flow.window = flow.window.max(up.saturating_mul(2));
        (flow.tunnel, flow.number, flow.dial) = (tunnel_index, number, NONE);
        tunnel.flows.push(&mut self.flows, index);
        let bucket = self.bucket(tunnel_index, number);
        self.buckets.get_mut(bucket)?.push(&mut self.flows, index);
        self.trace_open(index, tunnel_index);
        Some(())
    }

    /// Gives a client's flow the next number in its tunnel.
    pub(crate) fn bind_outward(&mut self, index: u32, tunnel_index: u32) -> Option<()> {
        self.unbound.remove(&mut self.flows, index);
        let tunnel = self.tables.tunnel(tunnel_index)?;
        let (number, mode, lane) = (tunnel.next_number, tunnel.mode()?, tunnel.lane);
        let Some(next) = number.checked_add(1) else { return self.fail(index, Error::TooMany) };
        tunnel.next_number = next;
        self.bind(index, tunnel_index, number)?;
        let flow = self.flows.get_mut(index as usize)?;
        if let Mode::Client(class) = mode {
            let greeting = class.anchored.is_none().then_some(self.now.saturating_add(class.greeting_delay));
            (flow.turn, flow.deadline) = (Turn::Fresh, greeting);
        } else {
            flow.talk.announce();
            self.want_lease(lane?);
        }
        Some(())
    }

    /// Has a client start a lease, if none is running.
    pub(crate) fn want_lease(&mut self, index: u32) {
        if let Some(lane) = self.tables.lane(index).filter(|lane| lane.lease == Lease::Lapsed) {
            lane.lease = Lease::Wanted;
            self.tables.stir_lane(index);
        }
    }

    /// The flow with this number in a tunnel.
    pub(crate) fn find(&mut self, tunnel: u32, number: u32) -> Option<u32> {
        let bucket = *self.buckets.get(self.bucket(tunnel, number))?;
        let mut index = bucket.first()?;
        while self
            .flows
            .get(index as usize)
            .is_some_and(|flow| (flow.tunnel, flow.number) != (tunnel, number))
        {
            index = bucket.after(&mut self.flows, index)?;
        }
        Some(index)
    }

    fn bucket(&self, tunnel: u32, number: u32) -> usize {
        tunnel.wrapping_mul(0x9e37_79b1).wrapping_add(number) as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Fails a flow here, and tells the peer until it confirms.
    pub(crate) fn reset(&mut self, index: u32, reason: Reason) -> Option<()> {
        let flow = self.flows.get_mut(index as usize).filter(|flow| flow.talk.reset.is_none())?;
        if flow.tunnel == NONE && flow.dial == NONE {
            return self.review(index);
        }
        flow.talk.reset = Some(reason);
        flow.talk.announce();
        self.record_failure(index, Error::Reset(reason));
        self.review(index)
    }

    /// Fails a flow whose peer knows, or is gone.
    pub(crate) fn fail(&mut self, index: u32, error: Error) -> Option<()> {
        self.record_failure(index, error);
        self.unbind(index);
        self.review(index)
    }

    /// Fails every flow of a tunnel that is ending. Their exchanges no longer matter, so nothing is held back.
    pub(crate) fn fail_flows(&mut self, tunnel: u32, error: Error) -> Option<()> {
        self.tables.tunnel(tunnel)?.hung_up = true;
        while let Some(index) = self.tables.tunnel(tunnel)?.flows.first() {
            self.flows.get_mut(index as usize)?.holding = false;
            self.fail(index, error);
        }
        Some(())
    }

    /// Resets every flow of a tunnel that goes on.
    pub(crate) fn reset_flows(&mut self, tunnel: u32, reason: Reason) -> Option<()> {
        let mut next = self.tables.tunnel(tunnel)?.flows.first();
        while let Some(index) = next {
            next = self.tables.tunnel(tunnel)?.flows.after(&mut self.flows, index);
            self.reset(index, reason);
        }
        Some(())
    }

    /// Fails the flows that wait for the tunnel of one dial, or of any.
    pub(crate) fn fail_unbound(&mut self, dial: Option<u32>, error: Error) {
        self.each_unbound(dial, |guest, index| guest.fail(index, error));
    }

    pub(crate) fn each_unbound(
        &mut self,
        dial: Option<u32>,
        mut visit: impl FnMut(&mut Self, u32) -> Option<()>,
    ) {
        let mut next = self.unbound.first();
        while let Some(index) = next {
            next = self.unbound.after(&mut self.flows, index);
            if dial.is_none_or(|dial| self.flows.get(index as usize).is_some_and(|flow| flow.dial == dial)) {
                visit(self, index);
            }
        }
    }

    fn record_failure(&mut self, index: u32, error: Error) -> Option<()> {
        let flow = self.flows.get_mut(index as usize).filter(|flow| flow.failure.is_none())?;
        flow.failure = Some(error);
        let age = self.now.saturating_sub(flow.born) / MILLIS;
        self.counters.failures = self.counters.failures.wrapping_add(1);
        // An abort is one more thing that an application sends, and only a client can answer it with a packet.
        // Any other reset is news to both sides.
        let heard_by_client =
            flow.talk.reset.is_none() && self.tables.tunnel(flow.tunnel).is_some_and(|t| t.is_client());
        if matches!(error, Error::Reset(reason) if reason != Reason::Aborted || heard_by_client) {
            self.charge(Leak::Reset, code_bits(age));
        }
        Some(())
    }

    /// Takes a flow out of its tunnel, and tells the peer that it is gone.
    pub(crate) fn unbind(&mut self, index: u32) -> Option<()> {
        let flow = self.flows.get_mut(index as usize)?;
        let (tunnel_index, number) = (core::mem::replace(&mut flow.tunnel, NONE), flow.number);
        (flow.dial, flow.deadline) = (NONE, None);
        let Some(tunnel) = self.tables.tunnel(tunnel_index) else {
            self.unbound.remove(&mut self.flows, index);
            return None;
        };
        tunnel.flows.remove(&mut self.flows, index);
        tunnel.talking.remove(&mut self.flows, index);
        tunnel.sending.remove(&mut self.flows, index);
        tunnel.settling.remove(&mut self.flows, index);
        self.opening.remove(&mut self.flows, index);
        let bucket = self.bucket(tunnel_index, number);
        self.buckets.get_mut(bucket)?.remove(&mut self.flows, index);
        self.declare_gone(tunnel_index, number)
    }

    /// Reviews the flows whose deadline has come.
    pub(crate) fn run_timers(&mut self) {
        let mut next = self.timed.first();
        while let Some(index) = next {
            next = self.timed.after(&mut self.flows, index);
            match self.flows.get(index as usize).and_then(|flow| flow.deadline) {
                Some(deadline) if deadline > self.now => self.wake_by(deadline),
                _ => drop(self.review(index)),
            }
        }
    }

    /// Draws the consequences of a change to a flow.
    pub(crate) fn review(&mut self, index: u32) -> Option<()> {
        let flow = self.flows.get_mut(index as usize).filter(|flow| flow.owner != Owner::Nobody)?;
        if let Owner::Guest { spurned } = &mut flow.owner {
            *spurned |= core::mem::replace(&mut flow.rx.read, flow.rx.received) < flow.rx.received;
        }
        let (tunnel, spurned) = (flow.tunnel, flow.owner == Owner::Guest { spurned: true });
        if let Some(mode) = self.tables.tunnel(tunnel).and_then(|tunnel| tunnel.mode()) {
            if flow.failure.is_none() && spurned && flow.tx.is_acked() {
                return self.reset(index, Reason::Aborted);
            } else if flow.failure.is_none() && flow.tx.closed && flow.tx.is_acked() && flow.rx.is_complete()
            {
                self.unbind(index);
            } else if let Some(overrun) = self.review_turn(index, mode) {
                return self.overrun(index, overrun);
            } else {
                self.review_lists(index, mode);
            }
        }
        self.review_owner(index)
    }

    /// Decides how a flow's unsent bytes will travel: in cells, in memos, or not at all.
    fn review_turn(&mut self, index: u32, mode: Mode) -> Option<Overrun> {
        let flow = self.flows.get_mut(index as usize)?;
        let (now, unsent) = (self.now, flow.tx.unsent());
        let expired = flow.deadline.is_some_and(|deadline| deadline <= now);
        if flow.turn == Turn::Fresh {
            // Even for a flow that has been closed since, because when it closes is a secret.
            let abandoned = flow.deadline.is_none() && (flow.tx.closed || flow.failure.is_some());
            if unsent > 0 || expired || abandoned {
                (flow.turn, flow.deadline) = (Turn::Wanted, None);
            }
            return None;
        }
        let grace = flow.deadline.take().unwrap_or(now.saturating_add(TAIL_GRACE));
        if flow.failure.is_some() || flow.tx.tail {
            return None;
        }
        let closing = flow.tx.closed && !flow.tx.fin_sent && flow.tx.written <= flow.tx.credit;
        match (mode, flow.turn) {
            (Mode::Steady, _) => {
                let lane = self.tables.tunnel(flow.tunnel)?.lane?;
                let lapsed = self.tables.lane(lane)?.lease == Lease::Lapsed;
                flow.tx.tail =
                    closing && (unsent == 0 || lapsed && unsent <= TAIL && flow.tx.ends_in_tls_alert());
            }
            (_, Turn::Running(lane)) => {
                let (lane, tunnel) = self.tables.lane_and_tunnel(lane)?;
                flow.tx.tail = closing && unsent == 0 && !lane.has_slot();
                let (at_least, capacity) =
                    (flow.tx.written.saturating_sub(lane.start), tunnel.capacity(lane.slots?));
                let too_large = matches!(mode, Mode::Server(_)) && !lane.extends && at_least > capacity;
                return too_large.then_some(Overrun::TooLarge { at_least, capacity });
            }
            (_, Turn::Idle) => {
                let is_server = matches!(mode, Mode::Server(_));
                let short =
                    unsent == 0 || if is_server { unsent <= TAIL } else { flow.tx.ends_in_tls_alert() };
                if short && closing {
                    flow.tx.tail = true;
                } else if unsent > 0 && short && !expired {
                    flow.deadline = Some(grace);
                } else if unsent > 0
                    && let Mode::Server(class) = mode
                {
                    // Bytes written before the last slot are late by the slots that they lack.
                    let cells = unsent.div_ceil(self.tables.tunnel(flow.tunnel)?.capacity(1).max(1));
                    let idle = grace.saturating_sub(TAIL_GRACE).saturating_sub(flow.idle_since);
                    return Some(Overrun::Late { by: idle.max(cells.saturating_mul(class.spacing)) });
                } else if unsent > 0 {
                    flow.turn = Turn::Wanted;
                }
            }
            _ => {}
        }
        None
    }

    /// Puts a flow in the lists of those who must serve it.
    fn review_lists(&mut self, index: u32, mode: Mode) -> Option<()> {
        let flow = self.flows.get_mut(index as usize)?;
        let (tunnel_index, turn, sound) = (flow.tunnel, flow.turn, flow.failure.is_none());
        let steady = self.tables.tunnel(tunnel_index)?.lane;

        let credit = flow.rx.read.saturating_add(flow.window);
        let in_use = steady.is_some() || flow.rx.received >= INITIAL_CREDIT >> 1;
        if sound
            && in_use
            && !flow.rx.is_complete()
            && credit.saturating_sub(flow.rx.granted) >= flow.window >> 2
        {
            flow.rx.granted = credit;
            flow.talk.announce();
        }
        if let Check::Settling { offset, .. } | Check::Asking { offset, .. } = flow.check
            && flow.tx.acked >= offset
        {
            flow.check = Check::None;
        }
        let mut queue_check = false;
        if let Some(lane) = steady.and_then(|lane| self.tables.lane(lane))
            && (sound && flow.check == Check::None && flow.tx.acked < flow.tx.sent_end())
        {
            (flow.check, queue_check) =
                (Check::Settling { offset: flow.tx.sent_end(), position: lane.queued }, true);
        }
        if let Mode::Server(_) = mode {
            // A response is never cut twice, so only what could become a tail is kept.
            flow.tx.kept = flow.tx.kept.max(flow.tx.sent.saturating_sub(TAIL));
        }

        let settling = matches!(flow.check, Check::Settling { .. });
        let sending = sound && flow.tx.sendable() > 0;
        // The peer learns of a flow from its first request cell, so nothing is said before that is cut.
        let started = steady.is_some() || flow.introduced;
        let talking = started && (flow.talk.owed != Owed::No || flow.asks());
        let tunnel = self.tables.tunnel(tunnel_index)?;
        if queue_check || !settling {
            tunnel.settling.remove(&mut self.flows, index);
        }
        tunnel.settling.set(&mut self.flows, index, settling);
        tunnel.sending.set(&mut self.flows, index, sending && steady.is_some());
        tunnel.talking.set(&mut self.flows, index, talking);
        self.opening.set(&mut self.flows, index, turn == Turn::Wanted);
        if talking {
            self.tables.stir_memo(tunnel_index);
        }
        match (turn, steady) {
            (Turn::Running(lane), _) => self.tables.stir_lane(lane),
            (_, Some(lane)) if sending || settling => self.tables.stir_lane(lane),
            _ => {}
        }
        Some(())
    }

    /// Shows the application what it may see, and frees what nobody needs.
    fn review_owner(&mut self, index: u32) -> Option<()> {
        let flow = self.flows.get_mut(index as usize)?;
        if !flow.holding {
            flow.rx.release();
        }
        let bound = flow.tunnel != NONE || flow.dial != NONE;
        let done = flow.owner != Owner::Application && !bound;
        // A steady flow would only grow its buffers again.
        let resting = !bound || flow.introduced && flow.turn == Turn::Idle;
        if done || flow.visible_failure().is_some() || resting && flow.tx.buffered() == 0 {
            flow.tx.buffer.free(&mut self.budget);
        }
        if done || resting && flow.rx.is_empty() {
            flow.rx.free(&mut self.budget);
        }

        let readiness = flow.readiness();
        let news = flow.owner == Owner::Application && has_more(readiness, flow.shown);
        let timed = flow.deadline.is_some();
        flow.shown = readiness;
        if done {
            flow.owner = Owner::Nobody;
            self.counters.open_flows = self.counters.open_flows.saturating_sub(1);
            self.vacant.push(&mut self.flows, index);
        }
        self.timed.set(&mut self.flows, index, timed);
        if news {
            self.ready.push(&mut self.flows, index);
        }
        Some(())
    }

    pub(crate) fn overrun(&mut self, index: u32, kind: Overrun) -> Option<()> {
        let flow = self.flows.get(index as usize)?;
        let named = flow.named.and_then(|number| self.control.classes().get(number as usize));
        let class = named.copied().or(self.tables.tunnel(flow.tunnel)?.up.map(|up| up.class))?.name;
        self.counters.overruns = self.counters.overruns.wrapping_add(1);
        self.notify(Notice::Overrun { class, kind });
        self.trace(index, Step::Overrun, 0);
        self.reset(index, Reason::Overrun)
    }
}

/// Whether something is possible `now` that was not `before`.
fn has_more(now: Readiness, before: Readiness) -> bool {
    let bits = |r: Readiness| [r.readable, r.writable, r.delivered, r.ended, r.failed];
    bits(now).into_iter().zip(bits(before)).any(|(now, before)| now && !before)
}
