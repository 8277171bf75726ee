//! Timers for densely numbered things, so that work follows what is due and not what is open.

use alloc::vec::Vec;

use pacer_vocabulary::Nanos;

const UNSET: usize = usize::MAX;

/// A binary heap with at most one entry for each index. Equal times come out in the order of their indices.
#[derive(Debug, Default)]
pub(crate) struct Calendar {
    heap: Vec<(Nanos, u32)>,
    places: Vec<usize>,
}

impl Calendar {
    /// The earliest time set.
    pub(crate) fn next(&self) -> Option<Nanos> {
        self.heap.first().map(|&(time, _)| time)
    }

    /// Sets, moves or clears a timer.
    pub(crate) fn set(&mut self, index: u32, time: Option<Nanos>) {
        if self.places.len() <= index as usize {
            self.places.resize(index as usize + 1, UNSET);
        }
        match (self.places[index as usize], time) {
            (UNSET, None) => {}
            (UNSET, Some(time)) => {
                self.heap.push((time, index));
                self.settle(self.heap.len() - 1, (time, index));
            }
            (place, Some(time)) if self.heap[place].0 == time => {}
            (place, Some(time)) => self.settle(place, (time, index)),
            (place, None) => {
                self.places[index as usize] = UNSET;
                self.heap.swap_remove(place);
                if let Some(&moved) = self.heap.get(place) {
                    self.settle(place, moved);
                }
            }
        }
    }

    /// Clears and returns the earliest timer, if it is due.
    pub(crate) fn pop(&mut self, now: Nanos) -> Option<u32> {
        let &(_, index) = self.heap.first().filter(|(time, _)| *time <= now)?;
        self.set(index, None);
        Some(index)
    }

    /// Puts `entry` where it belongs, starting from the hole at `place`.
    fn settle(&mut self, mut place: usize, entry: (Nanos, u32)) {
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

    fn put(&mut self, place: usize, entry: (Nanos, u32)) {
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
        fn agrees_with_a_sorted_list(steps in prop::collection::vec((0..20u32, prop::option::of(0..50u64)), 0..200)) {
            let (mut calendar, mut model) = (Calendar::default(), BTreeMap::new());
            for (index, time) in steps {
                calendar.set(index, time);
                model.insert(index, time);
            }
            let mut due: Vec<_> = model.into_iter().filter_map(|(index, time)| Some((time?, index))).collect();
            due.sort_unstable();
            due.retain(|&(time, _)| time <= 40);
            let popped: Vec<_> = core::iter::from_fn(|| calendar.pop(40)).collect();
            prop_assert_eq!(popped, due.iter().map(|&(_, index)| index).collect::<Vec<_>>());
        }
    }
}
