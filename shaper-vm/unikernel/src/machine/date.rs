//! The date, by which credentials expire and hellos go stale.
//!
//! Hermit reads the real-time clock only at boot, and would then drift by seconds each day. The emulated clock follows
//! the host's.

use std::time::{Duration, Instant};

use x86_64::instructions::interrupts::without_interrupts;
use x86_rtc::Rtc;

/// Each reading leaves the VM some dozens of times.
const READING_LASTS: Duration = Duration::from_secs(1);

/// The last reading of the real-time clock, and when it was taken.
#[derive(Default)]
pub(crate) struct Date(Option<(u64, Instant)>);

impl Date {
    /// In seconds since 1970.
    pub(crate) fn now(&mut self) -> u64 {
        self.0.take_if(|(_, taken)| taken.elapsed() >= READING_LASTS);
        self.0.get_or_insert_with(|| (without_interrupts(|| Rtc::new().get_unix_timestamp()), Instant::now())).0
    }
}
