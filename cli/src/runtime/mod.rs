//! The async runtime, and the signals that stop a command.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

pub(crate) use self::os::{raise_priority, stop_signal};

/// How long a flow may take to end cleanly after SIGHUP, which `ssh` sends right after its last bytes.
const HANGUP_GRACE: Duration = Duration::from_secs(3);

/// Runs `connect --stdio`, for which being stopped by a signal is a failure. After SIGHUP it prints no error.
pub(crate) fn run_stdio(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    block_on(async {
        let (stop, hangup, mut work) = (stop_signal()?, os::hangup_signal()?, pin!(work));
        tokio::select! {
            result = &mut work => result,
            () = stop => Ok(ExitCode::FAILURE),
            () = hangup => Ok(timeout(HANGUP_GRACE, work).await.ok().and_then(Result::ok).unwrap_or(ExitCode::FAILURE)),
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

/// One thread is enough: a service only copies bytes, and the shaper has threads of its own.
pub(crate) fn block_on<T>(service: impl Future<Output = Result<T>>) -> Result<T> {
    os::raise_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(service);
    // A name lookup in progress is not worth waiting for.
    runtime.shutdown_background();
    result
}
