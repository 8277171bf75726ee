//! The lanes that are open.

use core::cmp::Ordering;

use pacer_abi::{Class, Geometry, GuestEnd, Handle, Name, Nanos, Schedule};

use crate::pool::Pool;
use crate::table::CellIndex;
use crate::tunnel::Tunnel;
use crate::{
    ALL, FlowId, Instant, LaneIndex, Lists, Monitor, Outcome, Queue, Region, Skip, Storage, Table,
    TunnelIndex, count,
};

/// The state of a steady lane's lease. A lane without a lease is always `Running`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lease {
    #[default]
    Running,
    Lapsed,
    /// A client's application has opened a flow or written, so a lease must be requested.
    Needed,
    Requested,
}

/// A copy of the bytes that wait for their cell to fill. The shaper sends it in the last slot if the guest is too late to
/// queue that cell.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standby {
    pub(crate) cell: CellIndex,
    pub(crate) edition: u16,
    /// The lane's count of queued cells when it was written, and the stream offset at which its bytes end.
    pub(crate) extent: (u32, u64),
    /// The slot in which it left, and the edition that did.
    pub(crate) sent: Option<(u64, u16)>,
}

impl Standby {
    /// The offset at which its bytes end, if this edition has left.
    pub(crate) fn sent_up_to(self) -> Option<u64> {
        self.sent.filter(|&(_, edition)| edition == self.edition).map(|_| self.extent.1)
    }
}

/// The outgoing half of an exchange.
#[derive(Debug, Default)]
pub(crate) struct Lane {
    pub(crate) handle: Handle,
    pub(crate) tunnel: TunnelIndex,
    guest_delay: Nanos,
    /// When it opened, or its lease last changed.
    pub(crate) since: Instant,
    /// The one flow of an exchange that is not steady.
    pub(crate) flow: Option<FlowId>,
    /// That flow's send offset when the exchange began.
    pub(crate) start_offset: u64,
    /// The offset that the peer must confirm, known once the last slot has left.
    pub(crate) end_offset: Option<u64>,
    /// How many slots it has, once its class is fixed.
    pub(crate) slots: Option<u32>,
    /// How many it is expected to have, until then.
    pub(crate) expected_slots: u32,
    /// The leak budget of its class, if it may get more slots than that.
    pub(crate) budget: Option<u32>,
    /// Whether it is a response that waits in the shaper's queue.
    pub(crate) awaits_turn: bool,
    /// How much later than its class says its slots start.
    pub(crate) postponed: Nanos,
    /// How long before the guest heard of it the last slot left.
    pub(crate) last_slot_age: Nanos,
    pub(crate) standby: Option<Standby>,
    /// How many of its buffers are borrowed, and not reserved for it.
    pub(crate) borrowed: u32,
    /// Every slot below this has been acknowledged.
    settled: u64,
    /// The bytes of request that have arrived in this exchange.
    pub(crate) request_bytes: u64,
    /// The number and the name of the class that the application indicated.
    pub(crate) indicator: Option<(u32, Name)>,
    /// Whether it has taken that from the exchange that it continues, and the shaper has yet to be told.
    pub(crate) inherits_indicator: bool,
    pub(crate) lease: Lease,
    /// Whether a lease has run in it.
    pub(crate) had_lease: bool,
    /// The point of the tunnel's grid at which a lease that is needed will start.
    pub(crate) lease_start: Option<Instant>,
    /// What the shaper was last told about whether data waits.
    pub(crate) more: bool,
    /// How many cells to keep queued when buffers are scarce, or in a steady lane.
    pub(crate) lookahead: u32,
    /// A partial cell is not built before this time, in case more bytes come.
    cork_until: Instant,
    /// The spacing of a steady lane whose slots are far enough apart to time each partial cell to its own slot.
    sparse_spacing: Option<Nanos>,
    /// When a slot was last seen to leave.
    last_slot: Option<Instant>,
    /// The value of `queued` after the partial cell that waits in the queue, if one does.
    pub(crate) partial: Option<u32>,
    /// Counts of cells, which wrap: queued, taken by the shaper, and freed.
    pub(crate) queued: u32,
    pub(crate) taken: u32,
    pub(crate) freed: u32,
}

impl Lane {
    fn new(handle: Handle, tunnel: &Tunnel, now: Instant) -> Self {
        let guest_delay = tunnel.up.guest_delay;
        let mut lane = Self { handle, tunnel: tunnel.index(), guest_delay, since: now, ..Self::default() };
        match (tunnel.up.class.schedule, tunnel.is_client()) {
            (Schedule::Steady(class), is_client) => {
                lane.set_spacing(if is_client { class.up_spacing } else { class.spacing });
                lane.lease = if class.lease.is_some() { Lease::Lapsed } else { Lease::Running };
            }
            (Schedule::Exchange(class), false) => {
                lane.set_lookahead(class.spacing);
                lane.slots = class.indicator_at.is_none().then_some(class.cells);
                (lane.expected_slots, lane.budget, lane.cork_until) =
                    (class.cells, class.extend, Instant::NEVER);
            }
            (Schedule::Exchange(class), true) => {
                lane.set_lookahead(class.request_spacing);
                lane.cork(class.request_delay, now);
                lane.slots = Some(class.request_cells);
            }
        }
        lane
    }

