//! The engine and the epoch loop that ship, on a simulated machine.

use std::net::SocketAddr;

use fastrand::Rng;
use pacer_abi::{MICROS, Nanos};
use pacer_engine::{Config, Engine, TenantConfig, TenantId};
use pacer_epoch::{Control, EpochLoop, Pause};
use pacer_timing::{Clock, Wait};

use crate::node::Region;
use crate::platform::Machine;
use crate::scope;
use crate::stall::{Stall, Step, VirtualClock};

/// A hosted shaper's defaults.
const MARGINS: (Nanos, Nanos) = (40 * MICROS, 120 * MICROS);

/// A shaper, which several nodes may share.
pub struct Shaper {
    /// Its engine.
    pub engine: Engine<Region>,
    /// If set, key agreement takes time: this many steps finish in each epoch, in the order of their coming.
    pub jobs_per_epoch: Option<usize>,
    pub(crate) machine: Machine,
    epochs: EpochLoop,
    pause: Pause,
    /// What the engine had due after the last step. It differs if a test has called the engine since.
    due: Nanos,
}

impl Shaper {
    pub(crate) fn new(config: Config, cores: usize, seed: u64) -> Self {
        Self::start(config, cores, Machine::new(VirtualClock::default(), Rng::with_seed(seed)))
    }

    fn start(config: Config, cores: usize, machine: Machine) -> Self {
        let engine = Engine::with_cores(config, cores).expect("a valid configuration");
        let barrier = pacer_epoch::barrier(config.epoch, 0, MARGINS, Wait::Spin).expect("a valid epoch");
        let epochs = EpochLoop::new(&engine, barrier, 0);
        Self { engine, jobs_per_epoch: None, machine, epochs, pause: Pause::Sleep(0), due: 0 }
    }

    /// Has it lose its processor.
    pub fn stall(&mut self, stall: Stall) {
        self.machine.clock.add_stall(stall);
    }

    /// Sets what its wall clock would have read at time 0.
    pub fn set_date(&mut self, date: u64) {
        self.machine.date = date;
    }

    /// Seeds the order in which its cores get their work done.
    pub fn seed_races(&mut self, seed: u64) {
        self.machine.races.seed(seed);
    }

    /// The packets that each core has sent.
    pub fn sent(&self) -> &[usize] {
        &self.machine.sent[..self.engine.cores()]
    }

    /// The loop's counters.
    pub fn control(&self) -> &Control {
        self.epochs.control()
    }

    pub(crate) fn add_tenant(&mut self, region: &Region, config: TenantConfig, site: SocketAddr) -> TenantId {
        self.machine.notified = true;
        let id =
            self.engine.add_tenant(region.clone(), config, self.machine.rng.u64(..)).expect("a valid tenant");
        self.engine.set_site(id, site.to_string().as_bytes());
        id
    }

    /// Forgets every tenant, and all that it had not read or sent.
    pub(crate) fn restart(&mut self) {
        let machine = Machine::new(self.machine.clock.clone(), self.machine.rng.clone());
        *self = Self {
            jobs_per_epoch: self.jobs_per_epoch,
            ..Self::start(*self.engine.config(), self.engine.cores(), machine)
        };
    }

    /// When its pause ends, which may be in the past.
    pub(crate) fn next_step(&self) -> Nanos {
        let end = match self.pause {
            Pause::Listen(_) if self.machine.has_input() || self.was_called() => 0,
            Pause::Listen(until) | Pause::Sleep(until) => until,
        };
        end.max(self.machine.clock.now())
    }

    /// Runs one step of the loop, unless it is slow to wake.
    pub(crate) fn step(&mut self, now: Nanos) {
        self.machine.clock.sleep_until(now);
        if self.machine.clock.enter(Step::Wake) > now {
            return;
        }
        self.machine.notified |= self.was_called();
        let batches = self.control().epochs;
        self.pause = scope::run(true, || self.epochs.step(&mut self.engine, &mut self.machine));
        self.due = self.engine.next_due();
        if self.control().epochs > batches {
            self.machine.job_budget = self.jobs_per_epoch.unwrap_or(usize::MAX);
        }
    }

    fn was_called(&self) -> bool {
        self.engine.next_due() != self.due
    }
}
