//! Keeps each client's flows within its share of the buffer memory, and of the guest's time.
//!
//! A client that has used much of its share gets small windows, which slow its flows down. Only if that is not enough does
//! a flow fail.

use pacer_abi::Limit;

use super::{Binding, Flow, FlowMut};
use crate::buffer::Budget;
use crate::tunnel::INITIAL_CREDIT;
use crate::{Context, Error, Reason, Storage};

/// A client's steady flows may fill this many windows with bytes that wait for slots. Copying more would only hold up
/// other clients.
const EAGER_WINDOWS: u64 = 4;
/// A client's new flows in steady tunnels that the application gets at once.
const ACCEPT_BURST: u64 = 32;
/// What a new flow may copy at once into its least window and its application's buffer.
const CELLS_PER_FLOW: u64 = 100;

/// The buffers of all flows.
pub(crate) struct Memory<S: Storage> {
    pub(crate) budget: Budget<S>,
    pub(super) total: u64,
}

impl<S: Storage> Memory<S> {
    fn free(&self) -> u64 {
        self.total.saturating_sub(self.budget.used)
    }

    /// The bytes that a flow's client may still take.
    fn left(&self, flow: &Flow<S>, cx: &Context<S>) -> u64 {
        cx.share_left(flow.client, cx.config.policy().memory, cx.clients.get(flow.client).memory, self.free())
    }

    /// The budget from which this flow's buffers may grow.
    pub(super) fn budget_of(&mut self, flow: &Flow<S>, cx: &Context<S>) -> &mut Budget<S> {
        self.budget.limit = self.budget.used.saturating_add(self.left(flow, cx));
        &mut self.budget
    }

    /// The bytes that a flow may buffer for sending. It is never less than its buffer already holds.
    pub(super) fn send_window(&self, flow: &Flow<S>, cx: &Context<S>) -> u64 {
        let capacity = flow.tx.buffer.capacity();
        let is_backlogged = flow.tx.unsent() >= capacity >> 1
            && cx.clients.get(flow.client).memory > flow.window.saturating_mul(EAGER_WINDOWS)
            && flow.tunnel(&cx.tunnels).is_some_and(|tunnel| tunnel.is_steady());
        if is_backlogged { INITIAL_CREDIT } else { self.window(flow, cx) }.max(capacity).min(flow.window)
    }

    /// The bytes that a flow may buffer in each direction for now.
    pub(super) fn window(&self, flow: &Flow<S>, cx: &Context<S>) -> u64 {
        let is_tight = cx.clients.get(flow.client).memory.saturating_add(flow.window) > self.left(flow, cx);
        let least = || flow.tunnel(&cx.tunnels).map_or(INITIAL_CREDIT, |tunnel| tunnel.initial_credit().0);
        if is_tight { least().min(flow.window) } else { flow.window }
    }
}

impl<S: Storage> FlowMut<'_, S> {
    /// Holds a steady tunnel's new flow back if its client opens them faster than the policy's pace. The shaper's queue
    /// cannot, since it does not see them.
    pub(super) fn pace_accept(&mut self) {
        let (now, policy) = (self.cx.clock.now, self.cx.config.policy());
        let pace = policy.per_response.saturating_add(policy.per_cell.saturating_mul(CELLS_PER_FLOW));
        let until = self.cx.clients.get(self.flow.client).accepted_until.max(now).plus(pace);
        self.cx.clients.update(self.flow.client, |client| client.accepted_until = until);
        let turn = until.minus(pace.saturating_mul(ACCEPT_BURST));
        if now < turn {
            self.queues.unaccepted.remove(self.flow.id.index);
            (self.flow.awaits_turn, self.flow.accept_at) = (true, Some(turn));
        }
    }

    /// Resets a flow whose buffer could not grow.
    pub(super) fn on_no_memory(&mut self) {
        let is_share = self.memory.left(self.flow, self.cx) < self.memory.free();
        if let Binding::Tunnel(tunnel) = self.flow.binding {
            self.cx.refuse(if is_share { Limit::ClientMemory } else { Limit::Memory }, tunnel);
            self.reset(Reason::NoMemory);
        } else {
            self.fail(Error::Reset(Reason::NoMemory));
        }
    }

    /// Charges the flow's client for its buffers as they are now.
    pub(super) fn charge_memory(&mut self) {
        let bytes = self.flow.tx.buffer.capacity().saturating_add(self.flow.rx.memory());
        let before = core::mem::replace(&mut self.flow.charged, bytes);
        if bytes != before {
            self.cx
                .clients
                .update(self.flow.client, |c| c.memory = c.memory.wrapping_add(bytes).wrapping_sub(before));
        }
    }
}
