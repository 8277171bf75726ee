//! All of an interface's receive queues and its first transmit queue, as one [`Nic`].

use std::cell::Cell;

use pacer_nic::{Mac, Nic, TxQueue};

use crate::program::take_stamp;
use crate::socket::{Receiver, Transmitter};

pub(crate) struct Queues<'a> {
    pub(crate) mac: Mac,
    pub(crate) receivers: &'a mut [Receiver],
    pub(crate) first: &'a mut Transmitter,
    /// The time, no earlier than the arrival of any frame that is ready.
    pub(crate) now: u64,
    /// When the frame that is being passed on arrived, for which [`Nic`] has no place.
    pub(crate) arrival: &'a Cell<u64>,
}

impl Nic for Queues<'_> {
    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.first.mtu()
    }

    /// The host's driver looks after the link.
    fn link_up(&mut self) -> bool {
        true
    }

    /// The addresses are the host's, so it has joined their groups.
    fn set_multicast(&mut self, _: &[Mac]) {}

    fn room(&mut self) -> usize {
        self.first.room()
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.first.stage(len, fill)
    }

    fn release(&mut self) {
        self.first.release();
    }

    /// Each queue that has frames gets an equal share of what those before it have left of the limit.
    fn receive(&mut self, limit: usize, mut take: impl FnMut(&mut [u8])) -> usize {
        let is_busy = |receiver: &Receiver| receiver.rings.ready() > 0;
        let (busy, mut taken) = (self.receivers.iter().filter(|it| is_busy(it)).count(), 0);
        for (sharing, receiver) in (1..=busy).rev().zip(self.receivers.iter_mut().filter(|it| is_busy(it))) {
            taken += receiver.take((limit - taken) / sharing, |frame| {
                self.arrival.set(take_stamp(frame, self.mac, self.now));
                take(frame);
            });
        }
        taken
    }

    fn is_backlogged(&self) -> bool {
        self.receivers.iter().any(|receiver| receiver.rings.is_half_full())
    }

    fn peek(&self, mut see: impl FnMut(&[u8])) {
        self.receivers.iter().for_each(|receiver| receiver.rings.peek(&mut see));
    }

    fn receive_chosen(
        &mut self,
        count: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) {
        let mut index = 0;
        for receiver in &mut *self.receivers {
            receiver.take(count - index, |frame| {
                if keep(index) {
                    self.arrival.set(take_stamp(frame, self.mac, self.now));
                    take(frame);
                }
                index += 1;
            });
        }
    }
}
