//! What an application does with flows. No call blocks, and each leaves work for the next poll.

use core::ops::Deref;

use pacer_abi::word::Word;
use pacer_abi::{DialError, Holder, Name, Nanos, Schedule};

use crate::clients::NO_CLIENT;
use crate::flow::{ExchangeState, Flow};
use crate::tunnel::Mode;
use crate::{ALL, DialId, Error, FlowId, Guest, Instant, Readiness, Reason, Step, Storage, TunnelInfo};

impl<W: Word, M: Deref<Target = [W]>, S: Storage> Guest<M, S> {
    /// Opens a flow in a dial's tunnel. It can be written at once, and waits for the tunnel if that is not up.
    pub fn connect(&mut self, dial: DialId, now: Nanos) -> Result<FlowId, Error> {
        self.cx.clock.advance(Instant(now));
        let tunnel = self.dials.get(dial).ok_or(Error::BadHandle)?.working_tunnel();
        if self.dials.is_unusable(dial) {
            return Err(Error::Unreachable(DialError::Forbidden));
        }
        let outcome =
            self.flows.create(NO_CLIENT, &mut self.cx).and_then(|mut flow| flow.connect(dial.index, tunnel));
        self.cx.monitor.check(outcome).ok_or(Error::TooMany)
    }

    /// The next flow that a client has opened.
    pub fn accept(&mut self) -> Option<FlowId> {
        let index = self.flows.queues.unaccepted.pop(ALL)?;
        Some(self.cx.monitor.check(self.flows.get(index))?.id)
    }

    /// Whether [`accept`](Self::accept) has a flow.
    pub fn can_accept(&self) -> bool {
        self.flows.queues.unaccepted.first(ALL).is_some()
    }

    /// A flow's tunnel, until the flow has ended on the wire.
    pub fn flow_info(&self, id: FlowId) -> Option<TunnelInfo> {
        Some(self.flows.open(id).ok()?.tunnel(&self.cx.tunnels)?.info(self.cx.config.keys()))
    }

    /// The client that opened a flow, for as long as [`flow_info`](Self::flow_info) has its tunnel and its key is in force.
    pub fn holder(&self, id: FlowId) -> Option<Holder> {
        self.flows.open(id).ok()?.tunnel(&self.cx.tunnels)?.holder(self.cx.config.keys())
    }

    /// Reads bytes. `Ok(0)` for a buffer that is not empty is the end of the stream, and means that every byte
    /// of it was read.
    pub fn read(&mut self, id: FlowId, buffer: &mut [u8]) -> Result<usize, Error> {
        self.peek(id, buffer).inspect(|&len| self.consume(id, len))
    }

    /// Like [`read`](Self::read), but the bytes stay until they are [consumed](Self::consume). It is for a caller
    /// whose own copy can fail.
    pub fn peek(&mut self, id: FlowId, buffer: &mut [u8]) -> Result<usize, Error> {
        let flow = self.flows.open(id)?;
        let len = flow.rx.peek(buffer);
        if len == 0 && !buffer.is_empty() && !flow.rx.end_released {
            return Err(flow.visible_failure().unwrap_or(Error::WouldBlock));
        }
        Ok(len)
    }

    /// Like [`peek`](Self::peek), with no copy: some of the bytes that could be read now, where they lie. If there are
    /// none, a read tells why.
    pub fn peek_in_place(&self, id: FlowId) -> &[u8] {
        self.flows.open(id).map(|flow| flow.rx.unread()).unwrap_or_default()
    }

    /// Drops bytes that [`peek`](Self::peek) has shown.
    pub fn consume(&mut self, id: FlowId, len: usize) {
        if let Ok(mut flow) = self.flows.edit_open(id, &mut self.cx) {
            flow.consume(len);
        }
    }

    /// Writes as many bytes as there is room for. At a client this may start an exchange, which is public.
    pub fn write(&mut self, id: FlowId, bytes: &[u8], now: Nanos) -> Result<usize, Error> {
        self.cx.clock.advance(Instant(now));
        self.flows.write(id, bytes, &mut self.cx)
    }

