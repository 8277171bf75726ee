//! The epoch thread: the epoch loop for one tenant, over one [`Port`].

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{MICROS, Nanos, SECONDS};
use pacer_engine::{Batch, Engine, TenantId};
use pacer_epoch::{Control, EpochLoop, Pause, Platform, RateLimit, Staged};
use pacer_timing::Clock;

use super::alarm::Trigger;
use super::clock::{Monotonic, now};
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
    logged_fault: bool,
    send_warnings: RateLimit<{ 10 * SECONDS }>,
    /// The last refusal since the last warning.
    unlogged: Option<(SocketAddr, io::Error)>,
}

impl Portable {
    /// Runs epochs until it has been told to stop and its tenant is gone.
    pub(super) fn run(own: Resources, mut epochs: EpochLoop, mut engine: Engine<Region>) {
        let (clock, stage, send_warnings) = (Monotonic::new(), Stage::Serving, RateLimit::default());
        let mut platform = Self { own, clock, stage, logged_fault: false, send_warnings, unlogged: None };
        loop {
            match epochs.step(&mut engine, &mut platform) {
                _ if platform.stage == Stage::Stopped => return,
                Pause::Sleep(until) => platform.clock.sleep_until(until),
                Pause::Listen(until) => platform.clock.listen_until(until, &platform.own.input),
            }
        }
    }

    /// Updates the gauges, and logs refused sends and a guest that has been cut off.
    fn report(&mut self, engine: &Engine<Region>, control: &Control) {
        let Resources { tenant, port, worker, shared, .. } = &mut self.own;
        shared.gauges.epochs.store(control.epochs, Relaxed);
        shared.gauges.missed.store(control.missed, Relaxed);
        shared.gauges.margin.store(control.margin, Relaxed);
        if let Some((to, error)) = self.unlogged.take_if(|_| self.send_warnings.allows(now())) {
            worker.log(LogEvent::SendFailed { to, error, total: shared.gauges.send_errors.load(Relaxed) });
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
        for _ in 0..limit {
            let Some((from, datagram, stamp)) = self.own.port.receive() else { break };
            since = Some(since.map_or(stamp, |since| since.min(stamp)));
            deliver(self.own.tenant, from, datagram, stamp);
            self.own.shared.gauges.received.fetch_add(1, Relaxed);
        }
        since
    }

    fn control(&mut self, engine: &mut Engine<Region>, control: &mut Control) -> bool {
        let mut input_pending = false;
        while let Some(outcome) = self.own.worker.outcome() {
            engine.finish(outcome);
            input_pending = true;
        }
        self.own.worker.submit(|| engine.poll_job());
        if engine.take_port_change(self.own.tenant) {
            // If there is no other port to be had, the old one may still work.
            let _ = self.own.port.rebind();
        }
        self.report(engine, control);
        if self.stage == Stage::Serving && self.own.shared.must_stop.load(Relaxed) {
            self.stage = Stage::Closing;
            control.remove_tenant(engine, self.own.tenant, now());
        }
        input_pending
    }

    fn stage<'a>(&'a mut self, batch: &'a Batch, _: Nanos) -> Option<impl Staged + 'a> {
        (!batch.is_empty()).then_some(StagedBatch { batch, platform: self })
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
        SEND_TIME + DATAGRAM_TIME * self.batch.packets().len() as Nanos
    }

    /// A refused datagram does not hold up the rest.
    fn send(self) {
        let Portable { own, unlogged, .. } = self.platform;
        for packet in self.batch.packets() {
            if let Err(error) = own.port.send(&self.batch.bytes()[packet.offset..][..packet.len], packet.to) {
                own.shared.gauges.send_errors.fetch_add(1, Relaxed);
                *unlogged = Some((packet.to, error));
            }
        }
    }
}
