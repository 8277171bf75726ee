//! The masked release.

use crate::{Clock, Grid, Margin, Nanos, Noise};

/// A spin shorter than this may not reach its steady rhythm, so its exit could show its entry.
pub(crate) const SETTLE: Nanos = 1_000;

/// A sleep shorter than this costs more than it saves.
const SHORTEST_SLEEP: Nanos = 10_000;

/// Boundaries for which [`Wait::Timer`] tries the timer. A timer that is always slower than the
/// tolerance would otherwise hold the batch for ever.
const TIMER_TRIES: u32 = 3;

/// What preparing a batch may take, with room to spare: this, and a nanosecond for each of its bytes.
const LEAST_WORK: Nanos = 15_000;

/// The longer the pause since the last batch, the colder the caches. A warm-up gets this share of it, which also
/// bounds the processor time that it costs.
const WARM_UP_SHARE: Nanos = 16;

/// The most that a warm-up gets. From cold, 19 in 20 take less than half of it.
const LONGEST_WARM_UP: Nanos = 200_000;

/// How a finished batch waits for its boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Sleep until the margin before the boundary, then dither and spin.
    Spin,
    /// Sleep until the boundary. This saves the spin, but the timer's latency goes on the wire, and
    /// that varies with whatever else the machine is doing.
    Timer,
}

/// When a batch left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a late departure belongs in the leak ledger"]
pub struct Departure {
    /// The boundary at which it left.
    pub boundary: Nanos,
    /// How many boundaries after the intended one that was.
    pub epochs_late: u64,
}

/// Lets batches out at boundaries and at no other time.
#[derive(Clone, Debug)]
pub struct ReleaseBarrier {
    grid: Grid,
    margin: Margin,
    wait: Wait,
    tolerance: Nanos,
    /// The boundary at which the last batch left.
    last: Nanos,
}

impl ReleaseBarrier {
    /// A barrier that takes a wait ending up to `tolerance` after a boundary as ending on it.
    ///
    /// For a spin, the tolerance must exceed the time that one reading of the clock takes. For a
    /// timer, it should exceed the timer's usual latency.
    pub fn new(grid: Grid, margin: Margin, wait: Wait, tolerance: Nanos) -> Self {
        Self { grid, margin, wait, tolerance, last: 0 }
    }

    /// The boundaries.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// How long after a boundary a wait may end.
    pub fn tolerance(&self) -> Nanos {
        self.tolerance
    }

    /// The margin now. Have each batch ready this long before its boundary.
    pub fn margin(&self) -> Nanos {
        self.margin.get()
    }

    /// Whether the last batch left more than two epochs before this boundary. If not, its path is still in the caches,
    /// and a [warm-up](Self::warm_up) would only take time that a busy shaper lacks.
    pub fn has_paused(&self, boundary: Nanos) -> bool {
        boundary.saturating_sub(self.last) > 2 * self.grid.epoch()
    }

    /// Spins until work that began at `started`, on a batch of this many bytes, has taken a public time.
    ///
    /// A host that sleeps calls this before [`release`](Self::release). The longer a processor has slept, the
    /// slower it is to send, so a sleep that began when the work ended would show how long that took.
    pub fn level(&self, clock: &impl Clock, started: Nanos, bytes: usize, boundary: Nanos) {
        if self.wait == Wait::Spin {
            let done = started.saturating_add(LEAST_WORK).saturating_add(bytes as Nanos);
            clock.spin_until(done.min(boundary.saturating_sub(self.margin())));
        }
    }

    /// As [`level`](Self::level), for a host whose release is a long path through its kernel. It then calls `warm`
    /// to bring that path into the caches, at a public time, and stays awake from then on.
    pub fn warm_up(
        &self,
        clock: &impl Clock,
        started: Nanos,
        bytes: usize,
        boundary: Nanos,
        warm: impl FnOnce(),
    ) {
        if self.wait == Wait::Spin {
            let allowance = (boundary.saturating_sub(self.last) / WARM_UP_SHARE).min(LONGEST_WARM_UP);
            let early = boundary.saturating_sub(allowance);
            self.level(clock, started, bytes, early);
            self.sleep_until_margin(clock, early);
            warm();
            clock.spin_until(boundary.saturating_sub(self.margin()));
        }
    }

    /// Waits for `boundary`, or for a later one if that can no longer be met, and calls `open`.
    ///
    /// Everything must be staged beforehand: `open` is the one store or system call that lets the
    /// device see the batch. Nothing that depends on how long the staging took runs between the
    /// end of the wait and `open`.
    #[inline]
    pub fn release(
        &mut self,
        clock: &impl Clock,
        boundary: Nanos,
        noise: Noise,
        open: impl FnOnce(),
    ) -> Departure {
        self.release_with(clock, boundary, noise, |_| open())
    }

    /// As [`release`](Self::release), and tells `open` which boundary it is.
    #[inline]
    pub fn release_with(
        &mut self,
        clock: &impl Clock,
        boundary: Nanos,
        noise: Noise,
        open: impl FnOnce(Nanos),
    ) -> Departure {
        let (aimed, reached) = match self.wait {
            Wait::Spin => {
                self.sleep_until_margin(clock, boundary);
                self.spin(clock, boundary, noise)
            }
            Wait::Timer => self.sleep(clock, boundary, noise),
        };
        open(reached);
        self.last = reached;

        // No margin would have prevented a preemption during the wait, so that does not widen it.
        if aimed > boundary {
            self.margin.missed();
        } else {
            self.margin.met();
        }
        Departure { boundary: reached, epochs_late: self.grid.epochs_between(boundary, reached) }
    }

    /// Sleeps until the margin before `deadline`, if that is worth it.
    #[inline]
    fn sleep_until_margin(&self, clock: &impl Clock, deadline: Nanos) {
        let wake = deadline.saturating_sub(self.margin());
        if wake > clock.now().saturating_add(SHORTEST_SLEEP) {
            clock.sleep_until(wake);
        }
    }

    /// Returns the boundary first aimed for, and the one reached.
    #[inline]
    fn spin(&self, clock: &impl Clock, boundary: Nanos, noise: Noise) -> (Nanos, Nanos) {
        let mut aimed = None;
        loop {
            clock.dither(noise);
            let target = self.reachable(clock, boundary);
            let aimed = *aimed.get_or_insert(target);
            if clock.spin_until(target) - target <= self.tolerance {
                return (aimed, target);
            }
        }
    }

    /// As [`Self::spin`], on the timer.
    fn sleep(&self, clock: &impl Clock, boundary: Nanos, noise: Noise) -> (Nanos, Nanos) {
        let aimed = self.reachable(clock, boundary);
        let mut target = aimed;
        for _ in 0..TIMER_TRIES {
            clock.sleep_until(target);
            let now = clock.now();
            // A long oversleep may happen to end on a later boundary, which is as good as any.
            target = self.grid.at_or_after(now.saturating_sub(self.tolerance)).max(target);
            if target <= now {
                return (aimed, target);
            }
        }
        (aimed, self.spin(clock, target, noise).1)
    }

    #[inline]
    fn reachable(&self, clock: &impl Clock, boundary: Nanos) -> Nanos {
        self.grid.at_or_after(clock.now().saturating_add(SETTLE).max(boundary))
    }
}
