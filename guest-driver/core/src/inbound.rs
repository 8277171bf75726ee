//! What a peer's payloads and memos mean for flows. The peer is authentic, but not trusted to be correct.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Leak, MILLIS, code_bits};

use crate::buffer::Storage;
use crate::flow::{Check, Owed, Turn, reached};
use crate::frame::{self, Data, Frame, Preamble, State};
use crate::state::{Mode, Opened};
use crate::{Error, Guest, Reason, Step};

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Takes in a payload. `lane` is its exchange, if it came in a new slot of one.
    pub(crate) fn on_payload(&mut self, tunnel: u32, lane: Option<u32>, payload: &[u8]) -> Option<()> {
        let (preamble, frames) = frame::parse(payload)?;
        self.on_preamble(tunnel, preamble)?;
        let mode = self.tables.tunnel(tunnel)?.mode()?;
        for frame in frames {
            match frame {
                Frame::Data(data) => self.on_data(tunnel, mode, lane, &data),
                Frame::State(state) => self.on_state(tunnel, mode, &state),
                Frame::Gone(number) => self.on_gone(tunnel, number),
            };
        }
        Some(())
    }

    /// Notices a peer that has restarted. `None` means that the payload is from, or for, an earlier guest.
    fn on_preamble(&mut self, index: u32, preamble: Preamble) -> Option<()> {
        let known = self.tables.tunnel(index)?.peer;
        if known != 0 && known != preamble.from {
            reached(preamble.from, known).then_some(())?;
            self.reset_flows(index, Reason::Unknown);
            self.tables.tunnel(index)?.opened = Opened::default();
        }
        let tunnel = self.tables.tunnel(index)?;
        if known != preamble.from || preamble.pulse.wrapping_sub(tunnel.pulse).cast_signed() > 0 {
            (tunnel.peer, tunnel.pulse, tunnel.silent) = (preamble.from, preamble.pulse, 0);
        }
        (preamble.to == 0 || preamble.to == self.incarnation).then_some(())
    }

    /// Opens a flow that a client names for the first time. One for which there is no room is gone at once.
    fn admit(&mut self, tunnel_index: u32, number: u32) -> Option<u32> {
        let tunnel = self.tables.tunnel(tunnel_index)?;
        let is_new = !tunnel.is_client() && tunnel.opened.insert(number);
        let Some(id) = is_new.then(|| self.create()).flatten() else {
            self.declare_gone(tunnel_index, number);
            return None;
        };
        self.bind(id.index, tunnel_index, number);
        self.unaccepted.push(&mut self.flows, id.index);
        Some(id.index)
    }

    fn on_data(&mut self, tunnel: u32, mode: Mode, lane: Option<u32>, data: &Data<'_>) -> Option<()> {
        let index = match self.find(tunnel, data.flow) {
            // A flow must not open without an exchange in which to answer.
            None if lane.is_none() && !matches!(mode, Mode::Steady) => return None,
            None => self.admit(tunnel, data.flow)?,
            Some(index) => index,
        };
        let flow = self.flows.get_mut(index as usize).filter(|flow| flow.failure.is_none())?;
        flow.talk.owed = Owed::Yes;
        let (was_complete, before) = (flow.rx.is_complete(), flow.rx.received);
        if let Err(reason) = flow.rx.insert(data, &mut self.budget) {
            return self.reset(index, reason);
        }
        let arrived = flow.rx.received.wrapping_sub(before);
        let unforeseen = matches!(mode, Mode::Client(_)) && flow.turn == Turn::Idle && !flow.tx.closed;
        if unforeseen && !was_complete && flow.rx.is_complete() {
            let idle = self.now.saturating_sub(flow.idle_since);
            self.charge(Leak::LateClose, code_bits(idle / MILLIS));
        }
        self.trace(index, Step::Arrival, arrived);
        if let Some(lane) = lane.and_then(|lane| self.tables.lane(lane)) {
            lane.request = lane.request.saturating_add(data.bytes.len() as u64);
        }
        let unused = |lane: &u32| {
            self.tables.lane(*lane).is_some_and(|lane| lane.flow.is_none() && lane.tunnel == tunnel)
        };
        match lane.filter(unused) {
            Some(lane) if matches!(mode, Mode::Server(_)) => self.give_lane(index, lane),
            _ => self.review(index),
        }
    }

    fn on_state(&mut self, tunnel: u32, mode: Mode, state: &State) -> Option<()> {
        let index = match self.find(tunnel, state.flow) {
            Some(index) => index,
            None if matches!(mode, Mode::Steady) && state.reset.is_none() && state.ask => {
                self.admit(tunnel, state.flow)?
            }
            None => return self.on_stray_state(tunnel, state),
        };
        if let Some(reason) = state.reset {
            // What it had confirmed by then was delivered all the same.
            let _ = self.flows.get_mut(index as usize)?.tx.confirm(state.received, 0);
            return self.fail(index, Error::Reset(reason));
        }
        let flow = self.flows.get_mut(index as usize).filter(|flow| flow.failure.is_none())?;
        if let Err(reason) = flow.tx.confirm(state.received, state.room) {
            return self.reset(index, reason);
        }
        let talk = &mut flow.talk;
        if reached(state.change, talk.heard) {
            talk.heard = state.change;
        }
        if reached(state.echo, talk.confirmed) && reached(talk.change, state.echo) {
            talk.confirmed = state.echo;
        }
        if state.ask {
            talk.owed = Owed::Yes;
        }
        match flow.check {
            Check::Asking { offset, change } if reached(talk.confirmed, change) && flow.tx.acked < offset => {
                self.on_gap(index, mode)
            }
            _ => self.review(index),
        }
    }

    /// A state of a flow that is not here.
    fn on_stray_state(&mut self, index: u32, state: &State) -> Option<()> {
        let tunnel = self.tables.tunnel(index)?;
        // A tail can overtake its flow's request. A change cannot: it is a reset, or a check after the request
        // has settled. Either way the flow must never open.
        if state.change != 0 && state.ask {
            tunnel.opened.insert(state.flow);
        }
        let is_over = tunnel.is_client() || tunnel.opened.contains(state.flow);
        (state.ask && is_over).then(|| self.declare_gone(index, state.flow))?
    }

    /// The peer holds nothing of a flow. If its own stream was complete, it had all of ours too, because a
    /// guest lets go of a sound flow only then.
    fn on_gone(&mut self, tunnel: u32, number: u32) -> Option<()> {
        let index = self.find(tunnel, number)?;
        let flow = self.flows.get_mut(index as usize)?;
        if flow.failure.is_none() && flow.tx.closed && flow.rx.is_complete() {
            let _ = flow.tx.confirm(flow.tx.written.wrapping_add(1), 0);
            return self.review(index);
        }
        self.fail(index, Error::Reset(Reason::Unknown))
    }
}
