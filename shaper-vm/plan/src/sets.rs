//! Bounded records of which numbers have been seen.

use alloc::collections::VecDeque;
use core::ops::Range;

use pacer_vocabulary::{MICROS, Nanos};

use crate::Ack;

/// A set that fills up from 0, in any order within a window: slots, or the numbers of exchanges.
#[derive(Debug, Default)]
pub(crate) struct Window {
    /// Every number below this one is in the set.
    floor: u64,
    /// The numbers above the floor, from the word that holds it. Empty while they come in order.
    bits: VecDeque<u64>,
}

impl Window {
    /// How far above the floor a number may be.
    pub(crate) const SPAN: u64 = 1 << 16;

    /// The most heap that numbers up to `span` above the floor take. The words may have just doubled.
    pub(crate) fn footprint(span: u64) -> usize {
        usize::try_from(2 * 8 * (span / 64 + 2)).unwrap_or(usize::MAX)
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn reaches(&self, number: u64) -> bool {
        number < self.floor + Self::SPAN
    }

    pub(crate) fn contains(&self, number: u64) -> bool {
        number < self.floor
            || self
                .place(number)
                .and_then(|at| self.bits.get(at))
                .is_some_and(|w| w >> (number % 64) & 1 == 1)
    }

    /// Adds a number, unless it is out of reach.
    #[inline]
    pub(crate) fn insert(&mut self, number: u64) {
        if number == self.floor && self.bits.is_empty() {
            self.floor += 1;
            return;
        }
        let Some(at) = self.place(number) else { return };
        if self.bits.len() <= at {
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

    fn place(&self, number: u64) -> Option<usize> {
        let within = number >= self.floor && self.reaches(number);
        within.then(|| usize::try_from(number / 64 - self.floor / 64).ok())?
    }
}

/// The numbers of the cells received: the defence against replay, and the source of acknowledgements.
#[derive(Debug, Default)]
pub(crate) struct Received {
    /// Disjoint and not adjacent, oldest first.
    ranges: VecDeque<Range<u64>>,
    /// Cells below this are too old to tell from replays.
    horizon: u64,
    /// When the largest arrived.
    newest: Nanos,
}

impl Received {
    const MOST_RANGES: usize = 64;

    pub(crate) fn footprint() -> usize {
        crate::footprint::vector::<Range<u64>>(Self::MOST_RANGES + 1)
    }

    pub(crate) fn is_new(&self, number: u64) -> bool {
        let below = self.ranges.iter().rev().find(|range| range.start <= number);
        number >= self.horizon && below.is_none_or(|range| range.end <= number)
    }

    /// Adds a number that [`is_new`](Self::is_new).
    pub(crate) fn insert(&mut self, number: u64, stamp: Nanos) {
        let at = self.ranges.iter().rposition(|range| range.start <= number).map_or(0, |below| below + 1);
        if at == self.ranges.len() {
            self.newest = stamp;
        }
        let mut end = number + 1;
        if let Some(above) = self.ranges.get(at).filter(|above| above.start == end) {
            end = above.end;
            self.ranges.remove(at);
        }
        match at.checked_sub(1).map(|below| &mut self.ranges[below]) {
            Some(below) if below.end == number => below.end = end,
            _ => self.ranges.insert(at, number..end),
        }
        if self.ranges.len() > Self::MOST_RANGES {
            self.horizon = self.ranges.pop_front().map_or(self.horizon, |oldest| oldest.end);
        }
    }

    pub(crate) fn ack(&self, now: Nanos) -> Ack {
        let mut ack = Ack {
            end: self.ranges.back().map_or(0, |newest| newest.end),
            delay: u32::try_from(now.saturating_sub(self.newest) / MICROS).unwrap_or(u32::MAX),
            ..Ack::default()
        };
        let mut ranges = self.ranges.iter().rev().peekable();
        for run in &mut ack.runs {
            let Some(range) = ranges.next() else { break };
            let arrived = u16::try_from(range.end - range.start);
            let missing = u16::try_from(ranges.peek().map_or(0, |older| range.start - older.end));
            *run = (arrived.unwrap_or(u16::MAX), missing.unwrap_or(0));
            if arrived.is_err() || missing.is_err() {
                break;
            }
        }
        ack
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
            let (mut window, mut model) = (Window::default(), BTreeSet::new());
            for number in numbers {
                prop_assert_eq!(window.contains(number), !model.insert(number));
                window.insert(number);
                prop_assert_eq!(Some(window.floor()), (0..).find(|n| !model.contains(n)));
            }
        }

        #[test]
        fn no_cell_is_new_twice_and_only_those_received_are_acknowledged(
            numbers in prop::collection::vec(0..400u64, 1..600),
        ) {
            let (mut received, mut model) = (Received::default(), BTreeSet::new());
            for number in numbers {
                if received.is_new(number) {
                    prop_assert!(model.insert(number));
                    received.insert(number, 0);
                } else {
                    prop_assert!(model.contains(&number) || number < received.horizon);
                }
            }
            let ack = received.ack(0);
            prop_assert_eq!(ack.ranges().next().map(|newest| newest.end - 1), model.last().copied());
            prop_assert!(ack.ranges().flatten().all(|number| model.contains(&number)));
        }
    }

    #[test]
    fn a_window_ignores_what_it_cannot_reach() {
        let mut window = Window::default();
        window.insert(u64::MAX >> 16);
        assert!(window.bits.is_empty());
    }
}
