//! The table of flows. It lends a flow either as `&Flow` or as a [`FlowMut`], which reviews the flow when it is
//! dropped. No other file can get a `&mut Flow` from it, so none can change a flow and forget the review.

use super::shares::Memory;
use super::{Binding, ExchangeState, Flow, FlowMut, Owner, Reply};
use crate::buffer::Budget;
use crate::table::BucketIndex;
use crate::tunnel::INITIAL_CREDIT;
use crate::{
    ALL, ClientIndex, Context, DialIndex, Error, FlowId, FlowIndex, Instant, Limits, Lists, Outcome, Queue,
    Reason, Skip, Storage, Table, TunnelIndex, count,
};

/// The queues that span all tunnels.
pub(crate) struct Queues<S: Storage> {
    /// A hash table of the flows that are in a tunnel, by tunnel and number.
    pub(super) by_number: Lists<BucketIndex, FlowIndex, S>,
    bucket_mask: u32,
    pub(crate) free: Queue<FlowIndex, S>,
    pub(crate) unaccepted: Queue<FlowIndex, S>,
    pub(super) awaiting_tunnel: Queue<FlowIndex, S>,
    /// The flows in [`ExchangeState::Needed`].
    pub(crate) awaiting_exchange: Queue<FlowIndex, S>,
    /// The flows that have a deadline.
    pub(super) timers: Queue<FlowIndex, S>,
    /// The flows whose application should be woken.
    pub(crate) ready: Queue<FlowIndex, S>,
}

impl<S: Storage> Queues<S> {
    pub(super) fn bucket(&self, tunnel: TunnelIndex, number: u32) -> BucketIndex {
        BucketIndex(tunnel.0.wrapping_mul(0x9e37_79b1).wrapping_add(number) & self.bucket_mask)
    }
}

pub(crate) struct Flows<S: Storage> {
    table: Table<FlowIndex, Flow<S>, S>,
    pub(crate) capacity: u32,
    window: u64,
    pub(crate) queues: Queues<S>,
    pub(crate) memory: Memory<S>,
}

impl<S: Storage> Flows<S> {
    #[inline(never)] // Keeps its locals out of the caller's frame, for the kernel's small stack.
    pub(crate) fn new(storage: S, limits: Limits) -> Option<Self> {
        let capacity = limits.flows.clamp(1, 1 << 16);
        let (buckets, queue) = (capacity.checked_next_power_of_two()?, || Queue::new(&storage, 1, capacity));
        let mut queues = Queues {
            by_number: Lists::new(&storage, buckets, capacity)?,
            bucket_mask: buckets.wrapping_sub(1),
            free: queue()?,
            unaccepted: queue()?,
            awaiting_tunnel: queue()?,
            awaiting_exchange: queue()?,
            timers: queue()?,
            ready: queue()?,
        };
        let table = Table::new(&storage, capacity)?;
        table.indices().for_each(|index| queues.free.push(ALL, index));
        let window = u64::from(limits.window).clamp(INITIAL_CREDIT, 1 << 30);
        let memory = Memory { budget: Budget::new(storage, 0)?, total: limits.memory };
        Some(Self { table, capacity, window, queues, memory })
    }

    /// The flow at an index that came from one of the guest's queues, and so must be in use.
    pub(crate) fn get(&self, index: FlowIndex) -> Outcome<&Flow<S>> {
        self.table.get(index).filter(|flow| flow.owner != Owner::Free).ok_or(Skip::Bug)
    }

    /// The flow with this handle, unless it has been freed since.
    pub(crate) fn lookup(&self, id: Option<FlowId>) -> Option<&Flow<S>> {
        self.table.get(id?.index).filter(|flow| Some(flow.id) == id && flow.owner != Owner::Free)
    }

    /// The flow with this handle, if the application still has it open.
    pub(crate) fn open(&self, id: FlowId) -> Result<&Flow<S>, Error> {
        self.lookup(Some(id)).filter(|flow| flow.owner == Owner::Application).ok_or(Error::BadHandle)
    }

