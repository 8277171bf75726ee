//! The region's cell buffers.
//!
//! A shaper of version 2 gives a response its turn only when there are buffers for it, so those are always there. Every other
//! use *borrows* from the part that the shaper never promises.

use pacer_abi::Geometry;

use crate::table::CellIndex;
use crate::{LaneIndex, Lists, Outcome, Skip, Storage, Table};

/// The free buffers are a stack, so that one is reused while it is still in the cache.
pub(crate) struct Pool<S: Storage> {
    free: S::Table<CellIndex>,
    available: usize,
    /// The buffers that each lane has queued and not freed, in order.
    in_use: Lists<LaneIndex, CellIndex, S>,
    /// The stream offset at which each buffer's bytes start. It has no meaning in a steady lane.
    offsets: Table<CellIndex, u64, S>,
    unreserved: u32,
    pub(crate) borrowed: u32,
}

impl<S: Storage> Pool<S> {
    pub(crate) fn new(storage: &S, geometry: &Geometry) -> Option<Self> {
        let (Geometry { lanes, cells, .. }, unreserved) = (*geometry, geometry.unreserved_cells());
        let mut free = storage.table(cells as usize)?;
        free.iter_mut().zip((0..cells).rev()).for_each(|(entry, cell)| *entry = CellIndex(cell));
        let (in_use, offsets) = (Lists::new(storage, lanes, cells)?, Table::new(storage, cells)?);
        Some(Self { free, available: cells as usize, in_use, offsets, unreserved, borrowed: 0 })
    }

    /// Takes a buffer, if one is free.
    pub(crate) fn take(&mut self) -> Option<CellIndex> {
        self.available = self.available.checked_sub(1)?;
        self.free.get(self.available).copied()
    }

    /// The buffer that will be taken after the next `skip`, unless some are given back first.
    pub(crate) fn upcoming(&self, skip: usize) -> Option<CellIndex> {
        self.free.get(..self.available)?.iter().nth_back(skip).copied()
    }

    pub(crate) fn give_back(&mut self, cell: CellIndex) -> Outcome {
        *self.free.get_mut(self.available).ok_or(Skip::Bug)? = cell;
        self.available = self.available.wrapping_add(1);
        Ok(())
    }

    /// Takes a buffer, if one is free, for a lane's bytes from `offset` on.
    pub(crate) fn allocate(&mut self, lane: LaneIndex, offset: u64) -> Option<CellIndex> {
        let cell = self.take()?;
        *self.offsets.get_mut(cell)? = offset;
        self.in_use.push(lane, cell);
        Some(cell)
    }

    pub(crate) fn free_oldest(&mut self, lane: LaneIndex) -> Outcome {
        let cell = self.in_use.pop(lane).ok_or(Skip::Bug)?;
        self.give_back(cell)
    }

    /// The stream offset of a lane's `nth` oldest buffer.
    pub(crate) fn offset(&self, lane: LaneIndex, nth: u32) -> Option<u64> {
        self.offsets.get(self.in_use.iter(lane).nth(nth as usize)?).copied()
    }

    /// How many more buffers may be borrowed. If the shaper promises none, that is all that are free.
    pub(crate) fn to_lend(&self, has_promises: bool) -> usize {
        if has_promises { self.unreserved.saturating_sub(self.borrowed) as usize } else { self.available }
    }

    /// Whether under half of those are left, so that no lane should take more than it needs soon.
    pub(crate) fn is_scarce(&self, has_promises: bool) -> bool {
        self.to_lend(has_promises)
            < if has_promises { self.unreserved as usize } else { self.free.len() } >> 1
    }
}
