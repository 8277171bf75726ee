//! The first transmitter: the epoch loop over the NIC and the cycle counter, with interrupts off.
//!
//! The NIC is read just after a boundary, and a packet is stamped with that boundary, so that the stamp cannot show how
//! long a batch took to prepare.

use std::net::SocketAddr;

use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};
use pacer_admin::{Reply, Settings, Status};
use pacer_engine::{Batch, Engine, TenantId};
use pacer_epoch::{Control, EpochLoop, Pause, Platform, RateLimit, Release};
use pacer_nic::{Device, Gateways, Link, Nic, TxQueue};
use pacer_timing::{Clock, CycleClock, Grid, ReleaseBarrier, Wait};

use crate::clock::CoreClock;
use crate::cores::Cores;
use crate::machine::ivshmem::Region;
use crate::machine::{entropy, hermit};
use crate::nic_monitor::NicMonitor;
use crate::outbox::Outbox;
use crate::queues::{ControlRequest, LogEvent, Queues, put, take};
use crate::tenants::Tenants;

/// With an epoch this long, a core halts while it waits, and spins only through the margin.
const HALTING_EPOCH: Nanos = MILLIS;

/// On a shared core, the time after each batch that is left for receiving and for the control thread.
const REST: Nanos = 300 * MICROS;

/// ARP, neighbour discovery and ICMP frames in the first queue's batch, on top of `batch_limit`.
const CONTROL_LIMIT: usize = 8;

/// What the transmitter owns.
pub(crate) struct Hardware {
    pub(crate) nic: Device,
    pub(crate) regions: Vec<Region>,
    pub(crate) clock: CycleClock,
    /// Whether the control thread runs on the same core.
    pub(crate) shared_core: bool,
}

impl Hardware {
    fn core_clock(&self, settings: &Settings) -> CoreClock {
        CoreClock { cycles: self.clock, halts: self.shared_core || settings.engine.epoch >= HALTING_EPOCH }
    }
}

/// Waits to be configured, and then runs epochs.
pub(crate) fn run(mut hardware: Hardware, mut cores: Cores, queues: &Queues) -> ! {
    loop {
        let reply = match take(&queues.requests) {
            None => {
                hermit::sleep(MILLIS);
                continue;
            }
            Some(ControlRequest::Configure(settings)) => {
                match prepare(&settings, &mut hardware, &mut cores) {
                    Ok((engine, barrier)) => serve(hardware, cores, &settings, engine, barrier, queues),
                    Err(reason) => Reply::Refused(reason),
                }
            }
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

fn prepare(
    settings: &Settings,
    hardware: &mut Hardware,
    cores: &mut Cores,
) -> Result<(Engine<Region>, ReleaseBarrier), String> {
    let &Settings { engine: config, margin, max_margin, .. } = settings;
    let engine = Engine::with_cores(config, cores.pool.cores()).map_err(|error| error.to_string())?;
    let room = hardware
        .nic
        .tx_queues()
        .map(|mut queue| queue.room())
        .min()
        .unwrap_or(0)
        .saturating_sub(CONTROL_LIMIT);
    if config.batch_limit > room {
        return Err(format!("batch_limit is {}, but this NIC takes at most {room}", config.batch_limit));
    }
    let barrier = pacer_epoch::barrier(config.epoch, hardware.clock.now(), (margin, max_margin), Wait::Spin)?;
    cores.start(hardware.core_clock(settings).halts)?;
    Ok((engine, barrier))
}

fn serve(
    hardware: Hardware,
    cores: Cores,
    settings: &Settings,
    mut engine: Engine<Region>,
    barrier: ReleaseBarrier,
    queues: &Queues,
) -> ! {
    let clock = hardware.core_clock(settings);
    let Hardware { mut nic, regions, shared_core, .. } = hardware;
    let (grid, rest) = (barrier.grid(), if shared_core { REST } else { 0 });
    let mut epochs = EpochLoop::new(&engine, barrier, rest);
    let link = Link::new(nic.mac(), Gateways { v4: settings.gateway, v6: settings.gateway6 });
    let mut transmitter = Transmitter {
        queues,
        monitor: NicMonitor::new(&mut nic),
        nic,
        cores,
        outboxes: (0..engine.cores()).map(|_| Outbox::new(settings.engine.batch_limit)).collect(),
        clock,
        grid,
        rest,
        next_poll: 0,
        tenants: Tenants::new(link, &regions),
        control_staged: false,
        fault_checks: RateLimit::default(),
    };
    queues.log(LogEvent::Configured { transmitters: engine.cores(), halts: clock.halts });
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
    cores: Cores,
    /// By core.
    outboxes: Vec<Outbox>,
    clock: CoreClock,
    grid: Grid,
    rest: Nanos,
    /// When the NIC is to be read again.
    next_poll: Nanos,
    tenants: Tenants,
    /// Whether the link layer has staged frames of its own, on the first queue, for the next batch.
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
        self.control_staged = self.tenants.link.stage_control(&mut self.nic, boundary, CONTROL_LIMIT) > 0;
        input_pending || self.control_staged
    }

    fn fork<T: Send>(
        &mut self,
        items: impl Iterator<Item = Option<T>>,
        job: impl Fn(T, CoreClock, &mut dyn FnMut() -> u64) + Sync,
    ) {
        let clock = self.clock;
        self.cores.pool.run(items, |item| job(item, clock, &mut entropy::word));
    }

    fn send(&mut self, batches: &[Batch], releases: &mut [Release], boundary: Nanos) {
        let Self { nic, cores, outboxes, clock, tenants, control_staged, monitor, .. } = self;
        for ((mut queue, outbox), batch) in nic.tx_queues().zip(&mut *outboxes).zip(batches) {
            outbox.route(&mut tenants.link, &mut queue, batch, boundary);
        }
        // The first core comes first, and takes the link layer's own frames.
        let work = batches.iter().zip(nic.tx_queues().zip(&mut *outboxes).zip(releases));
        let work = work.map(|it| (std::mem::take(control_staged) || !it.0.is_empty()).then_some(it));
        let clock = *clock;
        cores
            .pool
            .run(work, |(batch, ((queue, outbox), release))| release.run(outbox.stage(queue, batch), &clock));
        outboxes.iter_mut().flat_map(Outbox::take_errors).for_each(|error| monitor.count_unsent(error));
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
