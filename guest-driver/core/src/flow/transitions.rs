//! What the application, the shaper and the peer can do to a flow. Each method records only the change itself, and
//! leaves its consequences to the review.

use pacer_abi::{Exchange, Leak, MILLIS, Nanos, Release, code_bits};

use super::{Binding, DeliveryCheck, ExchangeState, FlowMut, Owner, Reply, at_or_after};
use crate::closes::Close;
use crate::frame::{Builder, Data, State};
use crate::tunnel::Mode;
use crate::{
    ALL, DialIndex, Error, FlowId, LaneIndex, Notice, Outcome, Overrun, Reason, Skip, Step, Storage,
    TunnelIndex, count,
};

/// Exchanges in a row that a request may miss. A guest that is always that slow would otherwise try for ever.
const MAX_MISSED_EXCHANGES: u8 = 8;

/// Opening and ending.
impl<S: Storage> FlowMut<'_, S> {
    /// Starts a client's new flow in its dial's tunnel, or has it wait for that.
    pub(crate) fn connect(&mut self, dial: DialIndex, tunnel: Option<TunnelIndex>) -> Outcome<FlowId> {
        self.flow.binding = Binding::Dial(dial);
        self.queues.awaiting_tunnel.push(ALL, self.flow.id.index);
        tunnel.map_or(Ok(()), |tunnel| self.bind_outward(tunnel))?;
        Ok(self.flow.id)
    }

    /// Takes a client's unanswered flow out of its tunnel, to send it all again in the dial's next.
    pub(crate) fn start_over(&mut self, dial: DialIndex) -> Outcome {
        if let ExchangeState::Active(lane) = self.flow.exchange {
            self.cx.lanes.get_mut(lane).ok_or(Skip::Bug)?.flow = None;
        }
        self.release_hold().unbind();
        let flow = &mut *self.flow;
        flow.restarts = flow.restarts.saturating_add(1);
        flow.tx.rewind(0);
        (flow.exchange, flow.had_exchange, flow.call_deadline, flow.check, flow.sync) = Default::default();
        self.connect(dial, None).map(drop)
    }

    /// Puts a client's flow into its tunnel, under the next number.
    pub(crate) fn bind_outward(&mut self, index: TunnelIndex) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(index).ok_or(Skip::Bug)?;
        let Some(next) = tunnel.next_flow_number.checked_add(1) else {
            self.fail(Error::TooMany);
            return Ok(());
        };
        let number = core::mem::replace(&mut tunnel.next_flow_number, next);
        if let Mode::Client(class) = tunnel.mode() {
            self.flow.exchange = ExchangeState::New;
            self.flow.deadline =
                class.anchored.is_none().then_some(self.cx.clock.now.plus(class.greeting_delay));
        } else {
            self.flow.sync.announce();
            self.cx.lanes.need_lease(tunnel);
        }
        self.queues.awaiting_tunnel.remove(self.flow.id.index);
        self.bind(index, number)
    }

    /// Puts a server's new flow into its tunnel, and queues it for `accept`.
    pub(crate) fn bind_inward(mut self, tunnel: TunnelIndex, number: u32) -> Outcome<Self> {
        self.queues.unaccepted.push(ALL, self.flow.id.index);
        if self.cx.tunnels.get(tunnel).is_some_and(|tunnel| tunnel.is_steady()) {
            self.pace_accept();
        }
        self.bind(tunnel, number).map(|()| self)
    }

    fn bind(&mut self, index: TunnelIndex, number: u32) -> Outcome {
        let (flow, tunnel) = (&mut *self.flow, self.cx.tunnels.get(index).ok_or(Skip::Bug)?);
        let ((up, down), class, mode) = (tunnel.initial_credit(), tunnel.up.class.name, tunnel.mode());
        (flow.tx.credit, flow.rx.granted) = if tunnel.is_client() { (up, down) } else { (down, up) };
        flow.window = flow.window.max(up.saturating_mul(2));
        (flow.binding, flow.number) = (Binding::Tunnel(index), number);
        self.cx.tunnels.flows.push(index, flow.id.index);
        self.queues.by_number.push(self.queues.bucket(index, number), flow.id.index);
        if self.cx.monitor.trace.is_some() {
            let class = self.cx.config.find_class(class).map_or(u64::MAX, |(number, _)| number.into());
            self.cx.trace(flow.trace_id, Step::Open, class);
            if let Mode::Steady = mode {
                self.cx.trace(flow.trace_id, Step::Tunnel, index.0.into());
            }
        }
        Ok(())
    }

    /// Takes the flow out of its tunnel, and tells the peer that it is gone.
    pub(super) fn unbind(&mut self) {
        let (index, cx) = (self.flow.id.index, &mut *self.cx);
        if let Binding::Tunnel(tunnel) = core::mem::take(&mut self.flow.binding) {
            cx.memos.declare_gone(tunnel, self.flow.number);
        }
        self.flow.deadline = None;
        for lists in [
            &mut cx.tunnels.flows,
            &mut cx.tunnels.sending,
            &mut cx.tunnels.awaiting_acks,
            &mut cx.memos.senders,
        ] {
            lists.remove(index);
        }
        self.queues.by_number.remove(index);
        self.queues.awaiting_tunnel.remove(index);
        self.queues.awaiting_exchange.remove(index);
    }

    /// Fails the flow at this end. It stays in its tunnel, to tell the peer until that confirms.
    pub(crate) fn reset(&mut self, reason: Reason) {
        if self.flow.sync.reset.is_none() && self.flow.binding != Binding::None {
            self.flow.sync.reset = Some(reason);
            self.flow.sync.announce();
            self.record_failure(Error::Reset(reason));
        }
    }

    /// Fails a flow whose peer need not be told, because it knows or is gone.
    pub(crate) fn fail(&mut self, error: Error) {
        self.record_failure(error);
        self.unbind();
    }

    fn record_failure(&mut self, error: Error) {
        let (flow, cx) = (&mut *self.flow, &mut *self.cx);
        if flow.failure.is_some() {
            return;
        }
        flow.failure = Some(error);
        count(&mut cx.monitor.counters.failures, 1);
        // An abort is the application's own message, so it leaks only when a client receives it: only a client's
        // reaction can cause a packet. Every other reset is charged at both ends.
        let received_by_client =
            flow.sync.reset.is_none() && flow.tunnel(&cx.tunnels).is_some_and(|t| t.is_client());
        if matches!(error, Error::Reset(reason) if reason != Reason::Aborted || received_by_client) {
            cx.monitor.charge(Leak::Reset, code_bits(cx.clock.now.since(flow.opened_at) / MILLIS));
        }
    }

    pub(super) fn overrun(&mut self, kind: Overrun) -> Outcome {
        let own = &self.flow.tunnel(&self.cx.tunnels).ok_or(Skip::Bug)?.up.class;
        let indicated =
            self.flow.indicated_class.and_then(|number| self.cx.config.classes().get(number as usize));
        self.cx.monitor.notify(Notice::Overrun { class: indicated.unwrap_or(own).name, kind });
        count(&mut self.cx.monitor.counters.overruns, 1);
        self.cx.trace(self.flow.trace_id, Step::Overrun, 0);
        self.reset(Reason::Overrun);
        Ok(())
    }

    /// Stops hiding what has arrived from the application.
    pub(crate) fn release_hold(&mut self) -> &mut Self {
        self.flow.rx_held = false;
        self
    }
}

