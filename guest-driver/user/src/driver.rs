//! Runs the guest core in this process: one lock around it, and one task that polls it.
//!
//! Streams only copy bytes under the lock and wake the task, so all the reads and writes of one
//! turn of the scheduler share a single poll, and a single ring of the doorbell.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use pacer_abi::DialError;
use pacer_core::{Error, FlowId, Limits, Notice, Storage};
use tokio::task::coop;

use crate::clock::{self, Timer};
use crate::dial;
use crate::error::io_error;
use crate::notices::NoticeLog;
use crate::poll_interval::PollInterval;
use crate::status::Status;
use crate::uplink::{Link, Region, Uplink};

pub(crate) type Guest = pacer_core::Guest<Region, Heap>;

/// More stack than the core uses while it handles a key, in a configuration or in a tunnel's start or end.
const KEY_STACK: usize = 32 << 10;

/// The flows that a listener has room for.
pub(crate) const SERVER_FLOWS: u32 = 16_384;

/// Starts a shaper that takes larger cells than the present one.
pub(crate) type Upgrade = Box<dyn FnOnce() -> io::Result<Uplink> + Send>;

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

    #[cfg(feature = "hosted")]
    fn prefetch_for_write<T>(&self, memory: &[T]) {
        pacer_cpu::claim(memory);
    }
}

/// What a task waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Any change in this flow.
    Flow(FlowId),
    /// A new flow, a notice, or the shaper installing the configuration.
    Endpoint,
}

/// The handle that a listener or a client shares with its streams.
pub(crate) struct Driver {
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    pub guest: Guest,
    pub notices: NoticeLog,
    /// Whether a listener is there to take new flows. If not, they are reset.
    pub accepting: bool,
    pub poll_interval: PollInterval,
    link: Link,
    pub upgrade: Option<Upgrade>,
    timer: Timer,
    waiters: HashMap<Topic, Vec<Waker>>,
    /// Absent once the task has been woken and has yet to run.
    task: Option<Waker>,
    /// Whether the shaper had the configuration at the last poll.
    configured: bool,
    /// The count of broken invariants at the last warning.
    warned_at: u64,
    /// Every handle is gone: the task ends when the closed flows have been delivered.
    handles_dropped: bool,
    /// The task has ended, so no flow can make progress.
    stopped: bool,
}

impl Driver {
    /// Spawns the task on the current runtime.
    pub(crate) fn spawn(Uplink { region, link }: Uplink, limits: Limits) -> io::Result<Arc<Self>> {
        let state = Arc::new(Mutex::new(State {
            guest: Guest::new(region, Heap, limits).ok_or(io::ErrorKind::OutOfMemory)?,
            notices: NoticeLog::default(),
            accepting: false,
            poll_interval: PollInterval::new(&pacer_config::ClassSet::default()),
            link,
            upgrade: None,
            timer: Timer::new()?,
            waiters: HashMap::new(),
            task: None,
            configured: false,
            warned_at: 0,
            handles_dropped: false,
            stopped: false,
        }));
        let task = TaskGuard(Arc::clone(&state));
        tokio::spawn(async move {
            if let Err(error) = poll_fn(|cx| lock(&task.0).drive(cx)).await {
                tracing::error!("the guest driver stopped: {error}");
            }
            drop(task);
        });
        Ok(Arc::new(Self { state }))
    }

    /// For calls that leave the core with nothing new to do.
    pub(crate) fn inspect<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&lock(&self.state))
    }

    /// Makes a call that never waits, and wakes the task to poll the core.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&mut State) -> Result<T, Error>) -> io::Result<T> {
        let mut state = lock(&self.state);
        state.check_running()?;
        state.wake_task();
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
                state.wake_task();
                Poll::Ready(result.map_err(io_error))
            }
        }
    }

    /// Polls the core here and now, for what must reach the shaper even if the caller never yields.
    pub(crate) fn flush(&self) -> io::Result<()> {
        lock(&self.state).advance()
    }

    #[cfg(all(feature = "hosted", target_os = "linux"))]
    pub(crate) fn reattach(&self, attachment: pacer_hosted::Attachment) -> io::Result<()> {
        let uplink = Uplink::attach(attachment)?;
        self.call(|state| {
            state.move_to(uplink);
            Ok(())
        })
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.inspect(|state| state.link.address)
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        self.call(|state| {
            let guest = &state.guest;
            Ok(Status {
                attached: guest.is_attached(),
                traffic: guest.traffic(),
                counters: guest.counters(),
                ledger: guest.ledger(),
                baseline: guest.baseline(),
                refusals: *guest.refusals(),
                #[cfg(feature = "hosted")]
                shaper: state.link.shaper.as_ref().map(|shaper| shaper.status()),
            })
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.handles_dropped = true;
        state.wake_task();
    }
}

/// One flow of a driver.
pub(crate) struct Flow {
    pub driver: Arc<Driver>,
    pub id: FlowId,
}

impl Flow {
    /// Spends the task's budget as tokio's sockets do, so that a busy stream lets the driver run.
    pub(crate) fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Guest, FlowId) -> Result<T, Error>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        let result =
            ready!(self.driver.poll(cx, Topic::Flow(self.id), |state| call(&mut state.guest, self.id)));
        budget.made_progress();
        Poll::Ready(result)
    }

    /// Makes a call that never waits, unless the driver has stopped. It wakes the task only if the call has moved bytes.
    pub(crate) fn transfer(&self, call: impl FnOnce(&mut Guest, FlowId) -> usize) {
        let mut state = lock(&self.driver.state);
        if !state.stopped && call(&mut state.guest, self.id) > 0 {
            state.wake_task();
        }
    }

    pub(crate) fn close(&self, abort: bool) {
        // This fails only if the driver has stopped, and the peer learns of that as a reset.
        let _ = self.driver.call(|state| {
            if abort {
                state.guest.abort(self.id);
            }
            state.guest.close(self.id);
            state.wake(Topic::Flow(self.id));
            Ok(())
        });
    }
}

