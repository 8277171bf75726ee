//! One TCP connection: what waits to be written to it, and what its peer has proved.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;

use mio::net::TcpStream;
use pacer_abi::{Nanos, SECONDS};

use crate::frame::{self, Deframer};

/// How long a connection may take to bring its first authentic datagram.
const STRANGER_TIMEOUT: Nanos = 10 * SECONDS;
/// How long it may take to bring each later one. That is over twice the longest heartbeat.
const IDLE_TIMEOUT: Nanos = 150 * SECONDS;
/// The datagrams in a row that may fail to be authentic. Those of a handshake are among them.
const MAX_UNAUTHENTIC: u32 = 256;

/// Once the kernel takes no more, so many bytes may wait here. Later datagrams are dropped, as by a router's full queue,
/// and the engine's congestion control slows down.
const BACKLOG: usize = 16 << 10;

/// What is read at one boundary, from a peer that has proved itself and from a stranger.
const READ_QUOTA: usize = 192 << 10;
const STRANGER_READ_QUOTA: usize = 4 << 10;

pub(crate) struct Connection {
    pub(crate) stream: TcpStream,
    /// The address by which the engine knows the other end.
    pub(crate) peer: SocketAddr,
    pub(crate) deframer: Deframer,
    /// No datagram on it arrived before this.
    pub(crate) last_arrival: Nanos,
    /// Whether it has brought an authentic datagram.
    pub(crate) is_proven: bool,
    /// Whether authentic datagrams have come from the same address by UDP: a NAT can give two clients one port number.
    pub(crate) shares_address: bool,
    /// Whether the kernel takes nothing until it says so: the socket is full, or has yet to connect.
    pub(crate) is_blocked: bool,
    /// Whether it is in the queue of those to be read.
    pub(crate) is_readable: bool,
    /// Whether it is to be closed at the next boundary.
    pub(crate) is_closing: bool,
    unsent: Vec<u8>,
    unauthentic: u32,
    deadline: Nanos,
}

impl Connection {
    /// `unsent` is the frames to start with. They wait until the socket reports that it is writable.
    pub(crate) fn new(stream: TcpStream, peer: SocketAddr, unsent: Vec<u8>, now: Nanos) -> Self {
        Self {
            stream,
            peer,
            deframer: Deframer::default(),
            last_arrival: now,
            is_proven: false,
            shares_address: false,
            is_blocked: true,
            is_readable: false,
            is_closing: false,
            unsent,
            unauthentic: 0,
            deadline: now + STRANGER_TIMEOUT,
        }
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Queues a datagram, and returns false if it is dropped instead.
    pub(crate) fn push(&mut self, datagram: &[u8]) -> bool {
        let has_room = !self.is_blocked || self.unsent.len() < BACKLOG;
        if has_room {
            frame::append(&mut self.unsent, datagram);
        }
        has_room
    }

    /// Writes as much as the kernel takes.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        while self.has_unsent() && !self.is_blocked {
            match self.stream.write(&self.unsent) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_blocked = true,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Gives back the memory that a burst took.
    pub(crate) fn shrink(&mut self) {
        self.unsent.shrink_to(frame::LONGEST);
    }

    pub(crate) fn read_quota(&self) -> usize {
        if self.is_proven { READ_QUOTA } else { STRANGER_READ_QUOTA }
    }

    /// Records the engine's verdict on one of its datagrams, and returns whether the connection may stay.
    pub(crate) fn on_verdict(&mut self, is_authentic: bool, now: Nanos) -> bool {
        if is_authentic {
            (self.unauthentic, self.deadline) = (0, now + IDLE_TIMEOUT);
        } else {
            self.unauthentic += 1;
        }
        self.unauthentic < MAX_UNAUTHENTIC
    }

    pub(crate) fn has_expired(&self, now: Nanos) -> bool {
        now >= self.deadline
    }
}
