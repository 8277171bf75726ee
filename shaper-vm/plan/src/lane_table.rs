//! The lanes of one tunnel's running exchanges.

use alloc::collections::VecDeque;

use crate::LaneId;

/// The room that a table keeps beyond four times its length.
const SPARE: usize = 32;

/// In the order of the exchanges' numbers. They mostly start at the back and end at the front, so a queue does what a tree
/// would, without a node to allocate.
#[derive(Debug, Default)]
pub(crate) struct LaneTable(VecDeque<(u32, LaneId)>);

impl LaneTable {
    /// The most heap that so many lanes take, in so many tables.
    pub(crate) fn footprint(lanes: usize, tables: usize) -> usize {
        (4 * lanes + tables * SPARE) * size_of::<(u32, LaneId)>()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn get(&self, exchange: u32) -> Option<LaneId> {
        self.place(exchange).ok().map(|at| self.0[at].1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = LaneId> {
        self.0.iter().map(|&(_, lane)| lane)
    }

    pub(crate) fn insert(&mut self, exchange: u32, lane: LaneId) {
        match self.place(exchange) {
            Ok(at) => self.0[at].1 = lane,
            Err(at) => self.0.insert(at, (exchange, lane)),
        }
    }

    pub(crate) fn remove(&mut self, exchange: u32) {
        if let Ok(at) = self.place(exchange) {
            self.0.remove(at);
        }
        if self.0.capacity() > 4 * self.len() + SPARE {
            self.0.shrink_to(2 * self.len() + SPARE);
        }
    }

    #[inline]
    fn place(&self, exchange: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&exchange, |&(number, _)| number)
    }
}
