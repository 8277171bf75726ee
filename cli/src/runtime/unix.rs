//! Signals, priority and limits on Linux and macOS.

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// The nice value of a thread that has deadlines. It gets nine times the share of an ordinary one.
const GUEST_NICE: i32 = -10;

/// Lets this thread run before ordinary ones, where that is permitted and the user has chosen no nice value. A guest that
/// waits for a processor makes responses late.
pub(crate) fn raise_priority() {
    if getpriority_process(None) == Ok(0)
        && let Err(error) = setpriority_process(None, GUEST_NICE)
    {
        tracing::debug!(
            "no higher priority ({error}), so a busy machine makes more responses late: grant CAP_SYS_NICE"
        );
    }
}

/// Each flow takes a descriptor. If the limit cannot be raised, the lower one stays.
pub(super) fn raise_file_limit() {
    /// What macOS allows, although it calls its hard limit infinite.
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let most = maximum.or(current.map(|current| current.max(OPEN_MAX)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum });
}

/// Completes at the first SIGINT or SIGTERM after this call.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Completes at the first SIGHUP after this call.
pub(super) fn hangup_signal() -> Result<impl Future<Output = ()>> {
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move { _ = hangup.recv().await })
}
