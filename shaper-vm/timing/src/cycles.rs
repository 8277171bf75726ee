//! The x86-64 time-stamp counter, and a delay of so many cycles.

#![allow(unsafe_code)]

use core::arch::asm;
use core::arch::x86_64::{__cpuid, _mm_lfence, _rdtsc};

use crate::{Clock, Nanos};

/// Fractional bits of [`CycleClock::scale`].
const SHIFT: u32 = 40;

/// A clock that reads the time-stamp counter, and so never enters a kernel or a hypervisor.
///
/// Copies agree with one another on every core whose counter is synchronised.
#[derive(Clone, Copy, Debug)]
pub struct CycleClock {
    origin: u64,
    /// Nanoseconds per cycle, in fixed point.
    scale: u64,
}

impl CycleClock {
    /// Starts a clock at zero, for a counter that ticks `hertz` times a second.
    ///
    /// The frequency is passed in because calibrating inside a virtual machine is unreliable.
    /// Returns `None` below 1 MHz, which is a mistaken unit rather than a counter.
    pub fn new(hertz: u64) -> Option<Self> {
        if hertz < 1_000_000 {
            return None;
        }
        let scale = u64::try_from((1_000_000_000_u128 << SHIFT) / u128::from(hertz)).ok()?;
        Some(Self { origin: read_counter(), scale })
    }

    /// Whether the processor promises that its counter keeps one rate in every power state.
    pub fn is_invariant() -> bool {
        const POWER_MANAGEMENT: u32 = 0x8000_0007;
        const INVARIANT_TSC: u32 = 1 << 8;
        __cpuid(0x8000_0000).eax >= POWER_MANAGEMENT && __cpuid(POWER_MANAGEMENT).edx & INVARIANT_TSC != 0
    }

    #[inline]
    fn time_at(&self, counter: u64) -> Nanos {
        let cycles = counter.saturating_sub(self.origin);
        Nanos::try_from((u128::from(cycles) * u128::from(self.scale)) >> SHIFT).unwrap_or(Nanos::MAX)
    }
}

impl Clock for CycleClock {
    #[inline]
    fn now(&self) -> Nanos {
        self.time_at(read_counter())
    }
}

/// The fence keeps the counter from being read while earlier work is still in flight.
#[inline]
fn read_counter() -> u64 {
    // SAFETY: every x86-64 processor has both instructions, and neither touches memory.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}

/// Takes one cycle per iteration, plus a constant. In assembly, so no optimiser can shorten it.
#[inline]
pub(crate) fn count_down(iterations: u32) {
    // SAFETY: the loop changes only its own register and the flags, and it ends at the borrow.
    unsafe {
        asm!("2:", "sub {n:e}, 1", "jae 2b", n = inout(reg) iterations => _, options(nostack));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_of_cycles_converts_to_within_a_millisecond() {
        const YEAR: u64 = 365 * 86_400;
        for hertz in [1_000_000, 999_999_937, 2_899_998_000, 5_700_000_000] {
            let clock = CycleClock { origin: 77, ..CycleClock::new(hertz).unwrap() };
            let error = clock.time_at(77 + hertz * YEAR).abs_diff(YEAR * 1_000_000_000);
            assert!(error < 1_000_000, "{error} ns off at {hertz} Hz");
        }
    }

    #[test]
    fn a_core_whose_counter_lags_the_origin_reads_zero() {
        let clock = CycleClock { origin: 1000, ..CycleClock::new(3_000_000_000).unwrap() };
        assert_eq!(clock.time_at(990), 0);
    }

    #[test]
    fn a_frequency_in_the_wrong_unit_is_refused() {
        assert!(CycleClock::new(0).is_none());
        assert!(CycleClock::new(2900).is_none());
    }

    #[test]
    fn the_real_counter_advances() {
        let clock = CycleClock::new(3_000_000_000).unwrap();
        let before = clock.now();
        clock.dither(u64::MAX.into());
        assert!(clock.now() > before);
    }
}
