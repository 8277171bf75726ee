//! The client's end: SOCKS5's CONNECT, without authentication (RFC 1928), and HTTP's on the same port.
//!
//! Every request is granted at once, so that the application's first bytes leave with their destination. A
//! refusal by the server comes later, as a reset and a line in the log.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pacer_user::{Client, Schedule, Stream, TunnelState};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tracing::warn;

use super::destination::{Destination, Host, read_length_prefixed};
use super::http_connect::{self, Rejection};
use super::status::{ACCEPTED, Refusal};
use crate::copy::Unchanged;
use crate::relay::{open_flow, relay_through};

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const DOMAIN_NAME: u8 = 3;
const IPV6: u8 = 4;

const SUCCEEDED: u8 = 0;
const HOST_UNREACHABLE: u8 = 4;
const UNKNOWN_COMMAND: u8 = 7;
const UNKNOWN_ADDRESS_TYPE: u8 = 8;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a refused HTTP client may go on sending.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Used in place of the class's `greeting_delay` while no tunnel is up.
const GREETING_DELAY: Duration = Duration::from_millis(100);
/// The most application bytes sent with the preamble. Any flow accepts more than this in one write.
const FIRST_WRITE: usize = 16 << 10;

/// Answers the request that a connection starts with. Returns its destination, and any bytes that were read past it.
pub(crate) async fn accept(tcp: &mut TcpStream, from: SocketAddr) -> io::Result<(Destination, Vec<u8>)> {
    let timed_out = || io::Error::new(ErrorKind::TimedOut, "it sent no SOCKS or CONNECT request");
    timeout(HANDSHAKE_TIMEOUT, handshake(tcp)).await.unwrap_or_else(|_| Err(timed_out())).inspect_err(
        |error| {
            if error.kind() == ErrorKind::InvalidData {
                warn!("refused a connection from {from}: {error}");
            }
        },
    )
}

/// Relays one connection to `destination` through `client`, which must have dialled with [`super::socks_key`].
/// `early_data` has already been read from it.
pub(crate) async fn relay(
    mut tcp: TcpStream,
    from: SocketAddr,
    destination: &Destination,
    early_data: &[u8],
    client: &Client,
) -> io::Result<()> {
    let mut first = destination.preamble();
    first.reserve(FIRST_WRITE);
    // As on a plain flow, an early close does not start the exchange any sooner.
    let first_bytes =
        async { if tcp.read_buf(&mut first).await? == 0 { pending().await } else { io::Result::Ok(()) } };
    if early_data.is_empty() {
        timeout(greeting_delay(client), first_bytes).await.unwrap_or(Ok(()))?;
    }
    first.extend(early_data);
    let flow = open_flow(client, from)?;
    (&flow).write_all(&first).await?;
    drop(first);
    relay_through(
        tcp,
        &flow,
        StatusReader { flow: &flow, pending_status: Some(destination) },
        &flow,
        Unchanged,
    )
    .await
}

/// How long a destination waits for the application's first bytes, in case its server speaks first.
fn greeting_delay(client: &Client) -> Duration {
    match client.tunnel() {
        TunnelState::Up(tunnel) => match tunnel.class.schedule {
            Schedule::Exchange(exchange) => Duration::from_nanos(exchange.greeting_delay),
            Schedule::Steady(_) => Duration::ZERO,
        },
        TunnelState::Dialing | TunnelState::Failed(_) => GREETING_DELAY,
    }
}

async fn handshake(tcp: &mut TcpStream) -> io::Result<(Destination, Vec<u8>)> {
    match tcp.read_u8().await? {
        VERSION => Ok((socks_handshake(tcp).await?, Vec::new())),
        first @ b'A'..=b'Z' => http_handshake(tcp, first).await,
        _ => Err(io::Error::new(ErrorKind::InvalidData, Rejection::Malformed.reason())),
    }
}

