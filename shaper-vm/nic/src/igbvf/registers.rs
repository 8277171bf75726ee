//! A virtual function's registers, under the names that the 82576's datasheet gives them.

use core::time::Duration;

use crate::memory::Mapping;

pub(super) const BAR_SIZE: usize = 0x4000;

pub(super) const CTRL: usize = 0x0000;
pub(super) const CTRL_RESET: u32 = 1 << 26;
pub(super) const STATUS: usize = 0x0008;
pub(super) const STATUS_LINK_UP: u32 = 1 << 1;
pub(super) const MAILBOX_MEMORY: usize = 0x0800;
pub(super) const MAILBOX: usize = 0x0c40;
pub(super) const EIMC: usize = 0x1528;
pub(super) const ALL_VECTORS: u32 = 0b111;

// Queue 0 in each direction, and the offsets of the registers that both have.
pub(super) const RX: usize = 0x2800;
pub(super) const TX: usize = 0x3800;
/// From one queue's registers to the next's.
pub(super) const QUEUE_STRIDE: usize = 0x100;
pub(super) const BASE_LOW: usize = 0x00;
pub(super) const BASE_HIGH: usize = 0x04;
pub(super) const LENGTH: usize = 0x08;
pub(super) const HEAD: usize = 0x10;
pub(super) const TAIL: usize = 0x18;
pub(super) const DCTL: usize = 0x28;
pub(super) const DCTL_ENABLE: u32 = 1 << 25;
/// Prefetch and host thresholds of 8 and 1. A write-back threshold of 1 reports each descriptor at
/// once: above that, the 82576 holds them until an interrupt timer that is not running.
pub(super) const DCTL_THRESHOLDS: u32 = 8 | 1 << 8 | 1 << 16;

pub(super) const SRRCTL: usize = RX + 0x0c;
pub(super) const SRRCTL_ADVANCED_ONE_BUFFER: u32 = 1 << 25;
/// Without it, a full ring here would stall every other function of the port.
pub(super) const SRRCTL_DROP_WHEN_FULL: u32 = 1 << 31;

// The offsets of those that only a transmit queue has.
pub(super) const TXCTL: usize = 0x14;
pub(super) const TXCTL_RELAXED_WRITE_BACK: u32 = 1 << 11;
/// Bit 0 replaces the write-back of descriptors with that of the head. A reset leaves it as it was.
pub(super) const TDWBAL: usize = 0x38;

/// Register access and delays, so that tests can replace the card.
pub(crate) trait Registers {
    fn read(&mut self, register: usize) -> u32;
    fn write(&mut self, register: usize, value: u32);
    fn delay(&mut self, time: Duration);

    /// Polls `ready` for up to a second.
    fn wait<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        (0..2000).find_map(|_| {
            ready(self).or_else(|| {
                self.delay(Duration::from_micros(500));
                None
            })
        })
    }
}

/// The registers of a real card.
pub(crate) struct Bar {
    pub(super) mapping: Mapping,
    pub(super) delay: fn(Duration),
}

impl Registers for Bar {
    fn read(&mut self, register: usize) -> u32 {
        self.mapping.read(register)
    }

    #[inline]
    fn write(&mut self, register: usize, value: u32) {
        self.mapping.write(register, value);
    }

    fn delay(&mut self, time: Duration) {
        (self.delay)(time);
    }
}
