//! The machine under a simulated shaper: queues to and from the world, and key agreement.

use std::collections::VecDeque;
use std::net::SocketAddr;

use fastrand::Rng;
use pacer_abi::{Nanos, SECONDS};
use pacer_engine::{Batch, Engine, Job, MAX_CORES, TenantId};
use pacer_epoch::{Control, Platform, Release, Staged};
use pacer_timing::Clock;

use crate::node::Region;
use crate::scope;
use crate::stall::{Step, VirtualClock};

/// A datagram between one of a shaper's tenants and a peer.
pub(crate) struct Transit {
    pub(crate) tenant: TenantId,
    pub(crate) peer: SocketAddr,
    pub(crate) bytes: Vec<u8>,
    /// When it arrived or left.
    pub(crate) time: Nanos,
}

pub(crate) struct Machine {
    pub(crate) clock: VirtualClock,
    pub(crate) rng: Rng,
    /// Decides which core is quickest.
    pub(crate) races: Rng,
    /// Packets, by core.
    pub(crate) sent: [usize; MAX_CORES],
    pub(crate) inbox: VecDeque<Transit>,
    pub(crate) outbox: Vec<Transit>,
    pub(crate) woken: Vec<(TenantId, Nanos)>,
    /// Whether a doorbell has rung, or a test has changed the engine.
    pub(crate) notified: bool,
    /// What its wall clock read at time 0, in seconds since 1970.
    pub(crate) date: u64,
    pub(crate) jobs: VecDeque<Job>,
    /// How many jobs may still finish before the next batch.
    pub(crate) job_budget: usize,
}

impl Machine {
    pub(crate) fn new(clock: VirtualClock, rng: Rng) -> Self {
        let (inbox, outbox, woken, jobs) = Default::default();
        Self {
            clock,
            rng,
            races: Rng::with_seed(0),
            sent: [0; MAX_CORES],
            inbox,
            outbox,
            woken,
            notified: false,
            date: crate::DATE,
            jobs,
            job_budget: usize::MAX,
        }
    }

    pub(crate) fn has_input(&self) -> bool {
        self.notified || !self.inbox.is_empty()
    }
}

impl Platform for Machine {
    type Region = Region;
    type Clock = VirtualClock;

    fn clock(&self) -> VirtualClock {
        self.clock.clone()
    }

    fn entropy(&mut self) -> u64 {
        self.rng.u64(..)
    }

    fn receive(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> Option<Nanos> {
        let notified = std::mem::take(&mut self.notified).then(|| self.clock.now());
        let since = self.inbox.front().map(|datagram| datagram.time).or(notified);
        for mut datagram in self.inbox.drain(..limit.min(self.inbox.len())) {
            deliver(datagram.tenant, datagram.peer, &mut datagram.bytes, datagram.time);
        }
        self.clock.enter(Step::Receive);
        since
    }

    fn control(&mut self, engine: &mut Engine<Region>, _: &mut Control) -> bool {
        let mut any = false;
        loop {
            self.jobs.extend(std::iter::from_fn(|| engine.poll_job()));
            let Some(job) = self.jobs.pop_front_if(|_| self.job_budget > 0) else {
                return any || !self.jobs.is_empty();
            };
            engine.finish(
                job.run_at(self.date + self.clock.now() / SECONDS, std::array::from_fn(|_| self.rng.u8(..))),
            );
            (self.job_budget, any) = (self.job_budget - 1, true);
        }
    }

    /// The cores run in a random order, which must not matter.
    fn fork<T: Send>(
        &mut self,
        items: impl Iterator<Item = Option<T>>,
        job: impl Fn(T, VirtualClock, &mut dyn FnMut() -> u64) + Sync,
    ) {
        let mut items: Vec<_> = scope::run(false, || items.flatten().collect());
        self.races.shuffle(&mut items);
        self.clock
            .in_parallel(items.into_iter(), |item| job(item, self.clock.clone(), &mut || self.rng.u64(..)));
    }

    fn send(&mut self, batches: &[Batch], releases: &mut [Release], _: Nanos) {
        let clock = self.clock();
        clock.in_parallel(batches.iter().zip(releases).enumerate(), |(core, (batch, release))| {
            clock.enter(Step::Prepare);
            if !batch.is_empty() {
                self.sent[core] += batch.packets().len();
                release.run(StagedBatch { machine: self, batch }, &clock);
            }
        });
    }

    fn wake_guests(&mut self, tenants: impl Iterator<Item = TenantId>) {
        scope::run(false, || {
            self.woken.extend(tenants.map(|tenant| (tenant, self.clock.enter(Step::WakeGuest))))
        });
    }

    /// A node's memory is its own.
    fn tenant_removed(&mut self, _: TenantId) {}
}

struct StagedBatch<'a> {
    machine: &'a mut Machine,
    batch: &'a Batch,
}

impl Staged for StagedBatch<'_> {
    fn bytes(&self) -> usize {
        self.batch.bytes().len()
    }

    fn send(self) {
        self.machine.clock.enter(Step::Send);
        let sent = self.batch.packets().iter().map(|packet| Transit {
            tenant: packet.tenant,
            peer: packet.to,
            bytes: self.batch.datagram(packet).to_vec(),
            time: self.machine.clock.now(),
        });
        scope::run(false, || self.machine.outbox.extend(sent));
    }
}
