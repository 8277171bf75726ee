//! TCP sockets that reset when they are closed, unless a relay has seen a clean end of stream.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;

/// A socket with `TCP_NODELAY` and a zero `SO_LINGER`. Connections accepted on it inherit both.
fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket)
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(address)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Connects to the first address that accepts.
pub(crate) async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut first_error = None;
    for &address in addresses {
        let attempt = async { timeout(CONNECT_TIMEOUT, socket_for(address)?.connect(address)).await? };
        match attempt.await {
            Ok(tcp) => return Ok(tcp),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into()))
}

/// What to do about a failure to open or accept a connection, if its cause is on this machine.
pub(crate) fn local_fix(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE => {
            Some("raise this process's limit on open files (`ulimit -n`, or LimitNOFILE in its unit)")
        }
        Errno::NFILE => Some("raise the machine's fs.file-max"),
        Errno::ADDRNOTAVAIL => Some("the machine may be out of ports; widen net.ipv4.ip_local_port_range"),
        Errno::NOMEM | Errno::NOBUFS => Some("the machine is out of memory"),
        _ => None,
    }
}

/// Whether a failed write or shutdown on TCP means that the peer sent a FIN, so that reads can be trusted.
///
/// Linux reports a reset once. If it follows the peer's FIN, a write gets `EPIPE`. Otherwise the
/// write gets `ECONNRESET`, and the next read returns a clean end that the peer never sent. A
/// failed shutdown (`ENOTCONN`) leaves the report for the read.
pub(crate) fn closed_cleanly(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::NotConnected)
}
