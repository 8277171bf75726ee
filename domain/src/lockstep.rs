//! Keeps a guest's time in step with real time.
//!
//! Each decision follows from the guest's count of instructions, and from the boundaries for which it was late. The ledger has paid for
//! those, so the decisions tell it nothing more.

/// Decides at which of the guest's boundaries it waits for a crossing.
#[derive(Debug, Default)]
pub struct Lockstep {
    /// The intervals by which its time is behind.
    lag: u64,
    /// Whether its last interval followed a crossing.
    has_just_crossed: bool,
    /// Whether it has been booting since the last crossing. It never makes up for that time.
    was_booting: bool,
}

impl Lockstep {
    /// Whether the guest waits for a crossing, after an interval in which it has run this share of its instructions.
    ///
    /// One that is behind gets a second interval before each crossing, but only while it is idle: that takes next to no real time. One that
    /// boots has nothing to cross, and runs as fast as it can.
    pub fn must_wait(&mut self, load: f64, is_booting: bool) -> bool {
        if is_booting {
            self.was_booting = true;
            return load < 0.5;
        }
        let catches_up = std::mem::take(&mut self.has_just_crossed) && self.lag > 0 && load < 0.25;
        self.lag -= u64::from(catches_up);
        !catches_up
    }

    /// A crossing has come, after so many boundaries for which the guest was late.
    pub fn on_crossing(&mut self, late: u64) {
        let late = if std::mem::take(&mut self.was_booting) { 0 } else { late };
        (self.lag, self.has_just_crossed) = (self.lag.saturating_add(late), true);
    }

    /// The intervals by which the guest's time is behind.
    pub fn lag(&self) -> u64 {
        self.lag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_boot_is_no_lag() {
        let mut lockstep = Lockstep::default();
        assert_eq!([true, false].map(|is_booting| lockstep.must_wait(1.0, is_booting)), [false, true]);
        lockstep.on_crossing(300);
        assert_eq!(lockstep.lag(), 0);
    }

    #[test]
    fn a_guest_makes_up_for_lost_time_only_while_it_is_idle() {
        let mut lockstep = Lockstep::default();
        lockstep.on_crossing(2);
        let waits = [0.9, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1].map(|load| {
            let waits = lockstep.must_wait(load, false);
            if waits {
                lockstep.on_crossing(0);
            }
            waits
        });
        assert_eq!((waits, lockstep.lag()), ([true, true, false, true, false, true, true, true], 0));
    }
}
