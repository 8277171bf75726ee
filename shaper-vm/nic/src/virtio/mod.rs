//! virtio-net (virtio 1.2 §5.1), with one pair of queues and no offloads.

mod queue;
mod start;
#[cfg(test)]
mod tests;

pub(crate) use start::{Pci, start};

use crate::{ETHERNET_HEADER, Error, Mac, Nic, Platform};
use queue::Queue;

const RECEIVE: u16 = 0;
const TRANSMIT: u16 = 1;

/// The header before each frame. With no offloads it stays as allocated, all zero.
const HEADER: usize = 12;

/// What a running driver needs from the transport.
pub(crate) trait Control {
    fn kick(&mut self, queue: u16);
    fn link_up(&mut self) -> bool;
}

pub(crate) struct Virtio<C> {
    control: C,
    mac: Mac,
    mtu: usize,
    rx: Queue,
    tx: Queue,
}

impl<C: Control> Virtio<C> {
    fn new<P: Platform>(control: C, mac: Mac, mtu: usize, [rx, tx]: [u16; 2]) -> Result<Self, Error> {
        const VLAN_TAG: usize = 4;
        let size = HEADER + ETHERNET_HEADER + VLAN_TAG + mtu;
        Ok(Self {
            control,
            mac,
            mtu,
            rx: Queue::new::<P>(rx, size, true)?,
            tx: Queue::new::<P>(tx, size, false)?,
        })
    }

    /// Offers every free receive buffer to the device.
    fn refill(&mut self) {
        while self.rx.add(self.rx.buffers.size()).is_some() {}
        if self.rx.publish() {
            self.control.kick(RECEIVE);
        }
    }
}

impl<C: Control> Nic for Virtio<C> {
    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.mtu
    }

    fn link_up(&mut self) -> bool {
        self.control.link_up()
    }

    /// A device with no control queue filters no multicast.
    fn set_multicast(&mut self, _: &[Mac]) {}

    fn room(&mut self) -> usize {
        while self.tx.pop().is_some() {}
        self.tx.free().into()
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !(ETHERNET_HEADER..=ETHERNET_HEADER + self.mtu).contains(&len) {
            return false;
        }
        let Some(slot) = self.tx.add(HEADER + len) else { return false };
        self.tx.buffers.store(slot, HEADER, len, fill);
        true
    }

    #[inline]
    fn release(&mut self) {
        if self.tx.publish() {
            self.control.kick(TRANSMIT);
        }
    }

    fn receive(&mut self, limit: usize, mut take: impl FnMut(&mut [u8])) -> usize {
        self.room();
        let mut taken = 0;
        for _ in 0..limit {
            let Some((slot, len)) = self.rx.pop() else { break };
            if let Some(buffer) = self.rx.buffers.load(slot, len).filter(|_| len >= HEADER + ETHERNET_HEADER)
            {
                take(&mut buffer[HEADER..]);
                taken += 1;
            }
        }
        self.refill();
        taken
    }
}