    fn set_spacing(&mut self, spacing: Nanos) {
        self.set_lookahead(spacing);
        self.sparse_spacing = Some(spacing).filter(|spacing| spacing >> 1 >= self.guest_delay);
    }

    /// A steady lane has entered another phase.
    pub(crate) fn on_spacing(&mut self, spacing: Nanos, now: Instant) {
        self.set_spacing(spacing);
        self.last_slot = self.last_slot.and(Some(now));
    }

    /// Keeps enough cells queued to last for twice the guest's delay.
    pub(crate) fn set_lookahead(&mut self, spacing: Nanos) {
        let cells = self.guest_delay.saturating_mul(2).checked_div(spacing).unwrap_or(0);
        self.lookahead = u32::try_from(cells).unwrap_or(u32::MAX).saturating_add(2);
    }

    /// Records the class that is named for the response, and its number.
    pub(crate) fn indicate(&mut self, number: u32, class: &Class) {
        self.indicator = Some((number, class.name));
        if let Schedule::Exchange(named) = class.schedule {
            self.expected_slots = named.cells;
        }
    }

    /// Holds back partial cells until shortly before the first slot, which is `delay` from `now`.
    pub(crate) fn cork(&mut self, delay: Nanos, now: Instant) {
        self.cork_until = now.plus(delay.saturating_sub(self.guest_delay.min(delay >> 1)));
    }

    /// When a partial cell may be built. In a sparse lane, that is shortly before the next slot.
    pub(crate) fn uncork_time(&self, now: Instant) -> Instant {
        let (Some(spacing), Some(last_slot)) = (self.sparse_spacing, self.last_slot) else {
            return self.cork_until;
        };
        let phase = now.since(last_slot).checked_rem(spacing).unwrap_or(0);
        now.plus(spacing.saturating_sub(phase).saturating_sub(self.guest_delay))
    }

    pub(crate) fn on_lease(&mut self, running: bool, now: Instant) {
        self.lease = if running { Lease::Running } else { Lease::Lapsed };
        (self.since, self.last_slot) = (now, running.then_some(now));
        (self.had_lease, self.lease_start) = (self.had_lease || running, None);
    }

    /// Records that the shaper has taken this many cells in all. An impossible count is ignored.
    pub(crate) fn on_taken(&mut self, taken: u32, now: Instant, monitor: &mut Monitor<impl Storage>) {
        let newly_taken = taken.wrapping_sub(self.taken);
        if (1..=self.backlog()).contains(&newly_taken) {
            (self.taken, self.last_slot) = (taken, Some(now));
            self.partial.take_if(|partial| taken.wrapping_sub(*partial).cast_signed() >= 0);
            count(&mut monitor.counters.payload_cells, newly_taken.into());
        }
    }

    /// Cells that are queued and not taken.
    pub(crate) fn backlog(&self) -> u32 {
        self.queued.wrapping_sub(self.taken)
    }

    /// Whether another cell would have a slot.
    pub(crate) fn has_slot(&self) -> bool {
        self.end_offset.is_none()
            && (self.budget.is_some() || self.slots.is_none_or(|slots| self.queued < slots))
    }

    /// Cells that are queued or in flight.
    pub(crate) fn held(&self) -> u32 {
        self.queued.wrapping_sub(self.freed)
    }

    /// How many cells of a response a shaper of version 2 has reserved buffers for.
    pub(crate) fn reserved(&self) -> u64 {
        let slots = u64::from(self.slots.unwrap_or(self.expected_slots));
        if self.budget.is_some() { slots.saturating_add(1) } else { slots.saturating_sub(self.settled) }
    }

    /// Whether it has had more slots than its class has.
    pub(crate) fn is_extended(&self) -> bool {
        self.slots.is_some_and(|slots| self.taken > slots || self.settled > slots.into())
    }

    /// The buffer that left in a slot, or `None` if a dummy did. Receipts are in slot order, so a binary search
    /// finds it.
    pub(crate) fn cell_in_slot(&self, slot: u64, end: &GuestEnd<impl Region>) -> Outcome<Option<u32>> {
        if let Some(standby) =
            self.standby.filter(|standby| standby.sent.is_some_and(|(sent, _)| sent == slot))
        {
            return Ok(Some(standby.cell.0));
        }
        let (mut low, mut high) = (0, self.taken.wrapping_sub(self.freed));
        while low < high {
            let middle = low.midpoint(high);
            let position = self.freed.wrapping_add(middle);
            match end.receipt(self.handle.index, position).ok_or(Skip::Bug)?.cmp(&slot) {
                Ordering::Less => low = middle.wrapping_add(1),
                Ordering::Greater => high = middle,
                Ordering::Equal => {
                    return end.queued(self.handle.index, position).map(Some).ok_or(Skip::Malformed);
                }
            }
        }
        Ok(None)
    }
}

