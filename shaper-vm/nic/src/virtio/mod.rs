//! virtio-net (virtio 1.2 §5.1), with one pair of queues and no offloads.

mod queue;
mod start;
#[cfg(test)]
mod tests;

pub(crate) use start::{Pci, start};

use crate::watchdog::Watchdog;
use crate::{ETHERNET_HEADER, Error, Mac, Nic, Platform, Reset, ResetCause};
use queue::Queue;

const RECEIVE: u16 = 0;
const TRANSMIT: u16 = 1;

/// The header before each frame. With no offloads it stays as allocated, all zero.
const HEADER: usize = 12;
const MIN_BUFFER: usize = HEADER + ETHERNET_HEADER;

/// The most memory for receive buffers. It gives 1,024 of them to standard frames, and 256 to jumbo frames.
const RX_MEMORY: usize = 3 << 20;

/// What a running driver needs from the transport.
pub(crate) trait Control {
    fn kick(&mut self, queue: u16);
    fn link_up(&mut self) -> bool;
    fn needs_reset(&mut self) -> bool;
    /// Tells the device to reset, and does not wait.
    fn reset(&mut self);
    /// Returns whether the reset has ended, and the device has agreed to the same features as before.
    fn renegotiate(&mut self) -> bool;
    /// Gives the device its receive queue and its transmit queue, and starts it.
    fn start(&mut self, queues: [&Queue; 2]);
}

pub(crate) struct Virtio<C> {
    control: C,
    mac: Mac,
    mtu: usize,
    rx: Queue,
    tx: Queue,
    state: State,
    watchdog: Watchdog,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// The device was told to reset.
    Stopped,
    /// It has been started again, since only then can it report its link, and is given nothing to send until that is up.
    AwaitingLink,
}

impl<C: Control> Virtio<C> {
    /// Starts a device whose features are agreed. The queues' sizes are powers of two.
    fn new<P: Platform>(control: C, mac: Mac, mtu: usize, [rx, tx]: [u16; 2]) -> Result<Self, Error> {
        const VLAN_TAG: usize = 4;
        let size = HEADER + ETHERNET_HEADER + VLAN_TAG + mtu;
        let affordable = (RX_MEMORY / size.next_multiple_of(1024)).ilog2();
        let mut nic = Self {
            control,
            mac,
            mtu,
            rx: Queue::new::<P>(1 << affordable.min(rx.ilog2()), size, true)?,
            tx: Queue::new::<P>(tx, size, false)?,
            state: State::Running,
            watchdog: Watchdog::default(),
        };
        nic.start_queues();
        Ok(nic)
    }

    fn start_queues(&mut self) {
        self.rx.rewind();
        self.tx.rewind();
        self.control.start([&self.rx, &self.tx]);
        self.refill();
    }

    /// Offers every free receive buffer to the device.
    fn refill(&mut self) {
        while self.rx.add(self.rx.buffers.size()).is_some() {}
        if self.rx.publish() {
            self.control.kick(RECEIVE);
        }
    }

    /// Keeps the device from sending what it still holds. Only a reset takes a buffer back from it.
    fn stop(&mut self, cause: ResetCause) {
        if core::mem::replace(&mut self.state, State::Stopped) != State::Stopped {
            self.control.reset();
            self.rx.clear();
            self.watchdog.record_reset(cause, self.tx.clear());
        }
    }

    /// Returns whether there is a link. Stops a device that has failed, or that holds frames without a link.
    fn check_link(&mut self) -> bool {
        if self.control.needs_reset() {
            self.stop(ResetCause::Host);
            return false;
        }
        let is_up = self.control.link_up();
        self.tx.reclaim();
        if !is_up && self.tx.oldest_held().is_some() {
            self.stop(ResetCause::LinkLost);
        }
        is_up
    }

    /// Takes up to `limit` frames, and returns how many of them were kept and valid.
    fn poll(
        &mut self,
        limit: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) -> usize {
        if self.state == State::Stopped {
            return 0;
        }
        self.tx.reclaim();
        let mut taken = 0;
        for index in 0..limit.min(self.rx.waiting().into()) {
            if let Some((slot, len @ MIN_BUFFER..)) = self.rx.consume()
                && keep(index)
                && let Some(buffer) = self.rx.buffers.load(slot, len)
            {
                take(&mut buffer[HEADER..]);
                taken += 1;
            }
        }
        self.refill();
        taken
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
        if self.state == State::Stopped {
            if !self.control.renegotiate() {
                return false;
            }
            self.start_queues();
            self.state = State::AwaitingLink;
        }
        let is_up = self.check_link();
        if is_up {
            self.state = State::Running;
        }
        is_up
    }

    fn watch(&mut self, now: u64) -> Option<Reset> {
        self.tx.reclaim();
        if self.watchdog.check(self.tx.oldest_held(), now).is_hang(|| self.check_link()) {
            self.stop(ResetCause::Hung);
        }
        self.watchdog.take_reset()
    }

    /// A device with no control queue filters no multicast.
    fn set_multicast(&mut self, _: &[Mac]) {}

    fn room(&mut self) -> usize {
        self.tx.reclaim();
        if self.state == State::Running { self.tx.free().into() } else { 0 }
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if self.state != State::Running || !(ETHERNET_HEADER..=ETHERNET_HEADER + self.mtu).contains(&len) {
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

    fn receive(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize {
        self.poll(limit, |_| true, take)
    }

    fn is_backlogged(&self) -> bool {
        self.rx.waiting() > self.rx.size() / 2
    }

    fn peek(&self, mut see: impl FnMut(&[u8])) {
        for ahead in 0..self.rx.waiting() {
            match self.rx.entry(ahead) {
                Some((slot, len)) => self.rx.buffers.peek(slot, HEADER, len, &mut see),
                None => see(&[]),
            }
        }
    }

    fn receive_chosen(&mut self, count: usize, keep: impl FnMut(usize) -> bool, take: impl FnMut(&mut [u8])) {
        self.poll(count, keep, take);
    }
}
