//! A single-producer, single-consumer ring of records. Events and commands each have one.
//!
//! A record is a header word (kind in the high half, length in words in the low half) and its body. The
//! indices count words, only grow, and are never read back by their writer.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::word::{Word, copy_in, copy_out, join, split, wrap};

/// The shared words of a ring.
#[derive(Debug)]
pub struct Ring<'a, W> {
    /// Words written so far. The producer writes it.
    pub produced: &'a W,
    /// Words read so far. The consumer writes it.
    pub consumed: &'a W,
    /// The records. Its length is a power of two.
    pub data: &'a [W],
}

impl<W> Ring<'_, W> {
    fn capacity(&self) -> u64 {
        self.data.len() as u64
    }
}

/// The ring's words from `position` on, and then from its start.
fn split_at_position<W>(data: &[W], position: u64) -> (&[W], &[W]) {
    let (before, after) = data.split_at_checked(wrap(position, data.len())).unwrap_or((&[], &[]));
    (after, before)
}

/// The other side published an index or a length that is impossible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// Why a record was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushError {
    /// There is no room now.
    Full,
    /// The consumer's index is impossible.
    Corrupt,
}

/// The writing side's private state.
#[derive(Debug, Default)]
pub struct Producer {
    produced: u64,
    published: u64,
    consumed: u64,
}

impl Producer {
    /// Writes a record of `head` followed by `tail`, if `reserve` more words stay free after it. The consumer sees
    /// nothing until [`publish`](Self::publish).
    pub fn push<W: Word>(
        &mut self,
        ring: &Ring<'_, W>,
        kind: u32,
        head: &[u64],
        tail: &[[u8; 8]],
        reserve: u64,
    ) -> Result<(), PushError> {
        let len = u32::try_from(head.len().saturating_add(tail.len())).map_err(|_| PushError::Full)?;
        let needed = reserve.saturating_add(len.into()).saturating_add(1);
        if self.free(ring) < needed {
            self.refresh(ring).map_err(|Corrupt| PushError::Corrupt)?;
            if self.free(ring) < needed {
                return Err(PushError::Full);
            }
        }
        for &value in [join(kind, len)].iter().chain(head) {
            if let Some(word) = ring.data.get(wrap(self.produced, ring.data.len())) {
                word.store(value, Relaxed);
            }
            self.produced = self.produced.wrapping_add(1);
        }
        let (first, second) = split_at_position(ring.data, self.produced);
        copy_in(first, tail);
        copy_in(second, tail.get(first.len()..).unwrap_or_default());
        self.produced = self.produced.wrapping_add(tail.len() as u64);
        Ok(())
    }

    /// Makes every record pushed so far visible.
    pub fn publish<W: Word>(&mut self, ring: &Ring<'_, W>) {
        if self.published != self.produced {
            self.published = self.produced;
            ring.produced.store(self.produced, Release);
        }
    }

    /// Whether the consumer has read every record.
    pub fn is_drained<W: Word>(&self, ring: &Ring<'_, W>) -> bool {
        ring.consumed.load(Acquire) == self.produced
    }

    fn free<W>(&self, ring: &Ring<'_, W>) -> u64 {
        ring.capacity().saturating_sub(self.produced.wrapping_sub(self.consumed))
    }

    fn refresh<W: Word>(&mut self, ring: &Ring<'_, W>) -> Result<(), Corrupt> {
        let consumed = ring.consumed.load(Acquire);
        if !(self.consumed..=self.published).contains(&consumed) {
            return Err(Corrupt);
        }
        self.consumed = consumed;
        Ok(())
    }
}

/// The reading side's private state.
#[derive(Debug, Default)]
pub struct Consumer {
    consumed: u64,
    released: u64,
    produced: u64,
}

impl Consumer {
    /// Takes the next record. Its words stay untouched until [`release`](Self::release).
    pub fn pop<'a, W: Word>(&mut self, ring: &Ring<'a, W>) -> Result<Option<Record<'a, W>>, Corrupt> {
        if self.consumed == self.produced {
            let produced = ring.produced.load(Acquire);
            if !(self.consumed..=self.released.saturating_add(ring.capacity())).contains(&produced) {
                return Err(Corrupt);
            }
            self.produced = produced;
        }
        let Some(available) = self.produced.wrapping_sub(self.consumed).checked_sub(1) else {
            return Ok(None);
        };
        let header = ring.data.get(wrap(self.consumed, ring.data.len())).ok_or(Corrupt)?;
        let (kind, len) = split(header.load(Relaxed));
        if u64::from(len) > available {
            return Err(Corrupt);
        }
        let position = self.consumed.wrapping_add(1);
        self.consumed = position.wrapping_add(len.into());
        Ok(Some(Record { kind, data: ring.data, position, remaining: len as usize }))
    }

    /// Zeroes the last `words` that were taken, because they held a key. They are the consumer's until it releases them.
    pub fn wipe<W: Word>(&self, ring: &Ring<'_, W>, words: usize) {
        for position in (self.released..self.consumed).rev().take(words) {
            if let Some(word) = ring.data.get(wrap(position, ring.data.len())) {
                word.store(0, Relaxed);
            }
        }
    }

    /// Gives the space of every record taken so far back to the producer.
    pub fn release<W: Word>(&mut self, ring: &Ring<'_, W>) {
        if self.released != self.consumed {
            self.released = self.consumed;
            ring.consumed.store(self.consumed, Release);
        }
    }
}

/// A cursor over one record's body. It only advances, so no word is fetched twice.
#[derive(Debug)]
pub struct Record<'a, W> {
    /// What the record holds.
    pub kind: u32,
    data: &'a [W],
    position: u64,
    remaining: usize,
}

impl<W: Word> Record<'_, W> {
    /// Copies the rest of the body to the front of `buffer` and returns its length in bytes, or `None` if
    /// it does not fit.
    pub fn rest(self, buffer: &mut [u8]) -> Option<usize> {
        let chunks = buffer.as_chunks_mut().0.get_mut(..self.remaining)?;
        let (first, second) = split_at_position(self.data, self.position);
        copy_out(first, chunks);
        copy_out(second, chunks.get_mut(first.len()..).unwrap_or_default());
        Some(chunks.as_flattened().len())
    }
}

impl<W: Word> Iterator for Record<'_, W> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.remaining = self.remaining.checked_sub(1)?;
        let word = self.data.get(wrap(self.position, self.data.len()))?;
        self.position = self.position.wrapping_add(1);
        Some(word.load(Relaxed))
    }
}
