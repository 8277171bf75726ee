//! One transmit queue of a card, which one core fills and releases without touching any other.

use crate::Nic;

/// A transmit queue. Its methods keep the promises of [`Nic`]'s, which act on a card's first queue.
pub trait TxQueue {
    /// The largest IP packet that the queue carries. A frame is 14 bytes longer.
    fn mtu(&self) -> usize;

    /// Takes back the buffers of frames that have left, and returns how many frames can be staged.
    fn room(&mut self) -> usize;

    /// Adds a frame of `len` bytes to the batch, without making it available to the device. `fill` must write every
    /// byte. Returns false, without calling `fill`, if there is no room or `len` is not that of a frame within the MTU.
    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Like [`Self::stage`], for a frame that is these parts, one after another. A driver can copy them straight to the
    /// device's memory.
    #[inline]
    fn stage_parts(&mut self, parts: &[&[u8]]) -> bool {
        self.stage(total_len(parts), |mut frame| {
            for part in parts {
                let (start, rest) = frame.split_at_mut(part.len());
                start.copy_from_slice(part);
                frame = rest;
            }
        })
    }

    /// Hands the batch to the device: one store, and a kick if the device asks for one.
    fn release(&mut self);
}

#[inline]
pub(crate) fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// A card's first queue.
pub(crate) struct FirstQueue<'a, N>(pub(crate) &'a mut N);

impl<N: Nic> TxQueue for FirstQueue<'_, N> {
    fn mtu(&self) -> usize {
        self.0.mtu()
    }

    fn room(&mut self) -> usize {
        self.0.room()
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.0.stage(len, fill)
    }

    fn release(&mut self) {
        self.0.release();
    }
}
