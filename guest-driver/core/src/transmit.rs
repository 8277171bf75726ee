//! Builds padded cells from the flows' streams, queues them in lanes, and frees them once they are acknowledged.
//!
//! A partial cell wastes a slot if more bytes follow. So none is built until shortly before the first slot, and a
//! lane never has two waiting. A response that is written in time therefore has its class's whole capacity, and a
//! trickle of bytes waits two slots at most. Where slots are far apart it waits little more than one, because each
//! partial cell is then built just before its own slot.

use pacer_abi::{Command, Leak, MICROS, Nanos, SECONDS, code_bits};

use crate::flow::{DeliveryCheck, ExchangeState, Flows};
use crate::frame::{Builder, DATA_HEADER};
use crate::lane::{Lane, Lease};
use crate::tunnel::{Mode, Tunnel};
use crate::{ALL, Context, Instant, LaneIndex, Outcome, Region, ShaperLink, Skip, Storage};

/// How long a lane is extended for a response that has not begun.
const MAX_RESPONSE_WAIT: Nanos = 5 * SECONDS;

/// How much data there is for a lane's next cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pending {
    Nothing,
    /// Less than a cell, and more may follow.
    Partial,
    /// A whole cell, or the end of the lane's one flow.
    Enough,
}

/// The parts that building cells can change, borrowed while the lanes are served.
pub(crate) struct Transmitter<'a, M, S: Storage> {
    pub(crate) shaper: &'a mut ShaperLink<M>,
    pub(crate) flows: &'a mut Flows<S>,
    pub(crate) cx: &'a mut Context<S>,
}

