//! The control queue (virtio 1.2 §5.1.6.5). It carries one command after each start of the device, which turns on the
//! pairs of queues after the first.

use core::sync::atomic::{Ordering, fence};
use core::time::Duration;

use super::Doorbell;
use super::queue::*;
use crate::memory::Mapping;
use crate::{Error, PAGE_SIZE, Platform};

pub(super) const MAX_SIZE: u16 = 64;

// Offsets in the one page. The descriptors come first.
const AVAILABLE: usize = MAX_SIZE as usize * DESCRIPTOR;
const USED: usize = 2048;
const COMMAND: usize = 3072;
const ACK: usize = COMMAND + 4;

const CTRL_MQ: u8 = 4;
const CTRL_MQ_VQ_PAIRS_SET: u8 = 0;
const OK: u8 = 0;

pub(super) struct ControlQueue<D> {
    page: Mapping,
    number: u16,
    size: u16,
    doorbell: D,
    delay: fn(Duration),
}

impl<D: Doorbell> ControlQueue<D> {
    pub(super) fn new<P: Platform>(number: u16, size: u16, doorbell: D, pairs: u16) -> Result<Self, Error> {
        let mut page = Mapping::allocate::<P>(PAGE_SIZE)?;
        for (at, buffer, len, flags) in [(0, COMMAND, 4_u32, DESC_F_NEXT), (DESCRIPTOR, ACK, 1, DESC_F_WRITE)]
        {
            page.write(at, page.address() + buffer as u64);
            page.write(at + DESCRIPTOR_LEN, len);
            page.write(at + DESCRIPTOR_FLAGS, flags);
        }
        page.write(DESCRIPTOR_NEXT, 1_u16);
        page.write(AVAILABLE + FLAGS, AVAIL_F_NO_INTERRUPT);
        page.write(COMMAND, u16::from_le_bytes([CTRL_MQ, CTRL_MQ_VQ_PAIRS_SET]));
        page.write(COMMAND + 2, pairs);
        Ok(Self { page, number, size, doorbell, delay: P::delay })
    }

    /// Makes the rings as new, for a device that has finished its reset.
    pub(super) fn rewind(&mut self) -> Layout {
        self.page.write(AVAILABLE + INDEX, 0_u16);
        self.page.write(USED + FLAGS, 0_u16);
        self.page.write(USED + INDEX, 0_u16);
        let areas = [0, AVAILABLE, USED].map(|offset| self.page.address() + offset as u64);
        Layout { number: self.number, size: self.size, areas }
    }

    /// Gives a started device the command, and waits so many milliseconds for its answer.
    pub(super) fn enable_pairs(&mut self, patience: u32) -> Result<(), Error> {
        self.page.write(ACK, !OK);
        fence(Ordering::Release);
        self.page.write(AVAILABLE + INDEX, 1_u16);
        fence(Ordering::SeqCst);
        self.doorbell.ring();
        for _ in 0..patience {
            if self.page.read::<u16>(USED + INDEX) != 0 {
                fence(Ordering::Acquire);
                let refusal = Error::Virtio("the device refused to use several queues: set `cpus` to 2");
                return if self.page.read::<u8>(ACK) == OK { Ok(()) } else { Err(refusal) };
            }
            (self.delay)(Duration::from_millis(1));
        }
        Err(Error::Virtio("the device did not turn on its queues in time"))
    }
}
