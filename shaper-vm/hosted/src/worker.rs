//! The thread for work too slow for an epoch: key agreement and logging.

use std::io;
use std::net::SocketAddr;
use std::thread::{self, JoinHandle, Thread};
use std::time::UNIX_EPOCH;

use pacer_abi::Fault;
use pacer_engine::{Job, Outcome};
use rtrb::{Consumer, Producer, RingBuffer};
use rustix::io::Errno;

/// At least the engine's limit on outstanding jobs, so that an outcome always has room.
const QUEUE: usize = 128;

/// Something for the log. A tenant is named by the address that it listens on.
pub(crate) enum LogEvent {
    SendFailed {
        to: SocketAddr,
        error: io::Error,
        total: u64,
    },
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has the offload"))]
    SegmentationOff {
        tenant: SocketAddr,
    },
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has launch time"))]
    LaunchTime {
        tenant: SocketAddr,
        problem: &'static str,
    },
    CutOff {
        tenant: SocketAddr,
        fault: Fault,
    },
    Carrier(pacer_carrier::Event),
    #[cfg(target_os = "linux")]
    Xdp(crate::linux::XdpEvent),
}

impl LogEvent {
    fn log(self) {
        match self {
            Self::SendFailed { to, error, .. } if Errno::from_io_error(&error) == Some(Errno::MSGSIZE) => {
                tracing::warn!(%to, "cells are larger than the interface's MTU: raise it, or lower `cell_size`");
            }
            Self::SendFailed { to, error, total } if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => {
                tracing::warn!(%to, total, "the interface's queue drops packets: lengthen it, or lower `batch_limit`");
            }
            Self::SendFailed { to, error, total } => {
                tracing::warn!(%to, %error, total, "cannot send: counting it as loss");
            }
            Self::SegmentationOff { tenant } => {
                tracing::info!(%tenant, "the device refuses UDP segmentation: sending datagrams singly");
            }
            Self::LaunchTime { tenant, problem } => tracing::error!(%tenant, "{problem}"),
            Self::CutOff { tenant, fault } => {
                tracing::error!(%tenant, ?fault, "the guest broke the shared-memory interface and is cut off");
            }
            Self::Carrier(event) => event.log(),
            #[cfg(target_os = "linux")]
            Self::Xdp(event) => event.log(),
        }
    }
}

/// The epoch thread's end. Nothing here waits. Dropping it ends the worker.
pub(crate) struct Worker {
    jobs: Producer<Job>,
    events: Producer<LogEvent>,
    outcomes: Consumer<Outcome>,
    /// Last, so that the worker wakes to find the queues already abandoned.
    thread: WakeOnDrop,
}

pub(crate) struct WakeOnDrop(pub(crate) Thread);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Worker {
    /// Starts the thread, which calls `notify` after each outcome.
    pub(crate) fn spawn(notify: impl Fn() + Send + 'static) -> io::Result<(Self, JoinHandle<()>)> {
        let (jobs, waiting) = RingBuffer::new(QUEUE);
        let (events, to_log) = RingBuffer::new(QUEUE);
        let (done, outcomes) = RingBuffer::new(QUEUE);
        let handle = thread::Builder::new()
            .name("pacer-worker".into())
            .spawn(move || run(waiting, to_log, done, notify))?;
        Ok((Self { jobs, events, outcomes, thread: WakeOnDrop(handle.thread().clone()) }, handle))
    }

    /// Takes as many jobs from `next` as there is room for.
    pub(crate) fn submit(&mut self, mut next: impl FnMut() -> Option<Job>) {
        let mut any = false;
        while !self.jobs.is_full()
            && let Some(job) = next()
        {
            any |= self.jobs.push(job).is_ok();
        }
        if any {
            self.thread.0.unpark();
        }
    }

    pub(crate) fn outcome(&mut self) -> Option<Outcome> {
        self.outcomes.pop().ok()
    }

    /// Drops the event if the log is that far behind.
    pub(crate) fn log(&mut self, event: LogEvent) {
        if self.events.push(event).is_ok() {
            self.thread.0.unpark();
        }
    }
}

fn run(
    mut jobs: Consumer<Job>,
    mut events: Consumer<LogEvent>,
    mut outcomes: Producer<Outcome>,
    notify: impl Fn(),
) {
    loop {
        let last_round = jobs.is_abandoned();
        while let Ok(job) = jobs.pop() {
            let mut entropy = [0; 32];
            getrandom::fill(&mut entropy).expect("the kernel's generator worked at start-up");
            let date = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            assert!(
                outcomes.push(job.run_at(date, entropy)).is_ok(),
                "the engine bounds its outstanding jobs"
            );
            notify();
        }
        while let Ok(event) = events.pop() {
            event.log();
        }
        if last_round {
            return;
        }
        thread::park();
    }
}