    /// The flow with this number in a tunnel.
    pub(crate) fn find(&self, tunnel: TunnelIndex, number: u32) -> Option<&Flow<S>> {
        let bucket = self.queues.by_number.iter(self.queues.bucket(tunnel, number));
        let mut flows = bucket.filter_map(|index| self.table.get(index));
        flows.find(|flow| (flow.binding, flow.number) == (Binding::Tunnel(tunnel), number))
    }

    /// Whether any flow waits for a dial's tunnel.
    pub(crate) fn any_awaits(&self, dial: DialIndex) -> bool {
        let mut waiting = self.queues.awaiting_tunnel.iter(ALL).filter_map(|index| self.table.get(index));
        waiting.any(|flow| flow.binding == Binding::Dial(dial))
    }

    pub(crate) fn edit<'a>(
        &'a mut self,
        index: FlowIndex,
        cx: &'a mut Context<S>,
    ) -> Outcome<FlowMut<'a, S>> {
        let flow = self.table.get_mut(index).filter(|flow| flow.owner != Owner::Free).ok_or(Skip::Bug)?;
        Ok(FlowMut { flow, queues: &mut self.queues, memory: &mut self.memory, cx })
    }

    /// Like [`edit`](Self::edit), for a flow that the application has open.
    pub(crate) fn edit_open<'a>(
        &'a mut self,
        id: FlowId,
        cx: &'a mut Context<S>,
    ) -> Result<FlowMut<'a, S>, Error> {
        self.open(id)?;
        self.edit(id.index, cx).or(Err(Error::BadHandle))
    }

    /// Takes a free entry for a new flow.
    pub(crate) fn create<'a>(
        &'a mut self,
        client: ClientIndex,
        cx: &'a mut Context<S>,
    ) -> Outcome<FlowMut<'a, S>> {
        let index = self.queues.free.pop(ALL).ok_or(Skip::Full)?;
        let flow = self.table.get_mut(index).filter(|flow| flow.owner == Owner::Free).ok_or(Skip::Bug)?;
        count(&mut cx.monitor.counters.flows, 1);
        count(&mut cx.monitor.counters.open_flows, 1);
        count(&mut cx.monitor.opportunities, 1);
        let id = FlowId { index, serial: flow.id.serial.wrapping_add(1).max(1) };
        *flow = Flow { id, owner: Owner::Application, client, window: self.window, ..Flow::default() };
        cx.clients.update(client, |client| client.flows = client.flows.wrapping_add(1));
        (flow.trace_id, flow.opened_at, flow.idle_since) =
            (cx.monitor.counters.flows, cx.clock.now, cx.clock.now);
        self.edit(index, cx)
    }

    /// Changes the flows that wait for the tunnel of one dial, or of any.
    pub(crate) fn edit_waiting(
        &mut self,
        dial: Option<DialIndex>,
        cx: &mut Context<S>,
        change: impl Fn(&mut FlowMut<'_, S>) -> Outcome,
    ) -> Outcome {
        let mut next = self.queues.awaiting_tunnel.first(ALL);
        while let Some(index) = next {
            next = self.queues.awaiting_tunnel.after(index);
            let binding = self.get(index)?.binding;
            if dial.is_none_or(|dial| binding == Binding::Dial(dial)) {
                change(&mut self.edit(index, cx)?)?;
            }
        }
        Ok(())
    }

    pub(crate) fn fail_waiting(
        &mut self,
        dial: Option<DialIndex>,
        error: Error,
        cx: &mut Context<S>,
    ) -> Outcome {
        self.edit_waiting(dial, cx, |flow| {
            flow.fail(error);
            Ok(())
        })
    }

    /// Fails every flow of a tunnel that is ending. Their exchanges no longer matter, so nothing is held back.
    pub(crate) fn fail_all(&mut self, tunnel: TunnelIndex, error: Error, cx: &mut Context<S>) -> Outcome {
        cx.memos.mute(tunnel);
        while let Some(index) = cx.tunnels.flows.pop(tunnel) {
            self.edit(index, cx)?.release_hold().fail(error);
        }
        Ok(())
    }

    /// Resets every flow of a tunnel that stays up.
    pub(crate) fn reset_all(&mut self, tunnel: TunnelIndex, reason: Reason, cx: &mut Context<S>) -> Outcome {
        let mut next = cx.tunnels.flows.first(tunnel);
        while let Some(index) = next {
            next = cx.tunnels.flows.after(index);
            if self.get(index)?.sync.reset.is_none() {
                self.edit(index, cx)?.reset(reason);
            }
        }
        Ok(())
    }

    /// Stops all flows from waiting for the end of an exchange, because the shaper is gone.
    pub(crate) fn release_holds(&mut self, cx: &mut Context<S>) -> Outcome {
        for index in self.table.indices() {
            if self.table.get(index).is_some_and(|flow| flow.rx_held && flow.owner != Owner::Free) {
                self.edit(index, cx)?.release_hold();
            }
        }
        Ok(())
    }

    /// Reviews the flows whose deadline has come.
    pub(crate) fn run_timers(&mut self, cx: &mut Context<S>) -> Outcome {
        let mut next = self.queues.timers.first(ALL);
        while let Some(index) = next {
            next = self.queues.timers.after(index);
            match self.get(index)?.next_review().ok_or(Skip::Bug)? {
                deadline if deadline > cx.clock.now => cx.clock.poll_by(deadline),
                _ => drop(self.edit(index, cx)?),
            }
        }
        Ok(())
    }

    /// Buffers as many bytes as there is room for. A write that takes none needs no review.
    pub(crate) fn write(&mut self, id: FlowId, bytes: &[u8], cx: &mut Context<S>) -> Result<usize, Error> {
        let window = self.memory.send_window(self.writable(id)?, cx);
        let flow = self.table.get_mut(id.index).ok_or(Error::BadHandle)?;
        let budget = self.memory.budget_of(flow, cx);
        let len = flow.tx.write(bytes, window, budget);
        flow.tx_blocked = len == 0 && !bytes.is_empty();
        if flow.tx_blocked && flow.tx.buffered() == 0 {
            self.edit_open(id, cx)?.release_hold().on_no_memory();
            return Err(Error::OutOfMemory);
        }
        if flow.tx_blocked {
            flow.reported = flow.readiness();
            return Err(Error::WouldBlock);
        }
        self.edit_open(id, cx)?.on_write(len as u64);
        Ok(len)
    }

    /// Lends `fill` the spare part of a flow's send buffer, and counts as written what it says that it has filled.
    pub(crate) fn write_in_place(
        &mut self,
        id: FlowId,
        cx: &mut Context<S>,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        let window = self.memory.send_window(self.writable(id)?, cx);
        let flow = self.table.get_mut(id.index).ok_or(Error::BadHandle)?;
        let spare = flow.tx.spare(window);
        let len = fill(spare).min(spare.len());
        if len > 0 {
            (flow.tx.written, flow.tx_blocked) = (flow.tx.written.wrapping_add(len as u64), false);
            self.edit_open(id, cx)?.on_write(len as u64);
        }
        Ok(len)
    }

    /// The flow with this handle, if the application may write to it.
    fn writable(&self, id: FlowId) -> Result<&Flow<S>, Error> {
        let flow = self.open(id)?;
        flow.visible_failure().or(flow.tx.closed.then_some(Error::Closed)).map_or(Ok(flow), Err)
    }

    // The three changes below only record what the guest has sent or is waiting for. They need no review.

    /// Records how far the reply to the peer has got. The caller updates its own queue of senders.
    pub(crate) fn set_reply(&mut self, index: FlowIndex, reply: Reply) -> Outcome {
        let sync = &mut self.table.get_mut(index).ok_or(Skip::Bug)?.sync;
        (sync.reply, sync.owes_echo) = (reply, sync.owes_echo && reply != Reply::None);
        Ok(())
    }

    /// Records that the shaper has been asked for an exchange.
    pub(crate) fn set_requested(&mut self, index: FlowIndex) -> Outcome {
        self.table.get_mut(index).ok_or(Skip::Bug)?.exchange = ExchangeState::Requested;
        self.queues.awaiting_exchange.remove(index);
        Ok(())
    }

    /// When a flow stops waiting for an anchored exchange. If it has only begun to wait, that becomes `deadline`.
    pub(crate) fn call_deadline(&mut self, index: FlowIndex, deadline: Instant) -> Outcome<Instant> {
        Ok(*self.table.get_mut(index).ok_or(Skip::Bug)?.call_deadline.get_or_insert(deadline))
    }
}
