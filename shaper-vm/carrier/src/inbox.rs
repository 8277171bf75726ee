//! The datagrams that were read at a boundary, until the engine takes them.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;

use pacer_abi::Nanos;

use crate::connection::Connection;
use crate::frame;
use crate::socket::Reader;

/// The most bytes that are read at one boundary, from all connections together.
const SIZE: usize = 256 << 10;

pub(crate) struct Inbox {
    bytes: Box<[u8]>,
    /// Where the last of the `arrivals` ends.
    used: usize,
    arrivals: VecDeque<Arrival>,
    reader: Reader,
}

struct Arrival {
    from: SocketAddr,
    datagram: Range<usize>,
    stamp: Nanos,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        let arrivals = VecDeque::with_capacity(SIZE / frame::LENGTHS.start());
        Self { bytes: vec![0; SIZE].into(), used: 0, arrivals, reader: Reader::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Whether any connection can be read.
    pub(crate) fn has_room(&self) -> bool {
        SIZE - self.used >= frame::LONGEST
    }

    /// Reads a connection until it has no more, which this returns as `Ok(true)`, or until its quota or the room is used up.
    pub(crate) fn fill(&mut self, connection: &mut Connection, now: &impl Fn() -> Nanos) -> io::Result<bool> {
        let mut quota = connection.read_quota();
        while quota > 0 && self.has_room() {
            let Connection { stream, peer, deframer, last_arrival, .. } = connection;
            let (start, first) = (self.used, self.arrivals.len());
            let space = &mut self.bytes[start..SIZE.min(start + deframer.held() + quota)];
            let read = |space: &mut [u8]| {
                let (count, age) = self.reader.read(stream, space)?;
                // A step of the wall clock can make an age too long.
                let arrival = now().saturating_sub(age.as_nanos().try_into().unwrap_or(Nanos::MAX));
                (*last_arrival, quota) = (arrival.max(*last_arrival), quota - count);
                Ok(count)
            };
            let outcome = deframer.read(space, read, |datagram| {
                self.used = start + datagram.end;
                self.arrivals.push_back(Arrival {
                    from: *peer,
                    datagram: start + datagram.start..self.used,
                    stamp: 0,
                });
            });
            self.arrivals.range_mut(first..).for_each(|arrival| arrival.stamp = *last_arrival);
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(true),
                outcome => outcome?,
            }
        }
        Ok(false)
    }

    /// The oldest datagram, with its sender and its time of arrival.
    pub(crate) fn pop(&mut self) -> Option<(SocketAddr, &mut [u8], Nanos)> {
        let Arrival { from, datagram, stamp } = self.arrivals.pop_front()?;
        if self.arrivals.is_empty() {
            self.used = 0;
        }
        Some((from, &mut self.bytes[datagram], stamp))
    }
}
