//! Replies that wait out a fixed delay, at a limited rate.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::{REPLY_DELAY, SECOND};

/// The most replies that wait, and the most that a quiet spell saves up for.
pub(super) const BURST: usize = 32;

pub(super) struct Replies {
    waiting: VecDeque<(u64, Vec<u8>)>,
    interval: u64,
    /// When the replies so far would have ended, had they been evenly spaced.
    paid_until: u64,
}

impl Replies {
    pub(super) fn new(per_second: u64) -> Self {
        Self { waiting: VecDeque::with_capacity(BURST), interval: SECOND / per_second, paid_until: 0 }
    }

    /// Builds and queues a reply, unless there have been too many.
    pub(super) fn push(&mut self, now: u64, build: impl FnOnce() -> Vec<u8>) {
        let paid_until = self.paid_until.max(now).saturating_add(self.interval);
        if paid_until - now <= self.interval * BURST as u64 && self.waiting.len() < BURST {
            self.paid_until = paid_until;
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
