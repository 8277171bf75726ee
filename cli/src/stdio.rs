//! `pacer connect --stdio`: one flow, between standard input and standard output.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use pacer_user::Stream;
use rustix::net::Shutdown;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::relay::{Stop, Unchanged, copy};

/// How long a flow may take to end cleanly after SIGHUP, which `ssh` sends just behind its last bytes.
const GRACE: Duration = Duration::from_secs(3);
const GLANCE: Duration = Duration::from_millis(10);

/// Runs `work` until a signal cuts it short, which is a failure. Whoever hangs up hears no more of it.
pub(crate) async fn until_signalled(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let (stop, mut hangup) = (crate::told_to_stop()?, signal(SignalKind::hangup())?);
    let mut work = pin!(work);
    tokio::select! {
        result = &mut work => result,
        () = stop => Ok(ExitCode::FAILURE),
        _ = hangup.recv() => Ok(timeout(GRACE, work).await.ok().and_then(Result::ok).unwrap_or(ExitCode::FAILURE)),
    }
}

/// Succeeds once both directions have ended cleanly, and the server has all the input.
pub(crate) async fn relay(flow: Stream) -> Result<ExitCode> {
    let mut input = pin!(async {
        match copy(tokio::io::stdin(), &flow, Unchanged).await {
            Ok(()) => Ok(()),
            Err(Stop::Source(error)) => Err(anyhow!(error).context("cannot read standard input")),
            // The flow may still hold output. The failure is reported after that.
            Err(Stop::Sink(..)) => std::future::pending().await,
        }
    });
    let mut output = pin!(copy(&flow, tokio::io::stdout(), Unchanged));

    let (output, input_ended) = tokio::select! {
        output = &mut output => (output, false),
        input = &mut input => {
            input?;
            (output.await, true)
        }
    };
    match output {
        Ok(()) => end_output().context("cannot close standard output")?,
        Err(Stop::Source(error)) => return Err(failure(error)),
        // A reader that has left knows it.
        Err(Stop::Sink(error, _)) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::FAILURE),
        Err(Stop::Sink(error, _)) => return Err(error).context("cannot write standard output"),
    }
    if !input_ended {
        tokio::select! {
            biased;
            input = input => input?,
            error = flow.failed() => return Err(failure(error)),
        }
    }
    // The tunnel ends with this process, so the close must have crossed it too.
    while flow.tunnel().is_some() {
        sleep(GLANCE).await;
    }
    flow.delivered().await.map_err(failure)?;
    Ok(ExitCode::SUCCESS)
}

fn failure(error: io::Error) -> anyhow::Error {
    if crate::connect::is_abort(&error) {
        anyhow!("{error}; the log of `pacer serve` may say why")
    } else {
        error.into()
    }
}

/// Shows the reader of standard output its end, while input goes on.
fn end_output() -> io::Result<()> {
    // A socket may be standard input too, and then outlives this descriptor. On anything else this fails.
    let _ = rustix::net::shutdown(io::stdout(), Shutdown::Write);
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
