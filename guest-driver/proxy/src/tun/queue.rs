//! The packets that wait for one client's flow, under FQ-CoDel (RFC 8290).
//!
//! Each connection has a bucket, and buckets take turns. One that was empty goes first, so a ping or a DNS query passes
//! a download.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::time::Instant;

use super::codel::Codel;
use super::packet::Header;
use super::slots::Slots;
use super::wire::{MAX_FRAME, MTU};

const BUCKETS: usize = 256;
/// The bytes that a bucket may send in its turn.
const QUANTUM: isize = MTU.cast_signed();
/// CoDel's target, unless slots are far apart.
const MIN_TARGET: Duration = Duration::from_millis(5);
/// A sender that ignores drops fills the queue. It holds what the class sends in this time, within [`MIN_LIMIT`] and
/// [`MAX_LIMIT`].
const LIMIT: Duration = Duration::from_millis(100);
const MIN_LIMIT: usize = 64 * MTU;
const MAX_LIMIT: usize = 4 << 20;
/// A packet that has waited this much longer than the target is from before an outage, and nobody expects it now.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(super) struct FairQueue<S = RandomState> {
    buckets: Vec<Bucket>,
    hasher: S,
    /// The buckets that have not had a whole turn since they were empty.
    new: VecDeque<usize>,
    old: VecDeque<usize>,
    bytes: usize,
    limit: usize,
    target: Duration,
    dropped: u64,
}

#[derive(Default)]
struct Bucket {
    packets: VecDeque<(Instant, Box<[u8]>)>,
    bytes: usize,
    deficit: isize,
    /// Whether it is in `new` or `old`.
    is_listed: bool,
    codel: Codel,
}

impl<S: BuildHasher + Default> FairQueue<S> {
    pub(super) fn new(slots: &Slots) -> Self {
        Self {
            buckets: std::iter::repeat_with(Bucket::default).take(BUCKETS).collect(),
            hasher: S::default(),
            new: VecDeque::new(),
            old: VecDeque::new(),
            bytes: 0,
            limit: slots.bytes_in(LIMIT).clamp(MIN_LIMIT, MAX_LIMIT),
            target: MIN_TARGET.max(slots.time_for(MAX_FRAME * 3 / 2)),
            dropped: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// How many packets it has dropped since the last call.
    pub(super) fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Makes room, if need be, at the cost of the longest bucket.
    pub(super) fn push(&mut self, header: &Header, packet: &[u8], now: Instant) {
        let index = usize::from(self.hasher.hash_one(header).to_le_bytes()[0]);
        let bucket = &mut self.buckets[index];
        bucket.packets.push_back((now, packet.into()));
        bucket.bytes += packet.len();
        self.bytes += packet.len();
        if !std::mem::replace(&mut bucket.is_listed, true) {
            bucket.deficit = QUANTUM;
            self.new.push_back(index);
        }
        while self.bytes > self.limit
            && let Some(&longest) = self.new.iter().chain(&self.old).max_by_key(|&&at| self.buckets[at].bytes)
        {
            self.take_head(longest);
            self.dropped += 1;
        }
    }

    pub(super) fn pop(&mut self, now: Instant) -> Option<Box<[u8]>> {
        loop {
            let is_new = !self.new.is_empty();
            let index = *self.new.front().or(self.old.front())?;
            let stays_listed = if self.buckets[index].deficit <= 0 {
                self.buckets[index].deficit += QUANTUM;
                true
            } else if let Some(packet) = self.pop_from(index, now) {
                self.buckets[index].deficit -= packet.len().cast_signed();
                return Some(packet);
            } else {
                // A new bucket passes through the old ones, or it could stay ahead of them for ever.
                is_new
            };
            if is_new { &mut self.new } else { &mut self.old }.pop_front();
            if stays_listed {
                self.old.push_back(index);
            } else {
                self.buckets[index].is_listed = false;
                // Or else each bucket in turn could keep room for the whole queue.
                self.buckets[index].packets.shrink_to(4);
            }
        }
    }

    /// The first packet of a bucket that is not dropped.
    fn pop_from(&mut self, index: usize, now: Instant) -> Option<Box<[u8]>> {
        loop {
            let (since, packet) = self.take_head(index)?;
            let (bucket, waited) = (&mut self.buckets[index], now - since);
            let is_above_target = waited > self.target && bucket.bytes > MTU;
            if waited <= self.target + MAX_AGE && !bucket.codel.should_drop(is_above_target, now) {
                return Some(packet);
            }
            self.dropped += 1;
        }
    }

    fn take_head(&mut self, index: usize) -> Option<(Instant, Box<[u8]>)> {
        let bucket = &mut self.buckets[index];
        let (since, packet) = bucket.packets.pop_front()?;
        bucket.bytes -= packet.len();
        self.bytes -= packet.len();
        Some((since, packet))
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, DefaultHasher};

    use etherparse::IpNumber;

    use super::*;

    type Queue = FairQueue<BuildHasherDefault<DefaultHasher>>;

    fn queue() -> Queue {
        Queue::new(&Slots::every(Duration::from_millis(1)))
    }

    /// Each byte of the packet is its connection's number.
    fn push(queue: &mut Queue, connection: u8, length: usize, now: Instant) {
        let (source, destination) = ([10, 0, 0, 1].into(), [10, 0, 0, connection].into());
        let header = Header { source, destination, protocol: IpNumber::ICMP, ports: None };
        queue.push(&header, &vec![connection; length], now);
    }

    #[test]
    fn a_flood_loses_its_own_packets_and_a_sparse_connection_passes_it() {
        let (mut queue, now) = (queue(), Instant::now());
        (0..1000).for_each(|_| push(&mut queue, 1, MTU, now));
        queue.pop(now);
        push(&mut queue, 2, 100, now);
        (0..1000).for_each(|_| push(&mut queue, 1, MTU, now));
        assert!(queue.bytes <= queue.limit);
        assert_eq!(queue.pop(now).unwrap()[0], 2);
        let rest = std::iter::from_fn(|| queue.pop(now)).count();
        assert_eq!(1 + rest as u64 + queue.take_dropped(), 2000);
    }

    #[test]
    fn busy_connections_get_equal_bytes_whatever_their_packets() {
        let (mut queue, now) = (queue(), Instant::now());
        (0..30).for_each(|_| push(&mut queue, 1, MTU, now));
        (0..450).for_each(|_| push(&mut queue, 2, 100, now));
        let mut bytes = [0usize; 3];
        while let Some(packet) = queue.pop(now) {
            bytes[usize::from(packet[0])] += packet.len();
            assert!(bytes[1].abs_diff(bytes[2]) <= MTU);
        }
        assert_eq!(bytes, [0, 45_000, 45_000]);
    }

    #[test]
    fn a_standing_queue_is_drained_and_a_burst_is_not() {
        for (standing, millis, dropped) in [(20, 90, 0..1), (20, 2000, 14..18)] {
            let (mut queue, start) = (queue(), Instant::now());
            (0..standing).for_each(|_| push(&mut queue, 1, 1000, start));
            for now in (0..millis).map(|at| start + Duration::from_millis(at)) {
                push(&mut queue, 1, 1000, now);
                queue.pop(now).unwrap();
            }
            assert!(dropped.contains(&queue.take_dropped()));
        }
    }

    #[test]
    fn nothing_from_before_an_outage_is_sent_after_it() {
        let (mut queue, now) = (queue(), Instant::now());
        (1..=10).for_each(|connection| push(&mut queue, connection, 100, now));
        assert_eq!((queue.pop(now + 2 * MAX_AGE), queue.take_dropped()), (None, 10));
    }
}
