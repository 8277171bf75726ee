//! How often to poll a region whose shaper cannot wake its guest.

use pacer_abi::{Class, MICROS, MILLIS, Nanos, Schedule};

/// A request waits for at most its class's delay divided by this before it is seen.
const DELAY_DIVISOR: Nanos = 8;
const SHORTEST: Nanos = 50 * MICROS;
/// The default epoch: the shaper writes to the region no more often.
const LONGEST_BUSY: Nanos = 250 * MICROS;
const LONGEST_IDLE: Nanos = 5 * MILLIS;

/// The time between polls. The shaper never waits for a guest, so this changes nothing on the wire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PollInterval {
    idle: Nanos,
}

impl PollInterval {
    pub(crate) fn new(classes: &[Class]) -> Self {
        let deadline = |class: &Class| match class.schedule {
            Schedule::Exchange(exchange) => Some(exchange.indicator_at.unwrap_or(exchange.delay)),
            Schedule::Steady(_) => None,
        };
        let soonest = classes.iter().filter_map(deadline).min().unwrap_or(Nanos::MAX);
        Self { idle: (soonest / DELAY_DIVISOR).clamp(SHORTEST, LONGEST_IDLE) }
    }

    pub(crate) fn period(self, idle: bool) -> Nanos {
        if idle { self.idle } else { self.idle.min(LONGEST_BUSY) }
    }
}

#[cfg(all(test, feature = "hosted"))]
mod tests {
    use super::*;
    use crate::Config;

    #[test]
    fn the_soonest_deadline_sets_the_interval() {
        for (timing, idle, busy) in [
            ("delay = '10s'", 5 * MILLIS, 250 * MICROS),
            ("delay = '8ms'", MILLIS, 250 * MICROS),
            ("delay = '8ms'\nindicator_at = '800us'", 100 * MICROS, 100 * MICROS),
            ("delay = '1us'", 50 * MICROS, 50 * MICROS),
        ] {
            let text = format!(
                "[class.a]\nsteady = true\nspacing = '1ms'\n[class.b]\nspacing = '1ms'\ncells = 1\n{timing}"
            );
            let poll_interval = PollInterval::new(&Config::parse(&text, "classes.toml").unwrap().classes);
            assert_eq!((poll_interval.period(true), poll_interval.period(false)), (idle, busy), "{timing}");
        }
    }
}
