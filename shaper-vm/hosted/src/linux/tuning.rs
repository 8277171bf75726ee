//! Asking the scheduler to keep the epoch thread punctual.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroU64;

use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity, set_current_timer_slack};

/// Above every ordinary thread, and below the threaded interrupts (50) that bring the packets.
const PRIORITY: libc::c_int = 10;

/// What the scheduler granted. `None` means that it was not asked.
pub(crate) struct Tuning {
    pub(crate) thread: i32,
    /// With the processor.
    pinned: Option<(usize, io::Result<()>)>,
    realtime: Option<io::Result<()>>,
    slack: io::Result<()>,
}

impl Tuning {
    /// Tunes the calling thread. A refusal costs missed deadlines, and so is no reason to stop.
    pub(crate) fn apply(core: Option<usize>, realtime: bool) -> Self {
        Self {
            thread: gettid().as_raw_pid(),
            // By default the kernel may add 50 µs to any sleep.
            slack: set_current_timer_slack(Some(NonZeroU64::MIN)).map_err(Into::into),
            pinned: core.map(|core| (core, pin(core))),
            realtime: realtime.then(|| set_realtime(true)),
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self.pinned, Some((_, Ok(()))))
    }

    /// The processor that it was to be pinned to, if that was refused.
    pub(crate) fn refused_core(&self) -> Option<usize> {
        self.pinned.as_ref().and_then(|(core, outcome)| outcome.is_err().then_some(*core))
    }

    pub(crate) fn is_realtime(&self) -> bool {
        matches!(self.realtime, Some(Ok(())))
    }

    pub(crate) fn log_refusals(&self) {
        if let Err(error) = &self.slack {
            tracing::warn!(%error, "cannot lower the timer slack: raise `margin` to cover it");
        }
        if let Some((core, Err(error))) = &self.pinned {
            tracing::warn!(%error, core, "cannot pin the shaper: set `core` to a processor that it may use");
        }
        if let Some(Err(error)) = &self.realtime {
            tracing::info!(
                %error,
                "no real-time priority, so a busy machine will miss more deadlines: grant CAP_SYS_NICE for it"
            );
        }
    }
}

/// The processors that this thread may use, in ascending order.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

/// Whether the calling thread may use no processor but these.
pub(crate) fn are_all(cores: &[usize]) -> bool {
    let is_covered =
        |allowed: CpuSet| (0..CpuSet::MAX_CPU).all(|core| !allowed.is_set(core) || cores.contains(&core));
    sched_getaffinity(None).is_ok_and(is_covered)
}

/// Moves the calling thread off some processors, unless it may use no other.
pub(crate) fn avoid(cores: &[usize]) {
    if let Ok(mut allowed) = sched_getaffinity(None) {
        cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| allowed.unset(core));
        // An empty set is refused.
        let _ = sched_setaffinity(None, &allowed);
    }
}

fn pin(core: usize) -> io::Result<()> {
    if core >= CpuSet::MAX_CPU {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}

/// Gives the calling thread real-time priority, or ordinary priority.
pub(crate) fn set_realtime(is_realtime: bool) -> io::Result<()> {
    let (policy, priority) = if is_realtime { (libc::SCHED_FIFO, PRIORITY) } else { (libc::SCHED_OTHER, 0) };
    // SAFETY: `sched_param` holds only integers, so zero is a valid value.
    let mut parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    parameters.sched_priority = priority;
    // SAFETY: the handle is the calling thread's own, and `parameters` outlives the call.
    match unsafe { libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}
