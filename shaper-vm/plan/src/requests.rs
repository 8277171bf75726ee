//! A client tunnel's requests that wait for a lane.

use alloc::collections::VecDeque;

use crate::Instant;

/// The room that a queue may keep beyond one and a half times its length.
const SPARE: usize = 32;

/// Each request's token and when it was made, oldest first. All tunnels share one limit on them, so a queue's room stays
/// close to its length.
#[derive(Debug, Default)]
pub(crate) struct Requests(VecDeque<(u64, Instant)>);

impl Requests {
    /// The most heap that so many requests take, in so many queues.
    pub(crate) fn footprint(requests: usize, queues: usize) -> usize {
        (requests + requests / 2 + queues * SPARE) * size_of::<(u64, Instant)>()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn push(&mut self, token: u64, now: Instant) {
        if self.len() == self.0.capacity() {
            self.0.reserve_exact(self.len() / 4 + 4);
        }
        self.0.push_back((token, now));
    }

    /// Takes the oldest, if `is_due` holds for the time at which it was made.
    pub(crate) fn pop_if(&mut self, is_due: impl FnOnce(Instant) -> bool) -> Option<u64> {
        let (token, _) = self.0.pop_front_if(|&mut (_, made)| is_due(made))?;
        if self.0.capacity() > self.len() + self.len() / 2 + SPARE {
            self.0.shrink_to(self.len() + self.len() / 4 + 4);
        }
        Some(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_within_its_footprint_as_it_grows_and_as_it_empties() {
        let mut requests = Requests::default();
        let is_within = |it: &Requests| 16 * it.0.capacity() <= Requests::footprint(it.len(), 1);
        for token in 0..5000 {
            requests.push(token, Instant(0));
            assert!(is_within(&requests));
        }
        for token in 0..5000 {
            assert_eq!(requests.pop_if(|_| true), Some(token));
            assert!(is_within(&requests));
        }
    }
}
