//! The two rings of advanced descriptors. The card owns those from its head up to the tail register,
//! and fetches no others. Progress is read from each descriptor's done bit, so no index comes from
//! the card.

use core::sync::atomic::{Ordering, fence};

use super::MAX_FRAME;
use super::registers::*;
use crate::memory::{FrameBuffers, Mapping};
use crate::{ETHERNET_HEADER, Error, Platform};

pub(super) const TX_SLOTS: u16 = 512;
pub(super) const RX_SLOTS: u16 = 256;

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
    fn new<P: Platform>(slots: u16) -> Result<Self, Error> {
        let descriptors = Mapping::allocate::<P>((slots * DESCRIPTOR).into())?;
        Ok(Self { descriptors, buffers: FrameBuffers::allocate::<P>(slots, MAX_FRAME.into())?, slots })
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

/// In ring order: `oldest`, frames that the card holds, `tail`, staged frames, `next`.
pub(super) struct TxRing {
    ring: Ring,
    oldest: u16,
    tail: u16,
    next: u16,
}

impl TxRing {
    pub(super) fn new<P: Platform>() -> Result<Self, Error> {
        Ok(Self { ring: Ring::new::<P>(TX_SLOTS)?, oldest: 0, tail: 0, next: 0 })
    }

    pub(super) fn start(&mut self, registers: &mut impl Registers) -> Result<(), Error> {
        (self.oldest, self.tail, self.next) = (0, 0, 0);
        let control = registers.read(TXCTL);
        registers.write(TXCTL, control & !TXCTL_RELAXED_WRITE_BACK);
        registers.write(TDWBAL, 0);
        self.ring.enable(registers, TX)
    }

    pub(super) fn reclaim(&mut self) {
        while self.oldest != self.tail && self.ring.status(self.oldest) & TX_DONE != 0 {
            self.oldest = (self.oldest + 1) % TX_SLOTS;
        }
    }

    /// One slot stays unused, since a full ring would look empty to the card.
    pub(super) fn free(&self) -> u16 {
        (self.oldest + TX_SLOTS - 1 - self.next) % TX_SLOTS
    }

    /// There must be a free slot, and the frame must fit it.
    pub(super) fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        const COMMAND: u64 = TX_ADVANCED | TX_DATA | TX_END_OF_PACKET | TX_INSERT_CRC | TX_REPORT_STATUS;
        self.ring.buffers.store(self.next, 0, len, fill);
        self.ring.write_descriptor(self.next, COMMAND | len as u64 | (len as u64) << TX_PAYLOAD_LEN_SHIFT);
        self.next = (self.next + 1) % TX_SLOTS;
    }

    #[inline]
    pub(super) fn release(&mut self, registers: &mut impl Registers) {
        if self.tail != self.next {
            fence(Ordering::Release);
            registers.write(TX + TAIL, self.next.into());
            self.tail = self.next;
        }
    }
}

/// The card holds every slot but the one before `next`.
pub(super) struct RxRing {
    ring: Ring,
    next: u16,
    /// Inside a frame that spans buffers, and so is above the MTU.
    discarding: bool,
}

impl RxRing {
    pub(super) fn new<P: Platform>() -> Result<Self, Error> {
        Ok(Self { ring: Ring::new::<P>(RX_SLOTS)?, next: 0, discarding: false })
    }

    pub(super) fn start(&mut self, registers: &mut impl Registers) -> Result<(), Error> {
        (self.next, self.discarding) = (0, false);
        (0..RX_SLOTS).for_each(|slot| self.ring.write_descriptor(slot, 0));
        let kib = u32::from(MAX_FRAME).div_ceil(1024);
        registers.write(SRRCTL, SRRCTL_DROP_WHEN_FULL | SRRCTL_ADVANCED_ONE_BUFFER | kib);
        self.ring.enable(registers, RX)?;
        self.write_tail(registers);
        Ok(())
    }

    pub(super) fn poll(
        &mut self,
        registers: &mut impl Registers,
        limit: usize,
        mut take: impl FnMut(&mut [u8]),
    ) -> usize {
        let (first, mut taken) = (self.next, 0);
        for _ in 0..limit.min(usize::from(RX_SLOTS) - 1) {
            let status = self.ring.status(self.next);
            if status & RX_DONE == 0 {
                break;
            }
            let last = status & RX_END_OF_PACKET != 0;
            let len = (status >> RX_LEN_SHIFT & 0xffff) as usize;
            let is_valid = last && !self.discarding && status & RX_FRAME_ERROR == 0 && len >= ETHERNET_HEADER;
            if is_valid && let Some(frame) = self.ring.buffers.load(self.next, len) {
                take(frame);
                taken += 1;
            }
            self.discarding = !last;
            self.ring.write_descriptor(self.next, 0);
            self.next = (self.next + 1) % RX_SLOTS;
        }
        if self.next != first {
            self.write_tail(registers);
        }
        taken
    }

    fn write_tail(&self, registers: &mut impl Registers) {
        fence(Ordering::Release);
        registers.write(RX + TAIL, ((self.next + RX_SLOTS - 1) % RX_SLOTS).into());
    }
}
