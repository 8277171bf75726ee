//! Cutting streams into padded cells, queueing them in lanes, and freeing them when they have settled.
//!
//! A cell that is not full wastes a slot if more bytes follow. So none is cut until shortly before the first
//! slot, and a lane never has two waiting. A response that is written in time therefore has its class's whole
//! capacity, and a trickle of bytes waits two slots at most. Where slots are far apart it waits little more than
//! one, because each partial cell is then cut just before its own slot.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Command, Leak, MICROS, Nanos, SECONDS, code_bits};

use crate::api::named;
use crate::buffer::Storage;
use crate::flow::{Check, Turn};
use crate::frame::{Builder, DATA_HEADER, PREAMBLE};
use crate::state::{Lease, Mode};
use crate::{Guest, cell_capacity};

/// How long a response that has not begun earns extensions.
const LONGEST_SILENCE: Nanos = 5 * SECONDS;

/// How much there is for a lane's next cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Supply {
    Nothing,
    /// Less than a cell, and more may follow.
    Partial,
    /// A whole cell, or the end of the lane's one flow.
    Enough,
}

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    pub(crate) fn serve_lanes(&mut self, scratch: &mut [u8]) {
        let mut next = self.tables.busy.first();
        while let Some(index) = next {
            self.reclaim(index);
            self.advance_checks(index);
            while self.cut_cell(index, scratch).is_some() {}
            let busy = self.review_lane(index) == Some(true);
            next = self.tables.busy.after(&mut self.tables.lanes, index);
            self.tables.busy.set(&mut self.tables.lanes, index, busy);
        }
    }

    /// Learns how far the shaper has come, and frees the cells that have settled.
    pub(crate) fn reclaim(&mut self, index: u32) -> Option<()> {
        let progress = self.end.progress(self.tables.lane(index)?.handle)?;
        self.count_taken(index, progress.taken);
        let lane = self.tables.lanes.get_mut(index as usize)?;
        while lane.freed != lane.taken && self.end.receipt(index, lane.freed)? < progress.settled {
            self.tables.pool.reclaim(lane)?;
        }
        Some(())
    }

    /// Notes that the shaper has taken this many cells, if that can be true.
    pub(crate) fn count_taken(&mut self, index: u32, taken: u32) -> Option<()> {
        let lane = self.tables.lane(index)?;
        let more = Some(taken.wrapping_sub(lane.taken)).filter(|&more| more <= lane.backlog())?;
        lane.taken = taken;
        lane.rhythm =
            lane.rhythm.map(|(spacing, slot)| (spacing, if more > 0 { Some(self.now) } else { slot }));
        lane.partial.take_if(|partial| taken.wrapping_sub(*partial).cast_signed() >= 0);
        self.counters.payload_cells = self.counters.payload_cells.wrapping_add(more.into());
        Some(())
    }

    /// Asks the peer about the flows whose cells in a steady lane have settled.
    fn advance_checks(&mut self, index: u32) -> Option<()> {
        loop {
            let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
            let first = tunnel.settling.first()?;
            let flow = self.flows.get_mut(first as usize)?;
            let Check::Settling { offset, position } = flow.check else { return None };
            (lane.freed.wrapping_sub(position).cast_signed() >= 0).then_some(())?;
            flow.check = Check::Asking { offset, change: flow.talk.announce() };
            self.review(first);
        }
    }

    fn supply(&mut self, index: u32) -> Option<Supply> {
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        if tunnel.lane != Some(index) {
            let flow = named(&mut self.flows, lane.flow?).filter(|flow| flow.turn == Turn::Running(index))?;
            (flow.failure.is_none() && flow.tunnel == lane.tunnel && lane.has_slot()).then_some(())?;
            // A request's first cell says whose exchange it is, so it is cut even when it is empty.
            let is_first = tunnel.is_client() && lane.queued == 0;
            return Some(match flow.tx.sendable() {
                bytes if bytes >= cell_capacity(tunnel.payload()) as u64 => Supply::Enough,
                _ if flow.tx.fin_is_sendable() => Supply::Enough,
                bytes if bytes > 0 || is_first => Supply::Partial,
                _ => Supply::Nothing,
            });
        }
        let mut missing = tunnel.payload().saturating_sub(PREAMBLE) as u64;
        let mut next = Some(tunnel.sending.first()?);
        while let Some(flow) = next.filter(|_| missing > DATA_HEADER as u64) {
            let sendable = self.flows.get(flow as usize)?.tx.sendable();
            missing = missing.saturating_sub(sendable.saturating_add(DATA_HEADER as u64));
            next = tunnel.sending.after(&mut self.flows, flow);
        }
        Some(if missing > DATA_HEADER as u64 { Supply::Partial } else { Supply::Enough })
    }

    /// Queues one more cell in a lane, if it should have one.
    fn cut_cell(&mut self, index: u32, scratch: &mut [u8]) -> Option<()> {
        let supply = self.supply(index).filter(|&supply| supply != Supply::Nothing)?;
        let (depth, scarce) = (self.tables.depth, self.tables.pool.is_scarce());
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        // An exchange gets all of its cells at once if there are buffers to spare, so that a late guest costs it
        // nothing. A steady lane's queue stays short, because other flows wait behind it.
        let ample = lane.backlog() >= lane.lookahead && (scarce || tunnel.lane.is_some());
        if ample || lane.queued.wrapping_sub(lane.freed) >= depth {
            return None;
        }
        let (tunnel_index, flow, hold) =
            (lane.tunnel, lane.flow, lane.cutting_time(tunnel.guest_delay(), self.now));
        let payload = scratch.get_mut(..tunnel.payload())?;
        if supply == Supply::Partial && (lane.partial.is_some() || self.now < hold) {
            if self.now < hold {
                self.wake_by(hold);
            }
            return None;
        }

        let mut builder = Builder::new(payload, self.preamble(tunnel_index)?);
        let cell = self.tables.pool.take()?;
        let lane = self.tables.lanes.get_mut(index as usize)?;
        lane.cells.push(&mut self.tables.pool.cells, cell);
        let (handle, position) = (lane.handle, lane.queued);
        lane.queued = position.wrapping_add(1);
        if supply == Supply::Partial {
            lane.partial = Some(lane.queued);
        }
        match flow {
            Some(flow) => self.cut_frame(flow.index, cell, &mut builder),
            None => self.cut_frames(tunnel_index, cell, &mut builder),
        };
        self.add_states(tunnel_index, &mut builder);
        builder.finish();
        self.end.queue(handle, position, cell, payload);
        Some(())
    }

    /// Fills a steady cell from the flows in turn.
    fn cut_frames(&mut self, tunnel: u32, cell: u32, builder: &mut Builder<'_>) -> Option<()> {
        while builder.room() > DATA_HEADER {
            let flow = self.tables.tunnel(tunnel)?.sending.pop(&mut self.flows)?;
            self.cut_frame(flow, cell, builder)?;
        }
        Some(())
    }

    fn cut_frame(&mut self, index: u32, cell: u32, builder: &mut Builder<'_>) -> Option<()> {
        let flow = self.flows.get_mut(index as usize)?;
        self.tables.pool.cells.get_mut(cell as usize)?.offset = flow.tx.sent;
        flow.tx.cut(flow.number, builder)?;
        self.review(index)
    }

    /// Whether a lane should be extended although it has nothing to send, because its response has not begun.
    /// No response is due to an empty request, or to one that fills its slots and so goes on in another exchange.
    fn awaits_response(&mut self, index: u32) -> Option<bool> {
        let (lane, tunnel) = self.tables.lane_and_tunnel(index).filter(|(lane, _)| lane.extends)?;
        let (Mode::Server(class), flow) = (tunnel.mode()?, named(&mut self.flows, lane.flow?)?) else {
            return None;
        };
        let is_silent = flow.tx.written == lane.start && !flow.tx.closed && flow.failure.is_none();
        let is_due = (1..tunnel.capacity(class.request_cells)).contains(&lane.request);
        Some(
            is_silent
                && is_due
                && lane.end.is_none()
                && self.now < lane.since.saturating_add(LONGEST_SILENCE),
        )
    }

    /// Sees to a lane's lease or extension, and returns whether the next poll should look at the lane again.
    fn review_lane(&mut self, index: u32) -> Option<bool> {
        let supplied = self.supply(index).is_some_and(|supply| supply != Supply::Nothing);
        let awaited = self.awaits_response(index) == Some(true);
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        let (busy, is_steady) =
            (supplied || awaited || lane.queued != lane.freed, tunnel.lane == Some(index));
        // The shaper sees queued cells for itself. A flag that outlived them would renew a lease for nothing.
        let more =
            if is_steady { supplied && lane.backlog() == 0 } else { lane.extends && (supplied || awaited) };
        if core::mem::replace(&mut lane.more, more) != more {
            self.end.set_more(lane.handle, more);
        }
        if !is_steady {
            return Some(busy);
        }
        let waiting = lane.lease == Lease::Lapsed && (supplied || lane.backlog() > 0);
        if tunnel.is_client() && (waiting || lane.lease == Lease::Wanted) {
            let (open, lapsed) = (Command::Open { tunnel: tunnel.up?.tunnel, token: 0 }, lane.since);
            if self.command(&open).is_none() {
                return Some(true);
            }
            self.tables.lane(index)?.lease = Lease::Asked;
            // No write caused this lease, but credit or a repair, whose time the peer's guest chose.
            if waiting {
                self.charge(Leak::LeaseRenewal, code_bits(self.now.saturating_sub(lapsed) / MICROS));
            }
        }
        Some(busy)
    }
}
