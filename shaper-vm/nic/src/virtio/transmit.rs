//! A transmit queue, with all that its core needs to use it alone.

use super::queue::Queue;
use super::{Doorbell, HEADER};
use crate::tx_queue::total_len;
use crate::{ETHERNET_HEADER, TxQueue};

/// It shares no cache line with another core's.
#[repr(align(128))]
pub(crate) struct Transmit<D> {
    pub(super) queue: Queue,
    pub(super) doorbell: D,
    pub(super) mtu: usize,
    /// Whether it takes frames.
    pub(super) is_open: bool,
}

impl<D> Transmit<D> {
    /// Takes back what the device has sent, and returns the position of the oldest frame that it still holds.
    pub(super) fn oldest_held(&mut self) -> Option<u16> {
        self.queue.reclaim();
        self.queue.oldest_held()
    }

    /// Takes a slot for a frame of `len` bytes.
    #[inline]
    fn add(&mut self, len: usize) -> Option<u16> {
        let fits = self.is_open && (ETHERNET_HEADER..=ETHERNET_HEADER + self.mtu).contains(&len);
        if fits { self.queue.add(HEADER + len) } else { None }
    }
}

impl<D: Doorbell> TxQueue for Transmit<D> {
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn room(&mut self) -> usize {
        self.queue.reclaim();
        if self.is_open { self.queue.free().into() } else { 0 }
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.add(len).map(|slot| self.queue.buffers.store(slot, HEADER, len, fill)).is_some()
    }

    #[inline]
    fn stage_parts(&mut self, parts: &[&[u8]]) -> bool {
        self.add(total_len(parts)).map(|slot| self.queue.buffers.store_parts(slot, HEADER, parts)).is_some()
    }

    #[inline]
    fn release(&mut self) {
        if self.queue.publish() {
            self.doorbell.ring();
        }
    }
}
