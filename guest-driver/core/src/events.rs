//! What the shaper's events mean for tunnels, lanes and flows.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::word::split;
use pacer_abi::{Class, Event, Handle, Leak, MICROS, Name, Nanos, Release, Schedule, TunnelUp, code_bits};

use crate::api::named;
use crate::buffer::Storage;
use crate::flow::{Check, Turn};
use crate::state::{Lane, Lease, Mode, Tunnel};
use crate::{Error, FlowId, Guest, Notice, Overrun, Reason, Step};

/// The smallest payload that has room for a state and some data.
const LEAST_PAYLOAD: u32 = 256;
/// Exchanges in a row that a request may miss. A guest that is always that slow would otherwise try for ever.
const MOST_MISSES: u8 = 8;

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Acts on an event. `None` means that no sane shaper could have sent it.
    pub(crate) fn on_event(&mut self, event: &Event) -> Option<()> {
        match *event {
            Event::TunnelUp(ref up) => self.on_tunnel_up(up)?,
            Event::TunnelDown { tunnel, ending } => {
                let peer = self.tables.tunnel(tunnel)?.up.as_ref()?.peer;
                self.drop_tunnel(tunnel, Error::TunnelEnded(ending));
                self.notify(Notice::TunnelDown { peer, reason: ending });
            }
            Event::DialFailed { dial, error } => {
                if let Some((id, state)) = self.control.sent(dial) {
                    state.error = Some(error);
                    self.fail_unbound(Some(dial), Error::Unreachable(error));
                    self.notify(Notice::DialFailed { dial: id, reason: error });
                }
            }
            Event::Opened { lane, tunnel, token } => self.on_opened(lane, tunnel, token)?,
            Event::Anchored { lane: index } => {
                let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
                let Mode::Server(class) = tunnel.mode()? else { return None };
                lane.hold_for(class.indicator_at.unwrap_or(class.delay), tunnel.guest_delay(), self.now);
                if let Some(id) = lane.flow.filter(|&id| named(&mut self.flows, id).is_some()) {
                    self.trace(id.index, Step::Anchor, 0);
                }
                self.tables.stir_lane(index);
            }
            Event::Scheduled { lane, ref class } => self.on_scheduled(lane, class)?,
            Event::Lost { lane, repair, slot } => self.on_lost(lane, repair, slot)?,
            Event::Spent { lane, taken } => self.on_spent(lane, taken)?,
            Event::Arrived { lane } => {
                self.tables.lane(lane)?;
                self.on_arrived(lane);
            }
            Event::Ended { lane } => self.on_ended(lane)?,
            Event::Lease { lane: index, running } => {
                let lane = self.tables.lane(index)?;
                (lane.lease, lane.since) = (if running { Lease::Running } else { Lease::Lapsed }, self.now);
                lane.rhythm = lane.rhythm.map(|(spacing, _)| (spacing, running.then_some(self.now)));
                self.tables.stir_lane(index);
            }
            Event::Rejected(rejection) => self.notify(Notice::Rejected(rejection)),
        }
        Some(())
    }

    fn on_tunnel_up(&mut self, up: &TunnelUp) -> Option<()> {
        let index = up.tunnel.index;
        let fits =
            (LEAST_PAYLOAD..=self.tables.payload).contains(&up.payload) && up.payload.is_multiple_of(8);
        let tunnel =
            self.tables.tunnels.get_mut(index as usize).filter(|tunnel| fits && tunnel.up.is_none())?;
        tunnel.up = Some(*up);
        let (info, is_steady) = (tunnel.info(self.control.keys())?, matches!(tunnel.mode()?, Mode::Steady));
        self.tables.stir_memo(index);
        self.notify(Notice::TunnelUp(info));
        if !is_steady {
            self.adopt_flows(index);
        }
        Some(())
    }

    /// Gives a tunnel to its dial and to the flows that waited for it.
    fn adopt_flows(&mut self, tunnel: u32) -> Option<()> {
        let dial = self.tables.tunnel(tunnel)?.up?.dial?;
        let (_, state) = self.control.sent(dial)?;
        (state.tunnel, state.error) = (Some(tunnel), None);
        self.each_unbound(Some(dial), |guest, flow| {
            guest.bind_outward(flow, tunnel);
            guest.review(flow)
        });
        Some(())
    }

    /// Forgets a tunnel, and fails its flows.
    pub(crate) fn drop_tunnel(&mut self, index: u32, error: Error) -> Option<()> {
        self.fail_flows(index, error)?;
        let dial = self.tables.tunnel(index)?.up?.dial;
        self.tables.chatty.remove(&mut self.tables.tunnels, index);
        *self.tables.tunnel(index)? = Tunnel::default();
        self.control.sent(dial?)?.1.tunnel.take_if(|tunnel| *tunnel == index);
        Some(())
    }

    fn on_opened(&mut self, handle: Handle, tunnel_index: u32, token: u64) -> Option<()> {
        let place =
            self.tables.lanes.get_mut(handle.index as usize).filter(|lane| lane.handle.serial == 0)?;
        *place = Lane::new(handle, tunnel_index, self.now);
        self.occasions = self.occasions.wrapping_add(1);
        let (lane, tunnel) = self.tables.lane_and_tunnel(handle.index)?;
        let guest_delay = tunnel.guest_delay();
        match (tunnel.up?.class.schedule, tunnel.is_client()) {
            (Schedule::Steady(class), is_client) => {
                let spacing = if is_client { class.up_spacing } else { class.spacing };
                lane.pace(spacing, guest_delay);
                lane.rhythm = (spacing >> 1 >= guest_delay).then_some((spacing, None));
                lane.lease = if class.lease.is_some() { Lease::Lapsed } else { Lease::Running };
                tunnel.lane = Some(handle.index);
                self.adopt_flows(tunnel_index);
            }
            (Schedule::Exchange(class), false) => {
                lane.pace(class.spacing, guest_delay);
                (lane.slots, lane.hold) = (class.indicator_at.is_none().then_some(class.cells), Nanos::MAX);
                lane.extends = class.extend.is_some();
            }
            (Schedule::Exchange(class), true) => {
                lane.pace(class.request_spacing, guest_delay);
                lane.hold_for(class.request_delay, guest_delay, self.now);
                lane.slots = Some(class.request_cells);
                let (serial, index) = split(token);
                if class.anchored.is_some() {
                    self.offer(handle.index);
                } else if let Some(flow) = named(&mut self.flows, FlowId { index, serial })
                    && (flow.turn, flow.tunnel) == (Turn::Asked, tunnel_index)
                {
                    flow.holding = class.release == Release::End && flow.failure.is_none();
                    self.give_lane(index, handle.index);
                }
            }
        }
        Some(())
    }

    /// Makes a lane carry a flow.
    pub(crate) fn give_lane(&mut self, index: u32, lane_index: u32) -> Option<()> {
        let (flow, lane) = (self.flows.get_mut(index as usize)?, self.tables.lane(lane_index)?);
        (lane.flow, lane.start) = (Some(FlowId { index, serial: flow.serial }), flow.tx.sent);
        (flow.turn, flow.introduced, flow.named) = (Turn::Running(lane_index), true, None);
        self.review(index)
    }

    fn on_scheduled(&mut self, index: u32, class: &Class) -> Option<()> {
        let Schedule::Exchange(timetable) = class.schedule else { return None };
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        (lane.slots, lane.extends) = (Some(timetable.cells), timetable.extend.is_some());
        lane.pace(timetable.spacing, tunnel.guest_delay());
        let (named_class, id) = (lane.named, lane.flow);
        if let Some((_, name)) = named_class.filter(|(_, name)| *name != class.name) {
            self.late_indicator(name);
        }
        if let Some(id) = id
            && let Some(flow) = named(&mut self.flows, id)
        {
            flow.named = named_class.filter(|(_, name)| *name == class.name).map(|(number, _)| number);
            self.review(id.index);
        }
        Some(())
    }

    pub(crate) fn late_indicator(&mut self, class: Name) {
        self.charge(Leak::LateIndicator, 0);
        self.notify(Notice::LateIndicator { class });
    }

    /// Answers a loss with the cell that left in that slot. Receipts rise, so a binary search finds it.
    fn on_lost(&mut self, index: u32, repair: u32, slot: u64) -> Option<()> {
        self.reclaim(index);
        let lane = self.tables.lane(index)?;
        let (mut low, mut high) = (0, lane.taken.wrapping_sub(lane.freed));
        let mut cell = None;
        while low < high && cell.is_none() {
            let middle = low.midpoint(high);
            let position = lane.freed.wrapping_add(middle);
            match self.end.receipt(index, position)?.cmp(&slot) {
                core::cmp::Ordering::Less => low = middle.wrapping_add(1),
                core::cmp::Ordering::Greater => high = middle,
                core::cmp::Ordering::Equal => cell = Some(self.end.queued(index, position)?),
            }
        }
        self.end.repair(lane.handle, repair, cell);
        self.counters.retransmissions = self.counters.retransmissions.wrapping_add(cell.is_some().into());
        Some(())
    }

    /// The last slot has left: what it did not take is unsent again.
    fn on_spent(&mut self, index: u32, taken: u32) -> Option<()> {
        self.count_taken(index, taken);
        self.withdraw(index);
        let is_client = self.tables.lane_and_tunnel(index)?.1.is_client();
        let lane = self.tables.lanes.get_mut(index as usize)?;
        let cells = &mut *self.tables.pool.cells;
        let first = lane.cells.first();
        let left =
            (0..lane.taken.wrapping_sub(lane.freed)).fold(first, |cell, _| lane.cells.after(cells, cell?));
        lane.end = Some(0);
        let Some((id, flow)) = lane.flow.and_then(|id| Some((id, named(&mut self.flows, id)?))) else {
            return Some(());
        };
        if let Some(cell) = left.and_then(|cell| cells.get(cell as usize)) {
            flow.tx.rewind(cell.offset);
        }
        (lane.end, flow.idle_since) = (Some(flow.tx.sent_end()), self.now);
        if !is_client && flow.turn == Turn::Running(index) {
            flow.turn = Turn::Idle;
            // Its budget is spent. If every slot was full, the response was not late but large.
            let (at_least, capacity) =
                (flow.tx.written.saturating_sub(lane.start), flow.tx.sent.saturating_sub(lane.start));
            if lane.extends && lane.slots < Some(taken) && flow.tx.unsent() > 0 && flow.failure.is_none() {
                self.overrun(id.index, Overrun::TooLarge { at_least, capacity });
            }
        }
        self.review(id.index);
        Some(())
    }

    /// A client's response is complete: the application may see it, and the flow may have another exchange.
    fn on_arrived(&mut self, index: u32) -> Option<()> {
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        let (id, unheard, duration) = (lane.flow?, lane.taken == 0, self.now.saturating_sub(lane.since));
        if matches!(tunnel.mode()?, Mode::Client(class) if class.release == Release::Immediate) {
            self.charge(Leak::ImmediateRelease, code_bits(duration / MICROS));
        }
        let flow = named(&mut self.flows, id).filter(|flow| flow.turn == Turn::Running(index))?;
        flow.holding = false;
        // If even the first cell missed its slots, the server does not know that it was asked.
        flow.misses = if unheard && flow.failure.is_none() { flow.misses.saturating_add(1) } else { 0 };
        flow.turn = if (1..MOST_MISSES).contains(&flow.misses) { Turn::Wanted } else { Turn::Idle };
        if flow.misses == MOST_MISSES {
            return self.reset(id.index, Reason::Unsent);
        }
        self.review(id.index);
        if named(&mut self.flows, id).is_some_and(|flow| flow.turn == Turn::Wanted) {
            self.charge(Leak::RequestSpill, 0);
        }
        Some(())
    }

    /// Every cell has settled, or the tunnel is ending: free them, and ask the peer's guest if it has them.
    fn on_ended(&mut self, index: u32) -> Option<()> {
        self.withdraw(index);
        let (lane, tunnel) = self.tables.lane_and_tunnel(index)?;
        let (id, end) = (lane.flow, lane.end.unwrap_or(0));
        tunnel.lane.take_if(|steady| *steady == index);
        self.tables.busy.remove(&mut self.tables.lanes, index);
        let lane = self.tables.lanes.get_mut(index as usize)?;
        while self.tables.pool.reclaim(lane).is_some() {}
        *lane = Lane::default();

        if let Some((id, flow)) = id.and_then(|id| Some((id, named(&mut self.flows, id)?))) {
            if flow.turn == Turn::Running(index) {
                // Only the end of its tunnel cuts an exchange short, and that event is next.
                (flow.turn, flow.holding) = (Turn::Asked, false);
            } else if flow.tx.acked < end && flow.failure.is_none() {
                flow.check = Check::Asking { offset: end, change: flow.talk.announce() };
            }
            self.review(id.index);
        }
        Some(())
    }

    /// A peer has answered a check with less than was sent.
    pub(crate) fn on_gap(&mut self, index: u32, mode: Mode) -> Option<()> {
        let Mode::Steady = mode else { return self.reset(index, Reason::Gap) };
        let flow = self.flows.get_mut(index as usize)?;
        flow.tx.rewind(0);
        flow.check = Check::None;
        self.counters.repairs = self.counters.repairs.wrapping_add(1);
        self.review(index)
    }
}
