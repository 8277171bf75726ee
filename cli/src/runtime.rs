//! The async runtime, and the signals that stop a command.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

/// How long a flow may take to end cleanly after SIGHUP, which `ssh` sends right after its last bytes.
const HANGUP_GRACE: Duration = Duration::from_secs(3);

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

/// Runs `connect --stdio`, for which being stopped by a signal is a failure. After SIGHUP it prints no error.
pub(crate) fn run_stdio(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    block_on(async {
        let (stop, mut hangup, mut work) = (stop_signal()?, signal(SignalKind::hangup())?, pin!(work));
        tokio::select! {
            result = &mut work => result,
            () = stop => Ok(ExitCode::FAILURE),
            _ = hangup.recv() => Ok(timeout(HANGUP_GRACE, work).await.ok().and_then(Result::ok).unwrap_or(ExitCode::FAILURE)),
        }
    })
}

/// Runs a service until it fails or is told to stop. Dropping its tasks resets their connections.
pub(crate) fn run_service(service: impl Future<Output = Result<()>>) -> Result<()> {
    block_on(async {
        let stop = stop_signal()?;
        tokio::select! {
            result = service => result,
            () = stop => Ok(()),
        }
    })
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

/// One thread is enough: a service only copies bytes, and the shaper has threads of its own.
pub(crate) fn block_on<T>(service: impl Future<Output = Result<T>>) -> Result<T> {
    // Each flow takes a descriptor. If the limit cannot be raised, carry on with the lower one.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(service);
    // A name lookup in progress is not worth waiting for.
    runtime.shutdown_background();
    result
}
