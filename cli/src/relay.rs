//! Joins a TCP connection to a flow, so that each end sees what a direct connection would show.
//!
//! A clean end of stream is passed on only when one was read. Every other ending is a reset, and
//! that is the default: both sides are set to reset when they are dropped, which also covers a
//! cancelled task and a killed process.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use pacer_user::Stream;
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A buffer starts small, and grows while reads keep filling it.
const FIRST_BUFFER: usize = 8 << 10;
const LARGEST_BUFFER: usize = 256 << 10;

/// A socket that sends at once and resets when closed. Connections accepted on it inherit both.
pub(crate) fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket)
}

/// Connects to the first address that accepts, with a socket from [`socket_for`].
pub(crate) async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut first_error = None;
    for &address in addresses {
        let attempt = async { timeout(CONNECT_TIMEOUT, socket_for(address)?.connect(address)).await? };
        match attempt.await {
            Ok(tcp) => return Ok(tcp),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}

/// Edits the bytes of one direction. An error resets both sides.
pub(crate) trait Filter {
    /// What to send on, now that `bytes` have been read.
    fn pass<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]>;
    /// Called at a clean end of stream, before that is passed on.
    fn end(&mut self) -> io::Result<()>;
}

pub(crate) struct Unchanged;

impl Filter for Unchanged {
    fn pass<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        Ok(bytes)
    }

    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Copies both ways until both have ended. `tcp` must come from [`socket_for`].
pub(crate) async fn relay(tcp: TcpStream, flow: Stream) -> io::Result<()> {
    relay_through(tcp, &flow, &flow, &flow, Unchanged).await
}

/// Like [`relay`], with `flow` read and written through a layer such as TLS, and a filter on what `tcp` sends.
pub(crate) async fn relay_through(
    mut tcp: TcpStream,
    flow: &Stream,
    flow_in: impl AsyncRead + Unpin,
    flow_out: impl AsyncWrite + Unpin,
    filter: impl Filter,
) -> io::Result<()> {
    flow.set_abort_on_drop(true);
    both_ways(&mut tcp, flow, flow_in, flow_out, filter).await?;
    flow.set_abort_on_drop(false);
    Ok(())
}

async fn both_ways(
    tcp: &mut TcpStream,
    flow: &Stream,
    flow_in: impl AsyncRead + Unpin,
    flow_out: impl AsyncWrite + Unpin,
    filter: impl Filter,
) -> io::Result<()> {
    let (tcp_in, mut tcp_out) = tcp.split();
    let mut to_flow = pin!(copy(tcp_in, flow_out, filter));
    let mut to_tcp = pin!(async {
        copy(flow_in, &mut tcp_out, Unchanged).await?;
        // The stream is whole, so from here on a close must let the kernel finish sending it.
        set_socket_linger(tcp_out.as_ref(), None).map_err(|error| Stop::Source(error.into()))
    });

    tokio::select! {
        stop = &mut to_flow => match stop {
            Ok(()) => match to_tcp.await {
                Err(Stop::Sink(error, _)) if closed_cleanly(&error) => {
                    while_discarding(flow, flow.delivered()).await?;
                    Err(error)
                }
                other => Ok(other?),
            },
            Err(Stop::Source(error)) => Err(error),
            // The flow may still hold a whole response. If not, reading it fails too.
            Err(Stop::Sink(error, tcp_in)) => {
                while_discarding(tcp_in, to_tcp).await?;
                Err(error)
            }
        },
        stop = &mut to_tcp => match stop {
            Ok(()) => tokio::select! {
                stop = to_flow => Ok(stop?),
                error = flow.failed() => Err(error),
            },
            // What the TCP peer sent before it closed is owed to the other end, ahead of the reset.
            Err(Stop::Sink(error, _)) if closed_cleanly(&error) => {
                while_discarding(flow, async {
                    to_flow.await?;
                    flow.delivered().await
                })
                .await?;
                Err(error)
            }
            Err(stop) => Err(stop.into()),
        },
    }
}

/// Whether a failed write or shutdown on TCP leaves the reading side fit to trust.
///
/// Linux reports a reset once. If it follows the peer's FIN, a write gets `EPIPE`. Otherwise the
/// write gets `ECONNRESET`, and the next read returns a clean end that the peer never sent. A
/// failed shutdown (`ENOTCONN`) leaves the report for the read.
pub(crate) fn closed_cleanly(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::NotConnected)
}

/// Why one direction stopped short.
pub(crate) enum Stop<R> {
    Source(io::Error),
    /// The source is still good, and is handed back.
    Sink(io::Error, R),
}

impl<R> From<Stop<R>> for io::Error {
    fn from(stop: Stop<R>) -> Self {
        let (Stop::Source(error) | Stop::Sink(error, _)) = stop;
        error
    }
}

/// Copies one direction, then passes on its end.
pub(crate) async fn copy<R: AsyncRead + Unpin>(
    mut source: R,
    mut sink: impl AsyncWrite + Unpin,
    mut filter: impl Filter,
) -> Result<(), Stop<R>> {
    let mut buffer = Vec::with_capacity(FIRST_BUFFER);
    loop {
        if source.read_buf(&mut buffer).await.map_err(Stop::Source)? == 0 {
            filter.end().map_err(Stop::Source)?;
            return sink.shutdown().await.map_err(|error| Stop::Sink(error, source));
        }
        let bytes = filter.pass(&buffer).map_err(Stop::Source)?;
        let send = async {
            sink.write_all(bytes).await?;
            sink.flush().await
        };
        if let Err(error) = send.await {
            return Err(Stop::Sink(error, source));
        }
        if buffer.len() == buffer.capacity() && buffer.len() < LARGEST_BUFFER {
            buffer = Vec::with_capacity(2 * buffer.len());
        }
        buffer.clear();
    }
}

/// Runs `work` while emptying `source`, whose writer may not read until its writes go through.
pub(crate) async fn while_discarding<T>(
    mut source: impl AsyncRead + Unpin,
    work: impl Future<Output = T>,
) -> T {
    let discard = async {
        // The relay is already bound to end in a reset.
        let _ = tokio::io::copy(&mut source, &mut tokio::io::sink()).await;
        pending().await
    };
    tokio::select! {
        output = work => output,
        never = discard => never,
    }
}
