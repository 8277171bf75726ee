//! The transmitter: the epoch loop over the NIC and the cycle counter, with interrupts off.
//!
//! The NIC is read just after a boundary, and a packet is stamped with that boundary, so that the stamp cannot show how
//! long a batch took to prepare.

use std::net::SocketAddr;

use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};
use pacer_admin::{Reply, Settings, Status};
use pacer_engine::{Batch, Engine, TenantId};
use pacer_epoch::{Control, EpochLoop, Pause, Platform, RateLimit, Release, Staged};
use pacer_nic::{Device, Gateways, Link, Nic};
use pacer_timing::{Clock, CycleClock, Grid, ReleaseBarrier, Wait};

use crate::clock::CoreClock;
use crate::machine::ivshmem::Region;
use crate::machine::{entropy, hermit};
use crate::nic_monitor::NicMonitor;
use crate::queues::{ControlRequest, LogEvent, Queues, put, take};
use crate::tenants::Tenants;

/// With an epoch this long, the core halts while it waits, and spins only through the margin.
const HALTING_EPOCH: Nanos = MILLIS;

/// On a shared core, the time after each batch that is left for receiving and for the control thread.
const REST: Nanos = 300 * MICROS;

/// ARP, neighbour discovery and ICMP frames in a batch, on top of `batch_limit`.
const CONTROL_LIMIT: usize = 8;

/// What the transmitter owns.
pub(crate) struct Hardware {
    pub(crate) nic: Device,
    pub(crate) regions: Vec<Region>,
    pub(crate) clock: CycleClock,
    /// Whether the control thread runs on the same core.
    pub(crate) shared_core: bool,
}

/// Waits to be configured, and then runs epochs.
pub(crate) fn run(mut hardware: Hardware, queues: &Queues) -> ! {
    loop {
        let reply = match take(&queues.requests) {
            None => {
                hermit::sleep(MILLIS);
                continue;
            }
            Some(ControlRequest::Configure(settings)) => match check(&settings, &mut hardware) {
                Ok((engine, barrier)) => serve(hardware, &settings, engine, barrier, queues),
                Err(reason) => Reply::Refused(reason),
            },
            Some(ControlRequest::Status) => {
                Reply::Status(Status { link: hardware.nic.link_up(), ..Status::default() })
            }
            Some(ControlRequest::Drain) => Reply::Draining(0),
            Some(ControlRequest::Add(_) | ControlRequest::Remove { .. }) => {
                Reply::Refused("configure the shaper first".into())
            }
        };
        queues.reply(reply);
    }
}

fn check(settings: &Settings, hardware: &mut Hardware) -> Result<(Engine<Region>, ReleaseBarrier), String> {
    let &Settings { engine: config, margin, max_margin, .. } = settings;
    let engine = Engine::new(config).map_err(|error| error.to_string())?;
    let room = hardware.nic.room().saturating_sub(CONTROL_LIMIT);
    if config.batch_limit > room {
        return Err(format!("batch_limit is {}, but this NIC takes at most {room}", config.batch_limit));
    }
    Ok((engine, pacer_epoch::barrier(config.epoch, hardware.clock.now(), (margin, max_margin), Wait::Spin)?))
}

fn serve(
    Hardware { mut nic, regions, clock, shared_core }: Hardware,
    settings: &Settings,
    mut engine: Engine<Region>,
    barrier: ReleaseBarrier,
    queues: &Queues,
) -> ! {
    let clock = CoreClock { cycles: clock, halts: shared_core || settings.engine.epoch >= HALTING_EPOCH };
    let (grid, rest) = (barrier.grid(), if shared_core { REST } else { 0 });
    let mut epochs = EpochLoop::new(&engine, barrier, rest);
    let link = Link::new(nic.mac(), Gateways { v4: settings.gateway, v6: settings.gateway6 });
    let mut transmitter = Transmitter {
        queues,
        monitor: NicMonitor::new(&mut nic),
        nic,
        clock,
        grid,
        rest,
        next_poll: 0,
        tenants: Tenants::new(link, &regions),
        control_staged: false,
        fault_checks: RateLimit::default(),
    };
    queues.log(LogEvent::Configured { halts: clock.halts });
    queues.reply(Reply::Done);
    loop {
        clock.sleep_until(match epochs.step(&mut engine, &mut transmitter) {
            Pause::Sleep(until) => until,
            // The NIC raises no interrupt, so it is polled at each boundary.
            Pause::Listen(until) => until.min(transmitter.next_poll),
        });
    }
}

