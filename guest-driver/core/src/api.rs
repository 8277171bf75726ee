//! What an application does with flows. No call blocks, and each leaves work for the next poll.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Name, Nanos, Schedule};

use crate::buffer::Storage;
use crate::flow::{Flow, Owner, Turn};
use crate::state::Mode;
use crate::{DialId, Error, FlowId, Guest, Readiness, Reason, Step, TunnelInfo};

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Opens a flow in a dial's tunnel. It can be written at once, and waits for the tunnel if that is not up.
    pub fn connect(&mut self, dial: DialId, now: Nanos) -> Result<FlowId, Error> {
        self.tick(now);
        let tunnel = self.control.dial(dial).ok_or(Error::BadHandle)?.tunnel;
        let id = self.create().ok_or(Error::TooMany)?;
        if let Some(tunnel) = tunnel {
            self.bind_outward(id.index, tunnel);
        } else {
            held(&mut self.flows, id)?.dial = dial.index;
            self.unbound.push(&mut self.flows, id.index);
        }
        self.review(id.index);
        Ok(id)
    }

    /// The next flow that a client has opened.
    pub fn accept(&mut self) -> Option<FlowId> {
        let index = self.unaccepted.pop(&mut self.flows)?;
        self.id(index)
    }

    /// Whether [`accept`](Self::accept) has a flow.
    pub fn can_accept(&self) -> bool {
        !self.unaccepted.is_empty()
    }

    /// A flow's tunnel, until the flow has ended on the wire.
    pub fn flow_info(&self, id: FlowId) -> Option<TunnelInfo> {
        self.tables.tunnels.get(self.flow(id)?.tunnel as usize)?.info(self.control.keys())
    }

    /// Reads bytes. `Ok(0)` for a buffer that is not empty is the end of the stream, and means that every byte
    /// of it was read.
    pub fn read(&mut self, id: FlowId, buffer: &mut [u8]) -> Result<usize, Error> {
        self.peek(id, buffer).inspect(|&len| self.consume(id, len))
    }

    /// Like [`read`](Self::read), but the bytes stay until they are [consumed](Self::consume). It is for a caller
    /// whose own copy can fail.
    pub fn peek(&mut self, id: FlowId, buffer: &mut [u8]) -> Result<usize, Error> {
        let flow = held(&mut self.flows, id)?;
        let len = flow.rx.peek(buffer);
        if len == 0 && !buffer.is_empty() && !flow.rx.end_released {
            return Err(flow.visible_failure().unwrap_or(Error::WouldBlock));
        }
        Ok(len)
    }

    /// Drops bytes that [`peek`](Self::peek) has shown.
    pub fn consume(&mut self, id: FlowId, len: usize) {
        if let Ok(flow) = held(&mut self.flows, id) {
            self.counters.bytes_read = self.counters.bytes_read.wrapping_add(flow.rx.consume(len));
            self.review(id.index);
        }
    }

    /// Writes as many bytes as there is room for. At a client this may start an exchange, which is public.
    pub fn write(&mut self, id: FlowId, bytes: &[u8], now: Nanos) -> Result<usize, Error> {
        self.tick(now);
        let flow = held(&mut self.flows, id)?;
        if let Some(error) = flow.visible_failure().or(flow.tx.closed.then_some(Error::Closed)) {
            return Err(error);
        }
        let len = flow.tx.write(bytes, flow.window, &mut self.budget);
        flow.cramped = len == 0 && !bytes.is_empty();
        if flow.cramped {
            flow.shown = flow.readiness();
            return Err(if flow.tx.buffered() == 0 { Error::OutOfMemory } else { Error::WouldBlock });
        }
        self.counters.bytes_written = self.counters.bytes_written.wrapping_add(len as u64);
        let tunnel = self.tables.tunnel(flow.tunnel).filter(|tunnel| tunnel.is_client() && len > 0);
        if let Some(lane) = tunnel.and_then(|tunnel| tunnel.lane)
            && !flow.tx.ends_in_tls_alert()
        {
            self.want_lease(lane);
        }
        self.trace(id.index, Step::Write, len as u64);
        self.review(id.index);
        Ok(len)
    }

    /// Ends the stream that this side writes. The other direction goes on.
    pub fn shutdown(&mut self, id: FlowId) -> Result<(), Error> {
        let flow = held(&mut self.flows, id)?;
        let failure = flow.visible_failure().filter(|_| !(flow.tx.closed && flow.tx.is_acked()));
        if !core::mem::replace(&mut flow.tx.closed, true) {
            self.trace(id.index, Step::Close, 0);
        }
        self.review(id.index);
        failure.map_or(Ok(()), Err)
    }

    /// Whether the application has ended the stream that it writes.
    pub fn is_shut_down(&self, id: FlowId) -> bool {
        self.flow(id).is_none_or(|flow| flow.tx.closed)
    }

    /// Succeeds once the peer's guest has confirmed every byte written so far.
    pub fn delivered(&self, id: FlowId) -> Result<(), Error> {
        let flow = self.flow(id).ok_or(Error::BadHandle)?;
        if flow.is_delivered() { Ok(()) } else { Err(flow.visible_failure().unwrap_or(Error::WouldBlock)) }
    }

    /// Why a flow has failed, if it has.
    pub fn failure(&self, id: FlowId) -> Option<Error> {
        self.flow(id).map_or(Some(Error::BadHandle), Flow::visible_failure)
    }

    /// Resets a flow, so that its peer gets an error. The handle stays open.
    pub fn abort(&mut self, id: FlowId) {
        if let Ok(flow) = held(&mut self.flows, id) {
            flow.holding = false;
            self.reset(id.index, Reason::Aborted);
        }
    }

    /// Gives a handle back. What was written is still sent; bytes that nobody reads then reset the flow.
    pub fn close(&mut self, id: FlowId) {
        let _ = self.shutdown(id);
        if let Ok(flow) = held(&mut self.flows, id) {
            flow.owner = Owner::Guest { spurned: false };
            self.unaccepted.remove(&mut self.flows, id.index);
            self.ready.remove(&mut self.flows, id.index);
            self.review(id.index);
        }
    }

    /// Names the class of the response to the request that a flow is receiving, or has just received.
    ///
    /// The class becomes public. The shaper reads it once, `indicator_at` after the whole request has arrived;
    /// a call that only just misses that moment succeeds, and is reported as a [`Notice`](crate::Notice).
    pub fn indicate(&mut self, id: FlowId, class: Name) -> Result<(), Error> {
        self.flow(id).ok_or(Error::BadHandle)?;
        let mut classes = (0..).zip(self.control.classes());
        let (number, &named) = classes.find(|(_, known)| known.name == class).ok_or(Error::UnknownClass)?;
        self.trace(id.index, Step::Indicator, u64::from(number));
        let flow = held(&mut self.flows, id)?;
        let tunnel =
            self.tables.tunnel(flow.tunnel).ok_or(flow.visible_failure().unwrap_or(Error::LateIndicator))?;
        let is_own = tunnel.up.is_some_and(|up| up.class.name == class);
        match (tunnel.mode(), named.schedule) {
            (Some(Mode::Server(own)), _) if is_own && own.indicator_at.is_none() => return Ok(()),
            (Some(Mode::Server(own)), Schedule::Exchange(named)) if is_own || own.may_name(&named) => {}
            _ => return Err(Error::Invalid),
        }
        if let Turn::Running(lane) = flow.turn
            && let Some(lane) = self.tables.lane(lane)
        {
            if lane.slots.is_none() {
                lane.named = Some((number, class));
                self.end.indicate(lane.handle, number);
                return Ok(());
            }
            if flow.named.map_or(is_own, |in_force| in_force == number) {
                return Ok(());
            }
        }
        self.late_indicator(class);
        Err(Error::LateIndicator)
    }

    /// Which calls on a flow would not block. For a handle that is not open, none would.
    pub fn readiness(&self, id: FlowId) -> Readiness {
        let closed = Readiness { readable: true, writable: true, delivered: true, ended: true, failed: true };
        self.flow(id).map_or(closed, Flow::readiness)
    }

    /// The next flow on which something has become possible since a call last found it blocked.
    pub fn poll_ready(&mut self) -> Option<FlowId> {
        let index = self.ready.pop(&mut self.flows)?;
        self.id(index)
    }

    pub(crate) fn id(&self, index: u32) -> Option<FlowId> {
        Some(FlowId { index, serial: self.flows.get(index as usize)?.serial })
    }

    fn flow(&self, id: FlowId) -> Option<&Flow<S>> {
        self.flows.get(id.index()).filter(|flow| flow.serial == id.serial && flow.owner == Owner::Application)
    }
}

fn held<S: Storage>(flows: &mut [Flow<S>], id: FlowId) -> Result<&mut Flow<S>, Error> {
    named(flows, id).filter(|flow| flow.owner == Owner::Application).ok_or(Error::BadHandle)
}

/// The flow with this name, whoever holds it.
pub(crate) fn named<S: Storage>(flows: &mut [Flow<S>], id: FlowId) -> Option<&mut Flow<S>> {
    flows.get_mut(id.index()).filter(|flow| flow.serial == id.serial && flow.owner != Owner::Nobody)
}
