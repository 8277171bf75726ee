//! The exchanges' timers. One is set and fired for every cell, so both must take constant time.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use pacer_vocabulary::Nanos;

use crate::footprint::vector;
use crate::timer_heap::TimerHeap;
use crate::{Instant, LaneId};

const NONE: LaneId = LaneId(u32::MAX);

#[derive(Clone, Copy, Debug, Default)]
enum Place {
    #[default]
    Unset,
    /// In the heap.
    Far,
    /// In a bucket's list, between two others.
    Near { bucket: u16, before: LaneId, after: LaneId },
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    first: LaneId,
    /// No timer in it is earlier.
    earliest: Instant,
}

const EMPTY: Bucket = Bucket { first: NONE, earliest: Instant::NEVER };

/// A timer wheel (Varghese and Lauck) for the near future, and a heap for the rest.
pub(crate) struct TimerWheel {
    /// A bucket spans this power of two of nanoseconds: a tick.
    shift: u32,
    /// The earliest tick that can have timers.
    cursor: u64,
    buckets: Vec<Bucket>,
    /// A bit for each bucket that has timers.
    occupied: Vec<u64>,
    timers: Vec<(Instant, Place)>,
    far: TimerHeap,
}

/// Leaves out the empty buckets, since the engine's model check formats every state that it visits.
impl fmt::Debug for TimerWheel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shift, cursor, buckets, occupied, timers, far } = self;
        let buckets: Vec<_> = buckets.iter().filter(|bucket| bucket.first != NONE).collect();
        f.debug_tuple("TimerWheel").field(&(shift, cursor, buckets, occupied, timers, far)).finish()
    }
}

impl TimerWheel {
    /// A wheel that is emptied about once an `epoch`, and holds up to `timers` timers.
    pub(crate) fn new(epoch: Nanos, timers: u32) -> Self {
        let buckets = Self::buckets(timers);
        Self {
            shift: epoch.ilog2(),
            cursor: 0,
            buckets: vec![EMPTY; buckets],
            occupied: vec![0; buckets / 64],
            timers: Vec::new(),
            far: TimerHeap::default(),
        }
    }

    fn buckets(timers: u32) -> usize {
        timers.clamp(256, 4096).next_power_of_two() as usize
    }

    /// The most memory that one takes, beside its heap of far timers.
    pub(crate) fn footprint(timers: u32) -> usize {
        vector::<(Bucket, u8)>(Self::buckets(timers)) + vector::<(Instant, Place)>(timers as usize)
    }

    /// The earliest time set. After a timer was moved or cleared, it may be early by up to a tick.
    pub(crate) fn next(&self) -> Option<Instant> {
        self.first_occupied()
            .map(|bucket| self.buckets[bucket].earliest)
            .into_iter()
            .chain(self.far.next())
            .min()
    }

    /// Sets, moves or clears a timer.
    #[inline]
    pub(crate) fn set(&mut self, lane: LaneId, time: Option<Instant>) {
        if self.timers.len() <= lane.index() {
            self.timers.resize(lane.index() + 1, Default::default());
        }
        match self.timers[lane.index()] {
            (_, Place::Unset) => {}
            (set, _) if Some(set) == time => return,
            (_, Place::Far) => self.far.set(lane.0, None),
            (_, Place::Near { bucket, before, after }) => self.unlink(bucket.into(), before, after),
        }
        self.timers[lane.index()] =
            time.map_or((Instant(0), Place::Unset), |time| (time, self.link(lane, time)));
    }

    /// Clears the timers that are due, and adds their lanes to `due`. It sorts them, because the order within a
    /// bucket depends on which empty epochs ran, and the order of packets must not.
    pub(crate) fn expire(&mut self, now: Instant, due: &mut Vec<LaneId>) {
        while let Some(bucket) = self.first_occupied().filter(|&bucket| self.buckets[bucket].earliest <= now)
        {
            let mut lane = self.take(bucket);
            while let Some(&(time, Place::Near { after, .. })) = self.timers.get(lane.index()) {
                self.timers[lane.index()].1 = if time <= now {
                    due.push(lane);
                    Place::Unset
                } else {
                    self.link(lane, time)
                };
                lane = after;
            }
        }
        while let Some(lane) = self.far.pop(now).map(LaneId) {
            self.timers[lane.index()].1 = Place::Unset;
            due.push(lane);
        }
        self.cursor = self.cursor.max(now.0 >> self.shift);
        due.sort_unstable();
    }

