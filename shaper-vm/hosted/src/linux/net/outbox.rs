//! Sending a batch: all the work is staged first, so that the release is one call per socket.

use std::io;
use std::net::SocketAddr;
use std::ops::{Index, Range};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{MICROS, Nanos};
use pacer_epoch::Staged;

use super::primer::Primer;
use super::socket::Socket;
use super::sys::{Envelope, Messages, Route, Sender};
use crate::address::canonical;

/// The most segments that every kernel with the offload accepts (`UDP_MAX_SEGMENTS`).
const MOST_SEGMENTS: usize = 64;

/// The largest UDP payload over IPv4, which also bounds a run before it is segmented.
const MOST_BYTES: usize = 65_507;

/// What the kernel may take to send a batch, from cold caches, and how much more for each message and each datagram.
const SEND_TIME: Nanos = 50 * MICROS;
const MESSAGE_TIME: Nanos = 10 * MICROS;
const DATAGRAM_TIME: Nanos = 2 * MICROS;

/// 2⁶⁴ over the golden ratio. Its multiples fall evenly, and in step with no pattern of batches.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// What the kernel may take to send so many messages, with so many datagrams in all.
pub(super) fn send_time(messages: usize, datagrams: usize) -> Nanos {
    SEND_TIME + MESSAGE_TIME * messages as Nanos + DATAGRAM_TIME * datagrams as Nanos
}

/// One datagram of a batch. The order of the fields is the order of sending: it brings each peer's
/// datagrams together, and keeps their own order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Datagram {
    /// An index into the sockets given to [`Outbox::stage`].
    pub(crate) socket: usize,
    pub(crate) route: Route,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// Datagrams of one size for one peer, which the kernel takes as one message.
struct Run {
    socket: usize,
    route: Route,
    datagrams: Range<usize>,
}

/// How many datagrams the kernel has refused, with the last one's destination and error.
pub(crate) struct Refused {
    pub(crate) count: usize,
    pub(crate) to: SocketAddr,
    pub(crate) error: io::Error,
}

/// One transmitter core's.
#[repr(align(128))]
pub(crate) struct Outbox {
    datagrams: Vec<Datagram>,
    runs: Vec<Run>,
    sender: Sender,
    primer: Option<Primer>,
    /// Chooses the run that may be timed, as a fraction of the batch.
    sample_phase: u64,
    /// Since this was last taken.
    pub(crate) refused: Option<Refused>,
}

impl Outbox {
    /// An outbox that takes `limit` datagrams at a time without allocating.
    pub(crate) fn new(limit: usize, primes: bool) -> Self {
        let primer = Primer::if_wanted(primes);
        Self {
            datagrams: Vec::with_capacity(limit),
            runs: Vec::with_capacity(limit),
            sender: Sender::new(limit),
            primer,
            sample_phase: 0,
            refused: None,
        }
    }

    /// Starts the next batch.
    pub(crate) fn clear(&mut self) {
        self.datagrams.clear();
    }

    #[inline]
    pub(crate) fn push(&mut self, datagram: Datagram) {
        self.datagrams.push(datagram);
    }

