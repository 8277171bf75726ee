//! The epoch thread: the epoch loop for one tenant, over one [`Port`].

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};
use pacer_carrier::Carrier;
use pacer_engine::{Batch, Engine, TenantId};
use pacer_epoch::{Control, EpochLoop, Pause, Platform, RateLimit, Release, Staged};
use pacer_timing::Clock;

use super::alarm::Trigger;
use super::clock::{Monotonic, now};
use super::os::MAX_TIMER_LEAD;
use super::port::Port;
use super::region::Region;
use super::wakeup::Wakeup;
use crate::entropy::entropy;
use crate::status::Gauges;
use crate::worker::{LogEvent, Worker};

/// What the system may take to send a batch, from cold caches, and how much more for each datagram. A batch that takes
/// longer goes in the ledger.
const SEND_TIME: Nanos = 50 * MICROS;
const DATAGRAM_TIME: Nanos = 30 * MICROS;

/// How often a TCP connection is polled for input. The epoch thread cannot wait for a socket and for its flag at once.
const TCP_POLL_PERIOD: Nanos = MILLIS;

/// What the epoch thread shares with its handle.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) gauges: Gauges,
    pub(super) must_stop: AtomicBool,
}

/// All that the epoch thread is given.
pub(super) struct Resources {
    pub(super) tenant: TenantId,
    pub(super) port: Port,
    pub(super) carrier: Option<Carrier>,
    pub(super) worker: Worker,
    pub(super) guest: Trigger,
    /// Raised by the receiver, the worker, the doorbell and the handle.
    pub(super) input: Arc<Wakeup>,
    pub(super) shared: Arc<Shared>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// The notes that close the tunnels have yet to leave.
    Closing,
    Stopped,
}

pub(super) struct Portable {
    own: Resources,
    clock: Monotonic,
    stage: Stage,
    /// The places in the staged batch of the packets that go by UDP.
    by_udp: Vec<usize>,
    logged_fault: bool,
    send_warnings: RateLimit<{ 10 * SECONDS }>,
    /// The last refusal since the last warning.
    unlogged: Option<(SocketAddr, io::Error)>,
}

impl Portable {
    /// Runs epochs until it has been told to stop and its tenant is gone.
    pub(super) fn run(own: Resources, mut epochs: EpochLoop, mut engine: Engine<Region>) {
        let (clock, stage, send_warnings) = (Monotonic::new(), Stage::Serving, RateLimit::default());
        let by_udp = Vec::with_capacity(engine.config().batch_limit);
        let mut platform =
            Self { own, clock, stage, by_udp, logged_fault: false, send_warnings, unlogged: None };
        loop {
            let pause = epochs.step(&mut engine, &mut platform);
            platform.own.carrier.iter_mut().for_each(|carrier| carrier.read(now));
            match pause {
                _ if platform.stage == Stage::Stopped => return,
                Pause::Sleep(until) => platform.clock.sleep_until(until),
                Pause::Listen(until) => platform.listen_until(until),
            }
        }
    }

    fn listen_until(&self, deadline: Nanos) {
        let next_poll = now() + TCP_POLL_PERIOD;
        if self.own.carrier.as_ref().is_some_and(Carrier::is_connected)
            && next_poll + MAX_TIMER_LEAD < deadline
        {
            self.own.input.wait_until(next_poll);
        } else {
            self.clock.listen_until(deadline, &self.own.input);
        }
    }

    /// Updates the gauges, and logs refused sends and a guest that has been cut off.
    fn report(&mut self, engine: &Engine<Region>, control: &Control) {
        let Resources { tenant, port, carrier, worker, shared, .. } = &mut self.own;
        shared.gauges.epochs.store(control.epochs, Relaxed);
        shared.gauges.missed.store(control.missed, Relaxed);
        shared.gauges.margin.store(control.margin, Relaxed);
        if let Some((to, error)) = self.unlogged.take_if(|_| self.send_warnings.allows(now())) {
            worker.log(LogEvent::SendFailed { to, error, total: shared.gauges.send_errors.load(Relaxed) });
        }
        while let Some(event) = carrier.as_mut().and_then(Carrier::poll_event) {
            worker.log(LogEvent::Carrier(event));
        }
        let fault = engine.fault(*tenant);
        if !std::mem::replace(&mut self.logged_fault, fault.is_some())
            && let Some(fault) = fault
        {
            worker.log(LogEvent::CutOff { tenant: port.address(), fault });
        }
    }
}

