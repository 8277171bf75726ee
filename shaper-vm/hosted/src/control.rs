//! Requests to the epoch thread. Callers wait for it, and it never waits for them.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use pacer_abi::Ledger;
use pacer_engine::{TenantConfig, TenantId};
use rtrb::{Consumer, Producer, RingBuffer};

use crate::signal::Signal;
use crate::status::Standing;
use crate::tenant::Resources;

/// How often a caller checks that there is still a thread to answer it.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) enum Request {
    Add {
        resources: Box<Resources>,
        config: TenantConfig,
        generation: u64,
    },
    Remove(TenantId),
    /// The caller brings the room for the answer.
    Census(Vec<Standing>),
    Ledger,
    Drain,
    Stop,
}

/// Resources come back in a reply so that the caller frees them.
pub(crate) enum Reply {
    Added(TenantId),
    Refused(io::Error, Box<Resources>),
    Removed(Option<Box<Resources>>),
    Census(Vec<Standing>),
    Ledger(Box<Ledger>),
    Draining(usize),
}

/// A channel for one request at a time. Sending one raises `attention`.
pub(crate) fn channel(attention: Arc<Signal>) -> (Caller, Desk) {
    let ((ask, asked), (answer, answered)) = (RingBuffer::new(1), RingBuffer::new(1));
    (
        Caller { requests: ask, replies: answered, attention },
        Desk { requests: asked, replies: answer, caller: None },
    )
}

pub(crate) struct Caller {
    requests: Producer<(Request, Thread)>,
    replies: Consumer<Reply>,
    attention: Arc<Signal>,
}

impl Caller {
    /// Sends a request without waiting. Returns `None` if the last one was never taken.
    pub(crate) fn tell(&mut self, request: Request) -> Option<()> {
        self.requests.push((request, thread::current())).ok()?;
        self.attention.raise();
        Some(())
    }

    /// Returns `None` if `server` has ended.
    pub(crate) fn ask(&mut self, request: Request, server: &JoinHandle<()>) -> Option<Reply> {
        self.tell(request)?;
        while self.replies.is_empty() && !server.is_finished() {
            thread::park_timeout(PATIENCE);
        }
        self.replies.pop().ok()
    }
}

/// The epoch thread's end.
pub(crate) struct Desk {
    requests: Consumer<(Request, Thread)>,
    replies: Producer<Reply>,
    caller: Option<Thread>,
}

impl Desk {
    pub(crate) fn next(&mut self) -> Option<Request> {
        let (request, caller) = self.requests.pop().ok()?;
        self.caller = Some(caller);
        Some(request)
    }

    /// Answers the last request, if it is still unanswered.
    pub(crate) fn answer(&mut self, reply: Reply) {
        if let Some(caller) = self.caller.take()
            && self.replies.push(reply).is_ok()
        {
            caller.unpark();
        }
    }
}
