//! Builds padded cells from the flows' streams, queues them in lanes, and frees them once they are acknowledged.
//!
//! A partial cell wastes a slot if more bytes follow. So none is built until shortly before the first slot, and a
//! lane never has two waiting. A response that is written in time therefore has its class's whole capacity, and a
//! trickle of bytes waits two slots at most. Where slots are far apart it waits little more than one, because each
//! partial cell is then built just before its own slot.
//!
//! A guest may wake too late to build that cell. So bytes that are held back also go into the lane's standby cell at once.

use pacer_abi::{Command, Leak, MICROS, Nanos, SECONDS, code_bits};

use crate::flow::{DeliveryCheck, ExchangeState, Flows};
use crate::frame::{Builder, DATA_HEADER};
use crate::lane::{Lane, Lease, Standby};
use crate::tunnel::{Mode, Tunnel};
use crate::{ALL, Context, Instant, LaneIndex, Outcome, Region, ShaperLink, Skip, Storage};

/// How long a lane is extended for a response that has not begun, if its client cannot be asked for a continuation.
const MAX_RESPONSE_WAIT: Nanos = 5 * SECONDS;

/// The cells that are built between the prefetch of a buffer and its use.
const PREFETCH_DISTANCE: usize = 2;

/// How much data there is for a lane's next cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pending {
    Nothing,
    /// Less than a cell, and more may follow.
    Partial,
    /// A whole cell, or the end of the lane's one flow.
    Enough,
}

