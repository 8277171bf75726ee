//! The engine: tenants, and the steps of an epoch.

use alloc::vec::Vec;
use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Fault, Ledger, Nanos, ShaperEnd, Traffic};
use pacer_plan::{Instant, MAX_CORES};
use slab::Slab;

use crate::deadlines::Deadlines;
use crate::tenant::{HEARTBEAT_PERIOD, Tenant};
use crate::wire::payload_size;
use crate::{Batch, Config, ConfigError, Job, Mask, Miss, Outcome, PortChange, TenantConfig, mask, pipeline};

/// More stack than the engine uses for a key that it handles.
pub const KEY_STACK: usize = 16 << 10;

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
    cores: u32,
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
    /// Makes an engine with no tenant, for one transmitter core.
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        Self::with_cores(config, 1)
    }

    /// Makes one whose tunnels are spread over so many cores, each of which has a [`Batch`] of its own.
    pub fn with_cores(config: Config, cores: usize) -> Result<Self, ConfigError> {
        config.validate()?;
        let cores = u32::try_from(cores).ok().filter(|_| (1..=MAX_CORES).contains(&cores));
        Ok(Self {
            config,
            cores: cores.ok_or(ConfigError::Limit("there must be from 1 to 16 transmitter cores"))?,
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

    /// How many cores transmit.
    pub fn cores(&self) -> usize {
        self.cores as usize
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
        self.round_robin.push(self.tenants.insert(Tenant::new(id, self.config, self.cores, limits, end)));
        // So that no epoch has to allocate for them.
        self.backlogged.reserve(self.tenants.len());
        self.wakeups.reserve(self.tenants.len());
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

    /// Steps 2 to 4, on one core: makes the batch that leaves at `boundary`.
    ///
    /// `entropy` is called once for every 16 packets to seal, and for a tenant's own secrets. It must come fresh from the operating
    /// system or the processor, not from a generator whose state a snapshot would restore.
    ///
    /// # Panics
    ///
    /// If the batch was made for another configuration and is too small, or if the engine is for several cores.
    pub fn prepare(&mut self, boundary: Nanos, batch: &mut Batch, mut entropy: impl FnMut() -> u64) {
        let batches = core::slice::from_mut(batch);
        self.plan(boundary, batches, &mut entropy, Mask::NONE);
        self.fill_and_seal(&mut batches[0], entropy, Mask::NONE);
        self.publish(batches, Mask::NONE);
    }

    /// Step 2: chooses the packets that each core sends at `boundary`. Each batch then goes to
    /// [`fill_and_seal`](Self::fill_and_seal), and all of them to [`publish`](Self::publish), before any other call.
    ///
    /// Under a mask, no store into a region comes at a time that depends on another's secrets.
    ///
    /// # Panics
    ///
    /// Unless there is one batch for each core.
    pub fn plan(
        &mut self,
        boundary: Nanos,
        batches: &mut [Batch],
        mut entropy: impl FnMut() -> u64,
        mask: Mask<'_>,
    ) {
        assert_eq!(batches.len(), self.cores(), "each core needs a batch");
        let boundary = Instant(boundary);
        (self.now, self.input_pending) = (self.now.max(boundary), false);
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
        // A tenant's `max_rate` favours the core that is planned first. A fixed rotation could fall into step with it.
        let first = (boundary.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize;
        let cores = self.cores();
        for core in (first..first + cores).map(|core| core % cores) {
            batches[core].clear(boundary);
            self.share(core, &mut batches[core], mask);
        }
        mask.end_turn();
        // Only a full batch can have favoured the first tenant. Empty epochs must not rotate the order, because a
        // sleeping caller skips them.
        if batches.iter().any(|batch| batch.room() == 0) {
            self.round_robin.rotate_left(1);
        }
    }

    /// Steps 3 and 4, for one core's batch. All cores may do this at once, each with its own `entropy` and mask.
    pub fn fill_and_seal(&self, batch: &mut Batch, entropy: impl FnMut() -> u64, mask: Mask<'_>) {
        pipeline::fill_and_seal(&self.tenants, batch, entropy, mask);
        if !batch.key_events.is_empty() {
            zeroize::zeroize_stack::<KEY_STACK>();
        }
    }

    /// Ends an epoch, and shows each guest what happened in it.
    pub fn publish(&mut self, batches: &mut [Batch], mask: Mask<'_>) {
        let boundary = batches[0].boundary;
        for (tenant, event) in batches.iter_mut().flat_map(|batch| batch.key_events.drain(..)) {
            self.tenants[tenant].on_key_event(event, boundary);
        }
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

    /// Shares a core's batch among the tenants, in rounds of equal quotas.
    fn share(&mut self, core: usize, batch: &mut Batch, mask: Mask<'_>) {
        self.backlogged.clone_from(&self.round_robin);
        while batch.room() > 0 && !self.backlogged.is_empty() {
            let share = (batch.room() / self.backlogged.len()).max(1);
            self.backlogged.retain(|&index| {
                let quota = share.min(batch.room());
                self.tenants[index].plan(core, quota, batch, mask) == quota
            });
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

    /// What a tenant that dials should do about its source port, if the caller can give it another. No tunnel is known to work on
    /// the present one.
    pub fn take_port_change(&mut self, id: TenantId) -> Option<PortChange> {
        self.tenants.get_mut(id.index).filter(|tenant| tenant.id == id)?.handshakes.take_port_change()
    }

    /// Names the place where a tenant is served, by something that no two running servers can share, such as a host and a
    /// bound address. Its clients then tell a restart, after which they may repeat requests, from another replica.
    pub fn set_site(&mut self, id: TenantId, site: &[u8]) {
        if let Some(tenant) = self.on_input(id) {
            let digest = ring::digest::digest(&ring::digest::SHA256, site);
            tenant.handshakes.site =
                digest.as_ref().first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        }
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
