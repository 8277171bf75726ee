//! The calling thread's clock, preemptions, core, priority and memory.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::mem::zeroed;

use pacer_timing::{Clock, Nanos, Preemptible};

/// Above every ordinary thread, and below threaded interrupts.
const FIFO_PRIORITY: c_int = 10;

pub(crate) const CANNOT_PIN: &str = "cannot pin the thread (choose a core that it may use)";
pub(crate) const CANNOT_RAISE: &str = "cannot take real-time priority (grant CAP_SYS_NICE)";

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
        usage().ru_nivcsw.cast_unsigned()
    }
}

impl CurrentThread {
    /// How often it has left its core, by preemption or by waiting.
    pub(crate) fn context_switches(&self) -> u64 {
        let usage = usage();
        (usage.ru_nivcsw + usage.ru_nvcsw).cast_unsigned()
    }

    pub(crate) fn core(&self) -> Option<usize> {
        // SAFETY: it takes no arguments.
        unsafe { libc::sched_getcpu() }.try_into().ok()
    }

    pub(crate) fn id(&self) -> u32 {
        // SAFETY: it takes no arguments.
        unsafe { libc::gettid() }.cast_unsigned()
    }

    pub(crate) fn pin(&self, core: usize) -> io::Result<()> {
        // SAFETY: the set holds only integers, the bit lies inside it, and the call reads just its size.
        let status = unsafe {
            let mut cores: libc::cpu_set_t = zeroed();
            // Otherwise the set stays empty, which the kernel refuses.
            if core < 8 * size_of_val(&cores) {
                libc::CPU_SET(core, &mut cores);
            }
            libc::sched_setaffinity(0, size_of_val(&cores), &cores)
        };
        check(status).map(drop)
    }
}

fn usage() -> libc::rusage {
    // SAFETY: `rusage` holds only integers, and the call writes only to it.
    unsafe {
        let mut usage: libc::rusage = zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    }
}

/// A system call's result, or its errno.
pub(crate) fn check(status: c_int) -> io::Result<c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

fn set_scheduler(policy: c_int, priority: c_int) -> io::Result<()> {
    // SAFETY: `sched_param` holds only integers, and outlives the call.
    let status = unsafe {
        let mut parameters: libc::sched_param = zeroed();
        parameters.sched_priority = priority;
        libc::sched_setscheduler(0, policy, &parameters)
    };
    check(status).map(drop)
}

/// Keeps the calling thread under `SCHED_FIFO`, and gives it its former policy back when dropped.
pub(crate) struct RealTime {
    former_policy: c_int,
    former_priority: c_int,
}

impl RealTime {
    pub(crate) fn enter() -> io::Result<Self> {
        // SAFETY: `sched_param` holds only integers, and the calls write to nothing else.
        let (former_policy, former_priority) = unsafe {
            let mut parameters: libc::sched_param = zeroed();
            check(libc::sched_getparam(0, &mut parameters))?;
            (check(libc::sched_getscheduler(0))?, parameters.sched_priority)
        };
        // Only a privileged thread may clear this flag.
        let policy = libc::SCHED_FIFO | (former_policy & libc::SCHED_RESET_ON_FORK);
        set_scheduler(policy, former_priority.max(FIFO_PRIORITY))?;
        Ok(Self { former_policy, former_priority })
    }
}

impl Drop for RealTime {
    fn drop(&mut self) {
        // A thread may always lower its own priority.
        let _ = set_scheduler(self.former_policy, self.former_priority);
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
    CurrentThread.pin(core).map_err(|error| (error, CANNOT_PIN))?;
    // SAFETY: it changes no memory's contents.
    check(unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) })
        .map_err(|error| (error, "cannot lock memory (raise `ulimit -l`, or grant CAP_IPC_LOCK)"))?;
    if realtime {
        set_scheduler(libc::SCHED_FIFO, FIFO_PRIORITY).map_err(|error| (error, CANNOT_RAISE))?;
    }
    Ok(())
}
