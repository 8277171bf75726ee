//! How often to poll a region whose shaper cannot wake its guest.

use pacer_abi::{Class, MICROS, MILLIS, Nanos, Schedule};
use pacer_config::ClassSet;

/// A request waits for at most its class's delay divided by this before it is seen.
const DELAY_DIVISOR: Nanos = 8;
const SHORTEST: Nanos = 50 * MICROS;
/// The default epoch: the shaper writes to the region no more often.
const EPOCH: Nanos = 250 * MICROS;
/// Well within the default `guest_delay`, which the shaper allows for a repair.
const LONGEST_BUSY: Nanos = 2 * MILLIS;
const LONGEST_IDLE: Nanos = 5 * MILLIS;

/// The time between polls. The shaper never waits for a guest, so this changes nothing on the wire.
#[derive(Clone, Copy)]
pub(crate) struct PollInterval {
    idle: Nanos,
    busy: Nanos,
}

impl PollInterval {
    pub(crate) fn new(set: &ClassSet) -> Self {
        let deadline = |class: &Class| match class.schedule {
            Schedule::Exchange(exchange) => Some(exchange.indicator_at.unwrap_or(exchange.delay)),
            Schedule::Steady(_) => None,
        };
        let soonest = set.classes.iter().filter_map(deadline).min().unwrap_or(Nanos::MAX);
        let idle = (soonest / DELAY_DIVISOR).clamp(SHORTEST, LONGEST_IDLE);
        // Twice for each cell of the fastest class. A client has no classes of its own, and assumes a fast one.
        let spacing = set.iter().map(|(class, options)| options.least_spacing(&class)).min().unwrap_or(0);
        Self { idle, busy: (spacing / 2).clamp(EPOCH, LONGEST_BUSY).min(idle) }
    }

    /// A domain's region changes only at its boundaries, and each poll spends some of the guest's few instructions.
    pub(crate) fn in_domain(interval: Nanos) -> Self {
        Self { idle: interval / 4, busy: interval / 4 }
    }

    /// One that suits the classes of both.
    pub(crate) fn min(self, other: Self) -> Self {
        Self { idle: self.idle.min(other.idle), busy: self.busy.min(other.busy) }
    }

    pub(crate) fn period(self, idle: bool) -> Nanos {
        if idle { self.idle } else { self.busy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_soonest_deadline_sets_the_interval() {
        for (timing, idle, busy) in [
            ("delay = '10s'", 5 * MILLIS, 250 * MICROS),
            ("delay = '8ms'", MILLIS, 250 * MICROS),
            ("delay = '8ms'\nindicator_at = '800us'", 100 * MICROS, 100 * MICROS),
            ("delay = '1us'", 50 * MICROS, 50 * MICROS),
        ] {
            let text = format!(
                "[class.a]\nsteady = true\nspacing = '100us'\n[class.b]\nspacing = '1ms'\ncells = 1\n{timing}"
            );
            let poll_interval = PollInterval::new(&ClassSet::parse(&text, "classes.toml").unwrap());
            assert_eq!((poll_interval.period(true), poll_interval.period(false)), (idle, busy), "{timing}");
        }
    }

    #[test]
    fn only_slow_classes_slow_the_polls_of_a_busy_guest() {
        let of = |spacings: &str| {
            let text = format!("[class.a]\nsteady = true\n{spacings}");
            PollInterval::new(&ClassSet::parse(&text, "classes.toml").unwrap())
        };
        let (slow, fast_up) = (of("spacing = '20ms'"), of("spacing = '20ms'\nup_spacing = '1ms'"));
        assert_eq!(
            [slow, fast_up, slow.min(fast_up)].map(|it| it.period(false)),
            [2 * MILLIS, 500 * MICROS, 500 * MICROS]
        );
        assert_eq!(PollInterval::new(&ClassSet::default()).period(false), EPOCH);
    }
}
