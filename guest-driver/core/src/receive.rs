//! Routes the frames of a peer's payloads and memos to their flows. The peer is authentic, but not trusted to be
//! correct.

use pacer_abi::Limit;

use crate::client_leaks::ClientLeaks;
use crate::closes::{self, Close};
use crate::flow::{FlowMut, Flows, at_or_after};
use crate::frame::{self, Data, Frame, Preamble, State, Trailer};
use crate::tunnel::ReplayWindow;
use crate::{Context, LaneIndex, Outcome, Reason, Skip, Storage, TunnelIndex};

/// Where a payload came from, and the parts that it can change, borrowed while it is applied.
pub(crate) struct PayloadHandler<'a, S: Storage> {
    pub(crate) tunnel: TunnelIndex,
    /// Its exchange, if it came in a new slot of one.
    pub(crate) lane: Option<LaneIndex>,
    pub(crate) flows: &'a mut Flows<S>,
    pub(crate) cx: &'a mut Context<S>,
}

impl<S: Storage> PayloadHandler<'_, S> {
    /// `incarnation` is this guest's. A payload from or for an earlier one is stale.
    pub(crate) fn handle(&mut self, payload: &[u8], incarnation: u16) -> Outcome {
        let (preamble, mut frames) = frame::parse(payload).ok_or(Skip::Malformed)?;
        self.on_preamble(preamble)?;
        if preamble.to != 0 && preamble.to != incarnation {
            return Err(Skip::Stale);
        }
        for frame in &mut frames {
            let outcome = self.on_frame(&frame);
            self.cx.monitor.check(outcome);
        }
        for trailer in frames.trailers() {
            let tunnel = self.cx.tunnels.get_mut(self.tunnel).ok_or(Skip::Bug)?;
            match trailer {
                Trailer::Leak(..) if tunnel.is_client() => {}
                Trailer::Leak(leak, total) => {
                    tunnel.client_leaks.merge(leak, total, &mut self.cx.monitor.ledger)
                }
                Trailer::Version(version) => tunnel.peer.is_version_2 = version >= 2,
                Trailer::Closes(entries) => closes::parse(entries).for_each(|(number, close)| {
                    let outcome = self.on_close(number, close);
                    self.cx.monitor.check(outcome);
                }),
            }
        }
        Ok(())
    }

    fn on_close(&mut self, number: u32, close: Close) -> Outcome {
        match (self.flows.find(self.tunnel, number).map(|flow| flow.id.index), close) {
            (Some(index), _) => self.flows.edit(index, self.cx)?.on_close(close),
            (None, Close::Aborted | Close::Ending { fin: true, .. }) => {
                self.on_question(number, close == Close::Aborted)
            }
            (None, _) => Err(Skip::Stale),
        }
    }

    /// Notes the peer's pulse, and resets the tunnel's flows if its guest has restarted.
    fn on_preamble(&mut self, preamble: Preamble) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(self.tunnel).ok_or(Skip::Malformed)?;
        let (is_client, peer) = (tunnel.is_client(), &mut tunnel.peer);
        let restarted = peer.incarnation != 0 && peer.incarnation != preamble.from;
        if restarted && !at_or_after(preamble.from, peer.incarnation) {
            return Err(Skip::Stale);
        }
        if peer.incarnation != preamble.from || preamble.pulse.wrapping_sub(peer.pulse).cast_signed() > 0 {
            (peer.incarnation, peer.pulse, peer.silent_sweeps) = (preamble.from, preamble.pulse, 0);
        }
        if restarted {
            (peer.opened, peer.is_version_2) = (ReplayWindow::default(), false);
            if !is_client {
                tunnel.client_leaks = ClientLeaks::default();
            }
            self.flows.reset_all(self.tunnel, Reason::Unknown, self.cx)?;
        }
        Ok(())
    }

    fn on_frame(&mut self, frame: &Frame<'_>) -> Outcome {
        let (Frame::Data(Data { flow, .. }) | Frame::State(State { flow, .. }) | Frame::Gone(flow)) = *frame;
        let Some(found) = self.flows.find(self.tunnel, flow) else {
            return self.on_unknown_flow(flow, frame);
        };
        let (index, healthy) = (found.id.index, found.failure.is_none());
        match frame {
            Frame::Data(data) if healthy => self.flows.edit(index, self.cx)?.on_data(data, self.lane),
            Frame::State(state) if healthy || state.reset.is_some() => {
                self.flows.edit(index, self.cx)?.on_state(state)
            }
            Frame::Gone(_) => self.flows.edit(index, self.cx).map(|mut flow| flow.on_gone()),
            _ => Err(Skip::Stale),
        }
    }

    fn on_unknown_flow(&mut self, number: u32, frame: &Frame<'_>) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(self.tunnel).ok_or(Skip::Bug)?;
        let (steady, lane) = (tunnel.is_steady(), self.lane);
        match frame {
            // A flow must not open without an exchange in which to answer.
            Frame::Data(data) if steady || lane.is_some() => self.admit(number)?.on_data(data, lane),
            Frame::State(state) if state.ask && steady && state.reset.is_none() => {
                self.admit(number)?.on_state(state)
            }
            Frame::State(state) if state.ask => self.on_question(number, state.change != 0),
            _ => Err(Skip::Stale),
        }
    }

    /// Answers a peer that asks about a flow which has no state here.
    ///
    /// A tail can overtake its flow's request, which may then still open the flow. A change of state cannot: it is a reset,
    /// or a delivery check that follows the request. That flow must never open.
    fn on_question(&mut self, number: u32, is_change: bool) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(self.tunnel).ok_or(Skip::Bug)?;
        if is_change {
            tunnel.peer.opened.insert(number);
        }
        if tunnel.is_client() || tunnel.peer.opened.contains(number) {
            self.cx.memos.declare_gone(self.tunnel, number);
        }
        Ok(())
    }

    /// Opens a flow that a client names for the first time. If it cannot be opened, it is declared gone.
    fn admit(&mut self, number: u32) -> Outcome<FlowMut<'_, S>> {
        let tunnel = self.cx.tunnels.get_mut(self.tunnel).ok_or(Skip::Bug)?;
        let (is_new, client) = (!tunnel.is_client() && tunnel.peer.opened.insert(number), tunnel.client);
        let free = u64::from(self.flows.capacity).saturating_sub(self.cx.monitor.counters.open_flows);
        let (share, held) = (self.cx.config.policy().flows.map(u64::from), self.cx.clients.get(client).flows);
        if !is_new || self.cx.share_left(client, share, held.into(), free) == 0 {
            self.cx.memos.declare_gone(self.tunnel, number);
            if is_new {
                self.cx.refuse(if free == 0 { Limit::Flows } else { Limit::ClientFlows }, self.tunnel);
            }
            return Err(if is_new { Skip::Full } else { Skip::Stale });
        }
        self.flows.create(client, self.cx)?.bind_inward(self.tunnel, number)
    }
}