    #[inline]
    fn link(&mut self, lane: LaneId, time: Instant) -> Place {
        let tick = (time.0 >> self.shift).max(self.cursor);
        if tick - self.cursor >= self.buckets.len() as u64 {
            self.far.set(lane.0, Some(time));
            return Place::Far;
        }
        let bucket = self.bucket(tick);
        let Bucket { first, earliest } = self.buckets[usize::from(bucket)];
        self.buckets[usize::from(bucket)] = Bucket { first: lane, earliest: earliest.min(time) };
        self.occupied[usize::from(bucket) / 64] |= 1 << (bucket % 64);
        if let Some((_, Place::Near { before, .. })) = self.timers.get_mut(first.index()) {
            *before = lane;
        }
        Place::Near { bucket, before: NONE, after: first }
    }

    #[inline]
    fn unlink(&mut self, bucket: usize, previous: LaneId, next: LaneId) {
        if let Some((_, Place::Near { before, .. })) = self.timers.get_mut(next.index()) {
            *before = previous;
        }
        match self.timers.get_mut(previous.index()) {
            Some((_, Place::Near { after, .. })) => *after = next,
            _ if next == NONE => _ = self.take(bucket),
            _ => self.buckets[bucket].first = next,
        }
    }

    /// Empties a bucket, and returns the first of its list.
    fn take(&mut self, bucket: usize) -> LaneId {
        self.occupied[bucket / 64] &= !(1 << (bucket % 64));
        core::mem::replace(&mut self.buckets[bucket], EMPTY).first
    }

    #[expect(clippy::cast_possible_truncation, reason = "there are at most 4,096 buckets")]
    fn bucket(&self, tick: u64) -> u16 {
        (tick & (self.buckets.len() as u64 - 1)) as u16
    }

    /// The first bucket with timers, going round from the cursor's.
    fn first_occupied(&self) -> Option<usize> {
        let (start, words) = (usize::from(self.bucket(self.cursor)), self.occupied.len());
        (0..=words).find_map(|step| {
            let at = (start / 64 + step) & (words - 1);
            let bits = self.occupied[at] & if step == 0 { u64::MAX << (start % 64) } else { u64::MAX };
            (bits != 0).then(|| at * 64 + bits.trailing_zeros() as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        /// Times are past, near and beyond the wheel's 4,096 ns, and steps are both small and longer than a whole lap.
        #[test]
        fn agrees_with_a_plain_table(steps in prop::collection::vec(
            (0..20u32, prop::option::of(prop_oneof![0..200u64, 0..9000u64]), prop_oneof![8 => 0..30u64, 1 => 0..9000u64]),
            0..300,
        )) {
            let (mut wheel, mut model, mut now) = (TimerWheel::new(20, 20), BTreeMap::new(), 100);
            for (lane, offset, step) in steps {
                let (lane, time) = (LaneId(lane), offset.map(|offset| Instant(now - 100 + offset)));
                wheel.set(lane, time);
                model.insert(lane, time);
                let earliest = model.values().flatten().min().copied();
                prop_assert_eq!(wheel.next().is_some(), earliest.is_some());
                prop_assert!(wheel.next() <= earliest);
                prop_assert!(wheel.next().map(|next| next.max(Instant(now)) + 16) >= earliest);
                now += step;
                let mut due = Vec::new();
                wheel.expire(Instant(now), &mut due);
                let expected = model.extract_if(.., |_, time| time.is_some_and(|time| time.0 <= now));
                prop_assert_eq!(due, expected.map(|(lane, _)| lane).collect::<Vec<_>>());
            }
        }
    }
}
