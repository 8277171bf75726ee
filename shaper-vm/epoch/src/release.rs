//! Taking a staged batch through the release barrier.

use alloc::format;
use alloc::string::String;

use pacer_timing::{Clock, Departure, Grid, Margin, Nanos, Noise, ReleaseBarrier, Wait};

/// A spin that ends later than this was preempted, and not merely interrupted.
const SPIN_TOLERANCE: Nanos = 10_000;

const LONGEST_MARGIN: Nanos = 100_000_000;

/// A batch that is ready to leave, and that the device cannot see yet.
pub trait Staged {
    /// The bytes in it, from which the barrier works out a public time for its preparation.
    fn bytes(&self) -> usize;

    /// Whether sending is a long path through a kernel, which [`prime`](Self::prime) should run first.
    fn needs_priming(&self) -> bool {
        false
    }

    /// Brings that path into the caches, and sends nothing.
    fn prime(&mut self) {}

    /// What [`send`](Self::send) may take. If it takes longer, the shaper lost its processor, and the batch was late.
    fn send_time(&self) -> Nanos {
        SPIN_TOLERANCE
    }

    /// Learns at which boundary it is being sent, just before [`send`](Self::send).
    #[inline]
    fn set_boundary(&mut self, _boundary: Nanos) {}

    /// Lets the device see the batch. What it refuses is lost, as it might have been on the way.
    fn send(self);
}

/// One transmitter core's way to a boundary.
#[derive(Debug)]
#[repr(align(128))]
pub struct Release {
    pub(crate) barrier: ReleaseBarrier,
    /// When the preparation began, plus the time that the other cores' batches may add to it.
    pub(crate) started: Nanos,
    pub(crate) boundary: Nanos,
    pub(crate) noise: u64,
    /// When the batch was ready, and when it left. `None` if there was none.
    pub(crate) outcome: Option<(Nanos, Departure)>,
}

impl Release {
    pub(crate) fn new(barrier: ReleaseBarrier) -> Self {
        Self { barrier, started: 0, boundary: 0, noise: 0, outcome: None }
    }

    /// Takes this core's batch through [`release`].
    #[inline]
    pub fn run(&mut self, batch: impl Staged, clock: &impl Clock) {
        let Self { barrier, started, boundary, noise, outcome } = self;
        *outcome = Some((clock.now(), release(batch, barrier, clock, *started, *boundary, (*noise).into())));
    }
}

/// The barrier for a shaper's settings, with a boundary at `origin`. The error says how to fix them.
pub fn barrier(
    epoch: Nanos,
    origin: Nanos,
    (least, most): (Nanos, Nanos),
    wait: Wait,
) -> Result<ReleaseBarrier, String> {
    let grid = Grid::new(epoch, origin).ok_or("epoch is zero: try \"250us\"")?;
    let margin = Margin::new(least, most).filter(|_| most <= LONGEST_MARGIN).ok_or_else(|| {
        format!("margin is {least} ns and max_margin is {most} ns: choose 0 < margin <= max_margin <= 100ms")
    })?;
    let tolerance = if wait == Wait::Spin { SPIN_TOLERANCE } else { epoch / 2 };
    Ok(ReleaseBarrier::new(grid, margin, wait, tolerance))
}

/// Sends a batch, whose preparation began at `started`, at `boundary` or else at a later one. If the send itself is
/// held up, the batch counts as leaving at the boundary before the send ended, and as at least one epoch late.
#[inline]
pub fn release(
    mut batch: impl Staged,
    barrier: &mut ReleaseBarrier,
    clock: &impl Clock,
    started: Nanos,
    boundary: Nanos,
    noise: Noise,
) -> Departure {
    if batch.needs_priming() && barrier.has_paused(boundary) {
        barrier.warm_up(clock, started, batch.bytes(), boundary, || batch.prime());
    } else {
        barrier.level(clock, started, batch.bytes(), boundary);
    }
    let (send_time, mut ended) = (batch.send_time(), 0);
    let on_time = barrier.release_with(clock, boundary, noise, |reached| {
        batch.set_boundary(reached);
        batch.send();
        ended = clock.now();
    });
    if ended <= on_time.boundary + barrier.tolerance() + send_time {
        return on_time;
    }
    let grid = barrier.grid();
    let epochs = grid.epochs_between(on_time.boundary, ended);
    Departure {
        boundary: on_time.boundary + epochs * grid.epoch(),
        epochs_late: on_time.epochs_late + epochs.max(1),
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;

    const EPOCH: Nanos = 250_000;

    /// Each reading takes 100 ns.
    struct Ticking(Cell<Nanos>);

    impl Clock for Ticking {
        fn now(&self) -> Nanos {
            self.0.replace(self.0.get() + 100)
        }
    }

    struct Stamped<'a> {
        boundary: Nanos,
        sent_for: &'a Cell<Nanos>,
    }

    impl Staged for Stamped<'_> {
        fn bytes(&self) -> usize {
            0
        }

        fn set_boundary(&mut self, boundary: Nanos) {
            self.boundary = boundary;
        }

        fn send(self) {
            self.sent_for.set(self.boundary);
        }
    }

    #[test]
    fn a_batch_that_misses_its_boundary_learns_the_one_that_it_leaves_at() {
        for (ready, epochs_late) in [(0, 0), (EPOCH + 1, 1), (3 * EPOCH + 1, 3)] {
            let mut barrier = barrier(EPOCH, 0, (40_000, 40_000), Wait::Spin).unwrap();
            let (clock, sent_for) = (Ticking(ready.into()), Cell::new(0));
            let batch = Stamped { boundary: 0, sent_for: &sent_for };
            let departure = release(batch, &mut barrier, &clock, 0, EPOCH, 0.into());
            assert_eq!((sent_for.get(), departure.epochs_late), ((1 + epochs_late) * EPOCH, epochs_late));
        }
    }
}