impl State {
    /// Wakes, and forgets, the tasks that wait for `topic`.
    pub(crate) fn wake(&mut self, topic: Topic) {
        self.waiters.remove(&topic).into_iter().flatten().for_each(Waker::wake);
    }

    /// Attaches to another shaper.
    fn move_to(&mut self, Uplink { region, link }: Uplink) {
        self.guest.replace_region(region);
        self.link.replace(link);
    }

    fn wake_task(&mut self) {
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

    /// The task's body. Each signal is cleared before the poll that handles it, so none is missed.
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(wake) = &self.link.wake {
            while wake.poll(cx)?.is_ready() {}
        }
        while self.timer.poll(cx)?.is_ready() {}
        self.advance()?;
        if self.handles_dropped && self.guest.counters().open_flows == 0 {
            return Poll::Ready(Ok(()));
        }
        self.task = Some(cx.waker().clone());
        Poll::Pending
    }

    fn advance(&mut self) -> io::Result<()> {
        let now = clock::now();
        let mut deadline = self.guest.poll(now);
        if self.link.wake.is_none() && self.guest.is_attached() {
            let poll_interval =
                self.guest.domain_interval().map_or(self.poll_interval, PollInterval::in_domain);
            deadline = deadline.min(now + poll_interval.period(self.guest.is_idle()));
        }
        self.timer.expire_by(deadline)?;
        if self.guest.take_doorbell()
            && let Some(doorbell) = &self.link.doorbell
        {
            doorbell.ring()?;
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
        for log in self.notices.dials.values_mut() {
            log.denial = log.dial.and_then(|dial| self.guest.denial(dial));
        }
        let mut had_notice = false;
        while let Some((notice, holder)) = self.guest.poll_full_notice() {
            had_notice = true;
            if matches!(notice, Notice::DialFailed { reason: DialError::CellSize, .. })
                && let Some(upgrade) = self.upgrade.take()
            {
                self.guest.expect_larger_cells(false);
                self.move_to(upgrade()?);
                // The old shaper's notices are of no interest, and the new one's signal has yet to be polled.
                while self.guest.poll_notice().is_some() {}
                self.timer.expire_by(now)?;
            } else {
                self.notices.record(notice, holder);
            }
        }
        for log in self.notices.dials.values_mut() {
            had_notice |= log.observe(dial::state_of(&self.guest, log.dial));
        }
        self.notices.record_refusals(self.guest.refusals());
        while !self.accepting
            && let Some(flow) = self.guest.accept()
        {
            self.guest.abort(flow);
            self.guest.close(flow);
        }
        let was_configured = std::mem::replace(&mut self.configured, self.guest.is_configured());
        if had_notice || self.guest.can_accept() || self.configured != was_configured {
            self.wake(Topic::Endpoint);
        }
        if had_notice || self.configured != was_configured {
            zeroize::zeroize_stack::<KEY_STACK>();
        }
        Ok(())
    }
}

/// Fails every handle when the task ends, as it does when its runtime shuts down.
struct TaskGuard(Arc<Mutex<State>>);

impl Drop for TaskGuard {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.stopped = true;
        let waiters = std::mem::take(&mut state.waiters);
        #[cfg(feature = "hosted")]
        let _shaper = state.link.shaper.take();
        drop(state);
        waiters.into_values().flatten().for_each(Waker::wake);
    }
}

/// The core does not panic, so a poisoned lock means that a log subscriber did, between calls into the core.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
