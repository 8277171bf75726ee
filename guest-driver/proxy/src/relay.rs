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
use tokio::io::{AsyncRead, AsyncWrite, ReadHalf};
use tracing::warn;

use crate::connection::Connection;
use crate::copy::{CopyError, Filter, Unchanged, copy, splice_into, splice_out_of};
use crate::tcp::closed_cleanly;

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

/// Copies both ways until both have ended. `flow` must be set to reset when dropped.
pub(crate) async fn relay(tcp: impl Into<Connection>, flow: Stream) -> io::Result<()> {
    let (tcp_in, tcp_out) = tokio::io::split(tcp.into());
    join(&flow, splice_into(tcp_in, &flow), splice_out_of(&flow, tcp_out)).await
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
    join(flow, copy(tcp_in, flow_out, filter), copy(flow_in, tcp_out, Unchanged)).await
}

/// Runs the two directions of a relay, and decides how it ends.
async fn join<R>(
    flow: &Stream,
    to_flow: impl Future<Output = Result<(), CopyError<ReadHalf<Connection>>>>,
    to_tcp: impl Future<Output = Result<(), CopyError<R>>>,
) -> io::Result<()> {
    let (mut to_flow, mut to_tcp) = (pin!(to_flow), pin!(to_tcp));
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