impl Platform for Portable {
    type Region = Region;
    type Clock = Monotonic;

    fn clock(&self) -> Monotonic {
        self.clock.clone()
    }

    fn entropy(&mut self) -> u64 {
        entropy()
    }

    fn receive(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> Option<Nanos> {
        // The flag does not say when it was raised.
        let mut since = self.own.input.take().then(now);
        let Resources { tenant, port, carrier, shared, .. } = &mut self.own;
        let mut deliver = |from, datagram: &mut [u8], stamp: Nanos| {
            since = Some(since.map_or(stamp, |since| since.min(stamp)));
            shared.gauges.received.fetch_add(1, Relaxed);
            deliver(*tenant, from, datagram, stamp)
        };
        for _ in 0..limit {
            let Some((from, datagram, stamp)) = port.receive() else { break };
            let is_authentic = deliver(from, datagram, stamp);
            carrier.iter_mut().for_each(|carrier| carrier.on_udp(from, is_authentic, stamp));
        }
        let has_tcp_input = carrier.as_mut().is_some_and(|carrier| carrier.receive(limit, deliver));
        since.or_else(|| has_tcp_input.then(now))
    }

    fn control(&mut self, engine: &mut Engine<Region>, control: &mut Control) -> bool {
        let mut input_pending = false;
        while let Some(outcome) = self.own.worker.outcome() {
            engine.finish(outcome);
            input_pending = true;
        }
        self.own.worker.submit(|| engine.poll_job());
        if let Some(change) = engine.take_port_change(self.own.tenant) {
            // If there is no other port to be had, the old one may still work.
            let _ = self.own.port.change(change);
        }
        self.report(engine, control);
        if self.stage == Stage::Serving && self.own.shared.must_stop.load(Relaxed) {
            self.stage = Stage::Closing;
            control.remove_tenant(engine, self.own.tenant, now());
        }
        input_pending
    }

    fn send(&mut self, batches: &[Batch], releases: &mut [Release], boundary: Nanos) {
        let (batch, clock) = (&batches[0], self.clock());
        self.by_udp.clear();
        for (place, packet) in batch.packets().iter().enumerate() {
            let datagram = &batch.bytes()[packet.offset..][..packet.len];
            if self.own.carrier.as_mut().is_none_or(|carrier| carrier.stage(packet.to, datagram, boundary)) {
                self.by_udp.push(place);
            }
        }
        let needs_boundary =
            self.own.carrier.as_ref().is_some_and(|carrier| carrier.needs_boundary(boundary));
        if !batch.is_empty() || needs_boundary {
            releases[0].run(StagedBatch { batch, platform: self }, &clock);
        }
    }

    fn wake_guests(&mut self, tenants: impl Iterator<Item = TenantId>) {
        tenants.for_each(|_| self.own.guest.ring());
    }

    fn tenant_removed(&mut self, _: TenantId) {
        self.stage = Stage::Stopped;
    }
}

struct StagedBatch<'a> {
    batch: &'a Batch,
    platform: &'a mut Portable,
}

impl Staged for StagedBatch<'_> {
    fn bytes(&self) -> usize {
        self.batch.bytes().len()
    }

    fn send_time(&self) -> Nanos {
        let Portable { own, by_udp, .. } = &*self.platform;
        SEND_TIME + DATAGRAM_TIME * by_udp.len() as Nanos + own.carrier.as_ref().map_or(0, Carrier::send_time)
    }

    /// A refused datagram does not hold up the rest.
    fn send(self) {
        let Portable { own, by_udp, unlogged, .. } = self.platform;
        for packet in by_udp.iter().map(|&place| &self.batch.packets()[place]) {
            if let Err(error) = own.port.send(&self.batch.bytes()[packet.offset..][..packet.len], packet.to) {
                own.shared.gauges.send_errors.fetch_add(1, Relaxed);
                *unlogged = Some((packet.to, error));
            }
        }
        own.carrier.iter_mut().for_each(Carrier::send);
    }
}
