//! All that passes between the control core and the first transmitter.
//!
//! A queue spins while its other end is halfway through an operation. On one vCPU that would last for ever if
//! the transmitter could preempt the control thread there, so [`put`] and [`take`] keep interrupts off.

use crossbeam_queue::ArrayQueue;
use pacer_abi::Fault;
use pacer_admin::{Reply, Settings, Tenant};
use pacer_engine::{Job, Outcome};
use pacer_nic::{Reset, SendError};
use x86_64::instructions::interrupts::without_interrupts;

/// At least the engine's limit on outstanding jobs, so that an outcome always has room.
const JOBS: usize = 128;
const LOG_EVENTS: usize = 64;

/// A request that only the transmitter can carry out.
pub(crate) enum ControlRequest {
    Configure(Settings),
    Add(Tenant),
    Remove { region: usize },
    Status,
    Drain,
}

/// Something for the log. No variant can hold a key or a guest's data.
pub(crate) enum LogEvent {
    Configured { transmitters: usize, halts: bool },
    Added { region: usize },
    Removed { region: usize },
    CutOff { region: usize, fault: Fault },
    // Each `total` counts frames since the boot: those never sent, or those dropped on arrival.
    SendFailed { error: SendError, total: u64 },
    NicReset { reset: Reset, total: u64 },
    Shed { total: u64 },
    Link { up: bool },
}

/// Each queue has one writer and one reader.
pub(crate) struct Queues {
    /// One request is out at a time, and each gets one reply.
    pub(crate) requests: ArrayQueue<ControlRequest>,
    pub(crate) replies: ArrayQueue<Reply>,
    pub(crate) jobs: ArrayQueue<Job>,
    pub(crate) outcomes: ArrayQueue<Outcome>,
    pub(crate) log_events: ArrayQueue<LogEvent>,
}

impl Queues {
    pub(crate) fn new() -> Self {
        Self {
            requests: ArrayQueue::new(1),
            replies: ArrayQueue::new(1),
            jobs: ArrayQueue::new(JOBS),
            outcomes: ArrayQueue::new(JOBS),
            log_events: ArrayQueue::new(LOG_EVENTS),
        }
    }

    pub(crate) fn reply(&self, reply: Reply) {
        put(&self.replies, reply);
    }

    /// Drops the event if the log is that far behind.
    pub(crate) fn log(&self, event: LogEvent) {
        let _ = self.log_events.push(event);
    }
}

/// Adds to a queue whose size covers all that can be outstanding.
pub(crate) fn put<T>(queue: &ArrayQueue<T>, item: T) {
    assert!(without_interrupts(|| queue.push(item)).is_ok(), "a queue between the cores overflowed");
}

/// Takes the oldest item.
pub(crate) fn take<T>(queue: &ArrayQueue<T>) -> Option<T> {
    without_interrupts(|| queue.pop())
}