    /// Gets ready to send that batch, which lies in `bytes`. The kernel sees nothing yet.
    pub(crate) fn stage<'a, S: Index<usize, Output = Socket> + ?Sized>(
        &'a mut self,
        sockets: &'a S,
        bytes: &'a [u8],
    ) -> impl Staged + 'a {
        self.datagrams.sort_unstable();
        self.runs.clear();
        let mut start = 0;
        for alike in self.datagrams.chunk_by(|a, b| (a.socket, a.route, a.len) == (b.socket, b.route, b.len))
        {
            let Datagram { socket, route, len, .. } = alike[0];
            let longest =
                if sockets[socket].has_gso() { (MOST_BYTES / len.max(1)).clamp(1, MOST_SEGMENTS) } else { 1 };
            for run in alike.chunks(longest) {
                self.runs.push(Run { socket, route, datagrams: start..start + run.len() });
                start += run.len();
            }
        }

        self.sample_phase = self.sample_phase.wrapping_add(GOLDEN_STEP);
        let sample = usize::try_from(((self.sample_phase >> 32) * self.runs.len() as u64) >> 32).ok().filter(
            |&index| {
                let take = |run: &Run| Some(sockets[run.socket].launcher.as_ref()?.take_sample(run.route.to));
                self.runs.get(index).and_then(take) == Some(true)
            },
        );

        let data = |datagram: &Datagram| &bytes[datagram.offset..][..datagram.len];
        let messages = self.runs.iter().enumerate().map(|(index, run)| {
            let (has_launch_time, wants_timestamp) =
                (sockets[run.socket].launcher.is_some(), sample == Some(index));
            let envelope = Envelope { route: run.route, has_launch_time, wants_timestamp };
            (envelope, self.datagrams[run.datagrams.clone()].iter().map(data))
        });
        let (messages, primer) = (self.sender.stage(messages), self.primer.as_mut());
        StagedBatch {
            messages,
            sockets,
            runs: &self.runs,
            sample,
            bytes: bytes.len(),
            primer,
            refused: &mut self.refused,
        }
    }
}

struct StagedBatch<'a, S: ?Sized> {
    messages: Messages<'a>,
    sockets: &'a S,
    runs: &'a [Run],
    /// The run that asks for a timestamp.
    sample: Option<usize>,
    bytes: usize,
    primer: Option<&'a mut Primer>,
    refused: &'a mut Option<Refused>,
}

impl<S: Index<usize, Output = Socket> + ?Sized> Staged for StagedBatch<'_, S> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn needs_priming(&self) -> bool {
        self.primer.is_some()
    }

    fn prime(&mut self) {
        if let (Some(primer), Some(run)) = (&mut self.primer, self.runs.first()) {
            primer.prime(self.sockets[run.socket].as_fd(), run.route, run.datagrams.len());
        }
    }

    fn send_time(&self) -> Nanos {
        send_time(self.runs.len(), self.runs.last().map_or(0, |run| run.datagrams.end))
    }

    #[inline]
    fn set_boundary(&mut self, boundary: Nanos) {
        // A shaper's sockets all have launch times, or none has.
        for (index, run) in self.runs.iter().enumerate() {
            let Some(launcher) = &self.sockets[run.socket].launcher else { return };
            self.messages.set_launch_time(index, launcher.launch_time(boundary));
            if self.sample == Some(index) {
                launcher.sample_sent(boundary, self.send_time());
            }
        }
    }

    /// A refused message does not hold up the rest.
    fn send(mut self) {
        let mut next = 0;
        for group in self.runs.chunk_by(|a, b| a.socket == b.socket) {
            let end = next + group.len();
            while next < end {
                match self.messages.send(self.sockets[group[0].socket].as_fd(), next..end) {
                    Ok(sent) => next += sent.max(1),
                    Err(error) => {
                        self.retry_singly(next, error);
                        next += 1;
                    }
                }
            }
        }
    }
}

impl<S: Index<usize, Output = Socket> + ?Sized> StagedBatch<'_, S> {
    /// Some devices and IPsec routes refuse segmentation, and say so only when it is tried. The same
    /// codes have other causes, so the offload is given up only if doing without it helps.
    fn retry_singly(&mut self, message: usize, error: io::Error) {
        let run = &self.runs[message];
        let (socket, count) = (&self.sockets[run.socket], run.datagrams.len());
        let mut refuse = |more, error| {
            let count = more + self.refused.as_ref().map_or(0, |refused| refused.count);
            *self.refused = Some(Refused { count, to: canonical(run.route.to), error });
        };
        if count == 1 || !matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) {
            return refuse(count, error);
        }
        for datagram in 0..count {
            if let Err(error) = self.messages.send_one(socket.as_fd(), message, datagram) {
                return refuse(count - datagram, error);
            }
            socket.gso.store(false, Relaxed);
        }
    }
}
