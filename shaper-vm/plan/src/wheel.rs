//! The exchanges' timers. One is set and fired for every cell, so both must take constant time.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use pacer_vocabulary::Nanos;

use crate::calendar::Calendar;
use crate::footprint::vector;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default)]
enum Place {
    #[default]
    Unset,
    /// In the calendar.
    Far,
    /// In a bucket's list, between two others.
    Near { bucket: u16, before: u32, after: u32 },
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    first: u32,
    /// No timer in it is earlier.
    least: Nanos,
}

const EMPTY: Bucket = Bucket { first: NONE, least: Nanos::MAX };

/// A timer wheel (Varghese and Lauck) for the near future, and a calendar for the rest.
pub(crate) struct Wheel {
    /// A bucket spans this power of two of nanoseconds: a tick.
    shift: u32,
    /// The earliest tick that can have timers.
    cursor: u64,
    buckets: Vec<Bucket>,
    /// A bit for each bucket that has timers.
    occupied: Vec<u64>,
    timers: Vec<(Nanos, Place)>,
    far: Calendar,
}

/// Leaves out the empty buckets.
impl fmt::Debug for Wheel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shift, cursor, buckets, occupied, timers, far } = self;
        let buckets: Vec<_> = buckets.iter().filter(|bucket| bucket.first != NONE).collect();
        f.debug_tuple("Wheel").field(&(shift, cursor, buckets, occupied, timers, far)).finish()
    }
}

impl Wheel {
    /// A wheel that is emptied about once an `epoch`, and has up to `timers` of them.
    pub(crate) fn new(epoch: Nanos, timers: u32) -> Self {
        let buckets = Self::buckets(timers);
        Self {
            shift: epoch.ilog2(),
            cursor: 0,
            buckets: vec![EMPTY; buckets],
            occupied: vec![0; buckets / 64],
            timers: Vec::new(),
            far: Calendar::default(),
        }
    }

    fn buckets(timers: u32) -> usize {
        timers.clamp(256, 4096).next_power_of_two() as usize
    }

    /// The most heap that one takes, beside its calendar.
    pub(crate) fn footprint(timers: u32) -> usize {
        vector::<(Bucket, u8)>(Self::buckets(timers)) + vector::<(Nanos, Place)>(timers as usize)
    }

    /// The earliest time set. After a timer was moved or cleared, it may be early by up to a tick.
    pub(crate) fn next(&self) -> Option<Nanos> {
        self.first_occupied()
            .map(|bucket| self.buckets[bucket].least)
            .into_iter()
            .chain(self.far.next())
            .min()
    }

    /// Sets, moves or clears a timer.
    #[inline]
    pub(crate) fn set(&mut self, index: u32, time: Option<Nanos>) {
        if self.timers.len() <= index as usize {
            self.timers.resize(index as usize + 1, Default::default());
        }
        match self.timers[index as usize] {
            (_, Place::Unset) => {}
            (set, _) if Some(set) == time => return,
            (_, Place::Far) => self.far.set(index, None),
            (_, Place::Near { bucket, before, after }) => self.unlink(bucket.into(), before, after),
        }
        self.timers[index as usize] = time.map_or((0, Place::Unset), |time| (time, self.link(index, time)));
    }

    /// Clears the timers that are due, and adds their indices to `due`, in order. That order must not depend on
    /// which empty epochs ran, as the order of the lists does.
    pub(crate) fn expire(&mut self, now: Nanos, due: &mut Vec<u32>) {
        while let Some(bucket) = self.first_occupied().filter(|&bucket| self.buckets[bucket].least <= now) {
            let mut index = self.take(bucket);
            while let Some(&(time, Place::Near { after, .. })) = self.timers.get(index as usize) {
                self.timers[index as usize].1 = if time <= now {
                    due.push(index);
                    Place::Unset
                } else {
                    self.link(index, time)
                };
                index = after;
            }
        }
        while let Some(index) = self.far.pop(now) {
            self.timers[index as usize].1 = Place::Unset;
            due.push(index);
        }
        self.cursor = self.cursor.max(now >> self.shift);
        due.sort_unstable();
    }

    #[inline]
    fn link(&mut self, index: u32, time: Nanos) -> Place {
        let tick = (time >> self.shift).max(self.cursor);
        if tick - self.cursor >= self.buckets.len() as u64 {
            self.far.set(index, Some(time));
            return Place::Far;
        }
        let bucket = self.bucket(tick);
        let Bucket { first, least } = self.buckets[usize::from(bucket)];
        self.buckets[usize::from(bucket)] = Bucket { first: index, least: least.min(time) };
        self.occupied[usize::from(bucket) / 64] |= 1 << (bucket % 64);
        if let Some((_, Place::Near { before, .. })) = self.timers.get_mut(first as usize) {
            *before = index;
        }
        Place::Near { bucket, before: NONE, after: first }
    }

    fn unlink(&mut self, bucket: usize, previous: u32, next: u32) {
        if let Some((_, Place::Near { before, .. })) = self.timers.get_mut(next as usize) {
            *before = previous;
        }
        match self.timers.get_mut(previous as usize) {
            Some((_, Place::Near { after, .. })) => *after = next,
            _ if next == NONE => _ = self.take(bucket),
            _ => self.buckets[bucket].first = next,
        }
    }

    /// Empties a bucket, and returns the first of its list.
    fn take(&mut self, bucket: usize) -> u32 {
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
        /// Times are past, near and beyond the wheel's 4,096 ns, and steps both creep and leap over whole laps.
        #[test]
        fn agrees_with_a_plain_table(steps in prop::collection::vec(
            (0..20u32, prop::option::of(prop_oneof![0..200u64, 0..9000u64]), prop_oneof![8 => 0..30u64, 1 => 0..9000u64]),
            0..300,
        )) {
            let (mut wheel, mut model, mut now) = (Wheel::new(20, 20), BTreeMap::new(), 100);
            for (index, offset, step) in steps {
                let time = offset.map(|offset| now - 100 + offset);
                wheel.set(index, time);
                model.insert(index, time);
                let earliest = model.values().flatten().min().copied();
                prop_assert_eq!(wheel.next().is_some(), earliest.is_some());
                prop_assert!(wheel.next() <= earliest && wheel.next().map(|next| next.max(now) + 16) >= earliest);
                now += step;
                let mut due = Vec::new();
                wheel.expire(now, &mut due);
                let expected = model.extract_if(.., |_, time| time.is_some_and(|time| time <= now));
                prop_assert_eq!(due, expected.map(|(index, _)| index).collect::<Vec<_>>());
            }
        }
    }
}