/// The application's calls.
impl<S: Storage> FlowMut<'_, S> {
    pub(super) fn on_write(&mut self, len: u64) {
        count(&mut self.cx.monitor.counters.bytes_written, len);
        // A TLS alert starts no lease, because it can travel as a tail.
        if let Some(tunnel) =
            self.flow.tunnel(&self.cx.tunnels).filter(|_| len > 0 && !self.flow.tx.ends_in_tls_alert())
        {
            self.cx.lanes.need_lease(tunnel);
        }
        self.cx.trace(self.flow.trace_id, Step::Write, len);
    }

    pub(crate) fn consume(&mut self, len: usize) {
        count(&mut self.cx.monitor.counters.bytes_read, self.flow.rx.consume(len));
    }

    pub(crate) fn shutdown(&mut self) -> Result<(), Error> {
        let failure =
            self.flow.visible_failure().filter(|_| !(self.flow.tx.closed && self.flow.tx.is_acked()));
        if !core::mem::replace(&mut self.flow.tx.closed, true) {
            self.cx.trace(self.flow.trace_id, Step::Close, 0);
        }
        failure.map_or(Ok(()), Err)
    }

    pub(crate) fn orphan(&mut self) {
        self.flow.owner = Owner::Orphan { unread_after_close: false };
        self.queues.unaccepted.remove(self.flow.id.index);
        self.queues.ready.remove(self.flow.id.index);
    }
}