    /// Like [`write`](Self::write), with no copy: `fill` gets free space in the flow's buffer, and returns how many bytes
    /// it has put at its start.
    ///
    /// Only `write` grows that buffer or waits for it, so the space may be empty. It holds old bytes, perhaps another flow's.
    pub fn write_in_place(
        &mut self,
        id: FlowId,
        now: Nanos,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        self.cx.clock.advance(Instant(now));
        self.flows.write_in_place(id, &mut self.cx, fill)
    }

    /// Ends the stream that this side writes. The other direction goes on.
    pub fn shutdown(&mut self, id: FlowId) -> Result<(), Error> {
        self.flows.edit_open(id, &mut self.cx)?.shutdown()
    }

    /// Whether the application has ended the stream that it writes.
    pub fn is_shut_down(&self, id: FlowId) -> bool {
        self.flows.open(id).map_or(true, |flow| flow.tx.closed)
    }

    /// Succeeds once the peer's guest has confirmed every byte written so far.
    pub fn delivered(&self, id: FlowId) -> Result<(), Error> {
        let flow = self.flows.open(id)?;
        if flow.is_delivered() { Ok(()) } else { Err(flow.visible_failure().unwrap_or(Error::WouldBlock)) }
    }

    /// Why a flow has failed, if it has.
    pub fn failure(&self, id: FlowId) -> Option<Error> {
        self.flows.open(id).map_or_else(Some, Flow::visible_failure)
    }

    /// Resets a flow, so that its peer gets an error. The handle stays open.
    pub fn abort(&mut self, id: FlowId) {
        if self.flows.open(id).is_ok_and(|flow| flow.sync.reset.is_none() || flow.rx_held)
            && let Ok(mut flow) = self.flows.edit_open(id, &mut self.cx)
        {
            flow.release_hold().reset(Reason::Aborted);
        }
    }

    /// Closes a handle. What was written is still sent; if received bytes are left unread, the flow is then reset.
    pub fn close(&mut self, id: FlowId) {
        let _ = self.shutdown(id);
        if let Ok(mut flow) = self.flows.edit_open(id, &mut self.cx) {
            flow.orphan();
        }
    }

    /// Names the class of the response to the request that a flow is receiving, or has just received.
    ///
    /// The class becomes public. The shaper reads it once, `indicator_at` after the whole request has arrived;
    /// a call that only just misses that moment succeeds, and is reported as a [`Notice`](crate::Notice).
    pub fn indicate(&mut self, id: FlowId, class: Name) -> Result<(), Error> {
        let (flow, cx) = (self.flows.open(id)?, &mut self.cx);
        let (number, &named) = cx.config.find_class(class).ok_or(Error::UnknownClass)?;
        cx.trace(flow.trace_id, Step::Indicator, number.into());
        let tunnel =
            flow.tunnel(&cx.tunnels).ok_or(flow.visible_failure().unwrap_or(Error::LateIndicator))?;
        let is_own = tunnel.up.class.name == class;
        match (tunnel.mode(), named.schedule) {
            (Mode::Server(own), _) if is_own && own.indicator_at.is_none() => return Ok(()),
            (Mode::Server(own), Schedule::Exchange(named)) if is_own || own.may_name(&named) => {}
            _ => return Err(Error::Invalid),
        }
        if let ExchangeState::Active(lane) = flow.exchange
            && let Some(lane) = cx.lanes.get_mut(lane)
        {
            if lane.slots.is_none() {
                lane.indicate(number, &named);
                self.shaper.end.indicate(lane.handle, number);
                return Ok(());
            }
            if flow.indicated_class.map_or(is_own, |in_force| in_force == number) {
                return Ok(());
            }
        }
        cx.monitor.late_indicator(class);
        Err(Error::LateIndicator)
    }

    /// Which calls on a flow would not block. For a handle that is not open, none would.
    pub fn readiness(&self, id: FlowId) -> Readiness {
        let closed = Readiness { readable: true, writable: true, delivered: true, ended: true, failed: true };
        self.flows.open(id).map_or(closed, Flow::readiness)
    }

    /// The next flow on which something has become possible since a call last found it blocked.
    pub fn poll_ready(&mut self) -> Option<FlowId> {
        let index = self.flows.queues.ready.pop(ALL)?;
        Some(self.cx.monitor.check(self.flows.get(index))?.id)
    }
}
