//! The monotonic clock, and punctual waits on a timer that is not.
//!
//! Windows' finest timer ticks about every half millisecond, which is two default epochs. So the epoch thread wakes
//! early, and spins for the rest. It learns how early from the timer's lateness, so a good timer costs little.

use std::cell::Cell;
use std::hint::spin_loop;
use std::rc::Rc;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use pacer_abi::{MICROS, Nanos, SECONDS};
use pacer_timing::Clock;

use super::os::MAX_TIMER_LEAD;
use super::wakeup::Wakeup;

const MIN_TIMER_LEAD: Nanos = 5 * MICROS;

/// The time on the system's monotonic clock, from an origin shortly before the first call.
///
/// While the machine is suspended this runs on under Windows, and stands still under macOS and Linux.
pub fn now() -> Nanos {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    SECONDS + Nanos::try_from(ORIGIN.elapsed().as_nanos()).expect("no process runs for centuries")
}

/// How long before a deadline to set the timer. It settles where about one wake-up in 33 is later than that.
#[derive(Clone, Copy, Debug)]
struct TimerLead(Nanos);

impl TimerLead {
    fn after(self, was_late: bool) -> Self {
        let next = if was_late { self.0 + self.0 / 8 } else { self.0 - self.0 / 256 };
        Self(next.clamp(MIN_TIMER_LEAD, MAX_TIMER_LEAD))
    }
}

/// The epoch thread's clock.
#[derive(Clone)]
pub(super) struct Monotonic(Rc<Cell<TimerLead>>);

impl Monotonic {
    pub(super) fn new() -> Self {
        Self(Rc::new(Cell::new(TimerLead(MAX_TIMER_LEAD))))
    }

    /// Waits until `deadline`, or until `wakeup` is raised.
    pub(super) fn listen_until(&self, deadline: Nanos, wakeup: &Wakeup) {
        wakeup.wait_until(deadline.saturating_sub(self.0.get().0));
        if wakeup.is_raised() {
            return;
        }
        self.0.update(|lead| lead.after(now() > deadline));
        while now() < deadline && !wakeup.is_raised() {
            spin_loop();
        }
    }
}

impl Clock for Monotonic {
    #[inline]
    fn now(&self) -> Nanos {
        now()
    }

    /// On Windows, the standard library sleeps on a high-resolution timer.
    fn sleep_until(&self, deadline: Nanos) {
        let sleep = deadline.saturating_sub(self.0.get().0).saturating_sub(now());
        if sleep > 0 {
            thread::sleep(Duration::from_nanos(sleep));
        }
        // A wait with no sleep shortens the lead too, or else a lead longer than every wait would never change.
        self.0.update(|lead| lead.after(sleep > 0 && now() > deadline));
        self.spin_until(deadline);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_settles_at_the_timers_usual_lateness() {
        for (start, tick) in [(MIN_TIMER_LEAD, MAX_TIMER_LEAD / 2), (MAX_TIMER_LEAD, MAX_TIMER_LEAD / 5)] {
            let (mut lead, mut late) = (TimerLead(start), 0);
            for wait in 0..11_000 {
                // A timer that fires at its next tick, with one stall in a hundred waits.
                let lateness = if wait % 100 == 0 { SECONDS } else { wait * 7919 % tick };
                late += u32::from(wait >= 1000 && lateness > lead.0);
                lead = lead.after(lateness > lead.0);
            }
            assert!(late < 400 && lead.0 < tick * 3 / 2, "{late} late, with {lead:?} for a tick of {tick}");
        }
    }

    #[test]
    fn no_wait_ends_early() {
        let (clock, wakeup) = (Monotonic::new(), Wakeup::new().unwrap());
        for time in [0, MICROS, 150 * MICROS, 2500 * MICROS] {
            let deadline = now() + time;
            clock.sleep_until(deadline);
            assert!(now() >= deadline);
            let deadline = now() + time;
            clock.listen_until(deadline, &wakeup);
            assert!(now() >= deadline);
        }
    }
}
