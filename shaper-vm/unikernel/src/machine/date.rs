//! The date, by which credentials expire and hellos go stale.
//!
//! Hermit reads the real-time clock only at boot, and would then drift by seconds each day. The emulated clock follows
//! the host's.

#![allow(unsafe_code, reason = "the clock is behind I/O ports")]

use std::time::{Duration, Instant};

use chrono::NaiveDate;
use x86_64::instructions::port::Port;

const INDEX_PORT: u16 = 0x70;
const DATA_PORT: u16 = 0x71;
/// The registers of the year, month, day, hour, minute and second.
const REGISTERS: [u8; 6] = [9, 8, 7, 4, 2, 0];

/// Each reading leaves the VM some dozens of times.
const READING_LASTS: Duration = Duration::from_secs(1);

/// The last reading of the real-time clock, and when it was taken.
#[derive(Default)]
pub(crate) struct Date(Option<(u64, Instant)>);

impl Date {
    /// In seconds since 1970.
    pub(crate) fn now(&mut self) -> u64 {
        self.0.take_if(|(_, taken)| taken.elapsed() >= READING_LASTS);
        self.0.get_or_insert_with(|| (read_clock().unwrap_or(0), Instant::now())).0
    }
}

fn read_clock() -> Option<u64> {
    // Two equal readings show that the clock did not tick during either.
    let read = || REGISTERS.map(read_register);
    let [year, month, day, hour, minute, second] =
        std::iter::repeat_with(read).find(|&first| first == read())?;
    let date = NaiveDate::from_ymd_opt(2000 + i32::try_from(year).ok()?, month, day)?;
    date.and_hms_opt(hour, minute, second)?.and_utc().timestamp().try_into().ok()
}

/// The clock starts in binary-coded decimal with a day of 24 hours, and nothing changes that.
fn read_register(register: u8) -> u32 {
    // SAFETY: these ports touch no memory, and once Hermit has booted only this thread uses them.
    let digits: u8 = unsafe {
        Port::new(INDEX_PORT).write(register);
        Port::new(DATA_PORT).read()
    };
    u32::from(digits >> 4) * 10 + u32::from(digits & 0xf)
}
