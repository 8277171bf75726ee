//! Waking an asynchronous task, at once or at a time finer than its runtime's timers.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread;

use pacer_abi::Nanos;

use super::clock::now;
use super::wakeup::Wakeup;

const NEVER: Nanos = Nanos::MAX;

/// Rings no later than the earliest time that it was given.
///
/// Waking a task takes its runtime's locks. A thread of the alarm's own does that, so that whoever sets it never waits
/// for the task's thread.
pub struct Alarm(Arc<Shared>);

/// Sets an [`Alarm`] from another thread.
pub(super) struct Trigger(Arc<Shared>);

struct Shared {
    due: AtomicU64,
    is_dropped: AtomicBool,
    changed: Wakeup,
    listener: Mutex<Listener>,
}

#[derive(Default)]
struct Listener {
    has_rung: bool,
    task: Option<Waker>,
}

impl Alarm {
    /// An alarm that is not set.
    pub fn new() -> io::Result<Self> {
        let (due, is_dropped, changed) = (NEVER.into(), false.into(), Wakeup::new()?);
        let shared = Arc::new(Shared { due, is_dropped, changed, listener: Mutex::default() });
        let theirs = Arc::clone(&shared);
        thread::Builder::new().name("pacer-alarm".into()).spawn(move || theirs.run())?;
        Ok(Self(shared))
    }

    /// Has it ring at `deadline` on the clock [`now`], unless it is to ring sooner.
    pub fn ring_by(&self, deadline: Nanos) {
        self.0.ring_by(deadline);
    }

    /// Ready once for all the rings since it was last ready.
    pub fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        let mut listener = self.0.listener();
        if std::mem::take(&mut listener.has_rung) {
            return Poll::Ready(());
        }
        listener.task = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn trigger(&self) -> Trigger {
        Trigger(Arc::clone(&self.0))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.is_dropped.store(true, SeqCst);
        self.0.changed.raise();
    }
}

impl Trigger {
    pub(super) fn ring(&self) {
        self.0.ring_by(0);
    }
}

impl Shared {
    fn ring_by(&self, deadline: Nanos) {
        if deadline < self.due.fetch_min(deadline, SeqCst) {
            self.changed.raise();
        }
    }

    fn run(&self) {
        while !self.is_dropped.load(SeqCst) {
            self.changed.wait_until(self.due.load(SeqCst));
            self.changed.take();
            if self.due.load(SeqCst) <= now() {
                // A deadline that this erases is not missed: the task is yet to be woken, and then gives its next one.
                self.due.swap(NEVER, SeqCst);
                let Listener { task, .. } =
                    std::mem::replace(&mut *self.listener(), Listener { has_rung: true, task: None });
                task.into_iter().for_each(Waker::wake);
            }
        }
    }

    fn listener(&self) -> MutexGuard<'_, Listener> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::task::Wake;

    use pacer_abi::{MILLIS, SECONDS};

    use super::*;

    struct Task(Sender<Nanos>);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.send(now()).unwrap();
        }
    }

    #[test]
    fn it_rings_once_at_the_earliest_deadline() {
        let (alarm, (sender, woken)) = (Alarm::new().unwrap(), channel());
        let waker = Waker::from(Arc::new(Task(sender)));
        let cx = Context::from_waker(&waker);
        for delay in [2 * MILLIS, 0] {
            assert!(alarm.poll(&cx).is_pending());
            let deadline = now() + delay;
            for deadline in [deadline + 3600 * SECONDS, deadline, NEVER] {
                alarm.ring_by(deadline);
            }
            assert!(woken.recv().unwrap() >= deadline);
            assert!(alarm.poll(&cx).is_ready());
        }
    }

    #[test]
    fn a_trigger_does_not_wait_for_the_task() {
        let alarm = Alarm::new().unwrap();
        let _held_by_the_task = alarm.0.listener();
        (0..3).for_each(|_| alarm.trigger().ring());
    }
}