struct Transmitter<'a> {
    queues: &'a Queues,
    nic: Device,
    clock: CoreClock,
    grid: Grid,
    rest: Nanos,
    /// When the NIC is to be read again.
    next_poll: Nanos,
    tenants: Tenants,
    /// Whether the link layer has staged frames of its own for the next batch.
    control_staged: bool,
    monitor: NicMonitor,
    fault_checks: RateLimit<SECONDS>,
}

impl Transmitter<'_> {
    /// Returns whether the request calls for a batch, or why it is refused.
    fn handle(
        &mut self,
        request: ControlRequest,
        engine: &mut Engine<Region>,
        control: &mut Control,
    ) -> Result<bool, String> {
        match request {
            ControlRequest::Configure(_) => {
                return Err("the shaper is already configured: restart it to change that".into());
            }
            ControlRequest::Add(tenant) => {
                self.tenants.add(engine, &tenant, &self.nic)?;
                self.queues.log(LogEvent::Added { region: tenant.region });
                self.queues.reply(Reply::Done);
            }
            // `tenant_removed` replies.
            ControlRequest::Remove { region } => {
                control.remove_tenant(engine, self.tenants.in_region(region)?, self.clock.now());
            }
            ControlRequest::Drain => self.queues.reply(Reply::Draining(engine.drain())),
            ControlRequest::Status => {
                let Control { epochs, missed, margin, .. } = *control;
                let (link, tenants) = (self.monitor.link_up(), self.tenants.status(engine));
                self.queues.reply(Reply::Status(Status { epochs, missed, margin, link, tenants }));
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Platform for Transmitter<'_> {
    type Region = Region;
    type Clock = CoreClock;

    fn clock(&self) -> CoreClock {
        self.clock
    }

    fn entropy(&mut self) -> u64 {
        entropy::word()
    }

    fn receive(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> Option<Nanos> {
        // The last boundary, so that the stamp does not show how long the last send took.
        let (next, mut any) = (self.grid.after(self.clock.now()), false);
        let stamp = next.saturating_sub(self.grid.epoch());
        let shed = self.tenants.link.receive_from(&mut self.nic, limit, stamp, |tenant, from, datagram| {
            deliver(tenant, from, datagram, stamp);
            any = true;
        });
        self.monitor.count_shed(shed);
        let due = std::mem::replace(&mut self.next_poll, self.grid.after(self.clock.now() + self.rest));
        any.then_some(due)
    }

    fn control(&mut self, engine: &mut Engine<Region>, control: &mut Control) -> bool {
        let (now, mut input_pending) = (self.clock.now(), false);
        while let Some(outcome) = take(&self.queues.outcomes) {
            engine.finish(outcome);
            input_pending = true;
        }
        while let Some(job) = engine.poll_job() {
            put(&self.queues.jobs, job);
        }
        let boundary = self.grid.after(now).saturating_sub(self.grid.epoch());
        self.monitor.check(&mut self.nic, boundary, self.queues);
        if self.fault_checks.allows(now) {
            self.tenants.log_faults(engine, self.queues);
        }
        match take(&self.queues.requests).map(|request| self.handle(request, engine, control)) {
            Some(Ok(calls_for_batch)) => input_pending |= calls_for_batch,
            Some(Err(reason)) => self.queues.reply(Reply::Refused(reason)),
            None => {}
        }
        self.control_staged = self.tenants.link.stage_control(&mut self.nic, now, CONTROL_LIMIT) > 0;
        input_pending || self.control_staged
    }

    fn send(&mut self, batches: &[Batch], releases: &mut [Release], boundary: Nanos) {
        let batch = &batches[0];
        if !std::mem::take(&mut self.control_staged) && batch.is_empty() {
            return;
        }
        self.nic.room();
        for packet in batch.packets() {
            let (link, datagram) = (&mut self.tenants.link, batch.datagram(packet));
            if let Err(error) =
                link.stage_datagram(&mut self.nic, packet.tenant, packet.to, datagram, boundary)
            {
                self.monitor.count_unsent(error);
            }
        }
        releases[0].run(StagedFrames { nic: &mut self.nic, bytes: batch.bytes().len() }, &self.clock);
    }

    /// A plain ivshmem device has no interrupt, so guests poll.
    fn wake_guests(&mut self, _: impl Iterator<Item = TenantId>) {}

    fn tenant_removed(&mut self, tenant: TenantId) {
        if let Some(region) = self.tenants.vacate(tenant) {
            self.queues.log(LogEvent::Removed { region });
            self.queues.reply(Reply::Done);
        }
    }
}

struct StagedFrames<'a> {
    nic: &'a mut Device,
    bytes: usize,
}

impl Staged for StagedFrames<'_> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn send(self) {
        self.nic.release();
    }
}
