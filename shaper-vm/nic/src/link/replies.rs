//! A rate-limited queue of replies, each of which waits for a fixed delay.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::{REPLY_DELAY, SECOND};

/// The queue's capacity, and the rate limit's burst size.
pub(super) const BURST: usize = 32;

pub(super) struct ReplyQueue {
    waiting: VecDeque<(u64, Vec<u8>)>,
    interval: u64,
    /// As in the generic cell rate algorithm: when the replies so far would end if evenly spaced.
    theoretical_arrival: u64,
}

impl ReplyQueue {
    pub(super) fn new(per_second: u64) -> Self {
        Self {
            waiting: VecDeque::with_capacity(BURST),
            interval: SECOND / per_second,
            theoretical_arrival: 0,
        }
    }

    /// Builds and queues a reply, unless there have been too many.
    pub(super) fn push(&mut self, now: u64, build: impl FnOnce() -> Vec<u8>) {
        let theoretical_arrival = self.theoretical_arrival.max(now).saturating_add(self.interval);
        if theoretical_arrival - now <= self.interval * BURST as u64 && self.waiting.len() < BURST {
            self.theoretical_arrival = theoretical_arrival;
            self.waiting.push_back((now.saturating_add(REPLY_DELAY), build()));
        }
    }

    /// Passes each reply that is due to `stage`, until it returns false.
    pub(super) fn drain(&mut self, now: u64, mut stage: impl FnMut(&[u8]) -> bool) {
        while self.waiting.front().is_some_and(|(due, frame)| *due <= now && stage(frame)) {
            self.waiting.pop_front();
        }
    }
}
