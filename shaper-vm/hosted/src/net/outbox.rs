//! Sending a batch: all the work is staged first, so that the release is one call per socket.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;

use pacer_abi::Nanos;
use pacer_timing::{Departure, Gate, Noise};

use super::primer::Primer;
use super::socket::{Socket, canonical};
use super::sys::{Route, Sender, Staged};
use crate::clock::Monotonic;

/// The most segments that every kernel with the offload accepts (`UDP_MAX_SEGMENTS`).
const MOST_SEGMENTS: usize = 64;

/// The largest UDP payload over IPv4, which also bounds a run before it is cut up.
const MOST_BYTES: usize = 65_507;

/// One datagram of a batch. The order of the fields is the order of sending: it brings each peer's
/// datagrams together, and keeps their own order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Datagram {
    /// An index into the sockets given to [`Outbox::stage`].
    pub(crate) socket: usize,
    pub(crate) to: SocketAddr,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// Datagrams of one size for one peer, which the kernel takes as one message.
struct Run {
    socket: usize,
    route: Route,
    datagrams: Range<usize>,
}

/// The datagrams that the kernel refused, and the last reason.
#[derive(Default)]
pub(crate) struct Refused {
    pub(crate) count: usize,
    pub(crate) last: Option<(SocketAddr, io::Error)>,
}

impl Refused {
    fn add(&mut self, count: usize, run: &Run, error: io::Error) {
        self.count += count;
        self.last = Some((canonical(run.route.to), error));
    }
}

pub(crate) struct Outbox {
    datagrams: Vec<Datagram>,
    runs: Vec<Run>,
    sender: Sender,
    primer: Option<Primer>,
}

impl Outbox {
    /// An outbox that takes `limit` datagrams at a time without allocating.
    pub(crate) fn new(limit: usize, primes: bool) -> Self {
        let primer = primes.then(Primer::new).transpose().unwrap_or_else(|error| {
            tracing::warn!(
                %error,
                "cannot prime the kernel's send path, so programs on the shaper's core can move its packets by \
                 microseconds: let it send UDP to itself at 127.0.0.1"
            );
            None
        });
        Self {
            datagrams: Vec::with_capacity(limit),
            runs: Vec::with_capacity(limit),
            sender: Sender::new(limit),
            primer,
        }
    }

    /// Takes the next batch.
    pub(crate) fn load(&mut self, datagrams: impl Iterator<Item = Datagram>) {
        self.datagrams.clear();
        self.datagrams.extend(datagrams);
        self.datagrams.sort_unstable();
    }

    /// Gets ready to send that batch, which lies in `bytes`. The kernel sees nothing yet.
    pub(crate) fn stage<'a, S: AsMut<Socket>>(
        &'a mut self,
        sockets: &mut [S],
        bytes: &'a [u8],
        now: Nanos,
    ) -> Ready<'a> {
        self.runs.clear();
        let mut start = 0;
        for alike in self.datagrams.chunk_by(|a, b| (a.socket, a.to, a.len) == (b.socket, b.to, b.len)) {
            let Datagram { socket: index, to, len, .. } = alike[0];
            let (socket, to) = (sockets[index].as_mut(), canonical(to));
            let source = socket.sources.as_mut().and_then(|sources| sources.choose(to, socket.dials, now));
            let route = Route { to: socket.spell(to), source };
            let longest = if socket.gso { (MOST_BYTES / len.max(1)).clamp(1, MOST_SEGMENTS) } else { 1 };
            for run in alike.chunks(longest) {
                self.runs.push(Run { socket: index, route, datagrams: start..start + run.len() });
                start += run.len();
            }
        }

        let data = |datagram: &Datagram| &bytes[datagram.offset..][..datagram.len];
        let messages =
            self.runs.iter().map(|run| (run.route, self.datagrams[run.datagrams.clone()].iter().map(data)));
        Ready {
            staged: self.sender.stage(messages),
            runs: &self.runs,
            bytes: bytes.len(),
            primer: self.primer.as_mut(),
        }
    }
}

/// A staged batch.
pub(crate) struct Ready<'a> {
    staged: Staged<'a>,
    runs: &'a [Run],
    bytes: usize,
    primer: Option<&'a mut Primer>,
}

impl Ready<'_> {
    /// Sends the batch, whose preparing began at `started`, through the gate.
    pub(crate) fn release<S: AsMut<Socket>>(
        mut self,
        sockets: &mut [S],
        gate: &mut Gate,
        started: Nanos,
        boundary: Nanos,
        noise: Noise,
    ) -> (Departure, Refused) {
        match (self.primer.take(), self.runs.first()) {
            (Some(primer), Some(run)) => gate.warm_up(&Monotonic, started, self.bytes, boundary, || {
                primer.prime(sockets[run.socket].as_mut().as_fd(), run.route, run.datagrams.len());
            }),
            _ => gate.level(&Monotonic, started, self.bytes, boundary),
        }
        let mut refused = Refused::default();
        let departure = gate.release(&Monotonic, boundary, noise, || refused = self.send(sockets));
        (departure, refused)
    }

    /// Sends the batch without waiting. What the kernel refuses is lost, as it might have been on the
    /// way, and does not hold up the rest.
    pub(crate) fn send<S: AsMut<Socket>>(mut self, sockets: &mut [S]) -> Refused {
        let mut refused = Refused::default();
        let mut next = 0;
        for group in self.runs.chunk_by(|a, b| a.socket == b.socket) {
            let (socket, end) = (sockets[group[0].socket].as_mut(), next + group.len());
            while next < end {
                match self.staged.send(socket.as_fd(), next..end) {
                    Ok(sent) => next += sent.max(1),
                    Err(error) => {
                        self.recover(socket, next, error, &mut refused);
                        next += 1;
                    }
                }
            }
        }
        refused
    }

    /// Some devices and IPsec routes refuse segmentation, and say so only when it is tried. The same
    /// codes have other causes, so the offload is given up only if doing without it helps.
    fn recover(&mut self, socket: &mut Socket, message: usize, error: io::Error, refused: &mut Refused) {
        let run = &self.runs[message];
        let count = run.datagrams.len();
        if count == 1 || !matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) {
            return refused.add(count, run, error);
        }
        for datagram in 0..count {
            if let Err(error) = self.staged.send_one(socket.as_fd(), message, datagram) {
                return refused.add(count - datagram, run, error);
            }
            socket.gso = false;
        }
    }
}
