//! The epoch thread.
//!
//! ```text
//!   sleep  | prepare, stage |  sleep  | prime, spin | send | wake guests, receive |  sleep
//!          ^ lead                     ^ margin, and more after a pause
//!                                                   ^ boundary
//! ```
//!
//! Only the preparing touches secrets, and the gate hides how long it took. Receiving comes just
//! after a release, where there is most time to spare, so that a flood does not eat the margin.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pacer_engine::{Batch, Engine, TenantConfig, TenantId};
use pacer_timing::{Clock, Gate, Nanos};

use crate::Settings;
use crate::clock::Monotonic;
use crate::control::{Desk, Reply, Request};
use crate::net::{Datagram, Inbox, Outbox, Socket};
use crate::poller::Poller;
use crate::region::Region;
use crate::status::{Gauges, Standing};
use crate::tenant::{Resources, invalid};
use crate::worker::{Note, Worker};

/// Preparing starts at most this long before the margin: time to wake up and seal a full batch of
/// the default size. A guest must have its cells in place by then.
pub(crate) const HEAD_START: Nanos = 200_000;

/// Datagrams read at a time, unless two full batches are more.
const RECEIVE_LIMIT: usize = 256;

/// The longest that a departing tenant waits for its closing notes to find room in a batch.
const LINGER: Nanos = 200_000_000;

/// How often faults are looked for.
const INSPECTION: Nanos = 100_000_000;

/// The least time between log lines about failed sends.
const QUIET: Nanos = 10_000_000_000;

struct Tenant {
    id: TenantId,
    resources: Box<Resources>,
    /// When it goes at the latest, once it has been told to.
    leaves_by: Option<Nanos>,
    logged_gso: bool,
    logged_fault: bool,
}

impl AsMut<Socket> for Tenant {
    fn as_mut(&mut self) -> &mut Socket {
        &mut self.resources.socket
    }
}

/// What the epoch thread is given to start with.
pub(crate) struct Parts {
    pub(crate) engine: Engine<Region>,
    pub(crate) gate: Gate,
    pub(crate) poller: Poller,
    pub(crate) desk: Desk,
    pub(crate) worker: Worker,
    pub(crate) gauges: Arc<Gauges>,
}

pub(crate) struct EpochLoop {
    parts: Parts,
    batch: Batch,
    batch_limit: usize,
    inbox: Inbox,
    outbox: Outbox,
    /// In the order of their ids. A tenant's place here is its token in the poller.
    tenants: Vec<Tenant>,
    /// The last boundary used.
    boundary: Nanos,
    /// The boundary at which the engine next has something due.
    due: Nanos,
    /// The engine has had input since it last prepared a batch.
    stirred: bool,
    leaving: bool,
    stopping: bool,
    next_inspection: Nanos,
    next_complaint: Nanos,
}

impl EpochLoop {
    pub(crate) fn new(parts: Parts, settings: &Settings) -> Self {
        let config = &settings.engine;
        Self {
            parts,
            batch: Batch::new(config),
            batch_limit: config.batch_limit,
            inbox: Inbox::new(),
            outbox: Outbox::new(config.batch_limit, settings.spin),
            tenants: Vec::new(),
            boundary: 0,
            due: Nanos::MAX,
            stirred: true,
            leaving: false,
            stopping: false,
            next_inspection: 0,
            next_complaint: 0,
        }
    }

    pub(crate) fn run(mut self) {
        while !(self.stopping && self.tenants.is_empty()) {
            let boundary = self.await_epoch();
            self.transmit(boundary);
            self.wake_guests();
            self.see_off();
            self.take_input();
            self.inspect();
        }
    }

