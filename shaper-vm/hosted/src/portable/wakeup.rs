//! Waking a thread, without a lock that either side could make the other wait for.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pacer_abi::Nanos;

use super::clock::now;
use super::os::Event;

/// A flag that any thread may raise, and that one thread waits for.
pub(super) struct Wakeup {
    is_raised: AtomicBool,
    event: Event,
}

impl Wakeup {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { is_raised: false.into(), event: Event::new()? })
    }

    pub(super) fn raise(&self) {
        if !self.is_raised.swap(true, SeqCst) {
            self.event.set();
        }
    }

    pub(super) fn is_raised(&self) -> bool {
        self.is_raised.load(SeqCst)
    }

    /// Lowers the flag, and says whether it was raised.
    pub(super) fn take(&self) -> bool {
        self.is_raised.swap(false, SeqCst)
    }

    /// Sleeps until the flag is raised, or until `deadline` or somewhat after.
    pub(super) fn wait_until(&self, deadline: Nanos) {
        self.event.wait(|| {
            let left = deadline.saturating_sub(now());
            (left > 0 && !self.is_raised()).then(|| Duration::from_nanos(left))
        });
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use pacer_abi::MILLIS;

    use super::*;

    #[test]
    fn no_wake_up_is_lost() {
        let (ping, pong) = (Wakeup::new().unwrap(), Wakeup::new().unwrap());
        let play = |to: &Wakeup, from: &Wakeup, serves: bool| {
            for _ in 0..200 {
                if serves {
                    to.raise();
                }
                from.wait_until(Nanos::MAX);
                assert!(from.take());
                if !serves {
                    to.raise();
                }
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| play(&pong, &ping, false));
            play(&ping, &pong, true);
        });
    }

    #[test]
    fn an_old_wake_up_does_not_cut_a_wait_short() {
        let wakeup = Wakeup::new().unwrap();
        wakeup.wait_until(0);
        wakeup.raise();
        assert!(wakeup.take());
        let deadline = now() + 3 * MILLIS;
        wakeup.wait_until(deadline);
        assert!(now() >= deadline && !wakeup.take());
    }
}
