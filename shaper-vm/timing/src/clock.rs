//! What the masked release needs from its host: the time, and ways to let it pass.

use crate::Nanos;

/// A monotonic clock.
pub trait Clock {
    /// The time. It never goes back.
    fn now(&self) -> Nanos;

    /// Gives up the processor until `deadline`, or somewhat after.
    ///
    /// The default spins, which suits a core that has nothing else to do.
    fn sleep_until(&self, deadline: Nanos) {
        self.spin_until(deadline);
    }

    /// Polls the clock until `deadline`, and returns the first reading at or after it.
    #[inline]
    fn spin_until(&self, deadline: Nanos) -> Nanos {
        // No pause hint: it would stretch each iteration, and a hypervisor takes a run of pauses
        // as its cue to deschedule the processor.
        loop {
            let now = self.now();
            if now >= deadline {
                return now;
            }
        }
    }

    /// Wastes a short random time, about half a microsecond at most.
    ///
    /// A bare spin loop exits at its entry time plus a whole number of iterations, so its exit
    /// shows the entry time modulo one iteration. A few random steps make that remainder uniform
    /// (Braun, Jana and Boneh, "Robust and Efficient Elimination of Cache and Timing Side Channels").
    #[inline]
    fn dither(&self, noise: Noise) {
        for step in noise.0 {
            count_down(SHORTEST_STEP + u32::from(step));
        }
    }
}

/// The steps of one random delay. Five were enough to defeat the paper's distinguishing tests.
///
/// Draw them from a cryptographic generator, since an observer who can predict them can subtract
/// them, and draw them before the secret work starts.
#[derive(Clone, Copy)]
pub struct Noise(pub [u8; 5]);

impl From<u64> for Noise {
    fn from(random: u64) -> Self {
        let [a, b, c, d, e, ..] = random.to_le_bytes();
        Self([a, b, c, d, e])
    }
}

/// The paper's constant: from this length on, each further iteration costs one cycle.
const SHORTEST_STEP: u32 = 46;

#[cfg(target_arch = "x86_64")]
use crate::cycles::count_down;

#[cfg(not(target_arch = "x86_64"))]
fn count_down(iterations: u32) {
    for iteration in 0..iterations {
        core::hint::black_box(iteration);
    }
}
