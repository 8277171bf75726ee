//! One of an interface's receive queues and its first transmit queue, as one [`Nic`].

use std::cell::Cell;

use pacer_nic::{Mac, Nic, TxQueue};

use crate::program::take_stamp;
use crate::socket::{Receiver, Transmitter};

pub(crate) struct Queues<'a> {
    pub(crate) mac: Mac,
    pub(crate) receiver: &'a mut Receiver,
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

    fn receive(&mut self, limit: usize, mut take: impl FnMut(&mut [u8])) -> usize {
        self.receiver.take(limit, |frame| {
            self.arrival.set(take_stamp(frame, self.mac, self.now));
            take(frame);
        })
    }

    fn is_backlogged(&self) -> bool {
        self.receiver.rings.ready() > self.spare_room()
    }

    fn spare_room(&self) -> usize {
        self.receiver.rings.size() / 2
    }

    fn peek(&self, see: impl FnMut(&[u8])) {
        self.receiver.rings.peek(see);
    }

    fn receive_chosen(
        &mut self,
        count: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) {
        let mut indices = 0..;
        self.receive(count, |frame| {
            if indices.next().is_some_and(&mut keep) {
                take(frame);
            }
        });
    }
}
