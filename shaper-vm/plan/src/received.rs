//! The numbers of the cells received: the defence against replay, and the source of acknowledgements.

use alloc::collections::VecDeque;
use core::ops::Range;

use pacer_vocabulary::MICROS;

use crate::{Ack, Instant};

#[derive(Debug, Default)]
pub(crate) struct ReceivedCells {
    /// Disjoint and not adjacent, oldest first.
    ranges: VecDeque<Range<u64>>,
    /// Cells below this are too old to tell from replays.
    horizon: u64,
    /// When the largest arrived.
    newest: Instant,
}

impl ReceivedCells {
    const MAX_RANGES: usize = 64;

    pub(crate) fn footprint() -> usize {
        crate::footprint::vector::<Range<u64>>(Self::MAX_RANGES + 1)
    }

    #[inline]
    pub(crate) fn is_new(&self, number: u64) -> bool {
        let below = self.ranges.iter().rev().find(|range| range.start <= number);
        number >= self.horizon && below.is_none_or(|range| range.end <= number)
    }

    /// Adds a number that [`is_new`](Self::is_new).
    pub(crate) fn insert(&mut self, number: u64, stamp: Instant) {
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
        if self.ranges.len() > Self::MAX_RANGES {
            self.horizon = self.ranges.pop_front().map_or(self.horizon, |oldest| oldest.end);
        }
    }

    pub(crate) fn ack(&self, now: Instant) -> Ack {
        let mut ack = Ack {
            end: self.ranges.back().map_or(0, |newest| newest.end),
            delay: u32::try_from(now.since(self.newest) / MICROS).unwrap_or(u32::MAX),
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
        fn no_cell_is_new_twice_and_only_those_received_are_acknowledged(
            numbers in prop::collection::vec(0..400u64, 1..600),
        ) {
            let (mut received, mut model) = (ReceivedCells::default(), BTreeSet::new());
            for number in numbers {
                if received.is_new(number) {
                    prop_assert!(model.insert(number));
                    received.insert(number, Instant(0));
                } else {
                    prop_assert!(model.contains(&number) || number < received.horizon);
                }
            }
            let ack = received.ack(Instant(0));
            prop_assert_eq!(ack.ranges().next().map(|newest| newest.end - 1), model.last().copied());
            prop_assert!(ack.ranges().flatten().all(|number| model.contains(&number)));
        }
    }
}
