//! The functions of `include/pacer_fixed_time.h`, which states their contracts.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::num::NonZeroU64;

use crate::linux::try_isolate;
use crate::{Budget, Nanos, fixed_time, profile};

#[repr(C)]
struct CBudget {
    worst_case: Nanos,
    preemption: Nanos,
    overtime: Nanos,
}

fn negative_errno(error: &io::Error) -> c_int {
    -error.raw_os_error().unwrap_or(match error.kind() {
        io::ErrorKind::InvalidInput => libc::EINVAL,
        io::ErrorKind::WouldBlock => libc::EAGAIN,
        _ => libc::EIO,
    })
}

// SAFETY, of each `no_mangle`: the names have this library's prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn pacer_fixed_time(
    budget: Option<&CBudget>,
    work: Option<unsafe extern "C" fn(*mut c_void)>,
    argument: *mut c_void,
) -> c_int {
    let budget = budget.and_then(|&CBudget { worst_case, preemption, overtime }| {
        Some(Budget { worst_case, preemption, overtime: NonZeroU64::new(overtime)? })
    });
    let (Some(budget), Some(work)) = (budget, work) else { return -libc::EINVAL };
    // SAFETY: the caller promises that `work` takes `argument`.
    match fixed_time(budget, || unsafe { work(argument) }) {
        Ok(((), padded)) => c_int::from(padded.overtimes > 0),
        Err(error) => negative_errno(&error),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pacer_fixed_time_profile(
    kappa: f64,
    runs: usize,
    work: Option<unsafe extern "C" fn(*mut c_void, usize)>,
    argument: *mut c_void,
    worst_case: *mut Nanos,
) -> c_int {
    let Some(work) = work.filter(|_| !worst_case.is_null()) else { return -libc::EINVAL };
    // SAFETY: the caller promises that `work` takes `argument`.
    match profile(kappa, runs, |run| unsafe { work(argument, run) }) {
        Ok(time) => {
            // SAFETY: it is not null, and the caller promises that it may be written.
            unsafe { worst_case.write(time) };
            0
        }
        Err(error) => negative_errno(&error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn pacer_fixed_time_isolate(core: usize, realtime: bool) -> c_int {
    try_isolate(core, realtime).map_or_else(|(error, _)| negative_errno(&error), |()| 0)
}
