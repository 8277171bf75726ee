//! The table of a tenant's handshakes and tunnels.
//!
//! Each has an *entry*, by which the peer addresses it. Only a dial or a confirmed tunnel also has one of the tenant's
//! limited *places*, which is its [`TunnelId`]. So a replayed hello takes no client's place.

use alloc::boxed::Box;

use pacer_plan::TunnelId;
use pacer_plan::footprint::vector;
use slab::Slab;
use spin::mutex::SpinMutex;

use super::session::{BoxedSession, Session};
use super::{client, server};

/// A wire ID has its entry's index in this many low bits, and the low bits of its serial above them.
const INDEX_BITS: u32 = 21;

/// Identifies one use of an entry, so that the result of a job cannot reach a later one. Older ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryId {
    serial: u64,
    index: usize,
}

pub(super) enum Stage {
    /// A probe or a renewal has no place.
    Dialling(Option<TunnelId>, Box<client::Attempt>),
    Answering(Box<server::Attempt>),
    Up(TunnelId),
}

struct Entry {
    serial: u64,
    stage: Stage,
}

struct Place {
    entry: EntryId,
    /// `None` while it is being dialled.
    session: Option<BoxedSession>,
}

#[derive(Default)]
pub(super) struct Table {
    entries: Slab<Entry>,
    places: Slab<Place>,
    serial: u64,
}

impl Table {
    pub(super) fn footprint(entries: usize, places: usize) -> usize {
        vector::<(Entry, usize)>(entries) + vector::<(Place, usize)>(places)
    }

    pub(super) fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The place that the next tunnel would take, unless `limit` are in use.
    pub(super) fn free_place(&self, limit: u32) -> Option<TunnelId> {
        u32::try_from(self.places.vacant_key()).ok().filter(|&place| place < limit).map(TunnelId)
    }

    pub(super) fn insert(&mut self, stage: Stage) -> EntryId {
        self.serial += 1;
        EntryId { serial: self.serial, index: self.entries.insert(Entry { serial: self.serial, stage }) }
    }

    /// Gives an entry the [free place](Self::free_place).
    pub(super) fn take_place(&mut self, entry: EntryId) {
        self.places.insert(Place { entry, session: None });
    }

    /// Ends the handshake of the entry that has this place.
    pub(super) fn establish(&mut self, tunnel: TunnelId, session: BoxedSession) {
        let place = &mut self.places[tunnel.index()];
        (self.entries[place.entry.index].stage, place.session) = (Stage::Up(tunnel), Some(session));
    }

    /// Frees an entry, and its place if it has one.
    pub(super) fn remove(&mut self, id: EntryId) -> Option<Stage> {
        self.get(id)?;
        let stage = self.entries.remove(id.index).stage;
        if let Stage::Dialling(Some(tunnel), _) | Stage::Up(tunnel) = stage {
            self.places.remove(tunnel.index());
        }
        Some(stage)
    }

    pub(super) fn entry_at(&self, tunnel: TunnelId) -> Option<EntryId> {
        Some(self.places.get(tunnel.index())?.entry)
    }

    #[inline]
    pub(super) fn session(&mut self, tunnel: TunnelId) -> Option<&mut Session> {
        Some(self.places.get_mut(tunnel.index())?.session.as_mut()?.get_mut())
    }

    #[inline]
    pub(super) fn shared_session(&self, tunnel: TunnelId) -> Option<&SpinMutex<Session>> {
        self.places.get(tunnel.index())?.session.as_deref()
    }

    /// An entry's stage, unless the entry has been reused.
    pub(super) fn get(&mut self, id: EntryId) -> Option<&mut Stage> {
        self.entries.get_mut(id.index).filter(|entry| entry.serial == id.serial).map(|entry| &mut entry.stage)
    }

    /// The entry that a packet is addressed to.
    #[inline]
    pub(super) fn by_wire_id(&self, wire_id: u32) -> Option<EntryId> {
        let index = wire_id as usize % (1 << INDEX_BITS);
        Some(EntryId { serial: self.entries.get(index)?.serial, index }).filter(|id| id.wire_id() == wire_id)
    }

    /// The keys of an entry that has any, and its tunnel unless it is half-open.
    #[inline]
    pub(super) fn keys(&mut self, id: EntryId) -> Option<(Option<TunnelId>, &mut Session)> {
        match &mut self.entries.get_mut(id.index)?.stage {
            &mut Stage::Up(tunnel) => {
                Some((Some(tunnel), self.places[tunnel.index()].session.as_mut()?.get_mut()))
            }
            Stage::Answering(attempt) => Some((None, attempt.tunnel.as_mut()?.1.get_mut())),
            Stage::Dialling(..) => None,
        }
    }
}

impl EntryId {
    /// The number by which the peer addresses this entry.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
    pub(super) fn wire_id(self) -> u32 {
        (self.serial as u32) << INDEX_BITS | self.index as u32
    }
}
