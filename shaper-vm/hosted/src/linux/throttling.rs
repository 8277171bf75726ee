//! Keeping a busy epoch thread under the kernel's limit on real-time work.
//!
//! Linux stops a real-time thread that has used 95% of a second for the rest of that second. So a thread that hardly
//! sleeps does a tenth of its work at ordinary priority. The schedule does not change, and on a core of its own neither
//! does anything else. On a shared core it may then be preempted, which counts as any missed deadline does.

use std::fs;

use pacer_abi::{MILLIS, Nanos, SECONDS};
use pacer_timing::Clock;

use super::clock::{Monotonic, thread_time};
use super::tuning::set_realtime;

/// The kernel's limit on the real-time threads of one core: `runtime` in each `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RealtimeLimit {
    runtime: Nanos,
    period: Nanos,
}

impl RealtimeLimit {
    /// The kernel's default. From Linux 6.12 on, its fair server enforces this much whatever the sysctls say.
    pub const STOCK: Self = Self { runtime: 950 * MILLIS, period: SECONDS };

    /// The stricter of [`Self::STOCK`] and the sysctls, which `read` gets by their paths under `/proc/sys`.
    pub fn from_sysctls(read: impl Fn(&str) -> Option<String>) -> Self {
        let time = |path| Some(Nanos::from(read(path)?.trim().parse::<u32>().ok()?) * 1000);
        let Some(period) = time("kernel/sched_rt_period_us") else { return Self::STOCK };
        // A runtime of -1 means no limit.
        let Some(runtime) = time("kernel/sched_rt_runtime_us") else { return Self::STOCK };
        let limit = Self { runtime, period: period.max(1) };
        let period = limit.period.min(Self::STOCK.period);
        Self { runtime: period * limit.percent().min(Self::STOCK.percent()) / 100, period }
    }

    /// The share of a core that the kernel allows.
    pub fn percent(self) -> u64 {
        self.runtime * 100 / self.period
    }

    /// The share for which a shaper that never sleeps has its priority. The rest is for bursts and for other threads.
    pub fn shaper_percent(self) -> u64 {
        self.percent().saturating_sub(5)
    }
}

/// A token bucket of processor time at real-time priority.
struct Budget {
    percent: u64,
    burst: Nanos,
    /// How far the bucket is from full.
    used: Nanos,
    is_realtime: bool,
}

impl Budget {
    fn new(limit: RealtimeLimit) -> Self {
        Self { percent: limit.shaper_percent(), burst: limit.period / 50, used: 0, is_realtime: true }
    }

    /// How often to call [`Self::charge`].
    fn interval(&self) -> Nanos {
        self.burst / 10
    }

    /// Accounts for `busy` out of `elapsed`. An empty bucket takes the priority away until it is full again.
    fn charge(&mut self, busy: Nanos, elapsed: Nanos) {
        let spent = if self.is_realtime { busy } else { 0 };
        self.used = (self.used + spent).saturating_sub(elapsed / 100 * self.percent);
        self.is_realtime = if self.is_realtime { self.used < self.burst } else { self.used == 0 };
    }
}

/// Applies the budget to the calling thread, which has real-time priority.
pub(crate) struct Throttle {
    budget: Budget,
    /// The monotonic clock and the thread's processor time at the last check.
    checked: (Nanos, Nanos),
}

impl Throttle {
    pub(crate) fn new() -> Self {
        let limit = RealtimeLimit::from_sysctls(|path| fs::read_to_string(format!("/proc/sys/{path}")).ok());
        Self { budget: Budget::new(limit), checked: (Monotonic.now(), thread_time()) }
    }

    /// Call this before each pause, so that the pause covers its system calls.
    pub(crate) fn check(&mut self) {
        let (now, (then, time_then)) = (Monotonic.now(), self.checked);
        if now - then < self.budget.interval() {
            return;
        }
        let (time, was_realtime) = (thread_time(), self.budget.is_realtime);
        self.budget.charge(time - time_then, now - then);
        self.checked = (now, time);
        if self.budget.is_realtime != was_realtime {
            // The priority was granted at the start. If that right has gone since, the misses show it.
            let _ = set_realtime(self.budget.is_realtime);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(runtime: &str, period: &str) -> RealtimeLimit {
        RealtimeLimit::from_sysctls(|path| {
            Some(if path.contains("runtime") { runtime } else { period }.into())
        })
    }

    /// The time at real-time priority in each of the checks of a thread whose load is `percent(check)`.
    fn simulate(limit: RealtimeLimit, percent: impl Fn(u64) -> u64) -> Vec<Nanos> {
        let mut budget = Budget::new(limit);
        let step = |check| {
            let (busy, was_realtime) = (budget.interval() * percent(check) / 100, budget.is_realtime);
            budget.charge(busy, budget.interval());
            if was_realtime { busy } else { 0 }
        };
        (0..10_000).map(step).collect()
    }

    #[test]
    fn no_period_comes_within_a_fiftieth_of_the_limit() {
        for limit in [RealtimeLimit::STOCK, limit("500000", "1000000"), limit("9000", "10000")] {
            let checks = usize::try_from(limit.period / Budget::new(limit).interval()).unwrap();
            for idle in [0, 1, 7, 100, 600] {
                let times = simulate(limit, |check| if check % 1300 < idle { 0 } else { 100 });
                let most: Nanos = times.windows(checks).map(|period| period.iter().sum()).max().unwrap();
                let allowed = limit.runtime - limit.period / 12..limit.runtime - limit.period / 50;
                assert!(allowed.contains(&most), "{most} ns under {limit:?}");
            }
        }
    }

    #[test]
    fn a_thread_that_sleeps_enough_keeps_its_priority() {
        assert!(!simulate(RealtimeLimit::STOCK, |check| [80, 100][usize::from(check % 2 == 1)]).contains(&0));
    }

    #[test]
    fn the_stock_limit_holds_where_the_sysctls_allow_more() {
        for (runtime, period) in
            [("950000\n", "1000000\n"), ("-1", "1000000"), ("1000000", "1000000"), ("", "")]
        {
            assert_eq!(limit(runtime, period), RealtimeLimit::STOCK);
        }
        assert_eq!(limit("4000000", "5000000"), RealtimeLimit { runtime: 800 * MILLIS, period: SECONDS });
    }
}
