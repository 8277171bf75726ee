//! Another of the kernel's clocks, as an offset from the monotonic one.

use pacer_timing::{Clock, Nanos};
use rustix::time::ClockId;

use crate::linux::clock::{Monotonic, read};

/// How far a reading may be from the offset in use.
const TOLERANCE: u64 = 2_000;

/// Slewing moves all clocks together, so an offset changes only when its clock is set. It is kept until then: the error
/// of a fresh reading depends on the caches, and would put a secret into the launch time.
pub(super) struct Offset {
    clock: ClockId,
    offset: Nanos,
    /// How far that may be from the truth.
    error: Nanos,
}

impl Offset {
    pub(super) fn new(clock: ClockId) -> Self {
        let (offset, error) = if clock == ClockId::Monotonic { (0, 0) } else { measure(clock) };
        Self { clock, offset, error }
    }

    /// A monotonic time on the other clock.
    pub(super) fn convert(&self, monotonic: Nanos) -> Nanos {
        monotonic.wrapping_add(self.offset)
    }

    /// A time of the other clock on the monotonic one.
    pub(super) fn to_monotonic(&self, time: Nanos) -> Nanos {
        time.wrapping_sub(self.offset)
    }

    /// Follows the clock if it has been set, and says whether it has.
    pub(super) fn refresh(&mut self) -> bool {
        self.clock != ClockId::Monotonic && self.update(measure(self.clock))
    }

    fn update(&mut self, (offset, error): (Nanos, Nanos)) -> bool {
        let distance = offset.wrapping_sub(self.offset).cast_signed().unsigned_abs();
        let stepped = distance > TOLERANCE + error + self.error;
        // An offset from an interrupted reading is put right, but that is no step.
        if distance > TOLERANCE + error {
            (self.offset, self.error) = (offset, error);
        }
        self.error = self.error.min(distance.saturating_add(error));
        stepped
    }
}

/// The offset now, and how far off that may be.
fn measure(clock: ClockId) -> (Nanos, Nanos) {
    let (before, time, after) = (Monotonic.now(), read(clock), Monotonic.now());
    (time.wrapping_sub(before.midpoint(after)), (after - before).div_ceil(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUE: Nanos = 1 << 60;

    #[test]
    fn noise_and_interrupts_do_not_move_the_offset_and_a_step_does() {
        let mut tai = Offset { clock: ClockId::Tai, offset: TRUE, error: 30 };
        for reading in [(TRUE + 25, 30), (TRUE - 400, 500), (TRUE + 4_000_000, 5_000_000)] {
            assert!(!tai.update(reading));
            assert_eq!(tai.convert(7), TRUE + 7);
        }
        for stepped in [TRUE + 50_000, 9] {
            assert!(tai.update((stepped, 30)));
            assert_eq!(tai.to_monotonic(stepped + 7), 7);
        }
    }

    #[test]
    fn an_interrupted_first_reading_is_put_right_and_is_no_step() {
        let mut tai = Offset { clock: ClockId::Tai, offset: TRUE + 900_000, error: 1_000_000 };
        assert!(!tai.update((TRUE, 30)));
        assert_eq!(tai.convert(0), TRUE);
    }
}
