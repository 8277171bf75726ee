//! Sections that last a public time, whatever they compute (Braun, Jana and Boneh, figure 3).

use core::num::NonZeroU64;

use crate::barrier::SETTLE;
use crate::{Clock, Nanos, Noise};

/// Work may run this far into the reserve. A profile of very short work is soon out of date, and overtimes
/// at its edge would show the very nanoseconds that the padding is to hide.
const GRACE: Nanos = 1_000;

/// A clock that also knows when its thread lost the processor.
pub trait Preemptible: Clock {
    /// How often the thread has been preempted. Waits that it chose must not count, as they may be secret.
    fn preemptions(&self) -> u64;
}

/// How long a section lasts. All of it is public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The longest that the work takes when nothing preempts it. See [`worst_case`].
    pub worst_case: Nanos,
    /// What each preemption adds. It should exceed the longest that one lasts.
    pub preemption: Nanos,
    /// A section that overruns is lengthened by a whole number of these.
    pub overtime: NonZeroU64,
}

impl Budget {
    /// Every section lasts this much longer, for counting preemptions, the random delay and the spin to settle.
    pub const RESERVE: Nanos = GRACE + 3 * SETTLE;

    /// No more preemptions are allowed for. On a busy core each allowance may itself be preempted, without end.
    pub const MOST_PREEMPTIONS: u64 = 8;
}

/// All that a section's duration showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "an overtime shows something of the secret"]
pub struct Padded {
    /// The preemptions that were allowed for.
    pub preemptions: u64,
    /// Steps of [`Budget::overtime`] that were added. Any but zero is a leak.
    pub overtimes: u64,
}

/// A section that has begun.
#[must_use = "nothing is padded until `end`"]
pub struct Section {
    budget: Budget,
    noise: Noise,
    preemptions: u64,
    start: Nanos,
}

impl Section {
    /// Call it before the secret work.
    #[inline]
    pub fn begin(clock: &impl Preemptible, budget: Budget, noise: Noise) -> Self {
        Self { budget, noise, preemptions: clock.preemptions(), start: clock.now() }
    }

    /// Waits until the budget is spent, as a [`ReleaseBarrier`](crate::ReleaseBarrier) waits for its boundary.
    #[inline]
    pub fn end(self, clock: &impl Preemptible) -> Padded {
        let Budget { worst_case, preemption, overtime } = self.budget;
        let count = || clock.preemptions().wrapping_sub(self.preemptions).min(Budget::MOST_PREEMPTIONS);
        let mut overtimes = 0;
        loop {
            // In this order, so that any preemption that delayed `ready` is allowed for.
            let (ready, preemptions) = (clock.now(), count());
            let allowed =
                self.start.saturating_add(worst_case).saturating_add(preemptions.saturating_mul(preemption));
            overtimes =
                ready.saturating_sub(allowed.saturating_add(GRACE)).div_ceil(overtime.get()).max(overtimes);
            let extra = overtimes.saturating_mul(overtime.get()).saturating_add(Budget::RESERVE);
            clock.dither(self.noise);
            clock.spin_until(allowed.saturating_add(extra));
            // A preemption in the padding must cost what one in the work does, or it would show where the work ended.
            if count() == preemptions {
                return Padded { preemptions, overtimes };
            }
        }
    }
}

/// The least time that no more than the share `kappa` of `samples` exceed. It reorders them.
///
/// Returns `None` unless `0 < kappa < 1` and there are `1 / kappa` samples, since fewer say nothing of so rare a case.
pub fn worst_case(samples: &mut [Nanos], kappa: f64) -> Option<Nanos> {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it rounds down, or to zero")]
    let excluded = (samples.len() as f64 * kappa) as usize;
    (1..samples.len())
        .contains(&excluded)
        .then(|| *samples.select_nth_unstable(samples.len() - 1 - excluded).1)
}
