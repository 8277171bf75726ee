//! Runs the guest core in this process: one lock around it, and one task that polls it.
//!
//! Streams only copy bytes under the lock and nudge the task, so all the reads and writes of one
//! turn of the scheduler share a single poll, and a single ring of the doorbell.

use std::collections::HashMap;
use std::fs::File;
use std::future::poll_fn;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use pacer_abi::{Entry, Leak, Ledger, Traffic};
use pacer_core::{Counters, Error, FlowId, Limits, Storage};
use pacer_hosted::{Attachment, Mapping, Shaper};

use crate::cadence::Cadence;
use crate::clock::{self, Alarm, Signal};
use crate::error::io_error;
use crate::journal::Journal;

pub(crate) type Guest = pacer_core::Guest<Mapping, Heap>;

/// A snapshot of one listener or client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a live shaper is on the other side of the region.
    pub attached: bool,
    /// What the present shaper has sent and received, up to 50 ms ago. An observer knows as much.
    pub traffic: Traffic,
    /// What the guest has done. These depend on secrets, so keep them from the provider.
    pub counters: Counters,
    /// The events that may have told an observer something, the guest's and the shaper's together.
    pub ledger: Ledger,
    /// The state of the shaper, if it runs in this process.
    pub shaper: Option<pacer_hosted::Status>,
}

/// Gives the core its tables from the heap.
pub(crate) struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        let mut table = Vec::new();
        table.try_reserve_exact(len).ok()?;
        table.resize_with(len, T::default);
        Some(table.into_boxed_slice())
    }
}

/// What a task waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Any change in this flow.
    Flow(FlowId),
    /// A new flow, a notice, or the shaper taking the configuration.
    Endpoint,
}

/// The handle that a listener or a client shares with its streams.
pub(crate) struct Driver {
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    pub guest: Guest,
    pub journal: Journal,
    /// Whether a listener is there to take new flows. If not, they are reset.
    pub accepting: bool,
    pub cadence: Cadence,
    link: Link,
    shaper: Option<Shaper>,
    /// What earlier shapers had in their ledgers: a restart does not undo a leak.
    past_leaks: Ledger,
    alarm: Alarm,
    waiters: HashMap<Topic, Vec<Waker>>,
    /// Absent once the task has been nudged and has yet to run.
    task: Option<Waker>,
    /// Whether the shaper had the configuration at the last poll.
    configured: bool,
    /// The count of broken invariants at the last warning.
    warned_at: u64,
    /// Every handle is gone: the task ends when the closed flows have been delivered.
    orphaned: bool,
    /// The task is gone, so nothing will ever move again.
    stopped: bool,
}

/// The descriptors that come with a region.
struct Link {
    /// Without one, the task polls at its [`Cadence`].
    wake: Option<Signal>,
    doorbell: Option<File>,
    address: SocketAddr,
}

impl Link {
    fn open(attachment: Attachment) -> io::Result<(Self, Mapping)> {
        let Attachment { region, wake, doorbell, address } = attachment;
        let link =
            Self { wake: wake.map(Signal::new).transpose()?, doorbell: doorbell.map(File::from), address };
        Ok((link, Mapping::new(region)?))
    }
}

impl Driver {
    /// Spawns the task on the current runtime. `shaper` is kept running for as long as the task.
    pub(crate) fn spawn(attachment: Attachment, shaper: Option<Shaper>) -> io::Result<Arc<Self>> {
        let (link, region) = Link::open(attachment)?;
        let state = Arc::new(Mutex::new(State {
            guest: Guest::new(region, Heap, Limits::default()).ok_or(io::ErrorKind::OutOfMemory)?,
            journal: Journal::default(),
            accepting: false,
            cadence: Cadence::new(&[]),
            link,
            shaper,
            past_leaks: Ledger::default(),
            alarm: Alarm::new()?,
            waiters: HashMap::new(),
            task: None,
            configured: false,
            warned_at: 0,
            orphaned: false,
            stopped: false,
        }));
        let task = Task(Arc::clone(&state));
        tokio::spawn(async move {
            if let Err(error) = poll_fn(|cx| lock(&task.0).drive(cx)).await {
                tracing::error!("the guest driver stopped: {error}");
            }
            drop(task);
        });
        Ok(Arc::new(Self { state }))
    }

