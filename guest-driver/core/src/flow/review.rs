//! The review, which follows every change to a flow and draws all its consequences: whether the flow has ended, how
//! its bytes will travel, which queues it belongs in, and what its application may see.

use pacer_abi::{MILLIS, Nanos};

use super::shares::Memory;
use super::table::Queues;
use super::{Binding, DeliveryCheck, ExchangeState, Flow, Owner};
use crate::lane::Lease;
use crate::stream::MAX_TAIL;
use crate::tunnel::{INITIAL_CREDIT, Mode};
use crate::{ALL, Context, Outcome, Overrun, Readiness, Reason, Skip, Storage};

/// How long a few bytes on an idle flow wait for the close that would make them its tail.
const TAIL_GRACE: Nanos = 100 * MILLIS;

/// Mutable access to a flow. Dropping it runs the review.
pub(crate) struct FlowMut<'a, S: Storage> {
    pub(super) flow: &'a mut Flow<S>,
    pub(super) queues: &'a mut Queues<S>,
    pub(super) memory: &'a mut Memory<S>,
    pub(super) cx: &'a mut Context<S>,
}

impl<S: Storage> Drop for FlowMut<'_, S> {
    fn drop(&mut self) {
        let Flow { owner, rx, .. } = &mut *self.flow;
        if let Owner::Orphan { unread_after_close } = owner {
            *unread_after_close |= core::mem::replace(&mut rx.read, rx.received) < rx.received;
        }
        if let Binding::Tunnel(_) = self.flow.binding {
            let outcome = self.review_in_tunnel();
            self.cx.monitor.check(outcome);
        }
        self.review_owner();
    }
}