async fn http_handshake(tcp: &mut TcpStream, first: u8) -> io::Result<(Destination, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(http_connect::MAX_HEAD);
    bytes.push(first);
    let rejection = loop {
        if tcp.read_buf(&mut bytes).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        match http_connect::parse(&bytes) {
            Ok(None) => {}
            Ok(Some(request)) => {
                let Some(destination) = Destination::parse(request.target) else { break Rejection::Target };
                tcp.write_all(http_connect::GRANTED).await?;
                return Ok((destination, request.early_data.into()));
            }
            Err(rejection) => break rejection,
        }
    };
    let refusal = refuse(tcp, rejection.response().as_bytes(), rejection.reason()).await;
    // A close with the request's body unread would be a reset, which could overtake the response.
    let drain = async {
        tcp.shutdown().await?;
        tokio::io::copy(tcp, &mut tokio::io::sink()).await
    };
    let _ = timeout(DRAIN_TIMEOUT, drain).await;
    refusal
}

/// Goes on after the version.
async fn socks_handshake(tcp: &mut TcpStream) -> io::Result<Destination> {
    if !read_length_prefixed(&mut *tcp).await?.contains(&NO_AUTHENTICATION) {
        return refuse(
            tcp,
            &[VERSION, NO_ACCEPTABLE_METHOD],
            "it insists on authenticating; give it no user name",
        )
        .await;
    }
    tcp.write_all(&[VERSION, NO_AUTHENTICATION]).await?;

    let [VERSION, command, _, kind] = read_array(tcp).await? else {
        return Err(io::Error::new(ErrorKind::InvalidData, Rejection::Malformed.reason()));
    };
    let host = match kind {
        IPV4 => Some(IpAddr::from(read_array::<4>(tcp).await?).into()),
        IPV6 => Some(IpAddr::from(read_array::<16>(tcp).await?).into()),
        DOMAIN_NAME => Host::parse(&read_length_prefixed(&mut *tcp).await?),
        _ => return refuse(tcp, &reply(UNKNOWN_ADDRESS_TYPE), "its address is of no known type").await,
    };
    let port = tcp.read_u16().await?;
    match (command, host) {
        (CONNECT, Some(host)) => tcp.write_all(&reply(SUCCEEDED)).await.map(|()| Destination { host, port }),
        (CONNECT, None) => {
            refuse(tcp, &reply(HOST_UNREACHABLE), "it asks for something that is no host name").await
        }
        _ => refuse(tcp, &reply(UNKNOWN_COMMAND), "only CONNECT is offered, not BIND or UDP").await,
    }
}

async fn read_array<const N: usize>(tcp: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    tcp.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// The address that the server will connect from is not known here, and is given as `0.0.0.0:0`.
fn reply(code: u8) -> [u8; 10] {
    [VERSION, code, 0, IPV4, 0, 0, 0, 0, 0, 0]
}

async fn refuse<T>(tcp: &mut TcpStream, reply: &[u8], why: &'static str) -> io::Result<T> {
    set_socket_linger(&*tcp, None)?;
    tcp.write_all(reply).await?;
    Err(io::Error::new(ErrorKind::InvalidData, why))
}

/// Reads the server's stream, and removes its status byte. There is none if the destination closed without sending.
struct StatusReader<'a> {
    flow: &'a Stream,
    /// The destination that was asked for, until its status has been read.
    pending_status: Option<&'a Destination>,
}

impl AsyncRead for StatusReader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(destination) = self.pending_status {
            let mut byte = [0];
            let mut status = ReadBuf::new(&mut byte);
            ready!(Pin::new(&mut self.flow).poll_read(cx, &mut status))?;
            if let &[code] = status.filled()
                && code != ACCEPTED
            {
                warn!("the server refused {destination}: {}", Refusal(code));
                return Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionRefused, Refusal(code))));
            }
            self.pending_status = None;
        }
        Pin::new(&mut self.flow).poll_read(cx, buffer)
    }
}