impl<M: Region, S: Storage> Transmitter<'_, M, S> {
    /// Serves the busy lanes. `scratch` has room for one payload.
    pub(crate) fn serve(&mut self, scratch: &mut [u8]) {
        let mut next = self.cx.lanes.busy.first(ALL);
        while let Some(index) = next {
            let outcome = self.serve_lane(index, scratch);
            next = self.cx.lanes.busy.after(index);
            self.cx.lanes.busy.set(ALL, index, self.cx.monitor.check(outcome) == Some(true));
        }
    }

    /// Returns whether the next poll must serve the lane again.
    fn serve_lane(&mut self, index: LaneIndex, scratch: &mut [u8]) -> Outcome<bool> {
        self.cx.lanes.reclaim(index, &self.shaper.end, self.cx.clock.now, &mut self.cx.monitor)?;
        self.start_delivery_checks(index)?;
        while self.queue_cell(index, scratch)? {}
        self.signal_demand(index)
    }

    fn lane_and_tunnel(&self, index: LaneIndex) -> Outcome<(&Lane, &Tunnel)> {
        let lane = self.cx.lanes.get(index).ok_or(Skip::Bug)?;
        // A correct shaper ends a tunnel's lanes before the tunnel.
        Ok((lane, self.cx.tunnels.get(lane.tunnel).ok_or(Skip::Malformed)?))
    }

    /// Asks the peer about the flows whose cells in a steady lane have been acknowledged.
    fn start_delivery_checks(&mut self, index: LaneIndex) -> Outcome {
        let &Lane { tunnel, freed, .. } = self.lane_and_tunnel(index)?.0;
        while let Some(flow) = self.cx.tunnels.awaiting_acks.first(tunnel) {
            let DeliveryCheck::AwaitingAcks { offset, position } = self.flows.get(flow)?.check else {
                return Err(Skip::Bug);
            };
            if freed.wrapping_sub(position).cast_signed() < 0 {
                break;
            }
            self.flows.edit(flow, self.cx)?.check_delivery(offset);
        }
        Ok(())
    }

    fn pending(&self, index: LaneIndex) -> Outcome<Pending> {
        let (lane, tunnel) = self.lane_and_tunnel(index)?;
        if tunnel.steady_lane == Some(index) {
            let (mut pending, mut missing) = (Pending::Nothing, tunnel.capacity(1));
            for flow in self.cx.tunnels.sending.iter(lane.tunnel) {
                let frame = self.flows.get(flow)?.tx.sendable().saturating_add(DATA_HEADER as u64);
                missing = missing.saturating_sub(frame);
                if missing == 0 {
                    return Ok(Pending::Enough);
                }
                pending = Pending::Partial;
            }
            return Ok(pending);
        }
        let Some(flow) = self.flows.lookup(lane.flow) else { return Ok(Pending::Nothing) };
        if !flow.is_in(ExchangeState::Active(index), lane.tunnel)
            || flow.failure.is_some()
            || !lane.has_slot()
        {
            return Ok(Pending::Nothing);
        }
        // A request's first cell tells the server which flow the exchange is for, so it is sent even if it is
        // empty.
        let is_first = tunnel.is_client() && lane.queued == 0;
        Ok(match flow.tx.sendable() {
            bytes if bytes >= tunnel.capacity(1) || flow.tx.fin_is_sendable() => Pending::Enough,
            bytes if bytes > 0 || is_first => Pending::Partial,
            _ => Pending::Nothing,
        })
    }

    /// Queues one more cell if the lane should have one, and returns whether it did.
    fn queue_cell(&mut self, index: LaneIndex, scratch: &mut [u8]) -> Outcome<bool> {
        let (pending, now) = (self.pending(index)?, self.cx.clock.now);
        let (lane, tunnel) = self.lane_and_tunnel(index)?;
        // An exchange gets all of its cells at once if there are buffers to spare, so that a late guest costs it
        // nothing. A steady lane's queue stays short, because other flows wait behind it.
        let keep_short = self.cx.lanes.pool.is_scarce() || tunnel.steady_lane.is_some();
        let is_full = lane.queued.wrapping_sub(lane.freed) >= self.cx.lanes.depth;
        if pending == Pending::Nothing || is_full || keep_short && lane.backlog() >= lane.lookahead {
            return Ok(false);
        }
        let uncork_time = lane.uncork_time(now);
        if pending == Pending::Partial && (now < uncork_time || lane.partial.is_some()) {
            if now < uncork_time {
                self.cx.clock.poll_by(uncork_time);
            }
            return Ok(false);
        }

        let payload = scratch.get_mut(..tunnel.up.payload as usize).ok_or(Skip::Bug)?;
        let mut builder = Builder::new(payload, self.shaper.preamble(tunnel.peer.incarnation));
        let &Lane { handle, tunnel, flow, queued: position, .. } = lane;
        let offset = flow.map_or(Ok(0), |id| self.flows.get(id.index).map(|flow| flow.tx.sent))?;
        let Some(cell) = self.cx.lanes.pool.allocate(index, offset) else { return Ok(false) };
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?;
        lane.queued = position.wrapping_add(1);
        if pending == Pending::Partial {
            lane.partial = Some(lane.queued);
        }
        if let Some(flow) = flow {
            self.flows.edit(flow.index, self.cx)?.write_frame(&mut builder)?;
        } else {
            // The flows of a steady tunnel take turns: the review puts one that has more bytes at the back.
            while builder.room() > DATA_HEADER
                && let Some(flow) = self.cx.tunnels.sending.pop(tunnel)
            {
                self.flows.edit(flow, self.cx)?.write_frame(&mut builder)?;
            }
        }
        self.cx.memos.piggyback(tunnel, &mut builder, self.flows)?;
        builder.finish();
        self.shaper.end.queue(handle, position, cell.0, payload);
        Ok(true)
    }

    /// Whether the lane should be extended although it has nothing to send, because its response has not begun.
    /// No response is due to an empty request, or to one that fills its slots and so goes on in another exchange.
    fn awaits_response(&self, lane: &Lane, tunnel: &Tunnel) -> bool {
        let flow = self.flows.lookup(lane.flow).filter(|_| lane.extensible && lane.end_offset.is_none());
        let (Some(flow), Mode::Server(class)) = (flow, tunnel.mode()) else { return false };
        let not_begun = flow.tx.written == lane.start_offset && !flow.tx.closed && flow.failure.is_none();
        let is_due = (1..tunnel.capacity(class.request_cells)).contains(&lane.request_bytes);
        not_begun && is_due && self.cx.clock.now < lane.since.plus(MAX_RESPONSE_WAIT)
    }

    /// Tells the shaper whether the lane needs a lease or an extension, and returns whether the lane is still busy.
    fn signal_demand(&mut self, index: LaneIndex) -> Outcome<bool> {
        let has_data = self.pending(index)? != Pending::Nothing;
        let (lane, tunnel) = self.lane_and_tunnel(index)?;
        let is_steady = tunnel.steady_lane == Some(index);
        let wants_slots = has_data || self.awaits_response(lane, tunnel);
        // The shaper sees queued cells for itself. A flag that outlived them would renew a lease for nothing.
        let more = if is_steady { has_data && lane.backlog() == 0 } else { lane.extensible && wants_slots };
        let stalled = lane.lease == Lease::Lapsed && (has_data || lane.backlog() > 0);
        let needs_lease = is_steady && tunnel.is_client() && (stalled || lane.lease == Lease::Needed);

        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?;
        if core::mem::replace(&mut lane.more, more) != more {
            self.shaper.end.set_more(lane.handle, more);
        }
        let is_busy = wants_slots || lane.queued != lane.freed;
        Ok(needs_lease && !self.start_lease(index)? || is_busy)
    }

    /// Asks for a client's lease at the next point of its tunnel's grid, and returns whether it has.
    fn start_lease(&mut self, index: LaneIndex) -> Outcome<bool> {
        let Context { lanes, tunnels, clock, .. } = &mut *self.cx;
        let lane = lanes.get_mut(index).ok_or(Skip::Bug)?;
        let &Tunnel { ref up, lease_grid, .. } = tunnels.get(lane.tunnel).ok_or(Skip::Bug)?;
        let on_grid = clock.now.0.checked_next_multiple_of(lease_grid).map_or(clock.now, Instant);
        let start = *lane.lease_start.get_or_insert(on_grid);
        if clock.now < start {
            clock.poll_by(start);
            return Ok(false);
        }
        if self.shaper.send(&Command::Open { tunnel: up.tunnel, token: 0 }, clock).is_err() {
            return Ok(false);
        }
        (lane.lease, lane.lease_start) = (Lease::Requested, None);
        // The application has seen at what times the earlier leases brought data, so this one's time can show them.
        if lane.had_lease {
            let steps = start.since(lane.since).div_ceil(lease_grid.max(MICROS));
            let tunnel = lane.tunnel;
            self.cx.charge_client(tunnel, Leak::LeaseRenewal, code_bits(steps));
        }
        Ok(true)
    }
}
