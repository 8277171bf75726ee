//! Joins a TCP connection to a flow, so that each end sees what a direct connection would show.
//!
//! A clean end of stream is passed on only when one was read. Every other ending is a reset, and
//! that is the default: both sides are set to reset when they are dropped, which also covers a
//! cancelled task and a killed process.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;

use pacer_core::{Error, Reason};
use pacer_user::{Client, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tracing::warn;

use crate::connection::Connection;
use crate::tcp::closed_cleanly;

/// A buffer starts small, and grows while reads keep filling it. It stays small enough for thousands of connections.
const INITIAL_BUFFER: usize = 4 << 10;
const MAX_BUFFER: usize = 64 << 10;

/// Opens a flow for the connection from `from`. It resets when dropped.
pub(crate) fn open_flow(client: &Client, from: SocketAddr) -> io::Result<Stream> {
    let flow = client.connect().inspect_err(|error| warn!("reset a connection from {from}: {error}"))?;
    flow.set_abort_on_drop(true);
    Ok(flow)
}

/// Whether `error` is that of a flow which was reset for `reason`.
pub(crate) fn is_reset(error: &io::Error, reason: Reason) -> bool {
    error.get_ref().and_then(|error| error.downcast_ref()) == Some(&Error::Reset(reason))
}

/// Edits the bytes of one direction. An error resets both sides.
pub(crate) trait Filter {
    /// Returns the bytes to forward in place of `bytes`.
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]>;
    /// Called at a clean end of stream, before that is passed on.
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Unchanged;

impl Filter for Unchanged {
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        Ok(bytes)
    }
}

/// Copies both ways until both have ended. `flow` must be set to reset when dropped.
pub(crate) async fn relay(tcp: impl Into<Connection>, flow: Stream) -> io::Result<()> {
    relay_through(tcp, &flow, &flow, &flow, Unchanged).await
}

/// Like [`relay`], with `flow` read and written through a layer such as TLS, and a filter on what `tcp` sends.
pub(crate) async fn relay_through(
    tcp: impl Into<Connection>,
    flow: &Stream,
    flow_in: impl AsyncRead + Unpin,
    flow_out: impl AsyncWrite + Unpin,
    filter: impl Filter,
) -> io::Result<()> {
    let (tcp_in, tcp_out) = tokio::io::split(tcp.into());
    let mut to_flow = pin!(copy(tcp_in, flow_out, filter));
    let mut to_tcp = pin!(copy(flow_in, tcp_out, Unchanged));

    tokio::select! {
        result = &mut to_flow => match result {
            Ok(()) => match to_tcp.await {
                Err(CopyError::Sink(error, _)) if closed_cleanly(&error) => {
                    while_discarding(flow, flow.delivered()).await?;
                    Err(error)
                }
                other => Ok(other?),
            },
            Err(CopyError::Source(error)) => Err(error),
            // The flow may still hold a whole response. If not, reading it fails too.
            Err(CopyError::Sink(error, tcp_in)) => {
                while_discarding(tcp_in, to_tcp).await?;
                Err(error)
            }
        },
        result = &mut to_tcp => match result {
            Ok(()) => tokio::select! {
                result = to_flow => Ok(result?),
                error = flow.failed() => Err(error),
            },
            // Deliver what the TCP peer sent before it closed, and only then reset the flow.
            Err(CopyError::Sink(error, _)) if closed_cleanly(&error) => {
                while_discarding(flow, async {
                    to_flow.await?;
                    flow.delivered().await
                })
                .await?;
                Err(error)
            }
            Err(error) => Err(error.into()),
        },
    }?;
    flow.set_abort_on_drop(false);
    Ok(())
}

/// Which side of a [`copy`] failed.
pub(crate) enum CopyError<R> {
    Source(io::Error),
    /// The source is still good, and is handed back.
    Sink(io::Error, R),
}

impl<R> From<CopyError<R>> for io::Error {
    fn from(failure: CopyError<R>) -> Self {
        let (CopyError::Source(error) | CopyError::Sink(error, _)) = failure;
        error
    }
}

/// Copies one direction, then passes on its end.
pub(crate) async fn copy<R: AsyncRead + Unpin>(
    mut source: R,
    mut sink: impl AsyncWrite + Unpin,
    mut filter: impl Filter,
) -> Result<(), CopyError<R>> {
    let mut buffer = vec![0; INITIAL_BUFFER];
    loop {
        let len = source.read(&mut buffer).await.map_err(CopyError::Source)?;
        if len == 0 {
            filter.end().map_err(CopyError::Source)?;
            return sink.shutdown().await.map_err(|error| CopyError::Sink(error, source));
        }
        let bytes = filter.apply(&buffer[..len]).map_err(CopyError::Source)?;
        let send = async {
            sink.write_all(bytes).await?;
            sink.flush().await
        };
        if let Err(error) = send.await {
            return Err(CopyError::Sink(error, source));
        }
        if len == MAX_BUFFER {
            // Otherwise one fast connection would copy megabytes while other responses became late.
            tokio::task::yield_now().await;
        } else if len == buffer.len() {
            buffer = vec![0; 4 * len];
        }
    }
}

/// Runs `work` while discarding the input of `source`, whose peer may not read until its own writes complete.
pub(crate) async fn while_discarding<T>(
    mut source: impl AsyncRead + Unpin,
    work: impl Future<Output = T>,
) -> T {
    let discard = async {
        // The relay will end in a reset anyway, so an error here changes nothing.
        let _ = tokio::io::copy(&mut source, &mut tokio::io::sink()).await;
        pending().await
    };
    tokio::select! {
        output = work => output,
        never = discard => never,
    }
}
