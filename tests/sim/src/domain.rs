//! The gate and the lockstep that ship, on a host whose speed varies.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use pacer_abi::Nanos;
use pacer_domain::{Gate, Lockstep};

use crate::Region;

/// How long a domain's host takes for each interval of its guest.
#[derive(Clone, Debug)]
pub struct Host {
    /// The percentage of intervals for which it is late, by up to three boundaries.
    pub late: u32,
    /// Chooses those.
    pub lateness: Rng,
    /// Chooses when, between two boundaries, the guest starts and ends.
    pub speed: Rng,
}

impl Default for Host {
    fn default() -> Self {
        Self { late: 0, lateness: Rng::with_seed(0), speed: Rng::with_seed(0) }
    }
}

/// A mitigation domain.
pub struct Domain {
    /// What a test may change as it goes.
    pub host: Host,
    /// If set, a hash of the guest's whole region is added to it at the start of each of the guest's intervals.
    pub views: Option<Vec<u64>>,
    /// The region that the shaper has.
    pub real: Region,
    shadow: Region,
    /// None until the shaper has served the region for an epoch.
    gate: Option<Gate<Region>>,
    lockstep: Lockstep,
    intervals: u64,
    is_running: bool,
    /// When the guest finishes its interval, or the gate next looks for a crossing.
    pub(crate) due: Nanos,
}

impl Domain {
    pub(crate) fn new(real: Region, shadow: Region) -> Self {
        let (host, views, gate, lockstep, intervals, is_running, due) = Default::default();
        Self { host, views, real, shadow, gate, lockstep, intervals, is_running, due }
    }

    /// Has the gate take the region anew, as it does when its socket has closed.
    pub fn rejoin(&mut self) {
        self.gate.as_mut().expect("a gate").rejoin(self.real.clone()).expect("a shaper with an interval");
        self.is_running = true;
    }

    /// Does what is due, and returns the span of its own time through which the guest must now run, if any.
    pub(crate) fn step(&mut self, now: Nanos, interval: Nanos) -> Option<Range<Nanos>> {
        if now < self.due {
            return None;
        }
        let Host { late, lateness, speed } = &mut self.host;
        self.due = now + speed.u64(1..interval / 4);
        let Some(gate) = &mut self.gate else {
            self.gate = Gate::new(self.real.clone(), self.shadow.clone()).ok();
            self.is_running = true;
            return None;
        };
        if std::mem::take(&mut self.is_running) {
            gate.collect();
            return None;
        }
        self.lockstep.on_crossing(gate.show()?);
        let boundaries = if lateness.u32(0..100) < *late { lateness.u64(1..=3) } else { 0 };
        (self.due, self.is_running) = (now + boundaries * interval + speed.u64(1..interval / 2), true);

        let start = self.intervals;
        self.intervals += 1;
        while !self.lockstep.must_wait(0.0, false) {
            self.intervals += 1;
        }
        gate.tick(self.intervals);
        if let Some(views) = &mut self.views {
            // Each step can be undone, so no one word can change without the hash.
            let mix = |hash: u64, word: &AtomicU64| hash.rotate_left(5).wrapping_add(word.load(Relaxed));
            views.push(self.shadow.iter().fold(0, mix));
        }
        Some(start * interval..self.intervals * interval)
    }
}
