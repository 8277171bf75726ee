//! The engine in a made-up shell, which sleeps when nothing is due.

use std::collections::VecDeque;

use fastrand::Rng;
use pacer_abi::Nanos;
use pacer_engine::{Batch, Config, Engine, Job, TenantConfig, TenantId};

use crate::Region;

/// A shaper, which several nodes may share.
pub struct Shaper {
    /// Its engine.
    pub engine: Engine<Region>,
    /// If set, key agreement takes time: this many steps finish in each epoch, in the order of their coming.
    pub jobs_per_epoch: Option<usize>,
    jobs: VecDeque<Job>,
    pub(crate) batch: Batch,
    /// Whether a guest has rung its doorbell.
    pub(crate) rung: bool,
    entropy: Rng,
    last_boundary: Nanos,
}

impl Shaper {
    pub(crate) fn new(config: Config, seed: u64) -> Self {
        Self {
            engine: Engine::new(config).expect("a valid configuration"),
            jobs_per_epoch: None,
            jobs: VecDeque::new(),
            batch: Batch::new(&config),
            rung: false,
            entropy: Rng::with_seed(seed),
            last_boundary: 0,
        }
    }

    pub(crate) fn add_tenant(&mut self, region: &Region, config: TenantConfig) -> TenantId {
        self.engine.add_tenant(region.clone(), config, self.entropy.u64(..)).expect("a valid tenant")
    }

    /// Forgets every tenant.
    pub(crate) fn restart(&mut self) {
        self.engine = Engine::new(*self.engine.config()).expect("a valid configuration");
    }

    /// The boundary at which it next runs.
    pub(crate) fn next_boundary(&self, now: Nanos) -> Nanos {
        let due = if self.rung || !self.jobs.is_empty() { now } else { self.engine.next_due().max(now) };
        due.max(self.last_boundary + 1).next_multiple_of(self.engine.config().epoch)
    }

    /// Runs one epoch.
    pub(crate) fn prepare(&mut self, boundary: Nanos) {
        (self.last_boundary, self.rung) = (boundary, false);
        self.engine.prepare(boundary, &mut self.batch, || self.entropy.u64(..));
        (0..self.jobs_per_epoch.unwrap_or(0)).for_each(|_| self.finish_job());
        self.run_jobs();
    }

    pub(crate) fn run_jobs(&mut self) {
        while let Some(job) = self.engine.poll_job() {
            self.jobs.push_back(job);
            if self.jobs_per_epoch.is_none() {
                self.finish_job();
            }
        }
    }

    fn finish_job(&mut self) {
        if let Some(job) = self.jobs.pop_front() {
            self.engine.finish(job.run(std::array::from_fn(|_| self.entropy.u8(..))));
        }
    }
}
