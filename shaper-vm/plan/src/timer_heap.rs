//! A heap of timers, so that an epoch's work grows with how many are due and not with how many are set.

use alloc::vec::Vec;

use crate::Instant;

const UNSET: usize = usize::MAX;

/// A binary heap with at most one entry for each index. Equal times come out in the order of their indices.
#[derive(Debug, Default)]
pub(crate) struct TimerHeap {
    heap: Vec<(Instant, u32)>,
    /// By index, where its entry is in the heap.
    places: Vec<usize>,
}

impl TimerHeap {
    /// The earliest time set.
    pub(crate) fn next(&self) -> Option<Instant> {
        self.heap.first().map(|&(time, _)| time)
    }

    /// Sets, moves or clears a timer.
    pub(crate) fn set(&mut self, index: u32, time: Option<Instant>) {
        if self.places.len() <= index as usize {
            self.places.resize(index as usize + 1, UNSET);
        }
        match (self.places[index as usize], time) {
            (UNSET, None) => {}
            (UNSET, Some(time)) => {
                self.heap.push((time, index));
                self.sift(self.heap.len() - 1, (time, index));
            }
            (place, Some(time)) if self.heap[place].0 == time => {}
            (place, Some(time)) => self.sift(place, (time, index)),
            (place, None) => {
                self.places[index as usize] = UNSET;
                self.heap.swap_remove(place);
                if let Some(&moved) = self.heap.get(place) {
                    self.sift(place, moved);
                }
            }
        }
    }

    /// Clears and returns the earliest timer, if it is due.
    #[inline]
    pub(crate) fn pop(&mut self, now: Instant) -> Option<u32> {
        let &(_, index) = self.heap.first().filter(|(time, _)| *time <= now)?;
        self.set(index, None);
        Some(index)
    }

    /// Puts `entry` where it belongs, starting from the hole at `place`.
    fn sift(&mut self, mut place: usize, entry: (Instant, u32)) {
        while place > 0 && entry < self.heap[(place - 1) / 2] {
            self.put(place, self.heap[(place - 1) / 2]);
            place = (place - 1) / 2;
        }
        loop {
            let children = 2 * place + 1..(2 * place + 3).min(self.heap.len());
            let least = children.min_by_key(|&child| self.heap[child]);
            let Some(child) = least.filter(|&child| self.heap[child] < entry) else { break };
            self.put(place, self.heap[child]);
            place = child;
        }
        self.put(place, entry);
    }

    fn put(&mut self, place: usize, entry: (Instant, u32)) {
        self.heap[place] = entry;
        self.places[entry.1 as usize] = place;
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn agrees_with_a_sorted_list(
            steps in prop::collection::vec((0..20u32, prop::option::of((0..50u64).prop_map(Instant))), 0..200),
        ) {
            let (mut timers, mut model) = (TimerHeap::default(), BTreeMap::new());
            for (index, time) in steps {
                timers.set(index, time);
                model.insert(index, time);
            }
            let mut due: Vec<_> = model.into_iter().filter_map(|(index, time)| Some((time?, index))).collect();
            due.sort_unstable();
            due.retain(|&(time, _)| time <= Instant(40));
            let popped: Vec<_> = core::iter::from_fn(|| timers.pop(Instant(40))).collect();
            prop_assert_eq!(popped, due.iter().map(|&(_, index)| index).collect::<Vec<_>>());
        }
    }
}
