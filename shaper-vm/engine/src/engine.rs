//! The engine: tenants, and the steps of an epoch.

use alloc::vec::Vec;
use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Fault, Ledger, Nanos, ShaperEnd, Traffic};
use pacer_plan::Instant;
use slab::Slab;

use crate::deadlines::Deadlines;
use crate::pipeline::Pipeline;
use crate::tenant::{HEARTBEAT_PERIOD, Tenant};
use crate::wire::payload_size;
use crate::{Batch, Config, ConfigError, Job, Mask, Miss, Outcome, TenantConfig, mask};

/// Jobs that the caller may have at once.
const MAX_JOBS: usize = 64;

/// Names a tenant. A removed tenant's name is never given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId {
    index: usize,
    serial: u64,
}

impl TenantId {
    #[cfg(test)]
    pub(crate) const FIRST: Self = Self { index: 0, serial: 1 };

    /// A small number that no other present tenant has, for tables.
    pub fn index(self) -> usize {
        self.index
    }
}

/// A shaper without its I/O. `M` is a guest's region.
pub struct Engine<M> {
    config: Config,
    tenants: Slab<Tenant<M>>,
    tenants_added: u64,
    /// Indices of tenants, in the order of their turns. It rotates.
    round_robin: Vec<usize>,
    /// Scratch: the tenants that may have more to send.
    backlogged: Vec<usize>,
    wakeups: Vec<TenantId>,
    jobs: usize,
    /// The index of the tenant that had the last job.
    last_served: usize,
    /// The latest time that the caller has given.
    now: Instant,
    /// Whether an input has come since the last batch.
    input_pending: bool,
    deadlines: Deadlines,
}

impl<M: Deref<Target = [AtomicU64]>> Engine<M> {
    /// Makes an engine with no tenant.
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        config.validate()?;
        Ok(Self {
            config,
            tenants: Slab::new(),
            tenants_added: 0,
            round_robin: Vec::new(),
            backlogged: Vec::new(),
            wakeups: Vec::new(),
            jobs: 0,
            last_served: 0,
            now: Instant(0),
            input_pending: false,
            deadlines: Deadlines::default(),
        })
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether it has several tenants, whose guests could time each other without a [`Mask`].
    pub fn is_shared(&self) -> bool {
        self.tenants.len() > 1
    }

    /// Formats a region and serves its guest. `generation` is random.
    pub fn add_tenant(
        &mut self,
        region: M,
        limits: TenantConfig,
        generation: u64,
    ) -> Result<TenantId, ConfigError> {
        if (limits.geometry.payload as usize) < payload_size(self.config.cell_size) {
            return Err(ConfigError::Limit("the region's cell buffers are smaller than cell_size needs"));
        }
        limits.interval.map_or(Ok(()), |interval| self.config.validate_interval(interval))?;
        let end = ShaperEnd::format_newest(region, limits.geometry, generation)?;
        self.tenants_added += 1;
        let id = TenantId { index: self.tenants.vacant_key(), serial: self.tenants_added };
        self.round_robin.push(self.tenants.insert(Tenant::new(id, self.config, limits, end)));
        Ok(id)
    }

    /// Forgets a tenant at once. Call [`close_tunnels`](Self::close_tunnels) some epochs before, to tell its
    /// peers.
    pub fn remove_tenant(&mut self, id: TenantId) {
        if self.tenant(id).is_some() {
            self.tenants.remove(id.index);
            self.round_robin.retain(|&index| index != id.index);
            self.wakeups.retain(|&woken| woken != id);
        }
    }

    /// Closes a tenant's tunnels. The next batches carry a closing note to each peer.
    pub fn close_tunnels(&mut self, id: TenantId) {
        let now = self.now;
        if let Some(tenant) = self.on_input(id) {
            tenant.close_tunnels(now);
        }
    }

    /// Makes the tenants accept no new tunnel or exchange from their clients, and close each tunnel once its
    /// exchanges have ended. Returns how many tunnels are left, so call it until that is 0.
    pub fn drain(&mut self) -> usize {
        self.input_pending = true;
        self.tenants.iter_mut().map(|(_, tenant)| tenant.planner.drain()).sum()
    }

