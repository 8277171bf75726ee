//! The table of a tenant's tunnels, and of the handshakes that may become tunnels.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use pacer_plan::TunnelId;
use pacer_plan::footprint::{tree, vector};

use super::noise::Session;
use super::{client, server};

/// A tunnel's wire ID has its index in this many low bits, and the low bits of its entry's serial above them.
const INDEX_BITS: u32 = 21;

/// Identifies one use of an entry, so that the result of a job cannot reach a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryId {
    pub(super) tunnel: TunnelId,
    pub(super) serial: u64,
}

pub(super) enum Stage {
    Dialling(Box<client::Attempt>),
    Answering(Box<server::Attempt>),
    Up,
}

pub(super) struct Entry {
    serial: u64,
    pub(super) stage: Stage,
    pub(super) session: Option<Box<Session>>,
}

/// Entries by index. The lowest free index is taken first, so an index tells whether the table is over a limit.
#[derive(Default)]
pub(super) struct Table {
    entries: Vec<Option<Entry>>,
    free: BTreeSet<TunnelId>,
    serial: u64,
}

impl Table {
    pub(super) fn footprint(entries: usize) -> usize {
        vector::<Option<Entry>>(entries) + tree::<TunnelId>(entries)
    }

    /// The index that the next entry will have.
    pub(super) fn next_index(&self) -> TunnelId {
        self.free.first().copied().unwrap_or(TunnelId(u32::try_from(self.entries.len()).unwrap_or(u32::MAX)))
    }

    pub(super) fn insert(&mut self, stage: Stage) -> EntryId {
        let tunnel = self.next_index();
        if !self.free.remove(&tunnel) {
            self.entries.push(None);
        }
        self.serial += 1;
        self.entries[tunnel.index()] = Some(Entry { serial: self.serial, stage, session: None });
        EntryId { tunnel, serial: self.serial }
    }

    pub(super) fn remove(&mut self, tunnel: TunnelId) -> Option<Entry> {
        let entry = self.entries.get_mut(tunnel.index())?.take()?;
        self.free.insert(tunnel);
        Some(entry)
    }

    #[inline]
    pub(super) fn at(&mut self, tunnel: TunnelId) -> Option<&mut Entry> {
        self.entries.get_mut(tunnel.index())?.as_mut()
    }

    /// An entry, unless it has been reused.
    pub(super) fn get(&mut self, id: EntryId) -> Option<&mut Entry> {
        self.at(id.tunnel).filter(|entry| entry.serial == id.serial)
    }

    /// The entry that a packet is addressed to.
    #[inline]
    pub(super) fn by_wire_id(&mut self, wire_id: u32) -> Option<(EntryId, &mut Entry)> {
        let tunnel = TunnelId(wire_id % (1 << INDEX_BITS));
        let entry = self.at(tunnel)?;
        let id = EntryId { tunnel, serial: entry.serial };
        (id.wire_id() == wire_id).then_some((id, entry))
    }
}

impl EntryId {
    /// The number by which the peer addresses this entry.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
    pub(super) fn wire_id(self) -> u32 {
        (self.serial as u32) << INDEX_BITS | self.tunnel.0
    }
}
