//! The transmitter, which runs with interrupts off.
//!
//! ```text
//!   wait  | prepare, stage |  wait  | spin | release | receive, orders |  wait
//!         ^ lead                    ^ margin
//!                                          ^ boundary
//! ```
//!
//! Only the preparing touches secrets, and the gate hides how long it took. The NIC is read just after a
//! boundary and at no other time, so that a packet's timestamp cannot show that either.

use pacer_abi::{MICROS, MILLIS, Nanos, SECONDS};
use pacer_admin::{Reply, Settings, Status};
use pacer_engine::{Batch, Engine};
use pacer_nic::{Device, Gateways, Link, Nic};
use pacer_timing::{Clock, CycleClock, Gate, Grid, Margin, Wait};

use crate::clock::CoreClock;
use crate::machine::ivshmem::Region;
use crate::machine::{entropy, hermit};
use crate::queues::{Note, Order, Queues, put, take};
use crate::tenants::Tenants;

/// Preparing starts this long before the margin. A guest must have its cells in place by then.
const HEAD_START: Nanos = 200 * MICROS;

/// With an epoch this long, the core halts while it waits, and spins only through the margin.
const HALTING_EPOCH: Nanos = MILLIS;

/// On a shared core, the time after each batch that is left for receiving and for the control thread.
const REST: Nanos = 300 * MICROS;

/// A spin that ends later than this was preempted by the host.
const TOLERANCE: Nanos = 10 * MICROS;

const LONGEST_MARGIN: Nanos = 100 * MILLIS;

/// Frames read in an epoch, unless two full batches are more.
const RECEIVE_LIMIT: usize = 256;

/// ARP, neighbour discovery and ICMP frames in a batch, on top of `batch_limit`.
const CONTROL_LIMIT: usize = 8;

/// How often the link and the guests' faults are looked at.
const INSPECTION: Nanos = SECONDS;

/// The least time between log lines about failed sends.
const QUIET: Nanos = 10 * SECONDS;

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
        let reply = match take(&queues.orders) {
            None => {
                hermit::sleep(MILLIS);
                continue;
            }
            Some(Order::Configure(settings)) => match check(&settings, &mut hardware) {
                Ok((engine, gate)) => Transmitter::new(hardware, &settings, engine, gate, queues).run(),
                Err(reason) => Reply::Refused(reason),
            },
            Some(Order::Status) => {
                Reply::Status(Status { link: hardware.nic.link_up(), ..Status::default() })
            }
            Some(Order::Drain) => Reply::Draining(0),
            Some(Order::Add(_) | Order::Remove { .. }) => Reply::Refused("configure the shaper first".into()),
        };
        queues.reply(reply);
    }
}

fn check(settings: &Settings, hardware: &mut Hardware) -> Result<(Engine<Region>, Gate), String> {
    let &Settings { engine: config, margin, max_margin, .. } = settings;
    let engine = Engine::new(config).map_err(|error| error.to_string())?;
    let room = hardware.nic.room().saturating_sub(CONTROL_LIMIT);
    if config.batch_limit > room {
        return Err(format!("batch_limit is {}, but this NIC takes at most {room}", config.batch_limit));
    }
    let grid = Grid::new(config.epoch, hardware.clock.now()).ok_or("epoch is zero")?;
    let margin = Margin::new(margin, max_margin).filter(|_| max_margin <= LONGEST_MARGIN).ok_or_else(|| {
        format!("margin is {margin} ns and max_margin is {max_margin} ns: choose 0 < margin <= max_margin <= 100ms")
    })?;
    Ok((engine, Gate::new(grid, margin, Wait::Spin, TOLERANCE)))
}

struct Transmitter<'a> {
    queues: &'a Queues,
    nic: Device,
    clock: CoreClock,
    gate: Gate,
    tenants: Tenants,
    batch: Batch,
    batch_limit: usize,
    rest: Nanos,
    /// The last boundary used.
    boundary: Nanos,
    /// The boundary at which the engine next has something due.
    due: Nanos,
    /// There has been input since the last batch.
    stirred: bool,
    /// The link layer has staged frames for the next batch.
    control_staged: bool,
    epochs: u64,
    missed: u64,
    link_up: bool,
    next_inspection: Nanos,
    next_complaint: Nanos,
}

impl<'a> Transmitter<'a> {
    fn new(
        hardware: Hardware,
        settings: &Settings,
        engine: Engine<Region>,
        gate: Gate,
        queues: &'a Queues,
    ) -> Self {
        let Hardware { mut nic, regions, clock, shared_core } = hardware;
        let link = Link::new(nic.mac(), Gateways { v4: settings.gateway, v6: settings.gateway6 });
        Self {
            queues,
            link_up: nic.link_up(),
            nic,
            clock: CoreClock { cycles: clock, halts: shared_core || settings.engine.epoch >= HALTING_EPOCH },
            gate,
            tenants: Tenants::new(engine, link, &regions),
            batch: Batch::new(&settings.engine),
            batch_limit: settings.engine.batch_limit,
            rest: if shared_core { REST } else { 0 },
            boundary: 0,
            due: Nanos::MAX,
            stirred: true,
            control_staged: false,
            epochs: 0,
            missed: 0,
            next_inspection: 0,
            next_complaint: 0,
        }
    }

