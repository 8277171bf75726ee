//! The calling thread's clock, preemptions, core and memory.

#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;

use pacer_timing::{Clock, Nanos, Preemptible};

/// Above every ordinary thread, and below threaded interrupts.
const FIFO_PRIORITY: libc::c_int = 10;

pub(crate) struct CurrentThread;

impl Clock for CurrentThread {
    #[inline]
    fn now(&self) -> Nanos {
        // SAFETY: `timespec` holds only integers, and the call writes only to it. Linux always has this clock.
        let time = unsafe {
            let mut time: libc::timespec = zeroed();
            libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time);
            time
        };
        time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
    }
}

impl Preemptible for CurrentThread {
    fn preemptions(&self) -> u64 {
        // SAFETY: `rusage` holds only integers, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        usage.ru_nivcsw.cast_unsigned()
    }
}

/// Pins the calling thread to `core` and locks the process's memory, present and future. With `realtime`,
/// the thread also runs under `SCHED_FIFO`, so that no ordinary thread preempts it.
///
/// The steps before one that fails stay in force.
pub fn isolate(core: usize, realtime: bool) -> io::Result<()> {
    try_isolate(core, realtime)
        .map_err(|(error, advice)| io::Error::new(error.kind(), format!("{advice}: {error}")))
}

/// As [`isolate`], but returns the system's own error, with its errno, apart from the advice.
pub(crate) fn try_isolate(core: usize, realtime: bool) -> Result<(), (io::Error, &'static str)> {
    let check = |status, advice| if status == 0 { Ok(()) } else { Err((io::Error::last_os_error(), advice)) };
    // SAFETY: the set holds only integers, the bit lies inside it, and the call reads just its size.
    let pinned = unsafe {
        let mut cores: libc::cpu_set_t = zeroed();
        // Otherwise the set stays empty, which the kernel refuses.
        if core < 8 * size_of_val(&cores) {
            libc::CPU_SET(core, &mut cores);
        }
        libc::sched_setaffinity(0, size_of_val(&cores), &cores)
    };
    check(pinned, "cannot pin the thread (choose a core that it may use)")?;
    // SAFETY: it changes no memory's contents.
    let locked = unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) };
    check(locked, "cannot lock memory (raise `ulimit -l`, or grant CAP_IPC_LOCK)")?;
    if realtime {
        // SAFETY: `sched_param` holds only integers, and outlives the call.
        let raised = unsafe {
            let mut parameters: libc::sched_param = zeroed();
            parameters.sched_priority = FIFO_PRIORITY;
            libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters)
        };
        check(raised, "cannot take real-time priority (grant CAP_SYS_NICE)")?;
    }
    Ok(())
}
