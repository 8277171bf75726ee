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
    /// The lowest number that has arrived since a note last covered it.
    unreported: Option<u64>,
}

impl ReceivedCells {
    const MAX_RANGES: usize = 127;
    /// When ranges must be left out, so many below the oldest news are still repeated, in case a note was lost.
    const REPEATED: usize = 3;

    pub(crate) fn footprint() -> usize {
        crate::footprint::vector::<Range<u64>>(Self::MAX_RANGES + 1)
    }

    #[inline]
    pub(crate) fn is_new(&self, number: u64) -> bool {
        let below = self.ranges.iter().rev().find(|range| range.start <= number);
        number >= self.horizon && below.is_none_or(|range| range.end <= number)
    }

    /// Whether this number is the one after the largest so far.
    #[inline]
    pub(crate) fn is_next(&self, number: u64) -> bool {
        number == self.ranges.back().map_or(0, |newest| newest.end)
    }

    /// Whether the last acknowledgement had no room for some of its news.
    pub(crate) fn has_news(&self) -> bool {
        self.unreported.is_some()
    }

    /// Adds a number that [`is_new`](Self::is_new).
    pub(crate) fn insert(&mut self, number: u64, stamp: Instant) {
        self.unreported = Some(self.unreported.map_or(number, |lowest| lowest.min(number)));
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

    /// The next acknowledgement. It has the newest ranges, unless that would leave out older news. Reordering opens many gaps
    /// among the newest cells, so it then has the newest range and those around the oldest news. The rest count as missing
    /// until their turn.
    pub(crate) fn take_ack(&mut self, now: Instant) -> Ack {
        let mut ack = Ack {
            end: self.ranges.back().map_or(0, |newest| newest.end),
            delay: u32::try_from(now.since(self.newest) / MICROS).unwrap_or(u32::MAX),
            ..Ack::default()
        };
        let Some(last) = self.ranges.len().checked_sub(1) else { return ack };
        let news =
            self.unreported.map_or(last, |number| self.ranges.partition_point(|range| range.end <= number));
        let first = news.saturating_sub(Self::REPEATED).min(last.saturating_sub(Ack::RUNS - 1));
        let end = last.min(first + Ack::RUNS - 1);
        self.unreported = (end < last).then(|| self.ranges[end].start);

        let mut ranges = self.ranges.range(first..end).chain(self.ranges.back()).rev().peekable();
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
        fn no_cell_is_new_twice_and_exactly_those_received_are_acknowledged(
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
            let mut acknowledged = BTreeSet::new();
            while received.has_news() {
                let ack = received.take_ack(Instant(0));
                prop_assert_eq!(ack.ranges().next().map(|newest| newest.end - 1), model.last().copied());
                acknowledged.extend(ack.ranges().flatten());
            }
            prop_assert_eq!(acknowledged, model.split_off(&received.horizon));
        }
    }
}
