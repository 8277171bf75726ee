//! The epoch thread's sleeps and sends, one at a time and with no tenant, so that a calibration can time them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use pacer_abi::Nanos;
use pacer_engine::Batch;
use pacer_timing::{Clock, Departure, Gate, Noise};

use crate::Settings;
use crate::clock::Monotonic;
use crate::net::{Datagram, Outbox, Socket};
use crate::tuning::Tuning;

struct Sender(Socket);

impl AsMut<Socket> for Sender {
    fn as_mut(&mut self) -> &mut Socket {
        &mut self.0
    }
}

/// A thread that is tuned as an epoch thread is, and sockets on loopback for it to send to.
pub struct Rehearsal {
    sender: [Sender; 1],
    outbox: Outbox,
    sinks: Vec<(UdpSocket, SocketAddr)>,
    tuning: Tuning,
}

impl Rehearsal {
    /// How long before its margin a shaper starts to prepare a batch.
    pub const HEAD_START: Nanos = crate::epoch::HEAD_START;

    /// Gives the calling thread the core and the priority in `settings`, for good. It primes the kernel's send
    /// path only if they say to spin.
    pub fn new(settings: &Settings, peers: usize) -> io::Result<Self> {
        let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
        let sink = |_| bind().and_then(|socket| socket.local_addr().map(|address| (socket, address)));
        Ok(Self {
            sender: [Sender(Socket::new(bind()?, settings.offload, false, peers)?)],
            outbox: Outbox::new(settings.engine.batch_limit, settings.spin),
            sinks: (0..peers).map(sink).collect::<io::Result<_>>()?,
            tuning: Tuning::apply(settings),
        })
    }

    /// Whether the thread got its core.
    pub fn is_pinned(&self) -> bool {
        self.tuning.is_pinned()
    }

    /// Whether the thread runs under `SCHED_FIFO`.
    pub fn is_realtime(&self) -> bool {
        self.tuning.is_realtime()
    }

    /// The time on the shaper's clock.
    pub fn now() -> Nanos {
        Monotonic.now()
    }

    /// Sleeps or spins for so long, and returns by how much it overshot.
    pub fn wait(time: Nanos, spin: bool) -> Nanos {
        let deadline = Monotonic.now() + time;
        if spin {
            return Monotonic.spin_until(deadline) - deadline;
        }
        Monotonic.sleep_until(deadline);
        Monotonic.now().saturating_sub(deadline)
    }

    /// The sockets that it sends to.
    pub fn sinks(&self) -> impl Iterator<Item = &UdpSocket> {
        self.sinks.iter().map(|(socket, _)| socket)
    }

    /// Deals a batch out among the sockets, whatever its addresses say, and returns when it was ready to leave.
    pub fn send(&mut self, batch: &Batch) -> io::Result<Nanos> {
        self.load(batch);
        let ready = self.outbox.stage(&mut self.sender, batch.bytes(), Monotonic.now());
        let staged = Monotonic.now();
        ready.send(&mut self.sender).last.map_or(Ok(staged), |(_, error)| Err(error))
    }

    /// As [`Self::send`], through a gate on the shaper's clock.
    pub fn release(
        &mut self,
        batch: &Batch,
        gate: &mut Gate,
        started: Nanos,
        boundary: Nanos,
        noise: Noise,
    ) -> io::Result<Departure> {
        self.load(batch);
        let ready = self.outbox.stage(&mut self.sender, batch.bytes(), boundary);
        let (departure, refused) = ready.release(&mut self.sender, gate, started, boundary, noise);
        refused.last.map_or(Ok(departure), |(_, error)| Err(error))
    }

    fn load(&mut self, batch: &Batch) {
        let datagrams = batch.packets().iter().zip(self.sinks.iter().cycle());
        self.outbox.load(datagrams.map(|(packet, &(_, to))| Datagram {
            socket: 0,
            to,
            offset: packet.offset,
            len: packet.len,
        }));
    }
}
