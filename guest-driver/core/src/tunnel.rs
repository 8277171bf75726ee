//! The tunnels that are up, and the queues of flows in each.

use pacer_abi::{ClassOptions, Exchange, Geometry, Holder, Key, Nanos, SECONDS, Schedule, TunnelUp};

use crate::client_leaks::ClientLeaks;
use crate::{
    ALL, ClientIndex, FlowIndex, LaneIndex, Lists, Outcome, Queue, Skip, Storage, Table, TunnelIndex,
    TunnelInfo, cell_capacity,
};

/// What each side may send on a new flow before it hears from the other.
pub(crate) const INITIAL_CREDIT: u64 = 1 << 16;
/// The smallest payload that has room for a state frame and some data.
const MIN_PAYLOAD: u32 = 256;
/// A peer's guest counts as dead when its pulse has not advanced for this many heartbeats.
const PEER_TIMEOUT_HEARTBEATS: u64 = 20;
const MIN_PEER_TIMEOUT: Nanos = 10 * SECONDS;

/// The numbers of the flows that a client has opened, so that a delayed cell cannot open one again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReplayWindow {
    /// One more than the largest.
    end: u32,
    /// The last [`SPAN`](Self::SPAN) numbers. Older ones count as opened.
    bits: [[u64; 32]; 2],
}

impl ReplayWindow {
    const SPAN: u32 = 4096;

    pub(crate) fn contains(&self, number: u32) -> bool {
        let (at, bit) = Self::locate(number);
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
        let (at, bit) = Self::locate(number);
        if let Some(word) = self.bits.as_flattened_mut().get_mut(at) {
            *word = if value { *word | bit } else { *word & !bit };
        }
    }

    fn locate(number: u32) -> (usize, u64) {
        ((number % Self::SPAN / 64) as usize, 1 << (number % 64))
    }
}

/// How a tunnel carries its flows.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Client(Exchange),
    Server(Exchange),
    Steady,
}

/// What is known of the guest at the other end.
#[derive(Debug, Default)]
pub(crate) struct Peer {
    /// 0 until it is heard from.
    pub(crate) incarnation: u16,
    pub(crate) pulse: u32,
    /// Whether it has said that it reads version 2 of the frames.
    pub(crate) is_version_2: bool,
    /// Sweeps since the pulse last advanced, while there were flows.
    pub(crate) silent_sweeps: u32,
    /// Whether the shaper hears nothing from its host, which says nothing of the guest there.
    pub(crate) is_unreachable: bool,
    pub(crate) opened: ReplayWindow,
}

#[derive(Debug)]
pub(crate) struct Tunnel {
    pub(crate) up: TunnelUp,
    /// Those of an outward tunnel's class.
    pub(crate) options: ClassOptions,
    pub(crate) client: ClientIndex,
    /// Its client when it started. A key's index can have changed since.
    pub(crate) first_holder: Option<Holder>,
    /// A leased tunnel at a server has none while it is idle.
    pub(crate) steady_lane: Option<LaneIndex>,
    /// The number that a client gives its next flow.
    pub(crate) next_flow_number: u32,
    pub(crate) peer: Peer,
    /// A copy of its dial's.
    pub(crate) lease_grid: Nanos,
    pub(crate) client_leaks: ClientLeaks,
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.up.key.iter_mut().for_each(Key::wipe);
    }
}

impl Tunnel {
    pub(crate) fn index(&self) -> TunnelIndex {
        TunnelIndex(self.up.tunnel.index)
    }

    pub(crate) fn is_client(&self) -> bool {
        self.up.dial.is_some()
    }

    pub(crate) fn is_steady(&self) -> bool {
        matches!(self.up.class.schedule, Schedule::Steady(_))
    }

    pub(crate) fn mode(&self) -> Mode {
        match self.up.class.schedule {
            Schedule::Exchange(class) if self.is_client() => Mode::Client(class),
            Schedule::Exchange(class) => Mode::Server(class),
            Schedule::Steady(_) => Mode::Steady,
        }
    }

    /// Its client, unless it is outward or its key is not among `keys`.
    pub(crate) fn holder(&self, keys: &[Key]) -> Option<Holder> {
        match self.first_holder {
            Some(Holder::Key(index)) if keys.get(index as usize) != self.up.key.as_ref() => {
                key_holder(&self.up, keys)
            }
            None => key_holder(&self.up, keys),
            unchanged => unchanged,
        }
    }

    pub(crate) fn info(&self, keys: &[Key]) -> TunnelInfo {
        let key = match self.holder(keys) {
            Some(Holder::Key(index)) => index,
            Some(Holder::Credential { .. }) => TunnelInfo::CREDENTIAL,
            None if self.is_client() => 0,
            None => u32::MAX,
        };
        TunnelInfo { peer: self.up.peer, class: self.up.class, payload: self.up.payload as usize, key }
    }

