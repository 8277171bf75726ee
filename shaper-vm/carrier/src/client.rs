//! A client's end: a [`Route`] and at most one connection for each server address, which all of its tunnels share.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use mio::Registry;
use mio::net::TcpStream;
use pacer_abi::Nanos;

use crate::connection::Connection;
use crate::connections::Connections;
use crate::frame;
use crate::report::{Event, Monitor};
use crate::route::{Action, Route, Way};

/// The most server addresses that are remembered. A client has several while it races them, or after its server moves.
pub(crate) const MAX_SERVERS: usize = 16;
/// The most events that wait for the log.
const MAX_EVENTS: usize = 16;

/// A client's permission to fall back to TCP.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// The TCP port of the server, which has the same IP address for both carriers.
    pub port: u16,
    /// Where the carrier reports.
    pub monitor: Monitor,
}

impl Fallback {
    /// To this port.
    pub fn to(port: u16) -> Self {
        Self { port, monitor: Monitor::default() }
    }
}

struct Destination {
    /// Its UDP address, which the engine dials.
    server: SocketAddr,
    route: Route,
    last_sent: Nanos,
    /// The first frames of a connection that is to be made at the boundary.
    opening: Option<Vec<u8>>,
    /// How its last connection failed, until one works. Only a new kind of failure is logged.
    failure: Option<io::ErrorKind>,
}

pub(crate) struct Client {
    fallback: Fallback,
    destinations: Vec<Destination>,
    pub(crate) events: VecDeque<Event>,
}

impl Client {
    pub(crate) fn new(fallback: Fallback) -> Self {
        let (destinations, events) = (Vec::with_capacity(MAX_SERVERS), VecDeque::with_capacity(MAX_EVENTS));
        Self { fallback, destinations, events }
    }

    /// Returns whether the datagram goes by UDP.
    pub(crate) fn stage(
        &mut self,
        connections: &mut Connections,
        to: SocketAddr,
        datagram: &[u8],
        now: Nanos,
    ) -> bool {
        let place = self.find(to).unwrap_or_else(|| self.add(connections, to, now));
        let Destination { server, route, last_sent, opening, .. } = &mut self.destinations[place];
        *last_sent = now;
        let way = route.on_send(datagram.len(), now);
        if let Some(action) = route.action(connections.get(*server).is_some(), now) {
            connections.close(*server);
            *opening = (action == Action::Connect).then(Vec::new);
        }
        match opening {
            _ if way == Way::Udp => {}
            Some(frames) => frame::append(frames, datagram),
            None => drop(connections.push(*server, datagram)),
        }
        way != Way::Tcp
    }

    fn find(&self, server: SocketAddr) -> Option<usize> {
        let is_it = |it: &Destination| (it.server.ip(), it.server.port()) == (server.ip(), server.port());
        self.destinations.iter().position(is_it)
    }

    fn add(&mut self, connections: &mut Connections, server: SocketAddr, now: Nanos) -> usize {
        if self.destinations.len() == MAX_SERVERS {
            self.destinations.sort_unstable_by_key(|destination| destination.last_sent);
            connections.close(self.destinations.swap_remove(0).server);
        }
        let route = Route::new(now);
        self.destinations.push(Destination { server, route, last_sent: now, opening: None, failure: None });
        self.destinations.len() - 1
    }

    /// Makes the connections that the batch called for.
    pub(crate) fn connect(&mut self, connections: &mut Connections, registry: &Registry, now: Nanos) {
        for place in 0..self.destinations.len() {
            let Destination { server, ref mut opening, .. } = self.destinations[place];
            let Some(frames) = opening.take() else { continue };
            let made = TcpStream::connect(self.tcp_address(server)).and_then(|stream| {
                connections.insert(Connection::new(stream, server, frames, now), registry)
            });
            if let Err(error) = made {
                self.on_closed(server, Some(error));
            }
        }
    }

    pub(crate) fn on_udp(&mut self, from: SocketAddr, now: Nanos) {
        if let Some(place) = self.find(from)
            && self.destinations[place].route.on_udp(now)
            && self.fallback.monitor.set_fallen_back(false)
        {
            self.report(Event::Returned(from));
        }
    }

    pub(crate) fn on_tcp(&mut self, from: SocketAddr, now: Nanos) {
        let Some(place) = self.find(from) else { return };
        self.destinations[place].failure = None;
        if self.destinations[place].route.on_tcp(now) && self.fallback.monitor.set_fallen_back(true) {
            self.report(Event::FellBack(self.tcp_address(from)));
        }
    }

    /// There is a `reason` unless this end chose to close it.
    pub(crate) fn on_closed(&mut self, server: SocketAddr, reason: Option<io::Error>) {
        let (Some(place), Some(error)) = (self.find(server), reason) else { return };
        let Destination { route, failure, .. } = &mut self.destinations[place];
        route.on_closed();
        if failure.replace(error.kind()) != Some(error.kind()) {
            self.report(Event::Failed(self.tcp_address(server), error));
        }
    }

    fn tcp_address(&self, mut server: SocketAddr) -> SocketAddr {
        server.set_port(self.fallback.port);
        server
    }

    fn report(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(event);
        }
    }
}
