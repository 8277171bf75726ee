//! Keeps each client's flows within its share of the buffer memory.
//!
//! A client that has used much of its share gets small windows, which slow its flows down. Only if that is not enough does
//! a flow fail.

use pacer_abi::Limit;

use super::{Binding, Flow, FlowMut};
use crate::buffer::Budget;
use crate::tunnel::INITIAL_CREDIT;
use crate::{Context, Error, Reason, Storage};

/// The buffers of all flows.
pub(crate) struct Memory<S> {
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

    /// The bytes that a flow may buffer in each direction for now.
    pub(super) fn window(&self, flow: &Flow<S>, cx: &Context<S>) -> u64 {
        let is_tight = cx.clients.get(flow.client).memory.saturating_add(flow.window) > self.left(flow, cx);
        let least = || flow.tunnel(&cx.tunnels).map_or(INITIAL_CREDIT, |tunnel| tunnel.initial_credit().0);
        if is_tight { least().min(flow.window) } else { flow.window }
    }
}

impl<S: Storage> FlowMut<'_, S> {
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