    /// Sleeps until it is time to prepare a batch, and returns that batch's boundary.
    ///
    /// Once stirred it stops listening, so no stream of packets or rings wakes it more than twice
    /// in an epoch.
    fn await_epoch(&mut self) -> Nanos {
        let (grid, margin) = (self.parts.gate.grid(), self.parts.gate.margin());
        let lead = margin + HEAD_START;
        while !self.stirred && self.parts.poller.wait(self.due.saturating_sub(lead)) {
            self.take_input();
        }
        let mut boundary = self.due;
        if self.stirred {
            boundary = boundary.min(grid.after(self.boundary.max(Monotonic.now() + margin)));
            let start = boundary.saturating_sub(lead);
            if start > Monotonic.now() {
                Monotonic.sleep_until(start);
            }
        }
        boundary
    }

    /// Plans, fills, seals, masks and releases one batch.
    fn transmit(&mut self, intended: Nanos) {
        let Parts { engine, gate, worker, gauges, .. } = &mut self.parts;
        let (grid, noise) = (gate.grid(), entropy().into());
        // After a stall, one batch for the next boundary takes the place of those that went by.
        let started = Monotonic.now();
        self.boundary = grid.after(started).max(intended);
        engine.prepare(self.boundary, &mut self.batch, || pacer_cpu::random().unwrap_or_else(entropy));

        if !self.batch.is_empty() {
            let datagrams = self.batch.packets().iter().filter_map(|packet| {
                let socket = find(&self.tenants, packet.tenant)?;
                Some(Datagram { socket, to: packet.to, offset: packet.offset, len: packet.len })
            });
            self.outbox.load(datagrams);
            let ready = self.outbox.stage(&mut self.tenants, self.batch.bytes(), self.boundary);
            let (departure, refused) = ready.release(&mut self.tenants, gate, started, self.boundary, noise);
            self.boundary = departure.boundary;

            let epochs_late = grid.epochs_between(intended, departure.boundary);
            if epochs_late > 0 {
                engine.missed(epochs_late);
                gauges.missed.fetch_add(1, Relaxed);
            }
            gauges.epochs.fetch_add(1, Relaxed);
            gauges.margin.store(gate.margin(), Relaxed);
            if let Some((to, error)) = refused.last {
                gauges.send_errors.fetch_add(refused.count as u64, Relaxed);
                if self.boundary >= self.next_complaint {
                    self.next_complaint = self.boundary + QUIET;
                    worker.note(Note::SendFailed { to, error });
                }
            }
        }
        self.due = grid.at_or_after(engine.next_due()).max(grid.after(self.boundary));
        self.stirred = self.leaving;
    }

    /// Feeds the engine a bounded amount of what has come from the network, the worker and control.
    fn take_input(&mut self) {
        let Parts { engine, poller, worker, gauges, .. } = &mut self.parts;
        let limit = RECEIVE_LIMIT.max(2 * self.batch_limit);
        self.stirred |= poller.ready(|index, sharers| {
            let tenant = &mut self.tenants[index];
            let count =
                self.inbox.drain(&mut tenant.resources.socket, limit / sharers, |from, datagram, stamp| {
                    engine.receive(tenant.id, from, datagram, stamp)
                });
            gauges.received.fetch_add(count as u64, Relaxed);
        });
        while let Some(outcome) = worker.outcome() {
            engine.finish(outcome);
            self.stirred = true;
        }
        worker.submit(|| engine.poll_job());
        if let Some(request) = self.parts.desk.next() {
            self.serve(request);
            self.stirred = true;
        }
    }

    fn wake_guests(&mut self) {
        while let Some(id) = self.parts.engine.poll_wakeup() {
            if let Some(index) = find(&self.tenants, id) {
                self.tenants[index].resources.wake.raise();
            }
        }
    }

    fn serve(&mut self, request: Request) {
        let reply = match request {
            Request::Add { resources, config, generation } => self.admit(resources, config, generation),
            Request::Remove(id) => match find(&self.tenants, id) {
                // `see_off` answers.
                Some(index) => return self.give_notice(index),
                None => Reply::Removed(None),
            },
            Request::Census(mut census) => {
                let engine = &self.parts.engine;
                census.extend(self.tenants.iter().filter_map(|&Tenant { id, .. }| {
                    Some(Standing { tenant: id, traffic: engine.traffic(id)?, fault: engine.fault(id) })
                }));
                Reply::Census(census)
            }
            Request::Ledger => Reply::Ledger(Box::new(self.parts.engine.ledger())),
            Request::Drain => Reply::Draining(self.parts.engine.drain()),
            Request::Stop => {
                self.stopping = true;
                return (0..self.tenants.len()).for_each(|index| self.give_notice(index));
            }
        };
        self.parts.desk.answer(reply);
    }