impl<S: Storage> FlowMut<'_, S> {
    fn review_in_tunnel(&mut self) -> Outcome {
        if self.flow.failure.is_none() && self.flow.tx.is_acked() {
            if self.flow.owner == (Owner::Orphan { unread_after_close: true }) {
                self.reset(Reason::Aborted);
            } else if self.flow.tx.closed && self.flow.rx.is_complete() {
                self.unbind();
                return Ok(());
            }
        }
        if let Some(overrun) = self.route_unsent()? {
            self.continue_or_overrun(overrun)?;
        }
        self.update_queues()
    }

    /// Decides how the unsent bytes will travel: in cells, as a tail in memos, or not at all, which is an overrun.
    fn route_unsent(&mut self) -> Outcome<Option<Overrun>> {
        let (flow, Context { clock, tunnels, lanes, .. }) = (&mut *self.flow, &*self.cx);
        let (tunnel, unsent) = (flow.tunnel(tunnels).ok_or(Skip::Bug)?, flow.tx.unsent());
        let expired = flow.deadline.is_some_and(|deadline| deadline <= clock.now);
        if flow.exchange == ExchangeState::New {
            // A flow that closes early still waits for its deadline, if it has one: when it closed is a secret.
            let abandoned = flow.deadline.is_none() && (flow.tx.closed || flow.failure.is_some());
            if unsent > 0 || expired || abandoned {
                (flow.exchange, flow.deadline) = (ExchangeState::Needed, None);
            }
            return Ok(None);
        }
        let grace_end = flow.deadline.take().unwrap_or(clock.now.plus(TAIL_GRACE));
        if flow.exchange == ExchangeState::Idle && flow.continuation.is_needed() && flow.failure.is_none() {
            flow.exchange = ExchangeState::Needed;
        }
        if flow.failure.is_some() || flow.tx.tail {
            return Ok(None);
        }
        let closing = flow.tx.fin_is_sendable();
        match (tunnel.mode(), flow.exchange) {
            (Mode::Steady, _) => {
                let lane = tunnel.steady_lane.and_then(|lane| lanes.get(lane));
                let lapsed = lane.is_none_or(|lane| lane.lease == Lease::Lapsed);
                flow.tx.tail = closing && (unsent == 0 || lapsed && flow.tx.ends_in_tls_alert());
            }
            (_, ExchangeState::Active(lane)) => {
                let lane = lanes.get(lane).ok_or(Skip::Bug)?;
                flow.tx.tail = closing && unsent == 0 && !lane.has_slot();
                let Some(slots) = lane.slots.filter(|_| !tunnel.is_client() && lane.budget.is_none()) else {
                    return Ok(None);
                };
                let (at_least, capacity) =
                    (flow.tx.written.saturating_sub(lane.start_offset), tunnel.capacity(slots));
                return Ok((at_least > capacity).then_some(Overrun::TooLarge { at_least, capacity }));
            }
            (mode, ExchangeState::Idle) => {
                let fits_tail = unsent == 0
                    || if tunnel.is_client() { flow.tx.ends_in_tls_alert() } else { unsent <= MAX_TAIL };
                match mode {
                    _ if fits_tail && closing => flow.tx.tail = true,
                    _ if unsent == 0 => {}
                    _ if fits_tail && !expired => flow.deadline = Some(grace_end),
                    Mode::Server(class) => {
                        // Bytes that were written before the last slot are late by the time that their cells
                        // would take.
                        let cells = unsent.div_ceil(tunnel.capacity(1).max(1));
                        let idle = grace_end.since(flow.idle_since).saturating_sub(TAIL_GRACE);
                        return Ok(Some(Overrun::Late { by: idle.max(cells.saturating_mul(class.spacing)) }));
                    }
                    _ => flow.exchange = ExchangeState::Needed,
                }
            }
            _ => {}
        }
        Ok(None)
    }

    /// Grants credit, starts or ends a delivery check, and puts the flow in the queues that must serve it.
    fn update_queues(&mut self) -> Outcome {
        let window = self.memory.window(self.flow, self.cx);
        let (flow, Context { tunnels, lanes, memos, .. }) = (&mut *self.flow, &mut *self.cx);
        let tunnel = flow.tunnel(tunnels).ok_or(Skip::Bug)?;
        let (index, healthy, steady_lane) = (flow.id.index, flow.failure.is_none(), tunnel.steady_lane);
        if let Mode::Server(_) = tunnel.mode() {
            // A response is never sent twice. So only what could become a tail stays buffered, and the cells that could
            // miss their slots and go in a continuation.
            let lane = if let ExchangeState::Active(lane) = flow.exchange { lanes.get(lane) } else { None };
            let untaken =
                lane.filter(|lane| lane.budget.is_some()).map_or(0, |lane| tunnel.capacity(lane.backlog()));
            let kept = untaken.saturating_add(MAX_TAIL);
            flow.tx.buffered_from = flow.tx.buffered_from.max(flow.tx.sent.saturating_sub(kept));
        }
        let (tunnel, is_steady) = (tunnel.index(), tunnel.is_steady());

        let credit = flow.rx.read.saturating_add(window);
        let uses_credit = is_steady || flow.rx.received >= INITIAL_CREDIT >> 1;
        let worth_granting = credit.saturating_sub(flow.rx.granted) >= window >> 2;
        if healthy && uses_credit && worth_granting && !flow.rx.is_complete() {
            flow.rx.granted = credit;
            flow.sync.announce();
        }

        if let DeliveryCheck::AwaitingAcks { offset, .. } | DeliveryCheck::AwaitingReply { offset, .. } =
            flow.check
            && flow.tx.acked >= offset
        {
            flow.check = DeliveryCheck::None;
        }
        if let Some(lane) = steady_lane
            && (healthy && flow.check == DeliveryCheck::None && flow.tx.acked < flow.tx.sent_end())
        {
            let position = lanes.get(lane).ok_or(Skip::Bug)?.queued;
            flow.check = DeliveryCheck::AwaitingAcks { offset: flow.tx.sent_end(), position };
            // It goes to the back, which keeps the queue in the order of `position`.
            tunnels.awaiting_acks.remove(index);
        }

        let awaits_acks = matches!(flow.check, DeliveryCheck::AwaitingAcks { .. });
        let has_data = healthy && flow.tx.sendable() > 0;
        // The peer learns of a flow from its first request cell, so no state is sent before that exchange.
        let has_state = (is_steady || flow.had_exchange) && flow.has_state_to_send();
        tunnels.awaiting_acks.set(tunnel, index, awaits_acks);
        tunnels.sending.set(tunnel, index, has_data && is_steady);
        memos.senders.set(tunnel, index, has_state);
        self.queues.awaiting_exchange.set(ALL, index, flow.exchange == ExchangeState::Needed);
        // A tunnel that has no lane says in its mailbox that data waits.
        if has_state || has_data && is_steady && steady_lane.is_none() {
            memos.mark_dirty(tunnel);
        }
        match (flow.exchange, steady_lane) {
            (ExchangeState::Active(lane), _) => lanes.busy.push(ALL, lane),
            (_, Some(lane)) if has_data || awaits_acks => lanes.busy.push(ALL, lane),
            _ => {}
        }
        Ok(())
    }

    /// Shows the application what it may see, and frees the buffers and the table entry when they are not needed.
    fn review_owner(&mut self) {
        let flow = &mut *self.flow;
        flow.accept_at.take_if(|turn| *turn <= self.cx.clock.now);
        if !flow.rx_held {
            flow.rx.release();
            if flow.accept_at.is_none() && core::mem::take(&mut flow.awaits_turn) {
                self.queues.unaccepted.push(ALL, flow.id.index);
            }
        }
        let ended = flow.binding == Binding::None;
        let done = ended && flow.owner != Owner::Application;
        // A steady flow keeps its empty buffers, because it would only grow them again.
        let idle = ended || flow.had_exchange && flow.exchange == ExchangeState::Idle;
        if done || flow.visible_failure().is_some() || idle && flow.tx.buffered() == 0 {
            flow.tx.buffer.free(&mut self.memory.budget);
        }
        if done || idle && flow.rx.is_empty() {
            flow.rx.free(&mut self.memory.budget);
        }
        self.charge_memory();

        let flow = &mut *self.flow;
        let readiness = flow.readiness();
        if has_new_event(readiness, core::mem::replace(&mut flow.reported, readiness))
            && flow.owner == Owner::Application
        {
            self.queues.ready.push(ALL, flow.id.index);
        }
        self.queues.timers.set(ALL, flow.id.index, flow.next_review().is_some());
        if done {
            flow.owner = Owner::Free;
            self.cx.clients.update(flow.client, |client| client.flows = client.flows.wrapping_sub(1));
            self.cx.monitor.counters.open_flows = self.cx.monitor.counters.open_flows.saturating_sub(1);
            self.queues.free.push(ALL, flow.id.index);
        }
    }
}

/// Whether something is possible `now` that was not `before`.
fn has_new_event(now: Readiness, before: Readiness) -> bool {
    let bits = |r: Readiness| [r.readable, r.writable, r.delivered, r.ended, r.failed];
    bits(now).into_iter().zip(bits(before)).any(|(now, before)| now && !before)
}
