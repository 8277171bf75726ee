//! The rings of advanced descriptors. The card owns those from its head up to the tail register,
//! and fetches no others. Progress is read from each descriptor's done bit, so no index comes from
//! the card.

use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::{Ordering, fence};

use super::MAX_FRAME;
use super::registers::*;
use crate::memory::{FrameBuffers, Mapping};
use crate::tx_queue::total_len;
use crate::{ETHERNET_HEADER, Error, MAX_MTU, Platform, TxQueue};

pub(super) const TX_SLOTS: u16 = 512;
/// At 1 Gbit/s, the smallest frames take 0.69 ms to fill these.
pub(super) const RX_SLOTS: u16 = 1024;
/// A jumbo frame spans several.
const RX_BUFFER_KIB: u16 = 2;

/// The card pads short frames, but takes none below this.
const MIN_FRAME: usize = 17;

/// A descriptor is a buffer's address and one word more, which the card overwrites when it is done.
const DESCRIPTOR: u16 = 16;

const TX_DATA: u64 = 0b11 << 20;
const TX_END_OF_PACKET: u64 = 1 << 24;
const TX_INSERT_CRC: u64 = 1 << 25;
const TX_REPORT_STATUS: u64 = 1 << 27;
const TX_ADVANCED: u64 = 1 << 29;
const TX_DONE: u64 = 1 << 32;
const TX_PAYLOAD_LEN_SHIFT: u32 = 46;

const RX_DONE: u64 = 1 << 0;
const RX_END_OF_PACKET: u64 = 1 << 1;
const RX_FRAME_ERROR: u64 = 1 << 31;
const RX_LEN_SHIFT: u32 = 32;

struct Ring {
    descriptors: Mapping,
    buffers: FrameBuffers,
    slots: u16,
}

impl Ring {
    fn new<P: Platform>(slots: u16, buffer_size: u16) -> Result<Self, Error> {
        let descriptors = Mapping::allocate::<P>((slots * DESCRIPTOR).into())?;
        Ok(Self { descriptors, buffers: FrameBuffers::allocate::<P>(slots, buffer_size.into())?, slots })
    }

    fn write_descriptor(&mut self, slot: u16, word: u64) {
        let at = usize::from(slot * DESCRIPTOR);
        self.descriptors.write(at, self.buffers.address(slot));
        self.descriptors.write(at + 8, word);
    }

    fn status(&self, slot: u16) -> u64 {
        let status = self.descriptors.read(usize::from(slot * DESCRIPTOR) + 8);
        fence(Ordering::Acquire);
        status
    }

    /// Starts a stopped queue on this ring, empty. The card ignores the tail until it has started.
    fn enable(&self, registers: &mut impl Registers, queue: usize) -> Result<(), Error> {
        let [a, b, c, d, e, f, g, h] = self.descriptors.address().to_le_bytes();
        registers.write(queue + BASE_LOW, u32::from_le_bytes([a, b, c, d]));
        registers.write(queue + BASE_HIGH, u32::from_le_bytes([e, f, g, h]));
        registers.write(queue + LENGTH, (self.slots * DESCRIPTOR).into());
        registers.write(queue + HEAD, 0);
        registers.write(queue + TAIL, 0);
        registers.write(queue + DCTL, DCTL_THRESHOLDS | DCTL_ENABLE);
        registers
            .wait(|registers| (registers.read(queue + DCTL) & DCTL_ENABLE != 0).then_some(()))
            .ok_or(Error::VirtualFunction("a queue did not start within a second"))
    }
}

/// A transmit queue, with all that its core needs to use it alone. It shares no cache line with another core's.
///
/// In ring order: `oldest`, frames that the card holds, `tail`, staged frames, `next`.
#[repr(align(128))]
pub(crate) struct TxRing<R> {
    ring: Ring,
    registers: R,
    /// Where this queue's registers start.
    base: usize,
    /// Whether it takes frames.
    pub(super) is_open: bool,
    oldest: u16,
    tail: u16,
    next: u16,
}

impl<R: Registers> TxRing<R> {
    pub(super) fn new<P: Platform>(registers: R, number: usize) -> Result<Self, Error> {
        let (ring, base) = (Ring::new::<P>(TX_SLOTS, MAX_FRAME)?, TX + number * QUEUE_STRIDE);
        Ok(Self { ring, registers, base, is_open: false, oldest: 0, tail: 0, next: 0 })
    }

    /// The ring must be new, or cleared.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let Self { ring, registers, base, .. } = self;
        let control = registers.read(*base + TXCTL);
        registers.write(*base + TXCTL, control & !TXCTL_RELAXED_WRITE_BACK);
        registers.write(*base + TDWBAL, 0);
        ring.enable(registers, *base)
    }

    pub(super) fn stop(&mut self) {
        self.is_open = false;
        self.registers.write(self.base + DCTL, 0);
    }

    pub(super) fn reclaim(&mut self) {
        while self.oldest != self.tail && self.ring.status(self.oldest) & TX_DONE != 0 {
            self.oldest = (self.oldest + 1) % TX_SLOTS;
        }
    }

    /// Takes back what the card has sent, and returns the slot of the oldest frame that it still holds.
    pub(super) fn oldest_held(&mut self) -> Option<u16> {
        self.reclaim();
        (self.oldest != self.tail).then_some(self.oldest)
    }

    /// Forgets the frames of a queue that has been stopped, and returns how many had not been sent.
    pub(super) fn clear(&mut self) -> usize {
        self.reclaim();
        let unsent = TX_SLOTS - 1 - self.free();
        (self.oldest, self.tail, self.next) = (0, 0, 0);
        unsent.into()
    }

    /// One slot stays unused, since a full ring would look empty to the card.
    fn free(&self) -> u16 {
        (self.oldest + TX_SLOTS - 1 - self.next) % TX_SLOTS
    }

    /// Takes a slot for a frame of `len` bytes.
    #[inline]
    fn add(&mut self, len: usize) -> Option<u16> {
        const COMMAND: u64 = TX_ADVANCED | TX_DATA | TX_END_OF_PACKET | TX_INSERT_CRC | TX_REPORT_STATUS;
        let fits = (MIN_FRAME..=ETHERNET_HEADER + MAX_MTU).contains(&len) && self.is_open && self.free() > 0;
        let slot = fits.then_some(self.next)?;
        self.ring.write_descriptor(slot, COMMAND | len as u64 | (len as u64) << TX_PAYLOAD_LEN_SHIFT);
        self.next = (slot + 1) % TX_SLOTS;
        Some(slot)
    }
}

