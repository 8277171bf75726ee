//! A queue of one-word entries that belongs to one use of a lane.
//!
//! The count and the lane's serial share a word, so a reader never takes entries that were meant for an
//! earlier exchange on the same lane.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ring::Corrupt;
use crate::word::{Word, join, split, wrap};

/// The shared words of a queue. One side writes all of them.
#[derive(Debug)]
pub struct Queue<'a, W> {
    /// The serial in the high half, and in the low half the count of entries, which wraps.
    pub head: &'a W,
    /// The entries. Its length is a power of two.
    pub entries: &'a [W],
}

impl<'a, W: Word> Queue<'a, W> {
    /// Writes and publishes the entry at `position`, which follows the one written before.
    #[inline]
    pub fn put(&self, serial: u32, position: u32, entry: u64) {
        if let Some(word) = self.entry(position) {
            word.store(entry, Relaxed);
            self.head.store(join(serial, position.wrapping_add(1)), Release);
        }
    }

    /// How many entries were published for `serial`, if any.
    #[inline]
    pub fn count(&self, serial: u32) -> Option<u32> {
        let (tag, count) = split(self.head.load(Acquire));
        (tag == serial).then_some(count)
    }

    /// The entry at `position`, which an earlier [`count`](Self::count) covered.
    #[inline]
    pub fn read(&self, position: u32) -> Option<u64> {
        Some(self.entry(position)?.load(Relaxed))
    }

    /// The entry at `position` if it was published for `serial`. A count that is behind `position`, or more
    /// than the queue's length ahead, is [`Corrupt`].
    #[inline]
    pub fn get(&self, serial: u32, position: u32) -> Result<Option<u64>, Corrupt> {
        match self.count(serial).map(|count| count.wrapping_sub(position) as usize) {
            None | Some(0) => Ok(None),
            Some(ahead) if ahead <= self.entries.len() => Ok(self.read(position)),
            Some(_) => Err(Corrupt),
        }
    }

    #[inline]
    pub(crate) fn entry(&self, position: u32) -> Option<&'a W> {
        self.entries.get(wrap(position.into(), self.entries.len()))
    }
}