    fn run(mut self) -> ! {
        self.queues.note(Note::Configured { halts: self.clock.halts });
        self.queues.reply(Reply::Done);
        loop {
            let (grid, margin, now) = (self.gate.grid(), self.gate.margin(), self.clock.now());
            let lead = margin + HEAD_START;
            let mut intended = self.due;
            if self.stirred {
                intended = intended.min(grid.after(self.boundary.max(now + margin)));
            }
            if self.rest > 0 {
                intended = intended.max(grid.after(self.boundary + self.rest + lead));
            }

            let start = intended.saturating_sub(lead);
            let poll = grid.after(now + self.rest);
            if !self.stirred && poll < start {
                self.clock.sleep_until(poll);
            } else {
                self.clock.sleep_until(start);
                self.transmit(intended);
            }
            self.take_input();
        }
    }

    /// Plans, fills, seals, masks and releases one batch. It returns on a boundary, even with nothing to send.
    fn transmit(&mut self, intended: Nanos) {
        let Tenants { engine, link, .. } = &mut self.tenants;
        let (grid, noise) = (self.gate.grid(), entropy::word().into());
        // After a stall, one batch for the next boundary takes the place of those that went by.
        let started = self.clock.now();
        self.boundary = grid.after(started).max(intended);
        engine.prepare(self.boundary, &mut self.batch, entropy::word);

        if std::mem::take(&mut self.control_staged) || !self.batch.is_empty() {
            let mut failure = None;
            self.nic.room();
            for packet in self.batch.packets() {
                let datagram = self.batch.datagram(packet);
                let staged =
                    link.stage_datagram(&mut self.nic, packet.tenant, packet.to, datagram, self.boundary);
                failure = staged.err().or(failure);
            }
            self.gate.level(&self.clock, started, self.batch.bytes().len(), self.boundary);
            self.boundary =
                self.gate.release(&self.clock, self.boundary, noise, || self.nic.release()).boundary;

            self.epochs += 1;
            let epochs_late = grid.epochs_between(intended, self.boundary);
            if epochs_late > 0 {
                engine.missed(epochs_late);
                self.missed += 1;
            }
            if let Some(error) = failure.filter(|_| self.boundary >= self.next_complaint) {
                self.next_complaint = self.boundary + QUIET;
                self.queues.note(Note::SendFailed(error));
            }
        } else {
            // An empty batch can overrun too, which puts off the next reading of the NIC and the slots due next.
            let ready = grid.at_or_after(self.clock.now());
            if ready > self.boundary {
                engine.missed(grid.epochs_between(self.boundary, ready));
                self.boundary = ready;
            }
            self.clock.sleep_until(self.boundary);
        }
        self.due = grid.at_or_after(engine.next_due()).max(grid.after(self.boundary));
        self.tenants.see_off(self.batch.packets().len() < self.batch_limit, self.boundary, self.queues);
        self.stirred = self.tenants.is_leaving();
    }

    /// Feeds the engine a bounded amount of what has come from the network and from the other core.
    fn take_input(&mut self) {
        let now = self.clock.now();
        let Tenants { engine, link, .. } = &mut self.tenants;
        self.nic.receive(RECEIVE_LIMIT.max(2 * self.batch_limit), |frame| {
            if let Some((tenant, from, datagram)) = link.receive(frame, now) {
                engine.receive(tenant, from, datagram, now);
                self.stirred = true;
            }
        });
        while let Some(outcome) = take(&self.queues.outcomes) {
            engine.finish(outcome);
            self.stirred = true;
        }
        while let Some(job) = engine.poll_job() {
            put(&self.queues.jobs, job);
        }
        if now >= self.next_inspection {
            self.next_inspection = now + INSPECTION;
            self.inspect();
        }
        if let Some(order) = take(&self.queues.orders) {
            self.obey(order, now);
        }
        self.control_staged = self.tenants.link.stage_control(&mut self.nic, now, CONTROL_LIMIT) > 0;
        self.stirred |= self.control_staged;
    }

    fn inspect(&mut self) {
        let up = self.nic.link_up();
        if std::mem::replace(&mut self.link_up, up) != up {
            self.queues.note(Note::Link { up });
        }
        self.tenants.note_faults(self.queues);
    }

    fn obey(&mut self, order: Order, now: Nanos) {
        let result = match order {
            Order::Configure(_) => Err("the shaper is already configured: restart it to change that".into()),
            Order::Add(tenant) => self.tenants.add(&tenant, &self.nic).map(|()| {
                self.stirred = true;
                self.queues.note(Note::Added { region: tenant.region });
                self.queues.reply(Reply::Done);
            }),
            Order::Remove { region } => self.tenants.give_notice(region, now).map(|()| self.stirred = true),
            Order::Drain => {
                self.stirred = true;
                self.queues.reply(Reply::Draining(self.tenants.engine.drain()));
                Ok(())
            }
            Order::Status => {
                let Self { epochs, missed, link_up: link, .. } = *self;
                let (margin, tenants) = (self.gate.margin(), self.tenants.status());
                self.queues.reply(Reply::Status(Status { epochs, missed, margin, link, tenants }));
                Ok(())
            }
        };
        if let Err(reason) = result {
            self.queues.reply(Reply::Refused(reason));
        }
    }
}