    /// The bytes that this many cells carry.
    pub(crate) fn capacity(&self, cells: u32) -> u64 {
        u64::from(cells).saturating_mul(cell_capacity(self.up.payload as usize) as u64)
    }

    /// The credit that each side has on a new flow: the client's, then the server's. A response needs none,
    /// because its request grants credit for all of it.
    pub(crate) fn initial_credit(&self) -> (u64, u64) {
        match self.mode() {
            Mode::Client(class) | Mode::Server(class) => {
                (self.capacity(class.request_cells).max(INITIAL_CREDIT), u64::MAX)
            }
            Mode::Steady => (INITIAL_CREDIT, INITIAL_CREDIT),
        }
    }

    /// Counts one sweep, `interval` after the last, and returns whether the peer's guest has timed out.
    pub(crate) fn sweep(&mut self, interval: Nanos, has_flows: bool) -> bool {
        let timeout = self.up.heartbeat.saturating_mul(PEER_TIMEOUT_HEARTBEATS).max(MIN_PEER_TIMEOUT);
        let counts = has_flows && !self.peer.is_unreachable;
        self.peer.silent_sweeps = if counts { self.peer.silent_sweeps.saturating_add(1) } else { 0 };
        interval.saturating_mul(self.peer.silent_sweeps.into()) >= timeout
    }
}

/// The holder of a tunnel's shared key, if it has one and that is among `keys`.
pub(crate) fn key_holder(up: &TunnelUp, keys: &[Key]) -> Option<Holder> {
    let own = up.key.as_ref()?;
    (0..).zip(keys).find(|&(_, key)| key == own).map(|(index, _)| Holder::Key(index))
}

pub(crate) struct Tunnels<S: Storage> {
    /// The client of the next tunnel to come up, and its number, if that has a credential.
    pub(crate) admitted: Option<(u64, Holder)>,
    pub(crate) table: Table<TunnelIndex, Option<Tunnel>, S>,
    /// Those that are up.
    pub(crate) up: Queue<TunnelIndex, S>,
    /// The size of the region's cell buffers.
    max_payload: u32,
    /// All the flows of each tunnel.
    pub(crate) flows: Lists<TunnelIndex, FlowIndex, S>,
    /// Those with bytes for its steady lane.
    pub(crate) sending: Lists<TunnelIndex, FlowIndex, S>,
    /// Those whose delivery check waits for cells in its steady lane to be acknowledged, oldest first.
    pub(crate) awaiting_acks: Lists<TunnelIndex, FlowIndex, S>,
}

impl<S: Storage> Tunnels<S> {
    pub(crate) fn new(storage: &S, geometry: &Geometry, flows: u32) -> Option<Self> {
        let lists = || Lists::new(storage, geometry.tunnels, flows);
        Some(Self {
            table: Table::new(storage, geometry.tunnels)?,
            up: Queue::new(storage, 1, geometry.tunnels)?,
            admitted: None,
            max_payload: geometry.payload,
            flows: lists()?,
            sending: lists()?,
            awaiting_acks: lists()?,
        })
    }

    pub(crate) fn get(&self, index: TunnelIndex) -> Option<&Tunnel> {
        self.table.get(index)?.as_ref()
    }

    pub(crate) fn get_mut(&mut self, index: TunnelIndex) -> Option<&mut Tunnel> {
        self.table.get_mut(index)?.as_mut()
    }

    /// Adds a tunnel that the shaper has announced.
    pub(crate) fn insert(
        &mut self,
        up: &TunnelUp,
        client: ClientIndex,
        holder: Option<Holder>,
    ) -> Outcome<&Tunnel> {
        let fits = (MIN_PAYLOAD..=self.max_payload).contains(&up.payload) && up.payload.is_multiple_of(8);
        let entry = self.table.get_mut(TunnelIndex(up.tunnel.index)).filter(|entry| fits && entry.is_none());
        let entry = entry.ok_or(Skip::Malformed)?;
        self.up.push(ALL, TunnelIndex(up.tunnel.index));
        let (steady_lane, next_flow_number, peer, lease_grid, client_leaks) = Default::default();
        Ok(entry.insert(Tunnel {
            up: *up,
            options: ClassOptions::NONE,
            client,
            first_holder: holder,
            steady_lane,
            next_flow_number,
            peer,
            lease_grid,
            client_leaks,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_number_is_new_once_and_only_within_the_span() {
        let mut opened = ReplayWindow::default();
        assert!(opened.insert(5) && opened.insert(0));
        assert!(!opened.insert(5) && !opened.insert(0));
        assert!(opened.insert(4096 + 5), "it shares its bit with 5");
        assert!(!opened.insert(4) && !opened.insert(5), "they have left the span");
        assert!(opened.insert(6) && opened.insert(4096));
        assert!(opened.insert(u32::MAX - 1) && !opened.insert(u32::MAX));
    }
}