    fn admit(&mut self, resources: Box<Resources>, config: TenantConfig, generation: u64) -> Reply {
        let Parts { engine, poller, .. } = &mut self.parts;
        let admitted = poller
            .add(&resources, self.tenants.len())
            .and_then(|()| engine.add_tenant(resources.region.clone(), config, generation).map_err(invalid));
        let id = match admitted {
            Ok(id) => id,
            Err(error) => {
                poller.remove(&resources);
                return Reply::Refused(error, resources);
            }
        };
        let index = self.tenants.partition_point(|tenant| tenant.id < id);
        let logged_gso = resources.socket.gso;
        self.tenants
            .insert(index, Tenant { id, resources, leaves_by: None, logged_gso, logged_fault: false });
        self.renumber(index);
        Reply::Added(id)
    }

    fn give_notice(&mut self, index: usize) {
        let tenant = &mut self.tenants[index];
        self.parts.engine.close_tunnels(tenant.id);
        tenant.leaves_by = Some(Monotonic.now() + LINGER);
        self.leaving = true;
    }

    /// Removes tenants whose closing notes have gone, as a batch with room to spare shows.
    fn see_off(&mut self) {
        let flushed = self.batch.packets().len() < self.batch_limit;
        while self.leaving
            && let Some(index) = self
                .tenants
                .iter()
                .rposition(|tenant| tenant.leaves_by.is_some_and(|by| flushed || by <= self.boundary))
        {
            let Tenant { id, resources, .. } = self.tenants.remove(index);
            self.parts.engine.remove_tenant(id);
            self.parts.poller.remove(&resources);
            self.renumber(index);
            self.leaving = self.tenants.iter().any(|tenant| tenant.leaves_by.is_some());
            self.parts.desk.answer(Reply::Removed(Some(resources)));
        }
    }

    /// The tenants from `first` on have moved.
    fn renumber(&mut self, first: usize) {
        for (index, tenant) in self.tenants.iter().enumerate().skip(first) {
            self.parts.poller.moved(&tenant.resources, index);
        }
        self.publish_tenants();
    }

    fn publish_tenants(&self) {
        let all = |has: fn(&Socket) -> bool| {
            !self.tenants.is_empty() && self.tenants.iter().all(|tenant| has(&tenant.resources.socket))
        };
        self.parts.gauges.tenants.store(self.tenants.len() as u64, Relaxed);
        self.parts.gauges.gso.store(all(|socket| socket.gso), Relaxed);
        self.parts.gauges.gro.store(all(|socket| socket.gro), Relaxed);
    }

    /// Now and then, looks for news to log.
    fn inspect(&mut self) {
        if self.boundary < self.next_inspection {
            return;
        }
        self.next_inspection = self.boundary + INSPECTION;
        for tenant in &mut self.tenants {
            let socket = &tenant.resources.socket;
            if std::mem::replace(&mut tenant.logged_gso, socket.gso) != socket.gso {
                self.parts.worker.note(Note::SegmentationOff { tenant: socket.address });
            }
            let fault = self.parts.engine.fault(tenant.id);
            if !std::mem::replace(&mut tenant.logged_fault, fault.is_some())
                && let Some(fault) = fault
            {
                self.parts.worker.note(Note::CutOff { tenant: socket.address, fault });
            }
        }
        self.publish_tenants();
    }
}

fn find(tenants: &[Tenant], id: TenantId) -> Option<usize> {
    tenants.binary_search_by_key(&id, |tenant| tenant.id).ok()
}

/// From the kernel each time, because it reseeds when a snapshot is restored and we would not.
fn entropy() -> u64 {
    getrandom::u64().expect("the kernel's generator worked at start-up")
}
