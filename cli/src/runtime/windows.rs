//! Console events and priority on Windows.

use std::io;

use anyhow::Result;
use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadPriority, THREAD_PRIORITY_ABOVE_NORMAL,
};

/// Lets this thread run before ordinary ones. A guest that waits for a processor makes requests late.
#[allow(unsafe_code)]
pub(crate) fn raise_priority() {
    // SAFETY: the handle stands for the calling thread, and needs no closing.
    if unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_ABOVE_NORMAL) } == 0 {
        tracing::debug!("no higher priority: {}", io::Error::last_os_error());
    }
}

/// Windows has no such limit on sockets.
pub(super) fn raise_file_limit() {}

/// Completes at the first Ctrl+C or Ctrl+Break after this call.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (ctrl_c()?, ctrl_break()?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Completes when the console is closed. Windows ends the process five seconds later.
pub(super) fn hangup_signal() -> Result<impl Future<Output = ()>> {
    let mut close = ctrl_close()?;
    Ok(async move { _ = close.recv().await })
}
