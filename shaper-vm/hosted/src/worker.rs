//! The thread for work too slow for an epoch: key agreement and logging.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle, Thread};

use pacer_abi::Fault;
use pacer_engine::{Job, Outcome};
use rtrb::{Consumer, Producer, RingBuffer};

use crate::signal::Signal;

/// At least the engine's limit on outstanding jobs, so that an outcome always has room.
const QUEUE: usize = 128;

/// Something for the log. A tenant goes by the address that it listens on.
pub(crate) enum Note {
    SendFailed { to: SocketAddr, error: io::Error },
    SegmentationOff { tenant: SocketAddr },
    CutOff { tenant: SocketAddr, fault: Fault },
}

impl Note {
    fn log(self) {
        match self {
            Self::SendFailed { to, error } if error.raw_os_error() == Some(libc::EMSGSIZE) => {
                tracing::warn!(%to, "cells are larger than the interface's MTU: raise it, or lower `cell_size`");
            }
            Self::SendFailed { to, error } => tracing::warn!(%to, %error, "cannot send: counting it as loss"),
            Self::SegmentationOff { tenant } => {
                tracing::info!(%tenant, "the device refuses UDP segmentation: sending datagrams singly");
            }
            Self::CutOff { tenant, fault } => {
                tracing::error!(%tenant, ?fault, "the guest broke the shared-memory interface and is cut off");
            }
        }
    }
}

/// The epoch thread's end. Nothing here waits. Dropping it ends the worker.
pub(crate) struct Worker {
    jobs: Producer<Job>,
    notes: Producer<Note>,
    outcomes: Consumer<Outcome>,
    /// Last, so that the worker wakes to find the queues already abandoned.
    thread: WakeOnDrop,
}

struct WakeOnDrop(Thread);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Worker {
    /// Starts the thread, which raises `attention` after each outcome.
    pub(crate) fn spawn(attention: Arc<Signal>) -> io::Result<(Self, JoinHandle<()>)> {
        let (jobs, waiting) = RingBuffer::new(QUEUE);
        let (notes, noted) = RingBuffer::new(QUEUE);
        let (done, outcomes) = RingBuffer::new(QUEUE);
        let handle = thread::Builder::new()
            .name("pacer-worker".into())
            .spawn(move || run(waiting, noted, done, &attention))?;
        Ok((Self { jobs, notes, outcomes, thread: WakeOnDrop(handle.thread().clone()) }, handle))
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

    /// Drops the note if the log is that far behind.
    pub(crate) fn note(&mut self, note: Note) {
        if self.notes.push(note).is_ok() {
            self.thread.0.unpark();
        }
    }
}

fn run(
    mut jobs: Consumer<Job>,
    mut notes: Consumer<Note>,
    mut outcomes: Producer<Outcome>,
    attention: &Signal,
) {
    loop {
        let last_round = jobs.is_abandoned();
        while let Ok(job) = jobs.pop() {
            let mut entropy = [0; 32];
            getrandom::fill(&mut entropy).expect("the kernel's generator worked at start-up");
            assert!(outcomes.push(job.run(entropy)).is_ok(), "the engine bounds its outstanding jobs");
            attention.raise();
        }
        while let Ok(note) = notes.pop() {
            note.log();
        }
        if last_round {
            return;
        }
        thread::park();
    }
}