    /// For calls that leave the core with nothing new to do.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&lock(&self.state))
    }

    /// Makes a call that never waits, and has the task follow it up.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&mut State) -> Result<T, Error>) -> io::Result<T> {
        let mut state = lock(&self.state);
        state.check_running()?;
        state.nudge();
        call(&mut state).map_err(io_error)
    }

    /// Makes a call that may block, and if it does, wakes `cx` when `topic` next changes.
    pub(crate) fn poll<T>(
        &self,
        cx: &Context<'_>,
        topic: Topic,
        call: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Poll<io::Result<T>> {
        let mut state = lock(&self.state);
        state.check_running()?;
        match call(&mut state) {
            Err(Error::WouldBlock) => {
                let wakers = state.waiters.entry(topic).or_default();
                if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
                    wakers.push(cx.waker().clone());
                }
                Poll::Pending
            }
            result => {
                state.nudge();
                Poll::Ready(result.map_err(io_error))
            }
        }
    }

    /// Polls the core here and now, for what must reach the shaper even if the caller never yields.
    pub(crate) fn flush(&self) -> io::Result<()> {
        lock(&self.state).advance()
    }

    pub(crate) fn reattach(&self, attachment: Attachment) -> io::Result<()> {
        let (link, region) = Link::open(attachment)?;
        self.call(|state| {
            let before = state.guest.ledger();
            state.guest.replace_region(region);
            let after = state.guest.ledger();
            for leak in Leak::ALL {
                let (before, after) = (before.entry(leak), after.entry(leak));
                let count = before.count.saturating_sub(after.count);
                state.past_leaks.add(leak, Entry { count, bits: before.bits.saturating_sub(after.bits) });
            }
            state.link = link;
            Ok(())
        })
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.inspect(|state| state.link.address)
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        self.call(|State { guest, shaper, past_leaks, .. }| {
            let mut ledger = guest.ledger();
            ledger.merge(past_leaks);
            Ok(Status {
                attached: guest.is_attached(),
                traffic: guest.traffic(),
                counters: guest.counters(),
                ledger,
                shaper: shaper.as_ref().map(Shaper::status),
            })
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.orphaned = true;
        state.nudge();
    }
}

impl State {
    /// Wakes, and forgets, the tasks that wait for `topic`.
    pub(crate) fn wake(&mut self, topic: Topic) {
        self.waiters.remove(&topic).into_iter().flatten().for_each(Waker::wake);
    }

    fn nudge(&mut self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    fn check_running(&self) -> io::Result<()> {
        if self.stopped {
            return Err(io::Error::new(io::ErrorKind::NetworkDown, "the guest driver's task has ended"));
        }
        Ok(())
    }

    /// The task's body. Each signal is taken before the poll that answers it, so none is missed.
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(wake) = &self.link.wake {
            while wake.poll(cx)?.is_ready() {}
        }
        while self.alarm.poll(cx)?.is_ready() {}
        self.advance()?;
        if self.orphaned && self.guest.counters().open_flows == 0 {
            return Poll::Ready(Ok(()));
        }
        self.task = Some(cx.waker().clone());
        Poll::Pending
    }

    fn advance(&mut self) -> io::Result<()> {
        let now = clock::now();
        let mut deadline = self.guest.poll(now);
        if self.link.wake.is_none() && self.guest.is_attached() {
            deadline = deadline.min(now + self.cadence.period(self.guest.is_idle()));
        }
        self.alarm.ring_by(deadline)?;
        if self.guest.take_doorbell()
            && let Some(doorbell) = &mut self.link.doorbell
        {
            doorbell.write_all(&1u64.to_ne_bytes())?;
        }
        // Only when the count has doubled, so that a bug in every poll cannot flood the log.
        let broken = self.guest.broken_invariants();
        if broken > self.warned_at.saturating_mul(2) {
            self.warned_at = broken;
            tracing::warn!("bug in the guest core: {broken} broken invariants; please report it");
        }
        while let Some(flow) = self.guest.poll_ready() {
            self.wake(Topic::Flow(flow));
        }
        let mut noticed = false;
        while let Some(notice) = self.guest.poll_notice() {
            noticed = true;
            self.journal.record(notice);
        }
        while !self.accepting
            && let Some(flow) = self.guest.accept()
        {
            self.guest.abort(flow);
            self.guest.close(flow);
        }
        let was_configured = std::mem::replace(&mut self.configured, self.guest.is_configured());
        if noticed || self.guest.can_accept() || self.configured != was_configured {
            self.wake(Topic::Endpoint);
        }
        Ok(())
    }
}

/// Fails every handle when the task ends, as it does when its runtime shuts down.
struct Task(Arc<Mutex<State>>);

impl Drop for Task {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.stopped = true;
        let waiters = std::mem::take(&mut state.waiters);
        let shaper = state.shaper.take();
        drop(state);
        waiters.into_values().flatten().for_each(Waker::wake);
        drop(shaper);
    }
}

/// The core does not panic, so a poisoned lock means that a log subscriber did, between its calls.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
