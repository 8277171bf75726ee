//! The monotonic clock, and an alarm on it that is finer than tokio's millisecond timers.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use pacer_abi::Nanos;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const SECOND: Nanos = 1_000_000_000;

pub(crate) fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * SECOND + time.tv_nsec.cast_unsigned()
}

/// Has the runtime watch a descriptor.
#[allow(unsafe_code)]
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open until it is dropped, and this crate only ever
    // lends it out by shared reference, so it cannot be replaced.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// An eventfd, a timerfd or an epoll instance, watched for edges.
///
/// It is never read: every signal makes a new edge whatever the counter holds, so a wake-up costs
/// no system call of its own.
pub(crate) struct Signal(AsyncFd<OwnedFd>);

impl Signal {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        register(fd, Interest::READABLE).map(Self)
    }

    /// Ready once for all the signals since it was last ready.
    pub(crate) fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.0.poll_read_ready(cx))?.clear_ready();
        Poll::Ready(Ok(()))
    }
}

/// Goes off no later than the earliest time asked of it.
pub(crate) struct Alarm {
    timer: Signal,
    armed: Option<Nanos>,
}

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        Ok(Self { timer: Signal::new(fd)?, armed: None })
    }

    /// A deadline that moves later leaves the timer alone: under load it moves at every epoch, and
    /// one early wake-up is cheaper than a system call each time.
    pub(crate) fn ring_by(&mut self, deadline: Nanos) -> io::Result<()> {
        if self.armed.is_some_and(|armed| armed <= deadline) {
            return Ok(());
        }
        // A time of zero would disarm the timer.
        let at = deadline.max(1);
        let time = Itimerspec {
            it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: Timespec { tv_sec: (at / SECOND).cast_signed(), tv_nsec: (at % SECOND).cast_signed() },
        };
        timerfd_settime(self.timer.0.get_ref(), TimerfdTimerFlags::ABSTIME, &time)?;
        self.armed = Some(deadline);
        Ok(())
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.timer.poll(cx))?;
        self.armed = None;
        Poll::Ready(Ok(()))
    }
}
