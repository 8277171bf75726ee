//! virtio-net (virtio 1.2 §5.1), with a pair of queues for each transmitter and no offloads.

mod multiqueue;
mod queue;
mod receive;
mod start;
#[cfg(test)]
mod tests;
mod transmit;

use alloc::vec::Vec;

pub(crate) use start::{Notify, Pci, start};
pub(crate) use transmit::Transmit;

use crate::watchdog::Watchdog;
use crate::{ETHERNET_HEADER, Error, Mac, Nic, Platform, Reset, ResetCause, TxQueue};
use multiqueue::ControlQueue;
use queue::{Layout, Queue};
use receive::Receive;

/// Milliseconds that a device has to turn on its queues. A restart holds up the epochs, and guests give up after three seconds.
const START_PATIENCE: u32 = 5000;
const RESTART_PATIENCE: u32 = 250;

/// The header before each frame. With no offloads it stays as allocated, all zero.
const HEADER: usize = 12;

const MAX_RX_SIZE: u16 = 1024;
const MAX_TX_SIZE: u16 = 512;

/// The most memory for one queue's receive buffers. It gives 1,024 of them to standard frames, and 256 to jumbo frames.
const RX_MEMORY: usize = 3 << 20;

/// Tells the device to look at one queue.
pub(crate) trait Doorbell {
    fn ring(&mut self);
}

/// What a running driver needs from the transport.
pub(crate) trait Control {
    type Doorbell: Doorbell;

    fn link_up(&mut self) -> bool;
    fn needs_reset(&mut self) -> bool;
    /// Tells the device to reset, and does not wait.
    fn reset(&mut self);
    /// Returns whether the reset has ended, and the device has agreed to the same terms as before.
    fn renegotiate(&mut self) -> bool;
    /// Gives the device its queues, and starts it.
    fn start(&mut self, queues: impl Iterator<Item = Layout>);
}

/// What the driver and the device have agreed on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Terms {
    features: u64,
    mtu: usize,
    /// The pairs of queues in use, and those that the device has.
    pairs: u16,
    max_pairs: u16,
}

pub(crate) struct Virtio<C: Control> {
    control: C,
    mac: Mac,
    /// By pair. Pair `n` is the device's queues `2n` and `2n + 1`.
    rx: Vec<Receive<C::Doorbell>>,
    tx: Vec<Transmit<C::Doorbell>>,
    /// Only with several pairs.
    control_queue: Option<ControlQueue<C::Doorbell>>,
    /// The device was told to reset. It has to be started again before it can report its link, and the transmit queues
    /// stay closed until that is up.
    is_stopped: bool,
    watchdog: Watchdog,
}

impl<C: Control> Virtio<C> {
    /// Starts a device whose terms are agreed. `find` gives a queue's largest size, a power of two, and its doorbell.
    fn new<P: Platform>(
        mut control: C,
        mac: Mac,
        Terms { mtu, pairs, max_pairs, .. }: Terms,
        mut find: impl FnMut(&mut C, u16) -> Result<(u16, C::Doorbell), Error>,
    ) -> Result<Self, Error> {
        const VLAN_TAG: usize = 4;
        let buffer_size = HEADER + ETHERNET_HEADER + VLAN_TAG + mtu;
        let rx_size = MAX_RX_SIZE.min(1 << (RX_MEMORY / buffer_size.next_multiple_of(1024)).ilog2());
        let (mut rx, mut tx, mut control_queue) = (Vec::new(), Vec::new(), None);
        for pair in 0..pairs {
            let (size, doorbell) = find(&mut control, 2 * pair)?;
            rx.push(Receive::new(Queue::new::<P>(size.min(rx_size), buffer_size, true)?, doorbell));
            let (size, doorbell) = find(&mut control, 2 * pair + 1)?;
            let queue = Queue::new::<P>(size.min(MAX_TX_SIZE), buffer_size, false)?;
            tx.push(Transmit { queue, doorbell, mtu, is_open: true });
        }
        if pairs > 1 {
            let (size, doorbell) = find(&mut control, 2 * max_pairs)?;
            let size = size.min(multiqueue::MAX_SIZE);
            control_queue = Some(ControlQueue::new::<P>(2 * max_pairs, size, doorbell, pairs)?);
        }
        let watchdog = Watchdog::new(tx.len());
        let mut nic = Self { control, mac, rx, tx, control_queue, is_stopped: true, watchdog };
        nic.start_queues(START_PATIENCE)?;
        Ok(nic)
    }

