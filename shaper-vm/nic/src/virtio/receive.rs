//! A receive queue. The device spreads flows over as many of these as there are transmit queues.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::queue::Queue;
use super::{Doorbell, HEADER};
use crate::ETHERNET_HEADER;

const MIN_BUFFER: usize = HEADER + ETHERNET_HEADER;

pub(super) struct Receive<D> {
    pub(super) queue: Queue,
    doorbell: D,
    /// How many frames the last `peek` showed. More may have arrived since.
    shown: AtomicUsize,
}

impl<D: Doorbell> Receive<D> {
    pub(super) fn new(queue: Queue, doorbell: D) -> Self {
        Self { queue, doorbell, shown: AtomicUsize::new(0) }
    }

    /// Offers every free buffer to the device.
    pub(super) fn refill(&mut self) {
        while self.queue.add(self.queue.buffers.size()).is_some() {}
        if self.queue.publish() {
            self.doorbell.ring();
        }
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.queue.waiting() > self.queue.size() / 2
    }

    pub(super) fn peek(&self, mut see: impl FnMut(&[u8])) {
        let waiting = self.queue.waiting();
        self.shown.store(waiting.into(), Relaxed);
        for ahead in 0..waiting {
            match self.queue.entry(ahead) {
                Some((slot, len)) => self.queue.buffers.peek(slot, HEADER, len, &mut see),
                None => see(&[]),
            }
        }
    }

    pub(super) fn shown(&self) -> usize {
        self.shown.load(Relaxed)
    }

    /// Takes up to `limit` frames, and returns how many. Passes those that are kept and valid to `take`.
    pub(super) fn poll(
        &mut self,
        limit: usize,
        mut keep: impl FnMut(usize) -> bool,
        mut take: impl FnMut(&mut [u8]),
    ) -> usize {
        let count = limit.min(self.queue.waiting().into());
        for index in 0..count {
            if let Some((slot, len @ MIN_BUFFER..)) = self.queue.consume()
                && keep(index)
                && let Some(buffer) = self.queue.buffers.load(slot, len)
            {
                take(&mut buffer[HEADER..]);
            }
        }
        self.refill();
        count
    }
}
