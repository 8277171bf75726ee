//! TCP sockets that reset when they are closed, unless a relay has seen a clean end of stream.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use pacer_hosted::bind_tcp;
use pacer_user::ATTEMPT_DELAY;
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;

/// Sets `TCP_NODELAY` and a zero `SO_LINGER`. On Linux, connections accepted on a socket inherit both.
fn prepare(socket: TcpSocket) -> io::Result<TcpSocket> {
    socket.set_nodelay(true)?;
    set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket)
}

pub(crate) fn listen(addresses: &[SocketAddr]) -> io::Result<Vec<TcpListener>> {
    let listen = |socket: std::net::TcpStream| {
        socket.set_nonblocking(true)?;
        prepare(TcpSocket::from_std_stream(socket))?.listen(BACKLOG)
    };
    bind_tcp(addresses)?.into_iter().map(listen).collect()
}

/// Gives an accepted connection its listener's options, where the system does not promise that.
pub(crate) fn prepare_accepted(connection: &TcpStream) -> io::Result<()> {
    if !cfg!(target_os = "linux") {
        connection.set_nodelay(true)?;
        set_socket_linger(connection, Some(Duration::ZERO))?;
    }
    Ok(())
}

/// Races the addresses (RFC 8305), and returns the first connection with its address. Each attempt starts when the one
/// before has failed or has had its delay.
pub(crate) async fn connect(addresses: &[SocketAddr]) -> io::Result<(TcpStream, SocketAddr)> {
    if let &[only] = addresses {
        return attempt(only).await;
    }
    let (mut untried, mut attempts, mut first_error) = (addresses.iter().copied(), JoinSet::new(), None);
    loop {
        attempts.extend(untried.next().map(attempt));
        tokio::select! {
            outcome = attempts.join_next() => match outcome.transpose()? {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(error)) => first_error = first_error.or(Some(error)),
                None => break,
            },
            () = sleep(ATTEMPT_DELAY), if untried.len() > 0 => {}
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, "its name has yet to resolve")))
}

async fn attempt(address: SocketAddr) -> io::Result<(TcpStream, SocketAddr)> {
    let socket = prepare(if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?)?;
    Ok((timeout(CONNECT_TIMEOUT, socket.connect(address)).await??, address))
}

/// What to do about a failure to open or accept a connection, if its cause is on this machine.
pub(crate) fn local_fix(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE => {
            Some("raise this process's limit on open files (`ulimit -n`, or LimitNOFILE in its unit)")
        }
        #[cfg(target_os = "linux")]
        Errno::NFILE => Some("raise the machine's fs.file-max"),
        #[cfg(target_os = "linux")]
        Errno::ADDRNOTAVAIL => Some("the machine may be out of ports; widen net.ipv4.ip_local_port_range"),
        errno if errno == Errno::NOBUFS || error.kind() == ErrorKind::OutOfMemory => {
            Some("the machine is out of memory")
        }
        _ => None,
    }
}

/// Whether a failed write or shutdown on TCP means that the peer sent a FIN, so that reads can be trusted.
///
/// Linux reports a reset once. If it follows the peer's FIN, a write gets `EPIPE`. Otherwise the
/// write gets `ECONNRESET`, and the next read returns a clean end that the peer never sent. A
/// failed shutdown (`ENOTCONN`) leaves the report for the read. Other systems use these errors for
/// resets too, so there every failure counts as one.
pub(crate) fn closed_cleanly(error: &io::Error) -> bool {
    cfg!(target_os = "linux") && matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::NotConnected)
}
