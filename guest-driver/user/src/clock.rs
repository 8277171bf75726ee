//! The monotonic clock, and a timer on it that is finer than tokio's millisecond timers.

use std::io;
use std::task::{Context, Poll, ready};

use pacer_abi::{Nanos, SECONDS};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

use crate::readiness::Signal;

pub(crate) fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * SECONDS + time.tv_nsec.cast_unsigned()
}

/// Expires no later than the earliest deadline that it was given.
pub(crate) struct Timer {
    timerfd: Signal,
    armed: Option<Nanos>,
}

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        Ok(Self { timerfd: Signal::new(fd)?, armed: None })
    }

    /// A deadline that moves later leaves the timer alone: under load it moves at every epoch, and
    /// one early wake-up is cheaper than a system call each time.
    pub(crate) fn expire_by(&mut self, deadline: Nanos) -> io::Result<()> {
        if self.armed.is_some_and(|armed| armed <= deadline) {
            return Ok(());
        }
        // A time of zero would disarm the timer.
        let at = deadline.max(1);
        let time = Itimerspec {
            it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: Timespec {
                tv_sec: (at / SECONDS).cast_signed(),
                tv_nsec: (at % SECONDS).cast_signed(),
            },
        };
        timerfd_settime(self.timerfd.0.get_ref(), TimerfdTimerFlags::ABSTIME, &time)?;
        self.armed = Some(deadline);
        Ok(())
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.timerfd.poll(cx))?;
        self.armed = None;
        Poll::Ready(Ok(()))
    }
}