    /// Step 1: processes a datagram that arrived at a tenant's address at `stamp`, and may overwrite it.
    ///
    /// Returns whether it was an authentic cell or note, and no replay. A caller should let no other datagram
    /// change how it reaches a peer that it already knows.
    pub fn receive(&mut self, id: TenantId, from: SocketAddr, datagram: &mut [u8], stamp: Nanos) -> bool {
        self.receive_masked(id, from, datagram, stamp, Mask::NONE)
    }

    /// As [`receive`](Self::receive). The caller ends the turn before it passes on another tenant's datagram, and
    /// after the last.
    pub fn receive_masked(
        &mut self,
        id: TenantId,
        from: SocketAddr,
        datagram: &mut [u8],
        stamp: Nanos,
        mask: Mask<'_>,
    ) -> bool {
        let stamp = Instant(stamp);
        self.now = self.now.max(stamp);
        self.on_input(id).is_some_and(|tenant| tenant.receive(from, datagram, stamp, mask))
    }

    /// Steps 2 to 4: makes the batch that leaves at `boundary`.
    ///
    /// `entropy` is called once for every 16 packets to seal, and for a tenant's own secrets. It must come fresh from the operating
    /// system or the processor, not from a generator whose state a snapshot would restore.
    ///
    /// # Panics
    ///
    /// If the batch was made for another configuration, and is too small.
    pub fn prepare(&mut self, boundary: Nanos, batch: &mut Batch, entropy: impl FnMut() -> u64) {
        self.prepare_masked(boundary, batch, entropy, Mask::NONE);
    }

    /// As [`prepare`](Self::prepare), and no store into a region comes at a time that depends on another's secrets.
    pub fn prepare_masked(
        &mut self,
        boundary: Nanos,
        batch: &mut Batch,
        mut entropy: impl FnMut() -> u64,
        mask: Mask<'_>,
    ) {
        let boundary = Instant(boundary);
        (self.now, self.input_pending) = (self.now.max(boundary), false);
        batch.clear();
        self.share_anchors();
        if mask.0.is_some() {
            let allowance = mask::WORDS + mask::LINE * self.tenants.len() as Nanos;
            mask.hide(allowance, || {
                self.tenants.iter().for_each(|(_, tenant)| tenant.port.end.touch_header())
            });
            mask.end_turn();
        }
        for (_, tenant) in &mut self.tenants {
            tenant.advance(boundary, mask);
            if tenant.uses_credentials {
                tenant.handshakes.seed(&mut entropy);
            }
            mask.end_turn();
        }
        self.plan(boundary, batch, mask);
        mask.end_turn();
        Pipeline { tenants: &mut self.tenants, batch, boundary, entropy }.fill_and_seal(mask);

        self.deadlines.count_batch();
        self.wakeups.clear();
        for (_, tenant) in &mut self.tenants {
            tenant.publish(boundary, &self.deadlines, mask);
            mask.end_turn();
            if tenant.port.is_crossing() && tenant.wakeups.take(boundary) {
                self.wakeups.push(tenant.id);
            }
        }
    }

    /// For each request that became complete, starts the anchored exchanges of its tenant's family.
    fn share_anchors(&mut self) {
        for &index in &self.round_robin {
            let family = self.tenants[index].limits.family;
            let is_kin = |other, tenant: &Tenant<M>| {
                other == index || family.is_some() && tenant.limits.family == family
            };
            if self.tenants[index].planner.take_anchored_change() {
                let calls = self
                    .tenants
                    .iter()
                    .any(|(other, tenant)| is_kin(other, tenant) && tenant.planner.has_anchored_tunnels());
                for (_, tenant) in self.tenants.iter_mut().filter(|(other, tenant)| is_kin(*other, tenant)) {
                    tenant.planner.starts_calls = calls;
                }
            }
            let source = &mut self.tenants[index];
            if source.planner.anchors.is_empty() {
                continue;
            }
            let mut anchors = core::mem::take(&mut source.planner.anchors);
            for (other, tenant) in
                self.tenants.iter_mut().filter(|(_, tenant)| tenant.planner.has_anchored_tunnels())
            {
                if is_kin(other, tenant) {
                    tenant.planner.schedule_anchored(&anchors);
                }
            }
            anchors.clear();
            self.tenants[index].planner.anchors = anchors;
        }
    }

