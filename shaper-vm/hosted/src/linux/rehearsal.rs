//! The epoch thread's sleeps and sends, one at a time and with no tenant, so that a calibration can time them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use pacer_abi::Nanos;
use pacer_engine::Batch;
use pacer_epoch::Staged;
use pacer_timing::{Clock, Departure, Noise, ReleaseBarrier};

use super::clock::Monotonic;
use super::net::{Datagram, Outbox, Socket};
use super::tuning::Tuning;
use crate::settings::Settings;

/// A thread that is tuned as an epoch thread is, and sockets on loopback for it to send to.
pub struct Rehearsal {
    sender: [Socket; 1],
    outbox: Outbox,
    sinks: Vec<(UdpSocket, SocketAddr)>,
    tuning: Tuning,
}

impl Rehearsal {
    /// How long before its margin a shaper starts to prepare a batch.
    pub const HEAD_START: Nanos = pacer_epoch::HEAD_START;

    /// Gives the calling thread the core and the priority in `settings`, permanently. It primes the kernel's send
    /// path only if they say to spin.
    pub fn new(settings: &Settings, peers: usize) -> io::Result<Self> {
        let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
        let sink = |_| bind().and_then(|socket| socket.local_addr().map(|address| (socket, address)));
        Ok(Self {
            sender: [Socket::new(bind()?, settings.offload, false, peers)?],
            outbox: Outbox::new(settings.engine.batch_limit, settings.spin),
            sinks: (0..peers).map(sink).collect::<io::Result<_>>()?,
            tuning: Tuning::apply(settings.core, settings.realtime),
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

    /// Sends a batch to the sockets in turn, whatever its addresses say, and returns when it was ready to leave.
    pub fn send(&mut self, batch: &Batch) -> io::Result<Nanos> {
        self.load(batch);
        let staged = self.outbox.stage(&self.sender, batch.bytes());
        let ready = Monotonic.now();
        staged.send();
        self.outbox.refused.take().map_or(Ok(ready), |refused| Err(refused.error))
    }

    /// As [`Self::send`], through a barrier on the shaper's clock.
    pub fn release(
        &mut self,
        batch: &Batch,
        barrier: &mut ReleaseBarrier,
        started: Nanos,
        boundary: Nanos,
        noise: Noise,
    ) -> io::Result<Departure> {
        self.load(batch);
        let staged = self.outbox.stage(&self.sender, batch.bytes());
        let departure = pacer_epoch::release(staged, barrier, &Monotonic, started, boundary, noise);
        self.outbox.refused.take().map_or(Ok(departure), |refused| Err(refused.error))
    }

    fn load(&mut self, batch: &Batch) {
        self.outbox.clear();
        for (packet, &(_, to)) in batch.packets().iter().zip(self.sinks.iter().cycle()) {
            let route = self.sender[0].route(to, 0);
            self.outbox.push(Datagram { socket: 0, route, offset: packet.offset, len: packet.len });
        }
    }
}
