//! Reading a bounded number of datagrams from a socket.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use pacer_abi::Nanos;

use super::launch::Faults;
use super::socket::Socket;
use super::sys::Receiver;
use crate::address::canonical;
use crate::linux::clock::ClockPair;

/// Messages in one call.
const MESSAGES: usize = 16;

/// The most datagrams that receive offload joins into one message (`UDP_GRO_CNT_MAX`).
const LONGEST_RUN: usize = 64;

pub(crate) struct Inbox(Receiver);

impl Inbox {
    pub(crate) fn new() -> Self {
        Self(Receiver::new(MESSAGES))
    }

    /// Empties a socket's error queue. With launch time, it reads about `limit` entries instead, and returns the faults.
    pub(crate) fn drain_errors(&mut self, socket: &mut Socket, limit: usize) -> Option<Faults> {
        if socket.launcher.is_none() {
            socket.discard_errors();
            return None;
        }
        for _ in 0..limit.div_ceil(MESSAGES) {
            let (is_full, reports) = self.0.reports(socket.as_fd());
            socket.launcher.as_mut()?.read(reports);
            if !is_full {
                break;
            }
        }
        socket.clear_error();
        socket.take_launch_faults()
    }

    /// Hands `deliver` each waiting datagram, with its sender and its time of arrival, and returns
    /// their number. It stops at `limit`, or at the end of the run in which that falls.
    /// `deliver` says whether the datagram was authentic.
    pub(crate) fn drain(
        &mut self,
        socket: &mut Socket,
        limit: usize,
        mut deliver: impl FnMut(SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> usize {
        let run = if socket.gro { LONGEST_RUN } else { 1 };
        let mut count = 0;
        while count < limit {
            let wanted = (limit - count).div_ceil(run).min(MESSAGES);
            // Besides "empty", the only errors are a flood of reports from the network.
            let Ok((got, messages)) = self.0.receive(socket.as_fd(), wanted) else {
                socket.stamps.drained();
                break;
            };
            socket.stamps.read_at(ClockPair::now());
            for message in messages {
                let (from, arrival) = (canonical(message.from), socket.stamps.convert(message.stamp));
                let size = message.segment.unwrap_or(message.data.len()).max(1);
                // An empty datagram is not delivered, but it counts, or a stream of them would never end.
                count += message.data.len().div_ceil(size).max(1);
                let authentic = message
                    .data
                    .chunks_mut(size)
                    .fold(false, |any, datagram| deliver(from, datagram, arrival) | any);
                if let (Some(sources), Some(local)) = (&mut socket.sources, message.local) {
                    sources.heard(from, local, authentic, arrival);
                }
            }
            if got < wanted {
                socket.stamps.drained();
                break;
            }
        }
        count
    }
}
