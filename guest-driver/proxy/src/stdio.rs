//! Relays one flow between standard input and standard output.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use pacer_core::Reason;
use pacer_user::Stream;
use tokio::time::sleep;

use crate::copy::{CopyError, Unchanged, copy};
use crate::relay::is_reset;
use crate::stdout;

const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Relays `flow` between standard input and standard output, which it closes at the flow's end.
///
/// It succeeds once both directions have ended cleanly and the server has all the input. If the reader of standard
/// output exits early, it returns [`ExitCode::FAILURE`] and no error.
pub async fn relay_stdio(flow: Stream) -> Result<ExitCode> {
    flow.set_abort_on_drop(true);
    let mut input = pin!(async {
        match copy(tokio::io::stdin(), &flow, Unchanged).await {
            Ok(()) => Ok(()),
            Err(CopyError::Source(error)) => Err(anyhow!(error).context("cannot read standard input")),
            // The flow may still hold output. The failure is reported after that.
            Err(CopyError::Sink(..)) => std::future::pending().await,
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
        Ok(()) => stdout::close().context("cannot close standard output")?,
        Err(CopyError::Source(error)) => return Err(explain(error)),
        Err(CopyError::Sink(error, _)) if error.kind() == ErrorKind::BrokenPipe => {
            return Ok(ExitCode::FAILURE);
        }
        Err(CopyError::Sink(error, _)) => return Err(error).context("cannot write standard output"),
    }
    if !input_ended {
        tokio::select! {
            biased;
            input = input => input?,
            error = flow.failed() => return Err(explain(error)),
        }
    }
    // The tunnel ends with this process, so the close must have crossed it too.
    while flow.tunnel().is_some() {
        sleep(CLOSE_POLL_INTERVAL).await;
    }
    flow.delivered().await.map_err(explain)?;
    Ok(ExitCode::SUCCESS)
}

fn explain(error: io::Error) -> anyhow::Error {
    if is_reset(&error, Reason::Aborted) {
        anyhow!("{error}; the log of `pacer serve` may say why")
    } else {
        error.into()
    }
}
