//! A server's end: it accepts connections, and answers each peer on the carrier that the peer used.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use pacer_abi::Nanos;
use socket2::SockRef;

use crate::admission::Admission;
use crate::carrier::canonical;
use crate::connection::Connection;
use crate::connections::Connections;

/// The token of every listener. No connection has it.
pub(crate) const LISTENERS: Token = Token(usize::MAX - 1);

/// Connections that the kernel may hold until they are accepted.
const BACKLOG: i32 = 1024;
/// The most that one listener accepts at one boundary.
const ACCEPTS: usize = 4;

pub(crate) struct Server {
    listeners: Vec<TcpListener>,
    /// Whether any of them may have a connection waiting.
    pub(crate) is_ready: bool,
    pub(crate) admission: Admission,
}

impl Server {
    pub(crate) fn new(
        bound: Vec<std::net::TcpListener>,
        tunnels: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        let listen = |socket: std::net::TcpListener| {
            #[cfg(target_os = "linux")]
            crate::socket::ask_for_bbr(&socket);
            SockRef::from(&socket).listen(BACKLOG)?;
            socket.set_nonblocking(true)?;
            let mut listener = TcpListener::from_std(socket);
            registry.register(&mut listener, LISTENERS, Interest::READABLE).and(Ok(listener))
        };
        let listeners = bound.into_iter().map(listen).collect::<io::Result<_>>()?;
        Ok(Self { listeners, is_ready: false, admission: Admission::new(tunnels) })
    }

    /// Returns whether the datagram goes by UDP. It goes both ways while a connection's address may be that of a UDP peer
    /// too, so that nobody behind the same NAT can take that peer's datagrams away.
    pub(crate) fn stage(connections: &mut Connections, to: SocketAddr, datagram: &[u8]) -> bool {
        connections
            .push(to, datagram)
            .is_none_or(|connection| !connection.is_proven || connection.shares_address)
    }

    pub(crate) fn accept(&mut self, connections: &mut Connections, registry: &Registry, now: Nanos) {
        if !std::mem::take(&mut self.is_ready) {
            return;
        }
        for listener in &self.listeners {
            let has_more = (0..ACCEPTS).all(|_| match listener.accept() {
                Ok((stream, peer)) => {
                    let connection = Connection::new(stream, canonical(peer), Vec::new(), now);
                    admit(&mut self.admission, connections, connection, registry);
                    true
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => false,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => true,
                // Descriptors have run out. If no stranger has one to give, the next connection prompts another try.
                Err(_) => self.admission.evict().map(|stranger| connections.turn_away(stranger)).is_some(),
            });
            self.is_ready |= has_more;
        }
    }
}

fn admit(
    admission: &mut Admission,
    connections: &mut Connections,
    connection: Connection,
    registry: &Registry,
) {
    let peer = connection.peer;
    // One address can reach two listeners, but the engine could not tell those connections apart.
    if connections.get(peer).is_some() || connections.insert(connection, registry).is_err() {
        connections.monitor.count_refused();
    } else if let Some(displaced) = admission.admit(peer) {
        connections.turn_away(displaced);
    }
}
