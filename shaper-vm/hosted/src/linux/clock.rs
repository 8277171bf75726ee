//! The monotonic clock, and the kernel's receive stamps brought onto it.

use pacer_timing::{Clock, Nanos};
use rustix::io::Errno;
use rustix::thread::clock_nanosleep_absolute;
use rustix::time::{ClockId, Timespec, clock_gettime};

const SECOND: Nanos = 1_000_000_000;

/// The wall clock has stepped if it moves this much against the monotonic one. Slewing moves both.
const STEP: Nanos = 20_000;

/// The oldest that a stamp is believed to be.
const OLDEST: Nanos = SECOND;

/// `CLOCK_MONOTONIC`, which the vDSO reads from the cycle counter without entering the kernel.
pub(crate) struct Monotonic;

impl Clock for Monotonic {
    #[inline]
    fn now(&self) -> Nanos {
        read(ClockId::Monotonic)
    }

    fn sleep_until(&self, deadline: Nanos) {
        while clock_nanosleep_absolute(ClockId::Monotonic, &timespec(deadline)) == Err(Errno::INTR) {}
    }
}

/// The processor time that the calling thread has used.
pub(crate) fn thread_time() -> Nanos {
    read(ClockId::ThreadCPUTime)
}

#[inline]
pub(crate) fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    nanos(time.tv_sec, time.tv_nsec)
}

#[inline]
pub(crate) fn nanos(seconds: i64, nanoseconds: i64) -> Nanos {
    seconds.cast_unsigned().wrapping_mul(SECOND).wrapping_add(nanoseconds.cast_unsigned())
}

pub(crate) fn timespec(time: Nanos) -> Timespec {
    Timespec { tv_sec: (time / SECOND).cast_signed(), tv_nsec: (time % SECOND).cast_signed() }
}

/// One moment on both clocks.
#[derive(Clone, Copy)]
pub(crate) struct ClockPair {
    monotonic: Nanos,
    wall: Nanos,
}

impl ClockPair {
    pub(crate) fn now() -> Self {
        // An interrupt between the readings looks like a step, which is safe but costs precision.
        let attempt = || {
            let moment = Self { monotonic: Monotonic.now(), wall: read(ClockId::Realtime) };
            (moment, Monotonic.now() - moment.monotonic)
        };
        match attempt() {
            (moment, gap) if gap < STEP / 10 => moment,
            _ => attempt().0,
        }
    }

    fn offset(self) -> Nanos {
        self.wall.wrapping_sub(self.monotonic)
    }
}

/// Converts one socket's receive stamps, which the kernel takes from the wall clock.
///
/// Whatever the wall clock does, the results are in order and never in the future. After a step,
/// datagrams count as arriving when they are read, until those queued across it are gone.
pub(crate) struct Stamps {
    read_at: ClockPair,
    latest: Nanos,
    stepped: bool,
}

impl Stamps {
    pub(crate) fn new(now: ClockPair) -> Self {
        Self { read_at: now, latest: now.monotonic, stepped: false }
    }

    /// The socket has just been read.
    pub(crate) fn read_at(&mut self, now: ClockPair) {
        let drift = now.offset().wrapping_sub(self.read_at.offset()).cast_signed();
        self.stepped |= drift.unsigned_abs() > STEP;
        self.read_at = now;
    }

    /// When a datagram from that read arrived.
    pub(crate) fn convert(&mut self, stamp: Option<Nanos>) -> Nanos {
        let age = stamp.filter(|_| !self.stepped).map_or(0, |stamp| self.read_at.wall.saturating_sub(stamp));
        self.latest = self.read_at.monotonic.saturating_sub(age.min(OLDEST)).max(self.latest);
        self.latest
    }

    /// That read emptied the socket.
    pub(crate) fn drained(&mut self) {
        self.stepped = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WALL: Nanos = 1_800_000_000 * SECOND;
    const MS: Nanos = 1_000_000;

    fn moment(monotonic: Nanos, step: i64) -> ClockPair {
        ClockPair { monotonic, wall: (WALL + monotonic).wrapping_add_signed(step) }
    }

    #[test]
    fn a_stamp_gives_the_arrival_and_not_the_reading() {
        let mut stamps = Stamps::new(moment(0, 0));
        stamps.read_at(moment(9 * MS, 0));
        assert_eq!(stamps.convert(Some(WALL + 4 * MS)), 4 * MS);
        assert_eq!(stamps.convert(None), 9 * MS);
    }

    #[test]
    fn a_step_either_way_costs_only_the_precision_of_the_datagrams_then_queued() {
        for step in [1_000_000, -1_000_000, 3_600_000_000_000, -1_799_999_999_000_000_000] {
            let mut stamps = Stamps::new(moment(0, 0));
            for now in [9 * MS, 10 * MS] {
                stamps.read_at(moment(now, step));
                assert_eq!(stamps.convert(Some(WALL + 4 * MS)), now);
            }
            stamps.drained();
            stamps.read_at(moment(20 * MS, step));
            assert_eq!(stamps.convert(Some(moment(15 * MS, step).wall)), 15 * MS);
        }
    }

    #[test]
    fn stamps_from_a_step_that_was_undone_unseen_are_clamped() {
        let mut stamps = Stamps::new(moment(0, 0));
        stamps.read_at(moment(5 * SECOND, 0));
        assert_eq!(stamps.convert(Some(0)), 4 * SECOND);
        assert_eq!(stamps.convert(Some(Nanos::MAX)), 5 * SECOND);
        assert_eq!(stamps.convert(Some(0)), 5 * SECOND);
    }
}
