//! A carrier's connections, and which of them need attention at the next boundary.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::event::Event;
use mio::{Interest, Registry, Token};
use pacer_abi::{MILLIS, Nanos};
use slab::Slab;

use crate::connection::Connection;
use crate::inbox::Inbox;
use crate::report::Monitor;
use crate::socket;

/// The most connections that are read, and the most that are closed, at one boundary.
const READS: usize = 32;
const CLOSES: usize = 8;

/// So often, so many connections are checked for their timeouts.
const SWEEP_PERIOD: Nanos = 250 * MILLIS;
const SWEEP_LENGTH: usize = 1024;

/// A connection's key is its token in the poller. The queues may hold the key of one that has gone, or of its successor.
pub(crate) struct Connections {
    slab: Slab<Connection>,
    /// Those that are not closing.
    by_peer: HashMap<SocketAddr, usize>,
    unflushed: Vec<usize>,
    readable: VecDeque<usize>,
    /// Each with the reason, unless this end chose to close it.
    closing: VecDeque<(usize, Option<io::Error>)>,
    next_sweep: Nanos,
    sweep_from: usize,
    pub(crate) monitor: Monitor,
}

impl Connections {
    /// With room for so many, so that no table has to grow on the epoch thread.
    pub(crate) fn new(capacity: usize, monitor: Monitor) -> Self {
        Self {
            slab: Slab::with_capacity(capacity),
            by_peer: HashMap::with_capacity(capacity),
            unflushed: Vec::with_capacity(capacity),
            readable: VecDeque::with_capacity(capacity),
            closing: VecDeque::new(),
            next_sweep: 0,
            sweep_from: 0,
            monitor,
        }
    }

    /// Its peer must have no other.
    pub(crate) fn insert(&mut self, mut connection: Connection, registry: &Registry) -> io::Result<()> {
        let key = self.slab.vacant_key();
        socket::configure(&connection.stream)?;
        registry.register(&mut connection.stream, Token(key), Interest::READABLE | Interest::WRITABLE)?;
        self.by_peer.insert(connection.peer, key);
        self.slab.insert(connection);
        self.monitor.set_connections(self.slab.len());
        Ok(())
    }

    pub(crate) fn get(&mut self, peer: SocketAddr) -> Option<&mut Connection> {
        self.by_peer.get(&peer).map(|&key| &mut self.slab[key])
    }

    /// Queues a datagram on its peer's connection, and returns that, if there is one.
    pub(crate) fn push(&mut self, peer: SocketAddr, datagram: &[u8]) -> Option<&Connection> {
        let key = *self.by_peer.get(&peer)?;
        let connection = &mut self.slab[key];
        if !connection.has_unsent() && !connection.is_blocked {
            self.unflushed.push(key);
        }
        if !connection.push(datagram) {
            self.monitor.count_dropped();
        }
        Some(connection)
    }

    /// Gives up a peer's connection, which is closed at a boundary.
    pub(crate) fn close(&mut self, peer: SocketAddr) {
        if let Some(&key) = self.by_peer.get(&peer) {
            self.condemn(key, None);
        }
    }

    /// The same, for a peer's fault.
    pub(crate) fn fail(&mut self, peer: SocketAddr, error: io::Error) {
        if let Some(&key) = self.by_peer.get(&peer) {
            self.condemn(key, Some(error));
        }
    }

    /// The same, for want of room.
    pub(crate) fn turn_away(&mut self, peer: SocketAddr) {
        self.close(peer);
        self.monitor.count_refused();
    }

    fn condemn(&mut self, key: usize, reason: Option<io::Error>) {
        let connection = &mut self.slab[key];
        if !std::mem::replace(&mut connection.is_closing, true) {
            self.by_peer.remove(&connection.peer);
            self.closing.push_back((key, reason));
        }
    }

    pub(crate) fn on_event(&mut self, event: &Event) {
        let Token(key) = event.token();
        let Some(connection) = self.slab.get_mut(key) else { return };
        if event.is_error()
            && let Ok(Some(error)) = connection.stream.take_error()
        {
            return self.condemn(key, Some(error));
        }
        if event.is_writable() && std::mem::take(&mut connection.is_blocked) && connection.has_unsent() {
            self.unflushed.push(key);
        }
        let has_input = event.is_readable() || event.is_read_closed();
        if has_input && !std::mem::replace(&mut connection.is_readable, true) {
            self.readable.push_back(key);
        }
    }

    /// How many have something to write.
    pub(crate) fn unflushed(&self) -> usize {
        self.unflushed.len()
    }

    pub(crate) fn has_work(&self) -> bool {
        !(self.unflushed.is_empty() && self.readable.is_empty() && self.closing.is_empty())
    }

    pub(crate) fn needs_sweep(&self, now: Nanos) -> bool {
        !self.slab.is_empty() && now >= self.next_sweep
    }

    pub(crate) fn flush(&mut self) {
        for index in 0..self.unflushed.len() {
            let key = self.unflushed[index];
            if let Some(Err(error)) = self.slab.get_mut(key).map(Connection::flush) {
                self.condemn(key, Some(error));
            }
        }
        self.unflushed.clear();
    }

    /// Reads those that have input, in turn.
    pub(crate) fn read(&mut self, inbox: &mut Inbox, now: &impl Fn() -> Nanos) {
        for _ in 0..self.readable.len().min(READS) {
            let Some(key) = self.readable.pop_front_if(|_| inbox.has_room()) else { break };
            let Some(connection) = self.slab.get_mut(key).filter(|it| it.is_readable && !it.is_closing)
            else {
                continue;
            };
            match inbox.fill(connection, now) {
                Ok(true) => connection.is_readable = false,
                Ok(false) => self.readable.push_back(key),
                Err(error) => self.condemn(key, Some(error)),
            }
        }
    }

    /// Gives up those that have gone too long without an authentic datagram.
    pub(crate) fn sweep(&mut self, now: Nanos) {
        if !self.needs_sweep(now) {
            return;
        }
        let (mut unchecked, keys) = (self.slab.len().min(SWEEP_LENGTH), self.slab.capacity());
        for key in (self.sweep_from..keys).chain(0..self.sweep_from) {
            let Some(connection) = self.slab.get_mut(key) else { continue };
            connection.shrink();
            if connection.has_expired(now) {
                self.condemn(key, Some(ErrorKind::TimedOut.into()));
            }
            unchecked -= 1;
            if unchecked == 0 {
                self.sweep_from = if self.slab.len() > SWEEP_LENGTH { key + 1 } else { 0 };
                break;
            }
        }
        self.next_sweep = now + SWEEP_PERIOD;
    }

    /// Closes some of those that were given up, and tells `closed` of each. Returns whether none is left.
    pub(crate) fn reap(&mut self, mut closed: impl FnMut(&Connection, Option<io::Error>)) -> bool {
        for (key, reason) in self.closing.drain(..self.closing.len().min(CLOSES)) {
            let connection = self.slab.remove(key);
            // The kernel would otherwise keep unsent bytes for minutes, for a peer that does not read.
            if connection.is_blocked || !connection.is_proven {
                socket::reset_on_close(&connection.stream);
            }
            closed(&connection, reason);
        }
        self.monitor.set_connections(self.slab.len());
        self.closing.is_empty()
    }
}
