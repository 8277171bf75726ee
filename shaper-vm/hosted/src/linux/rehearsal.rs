//! The epoch thread's sleeps and sends, one at a time and with no tenant, so that a calibration can time them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use pacer_abi::{MILLIS, Nanos};
use pacer_engine::Batch;
use pacer_epoch::{Staged, release};
use pacer_timing::{Clock, Departure, Noise, ReleaseBarrier};
use pacer_xdp::{Endpoint, Port, Steering};

use super::clock::Monotonic;
use super::net::{Datagram, Outbox, Socket};
use super::tuning::Tuning;
use super::xdp::FrameOutbox;
use crate::settings::{Options, Settings};

/// A thread that is tuned as an epoch thread is, and sockets for it to send to.
pub struct Rehearsal {
    sender: [Socket; 1],
    outbox: Outbox,
    /// If there is one, it sends in place of those two.
    xdp: Option<Frames>,
    sinks: Vec<(UdpSocket, SocketAddr)>,
    tuning: Tuning,
}

struct Frames {
    port: Port<()>,
    outbox: FrameOutbox,
    _attachment: (Endpoint, Steering),
}

impl Rehearsal {
    /// How long before its margin a shaper starts to prepare a batch.
    pub const HEAD_START: Nanos = pacer_epoch::HEAD_START;

    /// Gives the calling thread the core and the priority in `settings`, permanently. It primes the kernel's send
    /// path only if they say to spin. Its peers are on loopback.
    pub fn new(settings: &Settings, peers: usize) -> io::Result<Self> {
        let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
        Self::between(
            settings,
            &Options::default(),
            bind()?,
            (0..peers).map(|_| bind()).collect::<io::Result<_>>()?,
        )
    }

    /// Like [`new`](Self::new), from this socket to those, which may be in another network namespace. With AF_XDP, they
    /// must be on its link.
    pub fn between(
        settings: &Settings,
        options: &Options,
        sender: UdpSocket,
        sinks: Vec<UdpSocket>,
    ) -> io::Result<Self> {
        let xdp =
            options.xdp.as_deref().map(|name| Frames::new(name, settings, sender.local_addr()?, &sinks));
        let sink = |socket: UdpSocket| socket.local_addr().map(|address| (socket, address));
        Ok(Self {
            xdp: xdp.transpose()?,
            sender: [Socket::new(sender, settings.offload, false, sinks.len())?],
            outbox: Outbox::new(settings.engine.batch_limit, settings.spin),
            sinks: sinks.into_iter().map(sink).collect::<io::Result<_>>()?,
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
        fn at_once(staged: impl Staged) -> Nanos {
            let ready = Monotonic.now();
            staged.send();
            ready
        }
        self.load(batch);
        let ready = match &mut self.xdp {
            Some(xdp) => at_once(xdp.stage(batch)),
            None => at_once(self.outbox.stage(&self.sender, batch.bytes())),
        };
        self.check().and(Ok(ready))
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
        let departure = match &mut self.xdp {
            Some(xdp) => release(xdp.stage(batch), barrier, &Monotonic, started, boundary, noise),
            None => release(
                self.outbox.stage(&self.sender, batch.bytes()),
                barrier,
                &Monotonic,
                started,
                boundary,
                noise,
            ),
        };
        self.check().and(Ok(departure))
    }

    /// Fails if any of the last batch was refused.
    fn check(&mut self) -> io::Result<()> {
        match &mut self.xdp {
            Some(xdp) => xdp.check(),
            None => self.outbox.refused.take().map_or(Ok(()), |refused| Err(refused.error)),
        }
    }

    fn load(&mut self, batch: &Batch) {
        if let Some(Frames { port, outbox, .. }) = &mut self.xdp {
            let packets = batch.packets().iter().zip(self.sinks.iter().cycle());
            return outbox
                .load(packets.map(|(packet, &(_, to))| port.route(0, (), to, batch.datagram(packet), 0)));
        }
        self.outbox.clear();
        for (packet, &(_, to)) in batch.packets().iter().zip(self.sinks.iter().cycle()) {
            let route = self.sender[0].route(to, 0);
            self.outbox.push(Datagram { socket: 0, route, offset: packet.offset, len: packet.len });
        }
    }
}

impl Frames {
    fn new(name: &str, settings: &Settings, address: SocketAddr, sinks: &[UdpSocket]) -> io::Result<Self> {
        let (mut port, steering) = pacer_xdp::open(name, 1, settings.engine.batch_limit)?;
        let endpoint = steering.claim(address, settings.engine.cell_size)?;
        port.add((), std::slice::from_ref(&endpoint)).map_err(io::Error::other)?;
        // The link layer learns where a sink is from its datagram.
        for sink in sinks {
            sink.send_to(&[0; 64], address)?;
            let is_heard = |_| {
                let mut is_heard = false;
                Rehearsal::wait(MILLIS, false);
                port.receive(1, 0, |_, _, _, _| is_heard = true);
                is_heard
            };
            if !(0..5000).any(is_heard) {
                return Err(io::Error::other(format!("a sink cannot reach {address} on {name}")));
            }
        }
        Ok(Self { port, outbox: FrameOutbox::new(settings), _attachment: (endpoint, steering) })
    }

    fn stage<'a>(&'a mut self, batch: &Batch) -> impl Staged + use<'a> {
        self.outbox.stage(&mut self.port.transmitters()[0], batch)
    }

    fn check(&mut self) -> io::Result<()> {
        self.outbox.refused.take().map_or(Ok(()), |(_, error)| Err(io::Error::other(error)))?;
        self.port.transmitters()[0].take_loss().map_or(Ok(()), |loss| Err(loss.error.into()))
    }
}
