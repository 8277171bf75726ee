//! The steps of a carrier, in the order of an epoch.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use mio::{Events, Poll};
use pacer_abi::{MICROS, Nanos};

use crate::client::{Client, Fallback, MAX_SERVERS};
use crate::connections::Connections;
use crate::inbox::Inbox;
use crate::report::{Event, Monitor};
use crate::server::{LISTENERS, Server};

/// The most sockets whose readiness is taken at once.
const EVENTS: usize = 256;

/// What the kernel may take over a write to one connection, from cold caches, and how much more for each datagram.
const WRITE_TIME: Nanos = 50 * MICROS;
const DATAGRAM_TIME: Nanos = 2 * MICROS;

/// One tenant's TCP connections. No method blocks.
pub struct Carrier {
    poll: Poll,
    events: Events,
    role: Role,
    connections: Connections,
    inbox: Inbox,
    /// The datagrams of the batch that is being staged.
    staged: u64,
    /// Whether a boundary has passed since the last [`read`](Self::read).
    may_read: bool,
}

enum Role {
    Server(Server),
    Client(Client),
}

impl Carrier {
    /// A server's, which listens on these bound sockets, for a tenant that may have so many tunnels.
    pub fn listen(sockets: Vec<TcpListener>, tunnels: usize) -> io::Result<Self> {
        let poll = Poll::new()?;
        let server = Server::new(sockets, tunnels, poll.registry())?;
        let connections = Connections::new(server.admission.capacity(), Monitor::default());
        Ok(Self::new(poll, Role::Server(server), connections))
    }

    /// A client's, which makes no connection for as long as UDP works.
    pub fn fall_back(fallback: Fallback) -> io::Result<Self> {
        let connections = Connections::new(MAX_SERVERS, fallback.monitor.clone());
        Ok(Self::new(Poll::new()?, Role::Client(Client::new(fallback)), connections))
    }

    fn new(poll: Poll, role: Role, connections: Connections) -> Self {
        let (events, inbox) = (Events::with_capacity(EVENTS), Inbox::new());
        Self { poll, events, role, connections, inbox, staged: 0, may_read: false }
    }

    /// Where it reports.
    pub fn monitor(&self) -> Monitor {
        self.connections.monitor.clone()
    }

    /// Takes a datagram of the batch that leaves at `boundary`, and returns whether the caller is to send it by UDP.
    pub fn stage(&mut self, to: SocketAddr, datagram: &[u8], boundary: Nanos) -> bool {
        self.staged += 1;
        match &mut self.role {
            Role::Server(_) => Server::stage(&mut self.connections, canonical(to), datagram),
            Role::Client(client) => client.stage(&mut self.connections, canonical(to), datagram, boundary),
        }
    }

    /// Whether the caller must wait for `boundary` and [`send`](Self::send), even if its batch is empty.
    pub fn needs_boundary(&self, boundary: Nanos) -> bool {
        self.has_work() || self.connections.needs_sweep(boundary)
    }

    fn has_work(&self) -> bool {
        self.connections.has_work() || matches!(&self.role, Role::Server(server) if server.is_ready)
    }

    /// Whether it has any connection.
    pub fn is_connected(&self) -> bool {
        self.connections.monitor.status().connections > 0
    }

    /// Whether [`send`](Self::send) has anything to write.
    pub fn has_output(&self) -> bool {
        self.connections.unflushed() > 0
    }

    /// What [`send`](Self::send) may take.
    pub fn send_time(&self) -> Nanos {
        match self.connections.unflushed() as Nanos {
            0 => 0,
            writes => writes * WRITE_TIME + self.staged * DATAGRAM_TIME,
        }
    }

    /// At a boundary: gives each connection its part of the batch, in one write.
    pub fn send(&mut self) {
        self.connections.flush();
        (self.staged, self.may_read) = (0, true);
    }

    /// Does a bounded amount of reading, accepting, connecting and closing, once for each [`send`](Self::send). It must follow
    /// that before any work on secrets does, and before any guest is woken. `now` reads the shaper's clock.
    pub fn read(&mut self, now: impl Fn() -> Nanos) {
        if !std::mem::take(&mut self.may_read) {
            return;
        }
        self.wait(Duration::ZERO);
        if self.inbox.is_empty() {
            self.connections.read(&mut self.inbox, &now);
        }
        self.connections.sweep(now());
        let (connections, registry) = (&mut self.connections, self.poll.registry());
        match &mut self.role {
            Role::Server(server) => {
                // New connections wait for those that are closing, so that together they keep to the limits.
                if connections.reap(|closed, _| server.admission.release(closed.peer, closed.is_proven)) {
                    server.accept(connections, registry, now());
                }
            }
            Role::Client(client) => {
                connections.reap(|closed, reason| client.on_closed(closed.peer, reason));
                client.connect(connections, registry, now());
            }
        }
    }

    /// Waits for up to `timeout` until a socket is ready. This sends nothing.
    pub fn wait(&mut self, timeout: Duration) {
        // Only a signal makes it fail, and then there are no events.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        for event in &self.events {
            match &mut self.role {
                Role::Server(server) if event.token() == LISTENERS => server.is_ready = true,
                _ => self.connections.on_event(event),
            }
        }
    }

    /// Passes up to `limit` datagrams to `deliver`, with their senders and times of arrival. It says whether each was authentic.
    /// Returns whether there was any input, read or not, which calls for a batch.
    pub fn receive(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> bool {
        self.wait(Duration::ZERO);
        let had_datagrams = !self.inbox.is_empty();
        for _ in 0..limit {
            let Some((from, datagram, stamp)) = self.inbox.pop() else { break };
            let is_authentic = deliver(from, datagram, stamp);
            self.on_tcp(from, is_authentic, stamp);
        }
        had_datagrams || self.has_work()
    }

    fn on_tcp(&mut self, from: SocketAddr, is_authentic: bool, stamp: Nanos) {
        let Some(connection) = self.connections.get(from) else { return };
        let is_first_proof = is_authentic && !connection.is_proven;
        if !connection.on_verdict(is_authentic, stamp) {
            let error = io::Error::from(io::ErrorKind::InvalidData);
            return self.connections.fail(from, error);
        }
        match &mut self.role {
            Role::Server(server) => {
                if is_first_proof && !server.admission.promote(from) {
                    return self.connections.turn_away(from);
                }
            }
            Role::Client(client) => client.on_tcp(from, stamp),
        }
        connection.is_proven |= is_authentic;
    }

    /// Tells it of a datagram that came by UDP.
    pub fn on_udp(&mut self, from: SocketAddr, is_authentic: bool, stamp: Nanos) {
        match &mut self.role {
            Role::Server(_) => {
                if is_authentic && let Some(connection) = self.connections.get(canonical(from)) {
                    connection.shares_address = true;
                }
            }
            Role::Client(client) => client.on_udp(canonical(from), stamp),
        }
    }

    /// The next thing for the log.
    pub fn poll_event(&mut self) -> Option<Event> {
        match &mut self.role {
            Role::Server(_) => None,
            Role::Client(client) => client.events.pop_front(),
        }
    }
}

/// The descriptor is readable when [`receive`](Carrier::receive) has news.
#[cfg(unix)]
impl std::os::fd::AsFd for Carrier {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }
}

/// `peer` as the engine knows it: an IPv4 peer is the same peer on a socket of either family.
pub fn canonical(peer: SocketAddr) -> SocketAddr {
    match peer.ip().to_canonical() {
        ip if ip.is_ipv4() => (ip, peer.port()).into(),
        _ => peer,
    }
}