    /// Shares the batch limit among the tenants, in rounds of equal quotas.
    fn plan(&mut self, boundary: Instant, batch: &mut Batch, mask: Mask<'_>) {
        self.backlogged.clone_from(&self.round_robin);
        while batch.room() > 0 && !self.backlogged.is_empty() {
            let share = (batch.room() / self.backlogged.len()).max(1);
            self.backlogged.retain(|&index| {
                let quota = share.min(batch.room());
                self.tenants[index].plan(boundary, quota, batch, mask) == quota
            });
        }
        // Only a full batch can have favoured the first tenant. Empty epochs must not rotate the order, because a
        // sleeping caller skips them.
        if batch.room() == 0 {
            self.round_robin.rotate_left(1);
        }
    }

    /// Records that the last batch was not ready in time, and left `epochs_late` boundaries later.
    pub fn missed(&mut self, epochs_late: u64) {
        self.record(Miss { epochs_late, ..Miss::default() });
    }

    /// Records how the last batch missed its deadline.
    pub fn record(&mut self, miss: Miss) {
        self.deadlines.charge(miss);
    }

    /// When [`prepare`](Self::prepare) next has work, which may be in the past. It depends on public state
    /// alone, and is at most 50 ms ahead.
    pub fn next_due(&self) -> Nanos {
        let idle = if self.input_pending { self.now } else { self.now + HEARTBEAT_PERIOD };
        self.tenants.iter().map(|(_, tenant)| tenant.next_due()).fold(idle, Instant::min).0
    }

    /// A guest to wake after the release of the last batch, because of a public event.
    pub fn poll_wakeup(&mut self) -> Option<TenantId> {
        self.wakeups.pop()
    }

    /// A step of key agreement, to run away from the transmitter. Each must come back to
    /// [`finish`](Self::finish), and at most 64 are out at once.
    pub fn poll_job(&mut self) -> Option<Job> {
        // Each tenant keeps a share, so that a flood at one address delays no other's handshakes for long.
        let share = (MAX_JOBS / self.tenants.len().max(1)).max(1);
        if self.jobs >= MAX_JOBS {
            return None;
        }
        // Start after the last tenant served, so that each gets a turn when there are more tenants than jobs.
        let last = self.last_served;
        let job = [true, false].into_iter().find_map(|later| {
            let mut tenants = self.tenants.iter_mut().filter(|&(index, _)| (index > last) == later);
            tenants.find_map(|(_, tenant)| tenant.poll_job(share))
        })?;
        (self.jobs, self.last_served) = (self.jobs + 1, job.tenant.index);
        Some(job)
    }

    /// Takes back a job's result.
    pub fn finish(&mut self, outcome: Outcome) {
        self.jobs = self.jobs.saturating_sub(1);
        let now = self.now;
        if let Some(tenant) = self.on_input(outcome.tenant) {
            tenant.finish(outcome.entry, outcome.result, now);
        }
    }

    /// Whether a tenant that dials should send from a new port from now on, if the caller can give it one. No tunnel is known
    /// to work on the old one.
    pub fn take_port_change(&mut self, id: TenantId) -> bool {
        let tenant = self.tenants.get_mut(id.index).filter(|tenant| tenant.id == id);
        tenant.is_some_and(|tenant| tenant.handshakes.take_port_change())
    }

    /// A tenant's public counters.
    pub fn traffic(&self, id: TenantId) -> Option<Traffic> {
        Some(self.tenant(id)?.planner.traffic)
    }

    /// Why a tenant's guest is cut off, if it is.
    pub fn fault(&self, id: TenantId) -> Option<Fault> {
        self.tenant(id)?.port.end.fault()
    }

    /// The missed deadlines. The rest of the ledger is each tenant's own, in its region.
    pub fn ledger(&self) -> Ledger {
        self.deadlines.ledger
    }

    fn tenant(&self, id: TenantId) -> Option<&Tenant<M>> {
        self.tenants.get(id.index).filter(|tenant| tenant.id == id)
    }

    /// The tenant that an input is for.
    #[inline]
    pub(crate) fn on_input(&mut self, id: TenantId) -> Option<&mut Tenant<M>> {
        self.input_pending = true;
        self.tenants.get_mut(id.index).filter(|tenant| tenant.id == id)
    }
}