impl<R: Registers> TxQueue for TxRing<R> {
    fn mtu(&self) -> usize {
        MAX_MTU
    }

    fn room(&mut self) -> usize {
        self.reclaim();
        if self.is_open { self.free().into() } else { 0 }
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.add(len).map(|slot| self.ring.buffers.store(slot, 0, len, fill)).is_some()
    }

    #[inline]
    fn stage_parts(&mut self, parts: &[&[u8]]) -> bool {
        self.add(total_len(parts)).map(|slot| self.ring.buffers.store_parts(slot, 0, parts)).is_some()
    }

    #[inline]
    fn release(&mut self) {
        if self.tail != self.next {
            fence(Ordering::Release);
            self.registers.write(self.base + TAIL, self.next.into());
            self.tail = self.next;
        }
    }
}

/// The card holds every slot but the one before `next`.
pub(super) struct RxRing {
    ring: Ring,
    next: u16,
    /// A private copy of the frame that is being read, which the card cannot change under the parser.
    frame: Vec<u8>,
}

impl RxRing {
    pub(super) fn new<P: Platform>() -> Result<Self, Error> {
        let ring = Ring::new::<P>(RX_SLOTS, RX_BUFFER_KIB * 1024)?;
        Ok(Self { ring, next: 0, frame: vec![0; MAX_FRAME.into()] })
    }

    pub(super) fn start(&mut self, registers: &mut impl Registers) -> Result<(), Error> {
        self.next = 0;
        (0..RX_SLOTS).for_each(|slot| self.ring.write_descriptor(slot, 0));
        registers
            .write(SRRCTL, SRRCTL_DROP_WHEN_FULL | SRRCTL_ADVANCED_ONE_BUFFER | u32::from(RX_BUFFER_KIB));
        self.ring.enable(registers, RX)?;
        self.write_tail(registers);
        Ok(())
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.ring.status(self.slot(RX_SLOTS / 2)) & RX_DONE != 0
    }

    pub(super) fn peek(&self, mut see: impl FnMut(&[u8])) {
        let mut start = 0;
        while let Some(buffers) = self.buffers_of_frame(start, RX_SLOTS - 1) {
            let slot = self.slot(start);
            self.ring.buffers.peek(slot, 0, length(self.ring.status(slot)), &mut see);
            start += buffers;
        }
    }

    /// Takes up to `limit` frames, and returns how many of them were kept and valid.
    pub(super) fn poll(
        &mut self,
        registers: &mut impl Registers,
        limit: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) -> usize {
        let (mut held, mut taken) = (RX_SLOTS - 1, 0);
        for index in 0..limit {
            let Some(buffers) = self.buffers_of_frame(0, held) else { break };
            if keep(index)
                && let Some(frame) = self.gather(buffers)
            {
                take(frame);
                taken += 1;
            }
            (0..buffers).for_each(|ahead| self.ring.write_descriptor(self.slot(ahead), 0));
            (self.next, held) = (self.slot(buffers), held - buffers);
        }
        if held != RX_SLOTS - 1 {
            self.write_tail(registers);
        }
        taken
    }

    fn slot(&self, ahead: u16) -> u16 {
        (self.next + ahead) % RX_SLOTS
    }

    /// How many buffers the frame `start` slots ahead has, if it is complete within the `held` slots that the card has.
    /// One that fills the whole ring counts as complete, since it could never end.
    fn buffers_of_frame(&self, start: u16, held: u16) -> Option<u16> {
        for ahead in start..held {
            let status = self.ring.status(self.slot(ahead));
            if status & RX_DONE == 0 {
                return None;
            } else if status & RX_END_OF_PACKET != 0 || ahead - start == RX_SLOTS - 2 {
                return Some(ahead - start + 1);
            }
        }
        None
    }

    /// Copies the next frame out of its buffers, unless it is damaged or of an impossible length.
    fn gather(&mut self, buffers: u16) -> Option<&mut [u8]> {
        let mut len = 0;
        for ahead in 0..buffers {
            let slot = self.slot(ahead);
            let status = self.ring.status(slot);
            // The card reports errors only in a frame's last descriptor.
            let is_damaged =
                ahead == buffers - 1 && status & (RX_END_OF_PACKET | RX_FRAME_ERROR) != RX_END_OF_PACKET;
            if is_damaged || length(status) > self.ring.buffers.size() {
                return None;
            }
            self.ring.buffers.read(slot, self.frame.get_mut(len..len + length(status))?);
            len += length(status);
        }
        (len >= ETHERNET_HEADER).then(|| &mut self.frame[..len])
    }

    fn write_tail(&self, registers: &mut impl Registers) {
        fence(Ordering::Release);
        registers.write(RX + TAIL, ((self.next + RX_SLOTS - 1) % RX_SLOTS).into());
    }
}

/// The bytes that a receive descriptor claims to have in its buffer.
fn length(status: u64) -> usize {
    (status >> RX_LEN_SHIFT & 0xffff) as usize
}
