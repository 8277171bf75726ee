//! One machine: a shaper and its guest, joined by a region.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pacer_abi::{Geometry, Nanos};
use pacer_core::{Guest, Limits, Notice, Storage};
use pacer_engine::{Batch, Config, Engine, TenantConfig, TenantId};

/// Shared memory.
pub type Region = Arc<[AtomicU64]>;

/// The guest core on the heap.
pub type SimGuest = Guest<Region, Heap>;

/// Storage from the global allocator.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some(std::iter::repeat_with(T::default).take(len).collect())
    }
}

/// A shaper with one tenant, and that tenant's guest.
pub struct Node {
    /// Its address as others see it. Changing it is a NAT's rebinding.
    pub address: SocketAddr,
    /// The shaper.
    pub engine: Engine<Region>,
    /// Its tenant.
    pub tenant: TenantId,
    /// The guest.
    pub guest: SimGuest,
    /// All that the guest has had to say.
    pub notices: Vec<Notice>,
    /// How long the guest takes to wake.
    pub guest_latency: Nanos,
    /// The guest, with its applications, does nothing until then.
    pub paused_until: Nanos,
    /// The real time spent in the engine's `prepare`, for benchmarks.
    pub preparing: Duration,
    pub(crate) batch: Batch,
    pub(crate) guest_due: Nanos,
    region: Region,
    tenant_config: TenantConfig,
    limits: Limits,
    entropy: Rng,
    last_boundary: Nanos,
    rung: bool,
}

impl Node {
    /// Starts both halves. A client's guest may dial.
    pub fn new(
        address: SocketAddr,
        config: Config,
        geometry: Geometry,
        limits: Limits,
        is_client: bool,
    ) -> Self {
        let words = geometry.words().expect("a valid geometry");
        let region: Region = std::iter::repeat_with(AtomicU64::default).take(words).collect();
        let tenant_config = TenantConfig { geometry, outward: is_client, min_spacing: 0 };
        let mut entropy = Rng::with_seed(address.port().into());
        let (engine, tenant) = boot(config, &region, tenant_config, &mut entropy);
        Self {
            address,
            engine,
            tenant,
            guest: Guest::new(Arc::clone(&region), Heap, limits).expect("the heap does not run out"),
            notices: Vec::new(),
            guest_latency: 0,
            paused_until: 0,
            preparing: Duration::ZERO,
            batch: Batch::new(&config),
            guest_due: 0,
            region,
            tenant_config,
            limits,
            entropy,
            last_boundary: 0,
            rung: false,
        }
    }

    /// Kills the shaper and starts another on the same region.
    pub fn restart_shaper(&mut self) {
        (self.engine, self.tenant) =
            boot(*self.engine.config(), &self.region, self.tenant_config, &mut self.entropy);
    }

    /// Kills the guest and starts another on the same region.
    pub(crate) fn restart_guest(&mut self) {
        self.guest =
            Guest::new(Arc::clone(&self.region), Heap, self.limits).expect("the heap does not run out");
        (self.guest_due, self.paused_until) = (0, 0);
    }

    /// Overwrites one word of the region in `one_in`, with random and nearly right values.
    pub fn scribble(&self, seed: u64, one_in: u32) {
        let mut rng = Rng::with_seed(seed);
        for word in self.region.iter() {
            if rng.u32(0..one_in) == 0 {
                word.store(
                    if rng.bool() { rng.u64(..) } else { word.load(Relaxed) ^ 1 << rng.u32(20..64) },
                    Relaxed,
                );
            }
        }
    }

    /// Hands the shaper a datagram, and runs any key agreement that it starts.
    pub fn receive(&mut self, from: SocketAddr, datagram: &mut [u8], now: Nanos) {
        self.engine.receive(self.tenant, from, datagram, now);
        self.run_jobs();
    }

    /// The boundary at which a sleeping shaper next runs.
    pub(crate) fn next_boundary(&self, now: Nanos) -> Nanos {
        let due = if self.rung { now } else { self.engine.next_due().max(now) };
        due.max(self.last_boundary + 1).next_multiple_of(self.engine.config().epoch)
    }

    /// Runs one epoch of the shaper.
    pub fn prepare(&mut self, boundary: Nanos) -> &Batch {
        (self.last_boundary, self.rung) = (boundary, false);
        let start = Instant::now();
        self.engine.prepare(boundary, &mut self.batch, || self.entropy.u64(..));
        self.preparing += start.elapsed();
        self.run_jobs();
        if self.engine.poll_wakeup().is_some() {
            self.guest_due = self.guest_due.min(boundary + self.guest_latency);
        }
        &self.batch
    }

    /// Runs the guest core once.
    pub fn poll_guest(&mut self, now: Nanos) {
        self.guest_due = self.guest.poll(now);
        self.rung |= self.guest.take_doorbell() && self.tenant_config.outward;
        self.notices.extend(std::iter::from_fn(|| self.guest.poll_notice()));
    }

    fn run_jobs(&mut self) {
        while let Some(job) = self.engine.poll_job() {
            self.engine.finish(job.run(std::array::from_fn(|_| self.entropy.u8(..))));
        }
    }
}

fn boot(
    config: Config,
    region: &Region,
    tenant: TenantConfig,
    entropy: &mut Rng,
) -> (Engine<Region>, TenantId) {
    let mut engine = Engine::new(config).expect("a valid configuration");
    let tenant = engine.add_tenant(Arc::clone(region), tenant, entropy.u64(..)).expect("a valid tenant");
    (engine, tenant)
}
