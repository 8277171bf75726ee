//! A split virtqueue (virtio 1.2 §2.7) in which adding a buffer and publishing it are separate.
//!
//! Descriptor `n` always names buffer `n`, and entry `n` of the available ring always names
//! descriptor `n`. Buffers are offered in ring order, so that ring is written once, before the device
//! starts, and the available index alone says what the device may take.

use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::{Ordering, fence};

use crate::memory::{FrameBuffers, Mapping};
use crate::{Error, Platform};

pub(super) const DESCRIPTOR: usize = 16;
pub(super) const DESCRIPTOR_LEN: usize = 8;
pub(super) const DESCRIPTOR_FLAGS: usize = 12;
pub(super) const DESCRIPTOR_NEXT: usize = 14;
pub(super) const DESC_F_NEXT: u16 = 1;
pub(super) const DESC_F_WRITE: u16 = 2;

// Offsets that the available ring and the used ring have in common.
pub(super) const FLAGS: usize = 0;
pub(super) const INDEX: usize = 2;
const RING: usize = 4;
pub(super) const AVAIL_F_NO_INTERRUPT: u16 = 1;
const USED_F_NO_NOTIFY: u16 = 1;

/// What the device is told of a queue.
pub(crate) struct Layout {
    pub(super) number: u16,
    pub(super) size: u16,
    /// The addresses of the descriptors, the available ring and the used ring.
    pub(super) areas: [u64; 3],
}

/// The counters run freely, and `oldest <= published <= added <= oldest + size`.
pub(crate) struct Queue {
    pub(super) buffers: FrameBuffers,
    descriptors: Mapping,
    available: Mapping,
    used: Mapping,
    size: u16,
    oldest: u16,
    published: u16,
    added: u16,
    last_used_index: u16,
    /// Slots that the device returned ahead of an older one.
    returned: Vec<bool>,
}

impl Queue {
    /// `size` is a power of two.
    pub(super) fn new<P: Platform>(
        size: u16,
        buffer_size: usize,
        device_writes: bool,
    ) -> Result<Self, Error> {
        let slots = usize::from(size);
        let buffers = FrameBuffers::allocate::<P>(size, buffer_size)?;
        let mut descriptors = Mapping::allocate::<P>(slots * DESCRIPTOR)?;
        let mut available = Mapping::allocate::<P>(RING + slots * 2 + 2)?;
        available.write(FLAGS, AVAIL_F_NO_INTERRUPT);
        for slot in 0..size {
            let at = usize::from(slot);
            descriptors.write(at * DESCRIPTOR, buffers.address(slot));
            descriptors
                .write(at * DESCRIPTOR + DESCRIPTOR_FLAGS, if device_writes { DESC_F_WRITE } else { 0 });
            available.write(RING + at * 2, slot);
        }
        Ok(Self {
            buffers,
            descriptors,
            available,
            used: Mapping::allocate::<P>(RING + slots * 8 + 2)?,
            size,
            oldest: 0,
            published: 0,
            added: 0,
            last_used_index: 0,
            returned: vec![false; slots],
        })
    }

    pub(super) fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    pub(super) fn free(&self) -> u16 {
        self.size - self.added.wrapping_sub(self.oldest)
    }

    /// The count at which the oldest buffer that the device holds was added.
    pub(super) fn oldest_held(&self) -> Option<u16> {
        (self.oldest != self.published).then_some(self.oldest)
    }

    /// Forgets every buffer, and returns how many had not come back. The device must have been told to reset.
    pub(super) fn clear(&mut self) -> usize {
        self.reclaim();
        let returned = self.returned.iter().filter(|&&returned| returned).count();
        let held = usize::from(self.size - self.free()).saturating_sub(returned);
        (self.oldest, self.published, self.added, self.last_used_index) = (0, 0, 0, 0);
        self.returned.fill(false);
        held
    }

    /// Makes a cleared queue's rings as new. The device must have finished its reset, so that it writes no more.
    pub(super) fn rewind(&mut self, number: u16) -> Layout {
        self.available.write(INDEX, 0_u16);
        self.used.write(FLAGS, 0_u16);
        self.used.write(INDEX, 0_u16);
        let areas = [&self.descriptors, &self.available, &self.used].map(Mapping::address);
        Layout { number, size: self.size, areas }
    }

    /// Takes the next slot, if it is free, for a buffer of `len` bytes.
    #[inline]
    pub(super) fn add(&mut self, len: usize) -> Option<u16> {
        let len = u32::try_from(len).ok().filter(|_| self.free() > 0)?;
        let slot = self.added % self.size;
        self.descriptors.write(usize::from(slot) * DESCRIPTOR + DESCRIPTOR_LEN, len);
        self.added = self.added.wrapping_add(1);
        Some(slot)
    }

    /// Makes all that was added available, and returns whether the device needs a kick.
    #[inline]
    pub(super) fn publish(&mut self) -> bool {
        if self.published == self.added {
            return false;
        }
        fence(Ordering::Release);
        self.available.write(INDEX, self.added);
        self.published = self.added;
        // §2.7.13.4: the store must be visible before the flag is read, or a kick could be lost.
        fence(Ordering::SeqCst);
        self.used.read::<u16>(FLAGS) & USED_F_NO_NOTIFY == 0
    }

    /// The entries of the used ring that are still to be read. An index beyond what the device holds is ignored.
    pub(super) fn waiting(&self) -> u16 {
        let waiting = self.used.read::<u16>(INDEX).wrapping_sub(self.last_used_index);
        fence(Ordering::Acquire);
        if waiting <= self.published.wrapping_sub(self.oldest) { waiting } else { 0 }
    }

    /// The slot in an entry that is waiting, if there is such a slot, and the length that the device claims to have
    /// written there.
    pub(super) fn entry(&self, ahead: u16) -> Option<(u16, usize)> {
        let entry = RING + usize::from(self.last_used_index.wrapping_add(ahead) % self.size) * 8;
        let slot = u16::try_from(self.used.read::<u32>(entry)).ok().filter(|&slot| slot < self.size)?;
        Some((slot, self.used.read::<u32>(entry + 4) as usize))
    }

    /// Consumes the first entry, which must be waiting. Returns it unless the device did not hold its buffer.
    pub(super) fn consume(&mut self) -> Option<(u16, usize)> {
        let entry = self.entry(0);
        self.last_used_index = self.last_used_index.wrapping_add(1);
        let (slot, _) = entry?;
        let age = slot.wrapping_sub(self.oldest) % self.size;
        if age >= self.published.wrapping_sub(self.oldest) || self.returned[usize::from(slot)] {
            return None;
        }
        self.returned[usize::from(slot)] = true;
        while core::mem::take(&mut self.returned[usize::from(self.oldest % self.size)]) {
            self.oldest = self.oldest.wrapping_add(1);
        }
        entry
    }

    /// Takes back every buffer that the device has returned.
    pub(super) fn reclaim(&mut self) {
        for _ in 0..self.waiting() {
            self.consume();
        }
    }
}
