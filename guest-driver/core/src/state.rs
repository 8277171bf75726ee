//! The guest's records of tunnels, lanes and cell buffers. They are rebuilt each time that it attaches.

use pacer_abi::{Exchange, Geometry, Handle, Key, Name, Nanos, Schedule, TunnelUp};

use crate::buffer::Storage;
use crate::flow::kind;
use crate::list::{Link, List, Node};
use crate::{FlowId, TunnelInfo, cell_capacity};

/// What each side may send on a new flow before it hears from the other.
pub(crate) const INITIAL_CREDIT: u64 = 1 << 16;

/// The numbers of the flows that a client has opened, so that a stale cell opens none twice.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Opened {
    /// One more than the largest.
    end: u32,
    /// The last [`SPAN`](Self::SPAN) numbers. Older ones count as opened.
    bits: [[u64; 32]; 2],
}

impl Opened {
    const SPAN: u32 = 4096;

    pub(crate) fn contains(&self, number: u32) -> bool {
        let (at, bit) = Self::place(number);
        let marked = self.bits.as_flattened().get(at).is_some_and(|word| word & bit != 0);
        number < self.end && (marked || self.end.wrapping_sub(number) > Self::SPAN)
    }

    /// Adds a number, and returns whether it was new.
    pub(crate) fn insert(&mut self, number: u32) -> bool {
        let Some(end) = number.checked_add(1).filter(|_| !self.contains(number)) else { return false };
        for skipped in self.end.max(end.saturating_sub(Self::SPAN))..end {
            self.set(skipped, false);
        }
        self.end = self.end.max(end);
        self.set(number, true);
        true
    }

    fn set(&mut self, number: u32, value: bool) {
        let (at, bit) = Self::place(number);
        if let Some(word) = self.bits.as_flattened_mut().get_mut(at) {
            *word = if value { *word | bit } else { *word & !bit };
        }
    }

    fn place(number: u32) -> (usize, u64) {
        ((number % Self::SPAN / 64) as usize, 1 << (number % 64))
    }
}

/// What a tunnel's mailbox holds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Memo {
    pub(crate) edition: u32,
    /// Whether it should be written again.
    pub(crate) stale: bool,
    /// The flows in it.
    pub(crate) flows: [Option<u32>; 4],
    /// Flows to declare gone, and whether each is in the memo. One that finds no place is asked about again.
    pub(crate) gone: [Option<(u32, bool)>; 8],
}

#[derive(Debug, Default)]
pub(crate) struct Tunnel {
    /// `None` while the place is free.
    pub(crate) up: Option<TunnelUp>,
    /// The lane of a steady tunnel.
    pub(crate) lane: Option<u32>,
    pub(crate) flows: List<{ kind::MEMBER }>,
    pub(crate) talking: List<{ kind::TALK }>,
    pub(crate) sending: List<{ kind::SEND }>,
    pub(crate) settling: List<{ kind::SETTLE }>,
    /// The lanes of an anchored tunnel that no flow has taken, oldest first.
    pub(crate) offered: List<1>,
    pub(crate) memo: Memo,
    /// Whether the guest has hung up. It then says nothing more, least of all that a flow is gone, which the peer
    /// could take for delivery.
    pub(crate) hung_up: bool,
    /// A client's next flow number.
    pub(crate) next_number: u32,
    pub(crate) opened: Opened,
    /// The incarnation of the peer's guest, or 0.
    pub(crate) peer: u16,
    pub(crate) pulse: u32,
    /// Sweeps since that last changed, while there were flows.
    pub(crate) silent: u32,
    links: [Link; 1],
}

impl Node for Tunnel {
    fn links(&mut self) -> &mut [Link] {
        &mut self.links
    }
}

/// How a tunnel carries its flows.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Client(Exchange),
    Server(Exchange),
    Steady,
}

impl Tunnel {
    pub(crate) fn is_client(&self) -> bool {
        self.up.as_ref().is_some_and(|up| up.dial.is_some())
    }

    pub(crate) fn mode(&self) -> Option<Mode> {
        Some(match self.up.as_ref()?.class.schedule {
            Schedule::Exchange(class) if self.is_client() => Mode::Client(class),
            Schedule::Exchange(class) => Mode::Server(class),
            Schedule::Steady(_) => Mode::Steady,
        })
    }

    pub(crate) fn info(&self, keys: &[Key]) -> Option<TunnelInfo> {
        let up = self.up.as_ref()?;
        let place = keys.iter().position(|&key| Some(key) == up.key).and_then(|place| place.try_into().ok());
        let key = if up.dial.is_some() { 0 } else { place.unwrap_or(u32::MAX) };
        Some(TunnelInfo { peer: up.peer, class: up.class, payload: up.payload as usize, key })
    }

