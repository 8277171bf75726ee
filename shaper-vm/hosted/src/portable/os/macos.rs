//! Threads on macOS.

#![allow(unsafe_code)]

use std::io;

use mach2::kern_return::KERN_SUCCESS;
use mach2::mach_time::mach_timebase_info;
use pacer_abi::{MICROS, MILLIS, Nanos};

/// The processor time that the thread asks for after each wake-up, and the time within which it asks for it.
const COMPUTATION: Nanos = 500 * MICROS;
const CONSTRAINT: Nanos = MILLIS;

/// Takes the time-constraint policy of audio threads. It needs no privilege, and macOS does not coalesce such a thread's
/// timers with others.
pub(crate) fn set_realtime() -> io::Result<()> {
    let mut tick = mach_timebase_info { numer: 0, denom: 0 };
    // SAFETY: the call only fills in `tick`.
    check(unsafe { mach_timebase_info(&raw mut tick) })?;
    let ticks = |time: Nanos| {
        u32::try_from(time * u64::from(tick.denom) / u64::from(tick.numer)).map_err(io::Error::other)
    };
    let mut policy = libc::thread_time_constraint_policy {
        period: 0,
        computation: ticks(COMPUTATION)?,
        constraint: ticks(CONSTRAINT)?,
        preemptible: 1,
    };
    let (flavor, count) =
        (libc::THREAD_TIME_CONSTRAINT_POLICY.cast_unsigned(), libc::THREAD_TIME_CONSTRAINT_POLICY_COUNT);
    // SAFETY: `policy` is the structure that `flavor` and `count` describe, and it outlives the call.
    check(unsafe { libc::thread_policy_set(this_thread(), flavor, (&raw mut policy).cast(), count) })
}

pub(crate) fn thread_id() -> i32 {
    this_thread().cast_signed()
}

fn this_thread() -> libc::mach_port_t {
    // SAFETY: the handle is the calling thread's own. Its port is only borrowed, and so needs no release.
    unsafe { libc::pthread_mach_thread_np(libc::pthread_self()) }
}

fn check(code: libc::kern_return_t) -> io::Result<()> {
    if code == KERN_SUCCESS { Ok(()) } else { Err(io::Error::other(format!("Mach error {code}"))) }
}
