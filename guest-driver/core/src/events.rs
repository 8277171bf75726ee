//! Applies the shaper's events to tunnels, lanes and flows.

use pacer_abi::word::split;
use pacer_abi::{Class, DialError, Event, Handle, Leak, MICROS, Nanos, Release, Report, Schedule, code_bits};

use crate::clients::digest;
use crate::dial::Dials;
use crate::flow::{ExchangeState, Flow, FlowMut, Flows};
use crate::tunnel::{Mode, key_holder};
use crate::{
    ALL, Context, DialIndex, Error, FlowId, FlowIndex, LaneIndex, Notice, Outcome, Region, ShaperLink, Skip,
    Step, Storage, TunnelIndex, count,
};

/// The parts that an event can change, borrowed while it is applied.
pub(crate) struct EventHandler<'a, M, S: Storage> {
    pub(crate) shaper: &'a mut ShaperLink<M>,
    pub(crate) dials: &'a mut Dials<S>,
    pub(crate) flows: &'a mut Flows<S>,
    pub(crate) cx: &'a mut Context<S>,
}

impl<M: Region, S: Storage> EventHandler<'_, M, S> {
    /// [`Skip::Malformed`] means that no correct shaper could have sent the event.
    pub(crate) fn handle(&mut self, event: &Event) -> Outcome {
        let cx = &mut *self.cx;
        match *event {
            Event::TunnelUp(ref up) => {
                let (tag, holder) = cx.tunnels.admitted.take().unzip();
                let tag = tag.or_else(|| cx.config.first_key(up.key.as_ref()?).map(digest));
                let holder = holder.or_else(|| key_holder(up, cx.config.keys()));
                let client = cx.clients.add_tunnel(tag, cx.clock.now);
                let tunnel = cx
                    .tunnels
                    .insert(up, client, holder)
                    .inspect_err(|_| cx.clients.remove_tunnel(client))?;
                cx.memos.mark_dirty(tunnel.index());
                cx.monitor.notify_about(Notice::TunnelUp(tunnel.info(cx.config.keys())), holder);
                // A steady tunnel can carry flows only once its lane has opened.
                if !matches!(tunnel.mode(), Mode::Steady) {
                    self.complete_dial(TunnelIndex(up.tunnel.index))?;
                }
            }
            Event::TunnelDown { tunnel, ending } => {
                let known = cx.tunnels.get(TunnelIndex(tunnel)).ok_or(Skip::Malformed)?;
                let (peer, holder) = (known.up.peer, known.holder(cx.config.keys()));
                self.drop_tunnel(TunnelIndex(tunnel), Error::TunnelEnded(ending))?;
                self.cx.monitor.notify_about(Notice::TunnelDown { peer, reason: ending }, holder);
            }
            Event::DialFailed { dial, error } => {
                let is_final = !(error == DialError::CellSize && self.dials.expects_larger_cells);
                let (id, dial) = self.dials.sent(DialIndex(dial)).ok_or(Skip::Stale)?;
                if is_final {
                    dial.error = Some(error);
                    self.flows.fail_waiting(Some(id.index), Error::Unreachable(error), cx)?;
                }
                cx.monitor.notify(Notice::DialFailed { dial: id, reason: error });
            }
            Event::Opened { lane, tunnel, token } => self.on_opened(lane, TunnelIndex(tunnel), token)?,
            Event::Anchored { lane } => self.on_anchored(LaneIndex(lane))?,
            Event::Scheduled { lane, ref class } => self.on_scheduled(LaneIndex(lane), class)?,
            Event::Lost { lane, repair, slot } => self.on_lost(LaneIndex(lane), repair, slot)?,
            Event::Spent { lane, taken } => self.on_spent(LaneIndex(lane), taken)?,
            Event::Arrived { lane } => self.on_arrived(LaneIndex(lane))?,
            Event::Ended { lane } => self.on_ended(LaneIndex(lane))?,
            Event::Lease { lane, running } => {
                cx.lanes.get_mut(LaneIndex(lane)).ok_or(Skip::Malformed)?.on_lease(running, cx.clock.now);
                cx.lanes.busy.push(ALL, LaneIndex(lane));
            }
            Event::Rejected(rejection) => cx.monitor.notify(Notice::Rejected(rejection)),
        }
        Ok(())
    }

    /// Like [`handle`](Self::handle), for a report.
    pub(crate) fn handle_report(&mut self, report: &Report) -> Outcome {
        let (lanes, monitor) = (&mut self.cx.lanes, &mut self.cx.monitor);
        match *report {
            Report::Waiting { lane } => {
                lanes.get_mut(LaneIndex(lane)).ok_or(Skip::Malformed)?.awaits_turn = true
            }
            Report::Postponed { lane, by } => {
                lanes.get_mut(LaneIndex(lane)).ok_or(Skip::Malformed)?.postponed = by
            }
            Report::LastSlot { lane, slot, time, standby: edition } => {
                let lane = lanes.get_mut(LaneIndex(lane)).ok_or(Skip::Malformed)?;
                lane.last_slot_age = self.shaper.end.clock().saturating_sub(time);
                if let Some((standby, edition)) = lane.standby.as_mut().zip(edition) {
                    standby.sent = Some((slot, edition));
                    count(&mut monitor.counters.payload_cells, 1);
                }
            }
            Report::Spacing { lane, spacing } => {
                lanes.get_mut(LaneIndex(lane)).ok_or(Skip::Malformed)?.on_spacing(spacing, self.cx.clock.now);
                lanes.busy.push(ALL, LaneIndex(lane));
            }
            Report::Options { tunnel, options } => {
                self.cx.tunnels.get_mut(TunnelIndex(tunnel)).ok_or(Skip::Malformed)?.options = options
            }
            Report::Expired { tunnel, token } => self.requester(token, TunnelIndex(tunnel))?.on_expired(),
            Report::Refused(limit, refusal) => monitor.refuse(limit, refusal),
            Report::Silence { tunnel, is_silent } => self.on_silence(TunnelIndex(tunnel), is_silent)?,
            Report::Restarted { tunnel, ago } => self.on_restarted(TunnelIndex(tunnel), ago)?,
            Report::Unopened { lane } => self.on_unopened(LaneIndex(lane))?,
            Report::Admitted { client, holder } => self.cx.tunnels.admitted = Some((client, holder)),
            Report::Denied { dial, denial } => {
                self.dials.sent(DialIndex(dial)).ok_or(Skip::Stale)?.1.denial = Some(denial)
            }
            _ => {}
        }
        Ok(())
    }

    /// While a server is silent, its dial counts as failing, and new flows wait for it.
    fn on_silence(&mut self, index: TunnelIndex, is_silent: bool) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(index).ok_or(Skip::Malformed)?;
        tunnel.peer.is_unreachable = is_silent;
        let Some(dial) = tunnel.up.dial else { return Ok(()) };
        let (id, dial) = self.dials.sent(DialIndex(dial)).ok_or(Skip::Stale)?;
        if is_silent {
            dial.error = Some(DialError::Silence);
            self.cx.monitor.notify(Notice::DialFailed { dial: id, reason: DialError::Silence });
            return Ok(());
        }
        self.cx.monitor.notify(Notice::TunnelUp(tunnel.info(&[])));
        self.complete_dial(index)
    }

    /// Has the flows that the tunnel's server cannot have heard of wait for the next tunnel. Any other fails, since its
    /// request may have been acted on.
    fn on_restarted(&mut self, index: TunnelIndex, ago: Nanos) -> Outcome {
        let is_steady = self.cx.tunnels.get(index).ok_or(Skip::Malformed)?.is_steady();
        let dial = self.give_up_tunnel(index)?;
        let (restart, mut next) = (self.cx.clock.now.minus(ago), self.cx.tunnels.flows.first(index));
        while let Some(id) = next {
            next = self.cx.tunnels.flows.after(id);
            let flow = self.flows.get(id)?;
            if flow.may_start_over() && (flow.opened_at > restart || !is_steady && flow.is_unsent()) {
                self.flows.edit(id, self.cx)?.start_over(dial)?;
            }
        }
        Ok(())
    }

    /// The same, for the flow of an exchange that the server never opened, if no earlier exchange took any of its bytes.
    fn on_unopened(&mut self, index: LaneIndex) -> Outcome {
        let lane = self.cx.lanes.get(index).ok_or(Skip::Malformed)?;
        let (tunnel, is_first) = (lane.tunnel, lane.start_offset == 0);
        let flow = self.flow(lane.flow)?;
        if is_first && flow.may_start_over() && flow.is_in(ExchangeState::Active(index), tunnel) {
            let (flow, dial) = (flow.id.index, self.give_up_tunnel(tunnel)?);
            self.flows.edit(flow, self.cx)?.start_over(dial)?;
        }
        Ok(())
    }

    /// Keeps new flows out of an outward tunnel that is about to end, and returns its dial.
    fn give_up_tunnel(&mut self, index: TunnelIndex) -> Outcome<DialIndex> {
        let dial = self.cx.tunnels.get(index).and_then(|tunnel| tunnel.up.dial).ok_or(Skip::Malformed)?;
        let (id, dial) = self.dials.sent(DialIndex(dial)).ok_or(Skip::Stale)?;
        dial.tunnel = None;
        Ok(id.index)
    }

    /// The flow that asked for an exchange with this token, if it still waits for one.
    fn requester(&mut self, token: u64, tunnel: TunnelIndex) -> Outcome<FlowMut<'_, S>> {
        let (serial, index) = split(token);
        let flow = self.flow(Some(FlowId { index: FlowIndex(index), serial }))?;
        let index =
            flow.is_in(ExchangeState::Requested, tunnel).then_some(flow.id.index).ok_or(Skip::Stale)?;
        self.flows.edit(index, self.cx)
    }

    /// Gives an outward tunnel to its dial and to the flows that waited for it.
    fn complete_dial(&mut self, index: TunnelIndex) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(index).ok_or(Skip::Bug)?;
        let Some(dial) = tunnel.up.dial else { return Ok(()) };
        let (id, dial) = self.dials.sent(DialIndex(dial)).ok_or(Skip::Stale)?;
        (dial.tunnel, dial.error, tunnel.lease_grid) = (Some(index), None, dial.lease_grid);
        self.flows.edit_waiting(Some(id.index), self.cx, |flow| flow.bind_outward(index))
    }

    /// Forgets a tunnel if it is up, and fails its flows.
    pub(crate) fn drop_tunnel(&mut self, index: TunnelIndex, error: Error) -> Outcome {
        let Some((dial, client)) = self.cx.tunnels.get(index).map(|tunnel| (tunnel.up.dial, tunnel.client))
        else {
            return Ok(());
        };
        self.cx.clients.remove_tunnel(client);
        self.cx.tunnels.up.remove(index);
        self.flows.fail_all(index, error, self.cx)?;
        // In place, so that its key is wiped where it lies.
        *self.cx.tunnels.table.get_mut(index).ok_or(Skip::Bug)? = None;
        self.cx.memos.clear(index);
        while self.cx.lanes.unclaimed.pop(index).is_some() {}
        if let Some((_, dial)) = dial.and_then(|dial| self.dials.sent(DialIndex(dial))) {
            dial.tunnel.take_if(|tunnel| *tunnel == index);
        }
        Ok(())
    }

    /// The flow that a lane was given, if it has one and that still exists.
    fn flow(&self, id: Option<FlowId>) -> Outcome<&Flow<S>> {
        self.flows.lookup(id).ok_or(Skip::Stale)
    }

    fn edit_flow(&mut self, id: Option<FlowId>) -> Outcome<FlowMut<'_, S>> {
        self.flows.edit(self.flow(id)?.id.index, self.cx)
    }

    fn on_opened(&mut self, handle: Handle, tunnel_index: TunnelIndex, token: u64) -> Outcome {
        let tunnel = self.cx.tunnels.get_mut(tunnel_index).ok_or(Skip::Malformed)?;
        let lane = self.cx.lanes.open(handle, tunnel, self.cx.clock.now)?;
        count(&mut self.cx.monitor.opportunities, 1);
        match tunnel.mode() {
            Mode::Steady => {
                tunnel.steady_lane = Some(lane);
                self.cx.lanes.busy.push(ALL, lane);
                self.cx.memos.mark_dirty(tunnel_index);
                self.complete_dial(tunnel_index)?;
            }
            Mode::Server(_) => {}
            Mode::Client(class) if class.anchored.is_some() => {
                self.cx.lanes.unclaimed.push(tunnel_index, lane)
            }
            Mode::Client(class) => self.requester(token, tunnel_index)?.start_request(lane, &class)?,
        }
        Ok(())
    }

    fn on_anchored(&mut self, index: LaneIndex) -> Outcome {
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Malformed)?;
        let tunnel = self.cx.tunnels.get(lane.tunnel).ok_or(Skip::Malformed)?;
        let Mode::Server(class) = tunnel.mode() else { return Err(Skip::Malformed) };
        let delay = class.indicator_at.unwrap_or(class.delay).saturating_add(lane.postponed);
        // A domain's clock stands still while its guest is late, and no standby cell makes up for that.
        lane.cork(
            if self.shaper.end.domain_interval().is_some() { delay >> 1 } else { delay },
            self.cx.clock.now,
        );
        let (flow, was_held) = (lane.flow, core::mem::take(&mut lane.awaits_turn));
        self.cx.lanes.busy.push(ALL, index);
        self.cx.trace(self.flow(flow)?.trace_id, Step::Anchor, 0);
        if was_held {
            self.edit_flow(flow)?.release_hold();
        }
        Ok(())
    }

    fn on_scheduled(&mut self, index: LaneIndex, class: &Class) -> Outcome {
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Malformed)?;
        let Schedule::Exchange(schedule) = class.schedule else { return Err(Skip::Malformed) };
        (lane.slots, lane.budget) = (Some(schedule.cells), schedule.extend);
        lane.set_lookahead(schedule.spacing);
        let (flow, in_force) = (lane.flow, lane.indicator.filter(|(_, name)| *name == class.name));
        if let (Some((_, name)), None) = (lane.indicator, in_force) {
            self.cx.monitor.late_indicator(name);
        }
        self.edit_flow(flow)?.on_scheduled(in_force.map(|(number, _)| number));
        Ok(())
    }

    /// Answers a loss with the cell that left in that slot.
    fn on_lost(&mut self, index: LaneIndex, repair: u32, slot: u64) -> Outcome {
        let (end, Context { lanes, clock, monitor, .. }) = (&mut self.shaper.end, &mut *self.cx);
        let handle = lanes.get(index).ok_or(Skip::Malformed)?.handle;
        lanes.reclaim(index, end, clock.now, monitor)?;
        let cell = lanes.get(index).ok_or(Skip::Bug)?.cell_in_slot(slot, end)?;
        end.repair(handle, repair, cell);
        count(&mut monitor.counters.retransmissions, cell.is_some().into());
        Ok(())
    }

    fn on_spent(&mut self, index: LaneIndex, taken: u32) -> Outcome {
        self.cx.lanes.unclaimed.remove(index);
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Malformed)?;
        lane.on_taken(taken, self.cx.clock.now, &mut self.cx.monitor);
        lane.end_offset = Some(0);
        let is_client = self.cx.tunnels.get(lane.tunnel).is_some_and(|tunnel| tunnel.is_client());
        let (flow, age) = (lane.flow, lane.last_slot_age);
        if lane.awaits_turn {
            return self.edit_flow(flow).map(|mut flow| flow.on_missed_turn());
        }
        self.edit_flow(flow)?.on_last_slot(index, taken, age, is_client)
    }

    fn on_arrived(&mut self, index: LaneIndex) -> Outcome {
        let lane = self.cx.lanes.get(index).ok_or(Skip::Malformed)?;
        let (id, tunnel) = lane.flow.zip(self.cx.tunnels.get(lane.tunnel)).ok_or(Skip::Stale)?;
        let request_missed = lane.taken == 0 && lane.standby.is_none_or(|standby| standby.sent.is_none());
        let (duration, mode) = (self.cx.clock.now.since(lane.since), tunnel.mode());
        let tunnel = lane.tunnel;
        if matches!(mode, Mode::Client(class) if class.release == Release::Immediate) {
            self.cx.charge_client(tunnel, Leak::ImmediateRelease, code_bits(duration / MICROS));
        }
        if self.flow(Some(id))?.exchange == ExchangeState::Active(index) {
            self.flows.edit(id.index, self.cx)?.on_response(request_missed);
            // The review has run, and has decided whether the request needs another exchange.
            let flow = self.flow(Some(id))?;
            if flow.exchange == ExchangeState::Needed && !flow.needs_continuation() {
                self.cx.charge_client(tunnel, Leak::RequestSpill, 0);
            }
        }
        Ok(())
    }

    /// Every cell that left has been acknowledged, or the tunnel is ending.
    fn on_ended(&mut self, index: LaneIndex) -> Outcome {
        let lane = self.cx.lanes.close(index)?;
        if let Some(tunnel) = self.cx.tunnels.get_mut(lane.tunnel)
            && tunnel.steady_lane.take_if(|steady| *steady == index).is_some()
        {
            let mut next = self.cx.tunnels.flows.first(lane.tunnel);
            while let Some(flow) = next {
                next = self.cx.tunnels.flows.after(flow);
                self.flows.edit(flow, self.cx)?.on_steady_lane_closed(lane.backlog() > 0);
            }
        }
        let mut flow = self.edit_flow(lane.flow)?;
        if lane.awaits_turn && lane.end_offset.is_none() {
            // Its tunnel is ending, and the application is spared a request that it could not answer.
            flow.discard_request();
        }
        flow.on_lane_closed(index, lane.end_offset.unwrap_or(0));
        Ok(())
    }
}
