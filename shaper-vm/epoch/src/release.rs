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

    /// Lets the device see the batch. What it refuses is lost, as it might have been on the way.
    fn send(self);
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

/// Sends a batch, whose preparation began at `started`, at `boundary` or else at a later one.
#[inline]
pub fn release(
    mut batch: impl Staged,
    barrier: &mut ReleaseBarrier,
    clock: &impl Clock,
    started: Nanos,
    boundary: Nanos,
    noise: Noise,
) -> Departure {
    if batch.needs_priming() {
        barrier.warm_up(clock, started, batch.bytes(), boundary, || batch.prime());
    } else {
        barrier.level(clock, started, batch.bytes(), boundary);
    }
    barrier.release(clock, boundary, noise, || batch.send())
}