    pub(crate) fn tx_queues(&mut self) -> &mut [Transmit<C::Doorbell>] {
        &mut self.tx
    }

    fn start_queues(&mut self, patience: u32) -> Result<(), Error> {
        let pairs = self.rx.iter_mut().zip(&mut self.tx).flat_map(|(rx, tx)| [&mut rx.queue, &mut tx.queue]);
        let layouts = pairs.zip(0..).map(|(queue, number)| queue.rewind(number));
        self.control.start(layouts.chain(self.control_queue.as_mut().map(ControlQueue::rewind)));
        if let Some(queue) = &mut self.control_queue {
            queue.enable_pairs(patience).inspect_err(|_| self.control.reset())?;
        }
        self.rx.iter_mut().for_each(Receive::refill);
        self.is_stopped = false;
        Ok(())
    }

    /// Keeps the device from sending what it still holds. Only a reset takes a buffer back from it.
    fn stop(&mut self, cause: ResetCause) {
        if !core::mem::replace(&mut self.is_stopped, true) {
            self.control.reset();
            let mut dropped = 0;
            for (rx, tx) in self.rx.iter_mut().zip(&mut self.tx) {
                rx.queue.clear();
                dropped += tx.queue.clear();
                tx.is_open = false;
            }
            self.watchdog.record_reset(cause, dropped);
        }
    }

    /// Returns whether there is a link. Stops a device that has failed, or that holds frames without a link.
    fn check_link(&mut self) -> bool {
        if self.control.needs_reset() {
            self.stop(ResetCause::Host);
            return false;
        }
        let is_up = self.control.link_up();
        if !is_up && self.tx.iter_mut().any(|tx| tx.oldest_held().is_some()) {
            self.stop(ResetCause::LinkLost);
        }
        is_up
    }

    /// Begins a round of receiving, and returns the queues to read.
    fn rx_queues(&mut self) -> &mut [Receive<C::Doorbell>] {
        self.tx[0].queue.reclaim();
        if self.is_stopped { &mut [] } else { &mut self.rx }
    }
}

impl<C: Control> Nic for Virtio<C> {
    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.tx[0].mtu
    }

    fn link_up(&mut self) -> bool {
        if self.is_stopped && !(self.control.renegotiate() && self.start_queues(RESTART_PATIENCE).is_ok()) {
            return false;
        }
        let is_up = self.check_link();
        self.tx.iter_mut().for_each(|tx| tx.is_open |= is_up);
        is_up
    }

    fn watch(&mut self, now: u64) -> Option<Reset> {
        let progress = self.watchdog.check(self.tx.iter_mut().map(Transmit::oldest_held), now);
        if progress.is_hang(|| self.check_link()) {
            self.stop(ResetCause::Hung);
        }
        self.watchdog.take_reset()
    }

    /// Without `VIRTIO_NET_F_CTRL_RX`, a device filters no multicast.
    fn set_multicast(&mut self, _: &[Mac]) {}

    fn room(&mut self) -> usize {
        self.tx[0].room()
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.tx[0].stage(len, fill)
    }

    #[inline]
    fn release(&mut self) {
        self.tx[0].release();
    }

    /// Each queue has an equal share of the limit, and then what the others have left.
    fn receive(&mut self, limit: usize, mut take: impl FnMut(&mut [u8])) -> usize {
        let (share, mut left, mut taken) = (limit / self.rx.len(), limit, 0);
        let mut take = |frame: &mut [u8]| {
            take(frame);
            taken += 1;
        };
        let queues = self.rx_queues();
        for most in [share, limit] {
            queues.iter_mut().for_each(|rx| left -= rx.poll(most.min(left), |_| true, &mut take));
        }
        taken
    }

    fn is_backlogged(&self) -> bool {
        self.rx.iter().any(Receive::is_backlogged)
    }

    fn peek(&self, mut see: impl FnMut(&[u8])) {
        self.rx.iter().for_each(|rx| rx.peek(&mut see));
    }

    fn receive_chosen(
        &mut self,
        count: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) {
        let mut first = 0;
        for rx in self.rx_queues() {
            let shown = rx.shown().min(count - first);
            rx.poll(shown, |index| keep(first + index), &mut take);
            first += shown;
        }
    }
}
