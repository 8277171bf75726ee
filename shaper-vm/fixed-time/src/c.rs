//! The functions of `include/pacer_fixed_time.h`, which states their contracts.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::io;
use std::num::NonZeroU64;
use std::{ptr, slice};

use crate::linux::try_isolate;
use crate::{Budget, Isolation, Nanos, Protection, Table, fixed_time, profile};

#[repr(C)]
struct CBudget {
    worst_case: Nanos,
    preemption: Nanos,
    overtime: Nanos,
}

#[repr(C)]
struct CTable {
    start: *const u8,
    size: usize,
}

struct CIsolation {
    isolation: Isolation<'static>,
    explanations: [CString; Protection::ALL.len()],
}

const OVERTIME: c_int = 1;
const EXPOSED: c_int = 2;

/// A protection's `PACER_PROTECT_` constant.
fn bit(protection: Protection) -> c_uint {
    1 << protection as c_uint
}

fn negative_errno(error: &io::Error) -> c_int {
    -error.raw_os_error().unwrap_or(match error.kind() {
        io::ErrorKind::InvalidInput => libc::EINVAL,
        io::ErrorKind::WouldBlock => libc::EAGAIN,
        io::ErrorKind::ResourceBusy => libc::EBUSY,
        io::ErrorKind::PermissionDenied => libc::EPERM,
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

#[unsafe(no_mangle)]
unsafe extern "C" fn pacer_isolation_new(
    core: usize,
    tables: *const CTable,
    count: usize,
    cache_group: *const c_char,
    out: *mut *mut CIsolation,
) -> c_int {
    if out.is_null() || (tables.is_null() && count > 0) {
        return -libc::EINVAL;
    }
    // SAFETY: the caller promises `count` tables there.
    let tables = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(tables, count) } };
    let table = |&CTable { start, size }| {
        let valid = !start.is_null() && start.addr().checked_add(size).is_some();
        // SAFETY: the caller promises that each table stays readable until `pacer_isolation_free`.
        valid.then(|| unsafe { Table::from_raw_parts(start, size) })
    };
    // SAFETY: the caller promises a string, if it is not null.
    let cache_group = (!cache_group.is_null()).then(|| unsafe { CStr::from_ptr(cache_group) }.to_str());
    let (Some(tables), Ok(cache_group)) =
        (tables.iter().map(table).collect::<Option<Vec<_>>>(), cache_group.transpose())
    else {
        return -libc::EINVAL;
    };
    match Isolation::new(core, &tables, cache_group) {
        Ok(isolation) => {
            let explanations = Protection::ALL
                .map(|protection| CString::new(isolation.explain(protection)).unwrap_or_default());
            // SAFETY: it is not null, and the caller promises that it may be written.
            unsafe { out.write(Box::into_raw(Box::new(CIsolation { isolation, explanations }))) };
            0
        }
        Err(error) => negative_errno(&error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn pacer_isolation_in_force(handle: Option<&CIsolation>) -> c_uint {
    let in_force =
        |&protection: &Protection| handle.is_some_and(|handle| handle.isolation.in_force(protection));
    Protection::ALL.into_iter().filter(in_force).map(bit).sum()
}

#[unsafe(no_mangle)]
extern "C" fn pacer_isolation_explain(handle: Option<&CIsolation>, protection: c_uint) -> *const c_char {
    let index = Protection::ALL.into_iter().position(|known| bit(known) == protection);
    handle.zip(index).map_or(ptr::null(), |(handle, index)| handle.explanations[index].as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pacer_isolation_run(
    handle: Option<&CIsolation>,
    required: c_uint,
    work: Option<unsafe extern "C" fn(*mut c_void)>,
    argument: *mut c_void,
) -> c_int {
    let (Some(CIsolation { isolation, .. }), Some(work)) = (handle, work) else { return -libc::EINVAL };
    if required & !pacer_isolation_in_force(handle) != 0 {
        return -libc::ENOTSUP;
    }
    // SAFETY: the caller promises that `work` takes `argument`.
    match isolation.run(|| unsafe { work(argument) }) {
        Ok(((), cleansed)) => {
            (OVERTIME * c_int::from(cleansed.overtimes > 0)) | (EXPOSED * c_int::from(cleansed.exposures > 0))
        }
        Err(error) => negative_errno(&error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn pacer_isolation_free(handle: Option<Box<CIsolation>>) {
    drop(handle);
}