    pub(crate) fn payload(&self) -> usize {
        self.up.as_ref().map_or(0, |up| up.payload as usize)
    }

    pub(crate) fn guest_delay(&self) -> Nanos {
        self.up.as_ref().map_or(0, |up| up.guest_delay)
    }

    /// The bytes that this many cells carry.
    pub(crate) fn capacity(&self, cells: u32) -> u64 {
        u64::from(cells).saturating_mul(cell_capacity(self.payload()) as u64)
    }

    /// The credit that each side has on a new flow: the client's, then the server's. A response needs none,
    /// because its request grants credit for all of it.
    pub(crate) fn initial_credit(&self) -> (u64, u64) {
        match self.mode() {
            Some(Mode::Client(class) | Mode::Server(class)) => {
                (self.capacity(class.request_cells).max(INITIAL_CREDIT), u64::MAX)
            }
            Some(Mode::Steady) | None => (INITIAL_CREDIT, INITIAL_CREDIT),
        }
    }
}

/// How a leased lane stands. One without a lease is always `Running`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lease {
    #[default]
    Running,
    Lapsed,
    /// A client's application has opened a flow or written, which starts a lease.
    Wanted,
    /// It has asked the shaper for one.
    Asked,
}

/// The outgoing half of an exchange.
#[derive(Debug, Default)]
pub(crate) struct Lane {
    /// The serial is 0 while the lane is free.
    pub(crate) handle: Handle,
    pub(crate) tunnel: u32,
    /// The one flow of an exchange that is not steady.
    pub(crate) flow: Option<FlowId>,
    /// That flow's offset when the exchange began.
    pub(crate) start: u64,
    /// What its peer must confirm, known once the last slot has left.
    pub(crate) end: Option<u64>,
    /// How many slots it has, once its class is fixed.
    pub(crate) slots: Option<u32>,
    /// Whether it may get more slots than that.
    pub(crate) extends: bool,
    /// The bytes of the request that have come in it.
    pub(crate) request: u64,
    /// How many cells to keep waiting in the queue when buffers are scarce, or in a steady lane.
    pub(crate) lookahead: u32,
    /// A cell that is not full waits until then, for more bytes.
    pub(crate) hold: Nanos,
    /// In a steady lane whose slots are far apart: their spacing, and when one was last seen to leave.
    pub(crate) rhythm: Option<(Nanos, Option<Nanos>)>,
    /// The count of cells queued after the last one that was not full.
    pub(crate) partial: Option<u32>,
    /// Counts of cells, which wrap: queued, taken by the shaper, and freed.
    pub(crate) queued: u32,
    pub(crate) taken: u32,
    pub(crate) freed: u32,
    /// The buffers of the cells that are not freed, in order.
    pub(crate) cells: List<0>,
    /// The class that the guest named.
    pub(crate) named: Option<(u32, Name)>,
    pub(crate) lease: Lease,
    pub(crate) more: bool,
    /// When it opened, or its lease last changed.
    pub(crate) since: Nanos,
    links: [Link; 2],
}

impl Node for Lane {
    fn links(&mut self) -> &mut [Link] {
        &mut self.links
    }
}

impl Lane {
    pub(crate) fn new(handle: Handle, tunnel: u32, now: Nanos) -> Self {
        Self { handle, tunnel, since: now, ..Self::default() }
    }

    /// Keeps enough cells waiting to ride out twice the guest's delay.
    pub(crate) fn pace(&mut self, spacing: Nanos, guest_delay: Nanos) {
        let cells = guest_delay.saturating_mul(2).checked_div(spacing).unwrap_or(0);
        self.lookahead = u32::try_from(cells).unwrap_or(u32::MAX).saturating_add(2);
    }

    /// Holds partial cells until shortly before the first slot, which is `delay` from `now`.
    pub(crate) fn hold_for(&mut self, delay: Nanos, guest_delay: Nanos, now: Nanos) {
        self.hold = now.saturating_add(delay.saturating_sub(guest_delay.min(delay >> 1)));
    }

    /// When a partial cell should be cut. With a known rhythm, that is shortly before the next slot.
    pub(crate) fn cutting_time(&self, guest_delay: Nanos, now: Nanos) -> Nanos {
        let Some((spacing, Some(slot))) = self.rhythm else { return self.hold };
        let phase = now.saturating_sub(slot).checked_rem(spacing).unwrap_or(0);
        now.saturating_add(spacing.saturating_sub(phase).saturating_sub(guest_delay))
    }

    /// Cells that are queued and not taken.
    pub(crate) fn backlog(&self) -> u32 {
        self.queued.wrapping_sub(self.taken)
    }

    /// Whether another cell would have a slot.
    pub(crate) fn has_slot(&self) -> bool {
        self.end.is_none() && (self.extends || self.slots.is_none_or(|slots| self.queued < slots))
    }
}