pub(crate) struct Lanes<S: Storage> {
    table: Table<LaneIndex, Option<Lane>, S>,
    pub(crate) pool: Pool<S>,
    /// The most cells that one lane may have queued or in flight.
    pub(crate) depth: u32,
    /// The lanes that the next poll must serve, because they may have cells to build or to free.
    pub(crate) busy: Queue<LaneIndex, S>,
    /// The lanes of each anchored tunnel that no flow has claimed, oldest first.
    pub(crate) unclaimed: Lists<TunnelIndex, LaneIndex, S>,
}

impl<S: Storage> Lanes<S> {
    pub(crate) fn new(storage: &S, geometry: &Geometry) -> Option<Self> {
        Some(Self {
            table: Table::new(storage, geometry.lanes)?,
            pool: Pool::new(storage, geometry)?,
            depth: geometry.depth,
            busy: Queue::new(storage, 1, geometry.lanes)?,
            unclaimed: Lists::new(storage, geometry.tunnels, geometry.lanes)?,
        })
    }

    pub(crate) fn get(&self, index: LaneIndex) -> Option<&Lane> {
        self.table.get(index)?.as_ref()
    }

    pub(crate) fn get_mut(&mut self, index: LaneIndex) -> Option<&mut Lane> {
        self.table.get_mut(index)?.as_mut()
    }

    /// Adds a lane that the shaper has announced.
    pub(crate) fn open(&mut self, handle: Handle, tunnel: &Tunnel, now: Instant) -> Outcome<LaneIndex> {
        let entry =
            self.table.get_mut(LaneIndex(handle.index)).filter(|entry| entry.is_none() && handle.serial != 0);
        *entry.ok_or(Skip::Malformed)? = Some(Lane::new(handle, tunnel, now));
        Ok(LaneIndex(handle.index))
    }

    /// Removes a lane that the shaper has ended, and frees its cells.
    pub(crate) fn close(&mut self, index: LaneIndex) -> Outcome<Lane> {
        let lane = self.table.get_mut(index).and_then(Option::take).ok_or(Skip::Malformed)?;
        self.busy.remove(index);
        self.unclaimed.remove(index);
        (0..lane.held()).try_for_each(|_| self.pool.free_oldest(index))?;
        lane.standby.into_iter().try_for_each(|standby| self.pool.give_back(standby.cell))?;
        self.pool.borrowed = self.pool.borrowed.saturating_sub(lane.borrowed);
        Ok(lane)
    }

    /// Reads how far the shaper has come, and frees the cells that have been acknowledged.
    pub(crate) fn reclaim(
        &mut self,
        index: LaneIndex,
        end: &GuestEnd<impl Region>,
        now: Instant,
        monitor: &mut Monitor<impl Storage>,
    ) -> Outcome {
        let lane = self.table.get_mut(index).and_then(Option::as_mut).ok_or(Skip::Bug)?;
        let Some(progress) = end.progress(lane.handle) else { return Ok(()) };
        lane.on_taken(progress.taken, now, monitor);
        lane.settled = progress.settled;
        while lane.freed != lane.taken
            && end.receipt(index.0, lane.freed).ok_or(Skip::Bug)? < progress.settled
        {
            self.pool.free_oldest(index)?;
            lane.freed = lane.freed.wrapping_add(1);
            if let Some(borrowed) = lane.borrowed.checked_sub(1) {
                (lane.borrowed, self.pool.borrowed) = (borrowed, self.pool.borrowed.saturating_sub(1));
            }
        }
        Ok(())
    }

    /// The stream offset of the first cell that is queued and not taken.
    pub(crate) fn first_untaken_offset(&self, index: LaneIndex) -> Option<u64> {
        let in_flight = self.get(index).map(|lane| lane.taken.wrapping_sub(lane.freed))?;
        self.pool.offset(index, in_flight)
    }

    /// Counts one more of a lane's buffers as borrowed.
    pub(crate) fn borrow(&mut self, index: LaneIndex) -> Outcome {
        self.pool.borrowed = self.pool.borrowed.wrapping_add(1);
        self.get_mut(index).map(|lane| lane.borrowed = lane.borrowed.wrapping_add(1)).ok_or(Skip::Bug)
    }

    /// When a steady tunnel's lease lapsed, if none is running.
    pub(crate) fn lapsed_since(&self, tunnel: &Tunnel) -> Option<Instant> {
        self.get(tunnel.steady_lane?).filter(|lane| lane.lease != Lease::Running).map(|lane| lane.since)
    }

    /// Has a client start a lease in its steady tunnel, if none is running.
    pub(crate) fn need_lease(&mut self, tunnel: &Tunnel) {
        if let Some(index) = tunnel.steady_lane.filter(|_| tunnel.is_client())
            && let Some(lane) = self.get_mut(index).filter(|lane| lane.lease == Lease::Lapsed)
        {
            lane.lease = Lease::Needed;
            self.busy.push(ALL, index);
        }
    }
}