/// Where a lane's next buffer comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Supply {
    Reserved,
    Borrowed,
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
        let lane = self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?;
        if let Some((number, _)) = lane.indicator.filter(|_| core::mem::take(&mut lane.inherits_indicator)) {
            self.shaper.end.indicate(lane.handle, number);
        }
        let taken = lane.taken;
        self.cx.lanes.reclaim(index, &self.shaper.end, self.cx.clock.now, &mut self.cx.monitor)?;
        // A flow that could need a continuation keeps its bytes until their cells are taken. Its review frees them.
        let (lane, _) = self.lane_and_tunnel(index)?;
        if let Some(flow) =
            self.flows.lookup(lane.flow).filter(|_| lane.budget.is_some() && lane.taken != taken)
        {
            self.flows.edit(flow.id.index, self.cx)?;
        }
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
            || lane.awaits_turn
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
        if pending == Pending::Nothing {
            return Ok(false);
        }
        let (uncork_time, supply) = (lane.uncork_time(now), self.supply(lane, tunnel));
        let has_standby =
            self.shaper.is_version_2() && !tunnel.is_steady() && !self.shaper.end.has_interval();
        // With a standby cell it is safe to wait until the cells before it have nearly all left.
        let is_early = lane.partial.is_some() || has_standby && lane.backlog() >= lane.lookahead;
        if pending == Pending::Partial && (now < uncork_time || is_early) {
            if now < uncork_time {
                self.cx.clock.poll_by(uncork_time);
            }
            if let Some(supply) = supply.filter(|_| has_standby) {
                self.write_standby(index, supply, scratch)?;
            }
            return Ok(false);
        }
        let Some(supply) = supply else { return Ok(false) };

        let payload = scratch.get_mut(..tunnel.up.payload as usize).ok_or(Skip::Bug)?;
        let mut builder = Builder::new(payload, self.shaper.preamble(tunnel.peer.incarnation));
        let (&Lane { handle, tunnel, flow, queued: position, .. }, is_client) = (lane, tunnel.is_client());
        let offset = flow.map_or(Ok(0), |id| self.flows.get(id.index).map(|flow| flow.tx.sent))?;
        let Some(cell) = self.cx.lanes.pool.allocate(index, offset) else { return Ok(false) };
        if supply == Supply::Borrowed {
            self.cx.lanes.borrow(index)?;
        }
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
        if is_client {
            builder.version();
        }
        builder.finish();
        self.shaper.end.queue(handle, position, cell.0, payload);
        self.prefetch_buffer();
        Ok(true)
    }

    /// A free buffer is still in the cache of the shaper's core. Taking it from there costs more than building a cell, so
    /// that starts a few cells early.
    fn prefetch_buffer(&self) {
        let upcoming = self.cx.lanes.pool.upcoming(PREFETCH_DISTANCE);
        if let Some(words) = upcoming.and_then(|cell| self.shaper.end.cell(cell.0)) {
            self.flows.memory.budget.storage.prefetch_for_write(words);
        }
    }

    /// Where a lane gets another buffer, if it may have one.
    ///
    /// An exchange gets all of its cells at once if it can, so that a late guest costs it nothing. A steady lane's queue
    /// stays short, because other flows wait behind it.
    fn supply(&self, lane: &Lane, tunnel: &Tunnel) -> Option<Supply> {
        if lane.held() >= self.cx.lanes.depth {
            return None;
        }
        if self.shaper.is_version_2() && matches!(tunnel.mode(), Mode::Server(_)) {
            if u64::from(lane.held().saturating_sub(lane.borrowed)) < lane.reserved() {
                return Some(Supply::Reserved);
            }
            if !lane.is_extended() {
                return None;
            }
        }
        let (pool, has_promises) =
            (&self.cx.lanes.pool, self.shaper.is_version_2() && self.cx.config.has_exchange_class());
        let keep_short = tunnel.is_steady() || pool.is_scarce(has_promises);
        // Beyond what it needs soon, a lane takes no more than it leaves, so that a stalled one starves no other.
        let beyond_need = lane.borrowed.saturating_sub(lane.lookahead) as usize;
        let may_borrow =
            beyond_need < pool.to_lend(has_promises) && !(keep_short && lane.backlog() >= lane.lookahead);
        may_borrow.then_some(Supply::Borrowed)
    }

    /// Whether a lane's standby cell holds all the bytes that its flow could send.
    fn is_on_standby(&self, lane: &Lane) -> bool {
        let end = self.flows.lookup(lane.flow).map(|flow| flow.tx.sent.wrapping_add(flow.tx.sendable()));
        lane.standby.zip(end).is_some_and(|(standby, end)| standby.extent == (lane.queued, end))
    }

    /// Copies the bytes that wait for their cell to fill into the lane's standby cell.
    fn write_standby(&mut self, index: LaneIndex, supply: Supply, scratch: &mut [u8]) -> Outcome {
        let (lane, tunnel) = self.lane_and_tunnel(index)?;
        let Some(flow) = self.flows.lookup(lane.flow).filter(|_| !self.is_on_standby(lane)) else {
            return Ok(());
        };
        let payload = scratch.get_mut(..tunnel.up.payload as usize).ok_or(Skip::Bug)?;
        let mut builder = Builder::new(payload, self.shaper.preamble(tunnel.peer.incarnation));
        let (end, _) = flow.tx.copy_frame(flow.number, &mut builder)?;
        builder.version();
        builder.finish();

        let &Lane { handle, queued, standby, .. } = lane;
        let Some(cell) = standby.map(|standby| standby.cell).or_else(|| self.cx.lanes.pool.take()) else {
            return Ok(());
        };
        if standby.is_none() && supply == Supply::Borrowed {
            self.cx.lanes.borrow(index)?;
        }
        let edition = standby.map_or(0, |standby| standby.edition.wrapping_add(1));
        self.cx.lanes.get_mut(index).ok_or(Skip::Bug)?.standby =
            Some(Standby { cell, edition, extent: (queued, end), sent: None });
        self.shaper.end.set_standby(handle, queued, cell.0, edition, payload);
        Ok(())
    }

    /// Whether the lane should be extended although it has nothing to send, because its response has not begun.
    /// No response is due to an empty request, or to one that fills its slots and so goes on in another exchange.
    fn awaits_response(&self, lane: &Lane, tunnel: &Tunnel) -> bool {
        let may_wait = lane.budget.is_some() && lane.end_offset.is_none() && !tunnel.peer.is_version_2;
        let flow = self.flows.lookup(lane.flow).filter(|_| may_wait);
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
        let more = if is_steady {
            has_data && lane.backlog() == 0
        } else {
            lane.budget.is_some() && wants_slots && !(has_data && self.is_on_standby(lane))
        };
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