/// The course of an exchange.
impl<S: Storage> FlowMut<'_, S> {
    /// Gives a client's flow the lane for its request.
    pub(crate) fn start_request(&mut self, lane: LaneIndex, class: &Exchange) -> Outcome {
        self.flow.rx_held = class.release == Release::End && self.flow.failure.is_none();
        self.flow.call_deadline = None;
        self.take_lane(lane)
    }

    fn take_lane(&mut self, index: LaneIndex) -> Outcome {
        let (flow, lane) = (&mut *self.flow, self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?);
        (lane.flow, lane.start_offset) = (Some(flow.id), flow.tx.sent);
        if lane.awaits_turn {
            flow.rx_held = true;
            if self.queues.unaccepted.key_of(flow.id.index).is_some() {
                self.queues.unaccepted.remove(flow.id.index);
                flow.awaits_turn = true;
            }
        }
        // A continuation keeps its response's class, which is public already. The client's own may be far too small.
        if let Some(number) = flow.indicated_class.filter(|_| flow.continuation.asked().is_some())
            && let Some(class) = self.cx.config.classes().get(number as usize)
        {
            lane.indicate(number, class);
            lane.inherits_indicator = true;
        }
        (flow.exchange, flow.had_exchange, flow.indicated_class) = (ExchangeState::Active(index), true, None);
        flow.continuation.on_exchange();
        Ok(())
    }

    /// The shaper has dropped a client's request, which waited too long for a lane.
    pub(crate) fn on_expired(&mut self) {
        self.give_up(Reason::Unsent);
    }

    /// A request has waited too long in the server's queue. The application never sees it.
    pub(crate) fn on_missed_turn(&mut self) {
        self.discard_request().give_up(Reason::Unsent);
    }

    /// Drops a request that has not had its turn.
    pub(crate) fn discard_request(&mut self) -> &mut Self {
        self.flow.rx.discard();
        self.release_hold()
    }

    /// The flow has stopped waiting for an anchored exchange.
    pub(crate) fn on_uncalled(&mut self) {
        self.give_up(Reason::Uncalled);
    }

    /// Fails a flow that got no exchange. The peer is told only if it knows of the flow.
    fn give_up(&mut self, reason: Reason) {
        if self.flow.had_exchange {
            self.flow.exchange = ExchangeState::Idle;
            self.reset(reason);
        } else {
            self.fail(Error::Reset(reason));
        }
    }

    pub(crate) fn on_scheduled(&mut self, indicated_class: Option<u32>) {
        self.flow.indicated_class = indicated_class;
    }

    /// Writes the flow's next data frame into a cell that has room for one.
    pub(crate) fn write_frame(&mut self, cell: &mut Builder<'_>) -> Outcome {
        self.flow.tx.write_frame(self.flow.number, cell).or(Err(Skip::Bug))
    }

    /// The lane's last slot left `age` ago, and its slots took `taken` cells. The bytes of the other cells are unsent
    /// again, except for those that a standby cell carried.
    pub(crate) fn on_last_slot(
        &mut self,
        index: LaneIndex,
        taken: u32,
        age: Nanos,
        is_client: bool,
    ) -> Outcome {
        let flow = &mut *self.flow;
        if let Some(offset) = self.cx.lanes.first_untaken_offset(index) {
            flow.tx.rewind(offset);
        }
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?;
        flow.tx.sent = flow.tx.sent.max(lane.standby.and_then(|standby| standby.sent_up_to()).unwrap_or(0));
        (lane.end_offset, flow.idle_since) = (Some(flow.tx.sent_end()), self.cx.clock.now.minus(age));
        if !is_client && flow.exchange == ExchangeState::Active(index) {
            (flow.exchange, flow.continuation.budget) = (ExchangeState::Idle, lane.budget);
            self.cx.monitor.could_continue |= lane.budget.is_some();
            // If every slot was used and the lane was still not extended, the response was too large, not late.
            if lane.budget.is_some()
                && lane.slots < Some(taken)
                && flow.tx.unsent() > 0
                && flow.failure.is_none()
            {
                let [at_least, capacity] =
                    [flow.tx.written, flow.tx.sent].map(|end| end.saturating_sub(lane.start_offset));
                return self.continue_or_overrun(Overrun::TooLarge { at_least, capacity });
            }
        }
        Ok(())
    }

    /// A steady tunnel has lost its lane. Every cell that left is settled, but `had_backlog` says that others did not leave.
    pub(crate) fn on_steady_lane_closed(&mut self, had_backlog: bool) {
        if had_backlog {
            self.flow.tx.rewind(0);
            self.flow.check = DeliveryCheck::None;
        } else if self.flow.tx.acked < self.flow.tx.sent_end() && self.flow.failure.is_none() {
            self.check_delivery(self.flow.tx.sent_end());
        }
    }

    /// A client's response is complete: the application may see it, and the flow may have another exchange.
    /// `request_missed` says that no cell was ready for any request slot, so the server never saw the request.
    pub(crate) fn on_response(&mut self, request_missed: bool) {
        let flow = &mut *self.release_hold().flow;
        flow.missed_exchanges = if request_missed && flow.failure.is_none() {
            flow.missed_exchanges.saturating_add(1)
        } else {
            0
        };
        let retry = (1..MAX_MISSED_EXCHANGES).contains(&flow.missed_exchanges);
        flow.exchange = if retry { ExchangeState::Needed } else { ExchangeState::Idle };
        if flow.missed_exchanges == MAX_MISSED_EXCHANGES {
            self.reset(Reason::Unsent);
        }
    }

    /// The shaper has ended an exchange that carried the flow up to `end_offset`.
    pub(crate) fn on_lane_closed(&mut self, lane: LaneIndex, end_offset: u64) {
        if self.flow.exchange == ExchangeState::Active(lane) {
            // Only the end of its tunnel cuts an exchange short, and that event is next. Until then, `Requested`
            // keeps the flow from asking for another exchange.
            self.release_hold().flow.exchange = ExchangeState::Requested;
        } else if self.flow.tx.acked < end_offset && self.flow.failure.is_none() {
            self.check_delivery(end_offset);
        }
    }

    /// Asks whether the peer's guest has the stream up to `offset`, whose cells have all been acknowledged.
    pub(crate) fn check_delivery(&mut self, offset: u64) {
        self.flow.check = DeliveryCheck::AwaitingReply { offset, change: self.flow.sync.announce() };
    }
}

