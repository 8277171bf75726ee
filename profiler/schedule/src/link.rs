//! A model of a steady tunnel, on which a page load can be replayed.

use pacer_abi::{Class, ClassOptions, MILLIS, Name, Nanos, Phases, Schedule, Steady};

/// How many times as long each pause of the client or the server takes on a busy machine.
const BUSY_FACTOR: u64 = 2;
/// How long a busy machine also stalls. It does so at the start of the lease, which wastes the quickest slots.
const BUSY_STALL: Nanos = 50 * MILLIS;

/// A page load that can be timed in any steady class.
pub trait Replay {
    /// Sends all of the load, and returns when its last byte has left. Times run from the start of the first lease.
    fn replay(&self, link: &mut Link) -> Nanos;
}

/// How quickly the client and the server act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// As the load says.
    Usual,
    /// The load begins late, and each of its pauses is twice as long. A lease is sized for this.
    Busy,
}

/// A steady class with all that decides what it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SteadyClass {
    /// Its schedule.
    pub schedule: Steady,
    /// Its options.
    pub options: ClassOptions,
    /// The bytes of a flow in one of its cells.
    pub capacity: u64,
}

impl SteadyClass {
    /// A class without options.
    pub const fn plain(schedule: Steady, capacity: u64) -> Self {
        Self { schedule, options: ClassOptions::NONE, capacity }
    }

    /// How long a load takes, from the start of its first lease.
    pub fn time(&self, load: &impl Replay, machine: Machine) -> Nanos {
        let mut link = Link::new(self, machine);
        load.replay(&mut link).saturating_add(link.down.stall)
    }

    /// How many leases a load takes on a busy machine. In a class without a lease, that is 1.
    pub fn leases(&self, load: &impl Replay) -> u64 {
        let Steady { lease: Some(lease), linger, .. } = self.schedule else { return 1 };
        self.time(load, Machine::Busy).saturating_add(linger).div_ceil(lease).max(1)
    }

    /// The slots of one lease, in both directions.
    pub fn cells(&self) -> Option<u64> {
        let Steady { spacing, up_spacing, lease, .. } = self.schedule;
        let ClassOptions { phases, up_phases, .. } = self.options;
        lease.map(|lease| {
            phases.slots_within(0, lease, spacing) + up_phases.slots_within(0, lease, up_spacing)
        })
    }

    /// The least spacing in each direction, with no lease.
    pub fn quickest(&self) -> Steady {
        let (Steady { spacing, up_spacing, .. }, options) = (self.schedule, self.options);
        Steady::new(options.phases.quickest(spacing), options.up_phases.quickest(up_spacing))
    }

    pub(crate) fn is_valid(&self) -> bool {
        let class = Class { name: Name::DEFAULT, schedule: Schedule::Steady(self.schedule) };
        class.validate().is_ok() && self.options.validate(&class).is_ok()
    }
}

/// Both directions of a tunnel. Its leases follow one another for as long as the load lasts.
pub struct Link {
    /// From the client.
    pub up: Direction,
    /// From the server.
    pub down: Direction,
    factor: u64,
}

impl Link {
    pub(crate) fn new(class: &SteadyClass, machine: Machine) -> Self {
        let (factor, stall) = if machine == Machine::Busy { (BUSY_FACTOR, BUSY_STALL) } else { (1, 0) };
        let direction = |phases, spacing| Direction::new(class, phases, spacing, stall);
        Self {
            up: direction(class.options.up_phases, class.schedule.up_spacing),
            down: direction(class.options.phases, class.schedule.spacing),
            factor,
        }
    }

    /// How long the client or the server takes over what it usually does in `usual`.
    pub fn pause(&self, usual: Nanos) -> Nanos {
        usual.saturating_mul(self.factor)
    }
}

/// The slots of one direction, as a queue that drains at each phase's rate. Unlike single slots, that gives times which change
/// smoothly with the class, so a search cannot settle on a lucky alignment.
pub struct Direction {
    /// When each phase ends, within a lease, and its spacing. The class's own spacing follows them.
    runs: [(Nanos, Nanos); Phases::MAX + 1],
    lease: Nanos,
    capacity: u64,
    stall: Nanos,
    busy_until: Nanos,
}

impl Direction {
    fn new(class: &SteadyClass, phases: Phases, spacing: Nanos, stall: Nanos) -> Self {
        let lease = class.schedule.lease.unwrap_or(Nanos::MAX);
        let (mut runs, mut end) = ([(lease, spacing); Phases::MAX + 1], 0);
        for (run, phase) in runs.iter_mut().zip(phases.iter()) {
            end = lease.min(end + u64::from(phase.cells) * phase.spacing);
            *run = (end, phase.spacing);
        }
        Self { runs, lease, capacity: class.capacity, stall, busy_until: stall }
    }

    /// Queues bytes that are written at `ready`, and returns when the slot with the last of them leaves, at the latest.
    pub fn send(&mut self, ready: Nanos, mut bytes: u64) -> Nanos {
        let mut now = self.busy_until.max(ready.saturating_add(self.stall));
        loop {
            let (left, spacing) = self.run_at(now);
            let needed = bytes.saturating_mul(spacing) / self.capacity;
            if needed <= left || now.checked_add(left).is_none() {
                self.busy_until = now.saturating_add(needed);
                return self.busy_until().saturating_add(spacing);
            }
            bytes -= (left.saturating_mul(self.capacity) / spacing).clamp(1, bytes);
            now += left;
        }
    }

    /// When bytes that are queued now would begin to leave.
    pub fn busy_until(&self) -> Nanos {
        self.busy_until - self.stall
    }

    /// The spacing at a time of the load.
    pub(crate) fn spacing_at(&self, time: Nanos) -> Nanos {
        self.run_at(time.saturating_add(self.stall)).1
    }

    /// What is left of the phase that runs at `now`, and its spacing.
    fn run_at(&self, now: Nanos) -> (Nanos, Nanos) {
        let within = now % self.lease;
        let &(end, spacing) =
            self.runs.iter().find(|(end, _)| within < *end).expect("the last run ends with the lease");
        (end - within, spacing)
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::{Phase, SECONDS};

    use super::*;

    /// So many bytes down, after a pause.
    struct Download(Nanos, u64);

    impl Replay for Download {
        fn replay(&self, link: &mut Link) -> Nanos {
            link.down.send(link.pause(self.0), self.1)
        }
    }

    #[test]
    fn bytes_run_through_the_phases_and_into_the_next_lease() {
        let schedule = Steady { lease: Some(SECONDS), ..Steady::new(100 * MILLIS, 500 * MILLIS) };
        let mut class = SteadyClass::plain(schedule, 1000);
        class.options.phases = Phases::new([Phase { cells: 100, spacing: MILLIS }]).unwrap();
        assert_eq!(class.cells(), Some(100 + 9 + 2));
        let millis = |bytes| class.time(&Download(20 * MILLIS, bytes), Machine::Usual) / MILLIS;
        assert_eq!([30_000, 82_000, 99_000].map(millis), [51, 400, 1011]);
        // A busy machine has missed 90 quick slots.
        assert_eq!([15_000, 30_000].map(|bytes| class.leases(&Download(20 * MILLIS, bytes))), [1, 2]);
    }
}
