//! A set of numbers that fills up from 0, such as the slots that have arrived.

use alloc::collections::VecDeque;

/// Numbers may come in any order, within a sliding window above the lowest that is missing.
#[derive(Debug, Default)]
pub(crate) struct NumberSet {
    /// Every number below this one is in the set.
    floor: u64,
    /// A bitmap of the numbers above the floor, from the word that holds the floor. Empty while they come in order.
    bits: VecDeque<u64>,
}

impl NumberSet {
    /// How far above the floor a number may be.
    pub(crate) const SPAN: u64 = 1 << 16;
    /// The words that those numbers can touch.
    const MAX_WORDS: usize = (1 << 16) / 64 + 1;

    /// The most heap that numbers up to `span` above the floor take.
    pub(crate) fn footprint(span: u64) -> usize {
        size_of::<u64>() * Self::capacity(usize::try_from(span / 64 + 2).unwrap_or(Self::MAX_WORDS))
    }

    /// The room that a bitmap of so many words gets. It doubles, but never beyond what the window can fill.
    fn capacity(words: usize) -> usize {
        words.next_power_of_two().min(Self::MAX_WORDS)
    }

    /// An empty set that has the memory of another.
    pub(crate) fn reusing(Self { mut bits, .. }: Self) -> Self {
        bits.clear();
        Self { floor: 0, bits }
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn is_in_window(&self, number: u64) -> bool {
        number < self.floor + Self::SPAN
    }

    pub(crate) fn contains(&self, number: u64) -> bool {
        number < self.floor
            || self
                .word_index(number)
                .and_then(|at| self.bits.get(at))
                .is_some_and(|w| w >> (number % 64) & 1 == 1)
    }

    /// Adds a number, unless it is beyond the window.
    #[inline]
    pub(crate) fn insert(&mut self, number: u64) {
        if number == self.floor && self.bits.is_empty() {
            self.floor += 1;
            return;
        }
        let Some(at) = self.word_index(number) else { return };
        if self.bits.len() <= at {
            self.bits.reserve_exact(Self::capacity(at + 1) - self.bits.len());
            self.bits.resize(at + 1, 0);
        }
        self.bits[at] |= 1 << (number % 64);
        while let Some(word) = self.bits.front_mut().filter(|word| **word >> (self.floor % 64) & 1 == 1) {
            *word &= !(1 << (self.floor % 64));
            self.floor += 1;
            if self.floor.is_multiple_of(64) {
                self.bits.pop_front();
            }
        }
        if self.bits == [0] {
            self.bits.clear();
        }
    }

    fn word_index(&self, number: u64) -> Option<usize> {
        let within = number >= self.floor && self.is_in_window(number);
        within.then(|| usize::try_from(number / 64 - self.floor / 64).ok())?
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_window_is_a_set(numbers in prop::collection::vec(0..200u64, 0..1500)) {
            let (mut window, mut model) = (NumberSet::default(), BTreeSet::new());
            for number in numbers {
                prop_assert_eq!(window.contains(number), !model.insert(number));
                window.insert(number);
                prop_assert_eq!(Some(window.floor()), (0..).find(|n| !model.contains(n)));
            }
        }
    }

    #[test]
    fn the_widest_window_is_within_its_footprint() {
        let mut window = NumberSet::default();
        (0..63).chain(64..63 + NumberSet::SPAN).for_each(|number| window.insert(number));
        assert_eq!(8 * window.bits.capacity(), NumberSet::footprint(NumberSet::SPAN));
    }

    #[test]
    fn a_window_ignores_what_it_cannot_reach() {
        let mut window = NumberSet::default();
        window.insert(u64::MAX >> 16);
        assert!(window.bits.is_empty());
    }
}