/// A cell buffer in the region.
#[derive(Debug, Default)]
pub(crate) struct Cell {
    /// Where its bytes start, in the one flow of its exchange.
    pub(crate) offset: u64,
    links: [Link; 1],
}

impl Node for Cell {
    fn links(&mut self) -> &mut [Link] {
        &mut self.links
    }
}

/// The cell buffers. The last one freed is the next one used, while the cache still has it.
pub(crate) struct Pool<S: Storage> {
    pub(crate) cells: S::Table<Cell>,
    free: S::Table<u32>,
    available: usize,
}

impl<S: Storage> Pool<S> {
    fn new(storage: &S, count: u32) -> Option<Self> {
        let mut free = storage.table(count as usize)?;
        free.iter_mut().zip((0..count).rev()).for_each(|(place, cell)| *place = cell);
        Some(Self { cells: storage.table(count as usize)?, free, available: count as usize })
    }

    pub(crate) fn take(&mut self) -> Option<u32> {
        self.available = self.available.checked_sub(1)?;
        self.free.get(self.available).copied()
    }

    /// Frees the first cell of a lane.
    pub(crate) fn reclaim(&mut self, lane: &mut Lane) -> Option<()> {
        *self.free.get_mut(self.available)? = lane.cells.pop(&mut self.cells)?;
        self.available = self.available.wrapping_add(1);
        lane.freed = lane.freed.wrapping_add(1);
        Some(())
    }

    /// Whether under half are free, so that no lane should take more than it needs soon.
    pub(crate) fn is_scarce(&self) -> bool {
        self.available < self.free.len() >> 1
    }
}

/// Everything whose size follows from the region's geometry.
pub(crate) struct Tables<S: Storage> {
    pub(crate) tunnels: S::Table<Tunnel>,
    pub(crate) lanes: S::Table<Lane>,
    pub(crate) pool: Pool<S>,
    /// Room for one payload, as it is parsed or built.
    pub(crate) scratch: Option<S::Table<u8>>,
    pub(crate) payload: u32,
    pub(crate) depth: u32,
    /// Tunnels whose memo needs attention.
    pub(crate) chatty: List<0>,
    /// Lanes with cells to cut or to free.
    pub(crate) busy: List<0>,
}

impl<S: Storage> Tables<S> {
    /// With no geometry, the tables are empty.
    pub(crate) fn new(storage: &S, geometry: Option<&Geometry>) -> Option<Self> {
        let size = |part: fn(&Geometry) -> u32| geometry.map_or(0, part);
        Some(Self {
            tunnels: storage.table(size(|g| g.tunnels) as usize)?,
            lanes: storage.table(size(|g| g.lanes) as usize)?,
            pool: Pool::new(storage, size(|g| g.cells))?,
            scratch: Some(storage.table(size(|g| g.payload) as usize)?),
            payload: size(|g| g.payload),
            depth: size(|g| g.depth),
            chatty: List::default(),
            busy: List::default(),
        })
    }

    pub(crate) fn tunnel(&mut self, index: u32) -> Option<&mut Tunnel> {
        self.tunnels.get_mut(index as usize).filter(|tunnel| tunnel.up.is_some())
    }

    pub(crate) fn lane(&mut self, index: u32) -> Option<&mut Lane> {
        self.lanes.get_mut(index as usize).filter(|lane| lane.handle.serial != 0)
    }

    /// A lane in use, and its tunnel.
    pub(crate) fn lane_and_tunnel(&mut self, index: u32) -> Option<(&mut Lane, &mut Tunnel)> {
        let lane = self.lanes.get_mut(index as usize).filter(|lane| lane.handle.serial != 0)?;
        let tunnel = self.tunnels.get_mut(lane.tunnel as usize)?;
        Some((lane, tunnel))
    }

    /// Has the next poll look at a lane.
    pub(crate) fn stir_lane(&mut self, index: u32) {
        self.busy.push(&mut self.lanes, index);
    }

    /// Has the next poll write a tunnel's memo again.
    pub(crate) fn stir_memo(&mut self, index: u32) {
        if let Some(tunnel) = self.tunnel(index) {
            tunnel.memo.stale = true;
            self.chatty.push(&mut self.tunnels, index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_number_is_new_once_and_only_within_the_span() {
        let mut opened = Opened::default();
        assert!(opened.insert(5) && opened.insert(0));
        assert!(!opened.insert(5) && !opened.insert(0));
        assert!(opened.insert(4096 + 5), "it shares its bit with 5");
        assert!(!opened.insert(4) && !opened.insert(5), "they have left the span");
        assert!(opened.insert(6) && opened.insert(4096));
        assert!(opened.insert(u32::MAX - 1) && !opened.insert(u32::MAX));
    }
}
