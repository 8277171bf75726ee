//! Waking a guest at a cost to the epoch thread that the guest cannot choose.
//!
//! Writing an eventfd runs a callback for everything that watches it. A guest can make that a million things, and the
//! write then takes milliseconds. So on a shared shaper each tenant has a thread that does the write. Waking a thread on
//! another core takes microseconds too, so the epoch thread wakes only one, which wakes the rest.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};

use rtrb::{Producer, RingBuffer};

use super::notifier::Notifier;
use super::tuning::{self, Tuning};
use crate::worker::WakeOnDrop;

const STACK: usize = 64 << 10;
/// Wake-ups that may wait for the dispatcher.
const QUEUE: usize = 4096;

/// The epoch thread's end of the thread that wakes the wakers. Dropping it ends that thread.
pub(crate) struct Dispatcher {
    queue: Producer<Thread>,
    /// Last, so that the thread wakes to find the queue already abandoned.
    thread: WakeOnDrop,
}

impl Dispatcher {
    /// The thread has the epoch thread's priority, since no guest can add to its work.
    pub(crate) fn spawn(shaper_cores: Vec<usize>, realtime: bool) -> io::Result<Self> {
        let (queue, mut wakers) = RingBuffer::<Thread>::new(QUEUE);
        let handle =
            thread::Builder::new().name("pacer-dispatch".into()).stack_size(STACK).spawn(move || {
                tuning::avoid(&shaper_cores);
                Tuning::apply(None, realtime);
                while !wakers.is_abandoned() {
                    std::iter::from_fn(|| wakers.pop().ok()).for_each(|waker| waker.unpark());
                    thread::park();
                }
            })?;
        Ok(Self { queue, thread: WakeOnDrop(handle.thread().clone()) })
    }

    pub(crate) fn wake<'a>(&mut self, wakers: impl Iterator<Item = &'a Waker>) {
        for Waker { thread, .. } in wakers {
            self.queue.push(thread.clone()).unwrap_or_else(|_| thread.unpark());
        }
        self.thread.0.unpark();
    }
}

struct Shared {
    notifier: Notifier,
    dropped: AtomicBool,
}

pub(crate) struct Waker {
    shared: Arc<Shared>,
    thread: Thread,
}

impl Waker {
    /// Also returns the guest's descriptor. The thread keeps off the shaper's cores, because the write holds
    /// off interrupts.
    pub(crate) fn spawn(shaper_cores: Vec<usize>) -> io::Result<(Self, OwnedFd)> {
        let shared = Arc::new(Shared { notifier: Notifier::new()?, dropped: false.into() });
        let (watcher, theirs) = (shared.notifier.watcher()?, Arc::clone(&shared));
        let handle =
            thread::Builder::new().name("pacer-waker".into()).stack_size(STACK).spawn(move || {
                tuning::avoid(&shaper_cores);
                loop {
                    thread::park();
                    if theirs.dropped.load(Relaxed) {
                        return;
                    }
                    theirs.notifier.notify();
                }
            })?;
        Ok((Self { shared, thread: handle.thread().clone() }, watcher))
    }

    /// Does the write on this thread.
    pub(crate) fn wake_directly(&self) {
        self.shared.notifier.notify();
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        self.shared.dropped.store(true, Relaxed);
        self.thread.unpark();
    }
}
