//! Where batches go, and when an observer there sees them.

use std::hint::black_box;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use pacer_abi::{MICROS, Nanos};
use pacer_engine::Batch;
use pacer_hosted::{Options, Rehearsal, Settings};
use pacer_rig::netns::Link;
use pacer_timing::{Clock, CycleClock, Noise, ReleaseBarrier};

use super::stamps::Stamps;
use crate::script::EPOCH;
use crate::transmitter::{MARGIN, fixed_barrier};

pub(super) trait Device {
    const EPOCH: Nanos;

    fn next_boundary(&self) -> Nanos;

    /// Returns the first reading of the clock at or after `deadline`.
    fn spin_until(&self, deadline: Nanos) -> Nanos;

    /// Sends a batch through the barrier, and returns the boundary at which it left.
    fn release(&mut self, batch: &Batch, started: Nanos, boundary: Nanos, noise: Noise) -> Result<Nanos>;

    /// Sends a batch at once.
    fn send(&mut self, batch: &Batch) -> Result<()>;

    /// When the first and the last datagram of that batch showed.
    fn seen(&mut self, batch: &Batch) -> Result<[Nanos; 2]>;
}

/// Reads the cycle counter where the shaping VM rings its doorbell.
pub(super) struct Null {
    clock: CycleClock,
    barrier: ReleaseBarrier,
    doorbell_at: Nanos,
}

impl Null {
    pub(super) fn new(clock: CycleClock) -> Result<Self> {
        Ok(Self { clock, barrier: fixed_barrier(Self::EPOCH, MARGIN)?, doorbell_at: 0 })
    }
}

impl Device for Null {
    const EPOCH: Nanos = EPOCH;

    fn next_boundary(&self) -> Nanos {
        self.barrier.grid().after(self.clock.now())
    }

    fn spin_until(&self, deadline: Nanos) -> Nanos {
        self.clock.spin_until(deadline)
    }

    fn release(&mut self, batch: &Batch, _: Nanos, boundary: Nanos, noise: Noise) -> Result<Nanos> {
        black_box(batch.bytes());
        Ok(self
            .barrier
            .release(&self.clock, boundary, noise, || self.doorbell_at = self.clock.now())
            .boundary)
    }

    fn send(&mut self, batch: &Batch) -> Result<()> {
        black_box(batch.bytes());
        self.doorbell_at = self.clock.now();
        Ok(())
    }

    fn seen(&mut self, _: &Batch) -> Result<[Nanos; 2]> {
        Ok([self.doorbell_at; 2])
    }
}

/// The hosted shaper's clock, sleep and system calls, and the kernel's stamps at the sockets that it sends to.
pub(super) struct Hosted {
    rehearsal: Rehearsal,
    barrier: ReleaseBarrier,
    stamps: Stamps,
}

impl Hosted {
    const PEERS: usize = 2;

    /// With a margin of a whole epoch, it never sleeps.
    pub(super) fn new(margin: Nanos) -> Result<Self> {
        Self::with(margin, true)
    }

    /// One that leaves the kernel's send path as it finds it.
    pub(super) fn unprimed(margin: Nanos) -> Result<Self> {
        Self::with(margin, false)
    }

    /// One that sends across a link, from a thread in its server's namespace.
    pub(super) fn across(link: &Link, options: &Options, margin: Nanos) -> Result<Self> {
        let sinks =
            link.client.open(|| (0..Self::PEERS).map(|_| UdpSocket::bind((Link::CLIENT_V4, 0))).collect())?;
        let sender = UdpSocket::bind((Link::SERVER_V4, 0))?;
        Self::around(Rehearsal::between(&settings(true), options, sender, sinks)?, margin)
    }

    fn with(margin: Nanos, spin: bool) -> Result<Self> {
        Self::around(Rehearsal::new(&settings(spin), Self::PEERS)?, margin)
    }

    fn around(rehearsal: Rehearsal, margin: Nanos) -> Result<Self> {
        let stamps = Stamps::new(rehearsal.sinks())?;
        Ok(Self { rehearsal, barrier: fixed_barrier(Self::EPOCH, margin)?, stamps })
    }
}

/// The thread keeps the core and the priority that it has.
fn settings(spin: bool) -> Settings {
    Settings { core: None, realtime: false, spin, ..Settings::server() }
}

impl Device for Hosted {
    /// Twice the default. The observer's two system calls for each datagram run on the shaper's core too.
    const EPOCH: Nanos = 500 * MICROS;

    fn next_boundary(&self) -> Nanos {
        self.barrier.grid().after(Rehearsal::now())
    }

    fn spin_until(&self, deadline: Nanos) -> Nanos {
        loop {
            let now = Rehearsal::now();
            if now >= deadline {
                return now;
            }
        }
    }

    fn release(&mut self, batch: &Batch, started: Nanos, boundary: Nanos, noise: Noise) -> Result<Nanos> {
        Ok(self.rehearsal.release(batch, &mut self.barrier, started, boundary, noise)?.boundary)
    }

    fn send(&mut self, batch: &Batch) -> Result<()> {
        Ok(self.rehearsal.send(batch).map(drop)?)
    }

    fn seen(&mut self, batch: &Batch) -> Result<[Nanos; 2]> {
        let (sent, mut seen) = (batch.packets().len(), [Nanos::MAX, 0]);
        ensure!(sent > 0, "a batch was empty");
        for sink in (0..sent).map(|datagram| datagram % Self::PEERS) {
            let stamp = self.stamps.receive(sink).context("a datagram was lost")?;
            seen = [seen[0].min(stamp), seen[1].max(stamp)];
        }
        Ok(seen)
    }
}
