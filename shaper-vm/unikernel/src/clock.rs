//! A transmitter's clock.

use pacer_timing::{Clock, CycleClock, Nanos};

use crate::machine::hermit;

/// The cycle counter, and a way to wait for it.
#[derive(Clone, Copy)]
pub(crate) struct CoreClock {
    pub(crate) cycles: CycleClock,
    /// Whether sleeping halts the core. If not it spins, and the core never takes an interrupt.
    pub(crate) halts: bool,
}

impl Clock for CoreClock {
    #[inline]
    fn now(&self) -> Nanos {
        self.cycles.now()
    }

    fn sleep_until(&self, deadline: Nanos) {
        if self.halts
            && let Some(left) = deadline.checked_sub(self.now())
        {
            hermit::sleep(left);
        }
        // Hermit counts in whole microseconds, so it may wake a little early.
        self.spin_until(deadline);
    }
}