/// The peer's frames.
impl<S: Storage> FlowMut<'_, S> {
    /// `lane` is the exchange in whose slot the frame came, if any.
    pub(crate) fn on_data(&mut self, data: &Data<'_>, lane: Option<LaneIndex>) -> Outcome {
        let (flow, cx) = (&mut *self.flow, &mut *self.cx);
        let tunnel = flow.tunnel(&cx.tunnels).ok_or(Skip::Bug)?;
        let (mode, tunnel_index) = (tunnel.mode(), tunnel.index());
        // Since when a client has had no exchange or lease running.
        let idle_since = match mode {
            Mode::Client(_) => Some(flow.idle_since).filter(|_| flow.exchange == ExchangeState::Idle),
            Mode::Steady if tunnel.is_client() => cx.lanes.lapsed_since(tunnel),
            _ => None,
        };
        flow.sync.reply = Reply::Due;
        let (was_complete, before) = (flow.rx.is_complete(), flow.rx.received);
        let budget = self.memory.budget_of(flow, cx);
        if let Err(reason) = flow.rx.insert(data, budget) {
            if reason == Reason::NoMemory {
                self.on_no_memory()
            } else {
                self.reset(reason)
            }
            return Ok(());
        }
        if let Some(since) = idle_since.filter(|_| !flow.tx.closed && !was_complete && flow.rx.is_complete())
        {
            cx.charge_client(tunnel_index, Leak::LateClose, code_bits(cx.clock.now.since(since) / MILLIS));
        }
        cx.trace(flow.trace_id, Step::Arrival, flow.rx.received.wrapping_sub(before));
        let Some((index, lane)) = lane.and_then(|index| Some((index, cx.lanes.get_mut(index)?))) else {
            return Ok(());
        };
        lane.request_bytes = lane.request_bytes.saturating_add(data.bytes.len() as u64);
        // At a server, the first frame of a request says which flow the response belongs to.
        if matches!(mode, Mode::Server(_))
            && lane.flow.is_none()
            && flow.binding == Binding::Tunnel(lane.tunnel)
        {
            self.take_lane(index)?;
        }
        Ok(())
    }

    pub(crate) fn on_state(&mut self, state: &State) -> Outcome {
        let flow = &mut *self.flow;
        let is_client = flow.tunnel(&self.cx.tunnels).is_some_and(|tunnel| tunnel.is_client());
        if let Some(number) = state.continuation().filter(|_| is_client) {
            flow.continuation.on_asked(number);
            let is_healthy = flow.failure.is_none();
            return if is_healthy {
                self.on_state(&State { room: 0, reset: None, ..*state })
            } else {
                Ok(())
            };
        }
        if let Some(reason) = state.reset {
            // What the peer confirmed before its reset was still delivered.
            let _ = flow.tx.confirm(state.received, 0);
            self.fail(Error::Reset(reason));
            return Ok(());
        }
        if let Err(reason) = flow.tx.confirm(state.received, state.room) {
            self.reset(reason);
            return Ok(());
        }
        let sync = &mut flow.sync;
        if at_or_after(state.change, sync.peer_change) {
            sync.peer_change = state.change;
        }
        if at_or_after(state.echo, sync.confirmed) && at_or_after(sync.change, state.echo) {
            sync.confirmed = state.echo;
        }
        if state.ask {
            (sync.reply, sync.owes_echo) = (Reply::Due, true);
        }
        if let DeliveryCheck::AwaitingReply { offset, change } = flow.check
            && (at_or_after(sync.confirmed, change) && flow.tx.acked < offset)
        {
            // The peer's guest lacks bytes. Only a steady flow has slots in which to send them again.
            if let Mode::Steady = flow.tunnel(&self.cx.tunnels).ok_or(Skip::Bug)?.mode() {
                flow.tx.rewind(0);
                flow.check = DeliveryCheck::None;
                count(&mut self.cx.monitor.counters.repairs, 1);
            } else {
                self.reset(Reason::Gap);
            }
        }
        Ok(())
    }

    /// An entry in the peer's list of closes.
    pub(crate) fn on_close(&mut self, close: Close) -> Outcome {
        let flow = &mut *self.flow;
        match close {
            Close::Gone => self.on_gone(),
            Close::Aborted => self.fail(Error::Reset(Reason::Aborted)),
            Close::Ending { .. } if flow.failure.is_some() => {}
            Close::Ending { fin, has_all } => {
                if has_all && flow.tx.confirm(flow.tx.written.wrapping_add(1), 0).is_err() {
                    self.reset(Reason::Protocol);
                } else if fin {
                    let end = Data { flow: flow.number, offset: flow.rx.received, fin, bytes: &[] };
                    return self.on_data(&end, None);
                }
            }
        }
        Ok(())
    }

    /// The peer has no state for the flow. If its own stream was complete, it had all of ours too, because a guest
    /// frees a healthy flow only when both directions are complete.
    pub(crate) fn on_gone(&mut self) {
        let flow = &mut *self.flow;
        if flow.failure.is_none() && flow.tx.closed && flow.rx.is_complete() {
            let _ = flow.tx.confirm(flow.tx.written.wrapping_add(1), 0);
        } else {
            self.fail(Error::Reset(Reason::Unknown));
        }
    }
}
