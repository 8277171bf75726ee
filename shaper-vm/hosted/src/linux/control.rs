//! Requests to the epoch thread. Callers wait for it, and it never waits for them.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use pacer_abi::Ledger;
use pacer_engine::{TenantConfig, TenantId};
use rtrb::{Consumer, Producer, RingBuffer};

use super::notifier::Notifier;
use super::tcp::Tcp;
use super::tenant::Resources;
use crate::status::Standing;

/// How often a caller checks that there is still a thread to answer it.
const LIVENESS_CHECK: Duration = Duration::from_millis(100);

pub(crate) enum Request {
    Add {
        resources: Box<Resources>,
        config: TenantConfig,
        generation: u64,
    },
    AddCarrier(Box<Tcp>),
    SetGateways(pacer_xdp::Gateways),
    Remove(TenantId),
    /// The caller allocates the vector, so that the epoch thread need not.
    Census(Vec<Standing>),
    Ledger,
    Drain,
    Stop,
}

/// Resources come back in a reply so that the caller frees them.
pub(crate) enum Reply {
    Added(TenantId),
    Refused(io::Error, Box<Resources>),
    CarrierAdded(io::Result<()>),
    GatewaysSet,
    Removed(Option<Box<Resources>>),
    Census(Vec<Standing>),
    Ledger(Box<Ledger>),
    Draining(usize),
}

/// A channel for one request at a time. Sending one notifies `wakeup`.
pub(crate) fn channel(wakeup: Arc<Notifier>) -> (ControlClient, ControlQueue) {
    let ((request_tx, request_rx), (reply_tx, reply_rx)) = (RingBuffer::new(1), RingBuffer::new(1));
    (
        ControlClient { requests: request_tx, replies: reply_rx, wakeup },
        ControlQueue { requests: request_rx, replies: reply_tx, caller: None },
    )
}

pub(crate) struct ControlClient {
    requests: Producer<(Request, Thread)>,
    replies: Consumer<Reply>,
    wakeup: Arc<Notifier>,
}

impl ControlClient {
    /// Sends a request without waiting. Returns `None` if the last one was never taken.
    pub(crate) fn send(&mut self, request: Request) -> Option<()> {
        self.requests.push((request, thread::current())).ok()?;
        self.wakeup.notify();
        Some(())
    }

    /// Sends a request and waits for its reply. Returns `None` if `server` has ended.
    pub(crate) fn call(&mut self, request: Request, server: &JoinHandle<()>) -> Option<Reply> {
        self.send(request)?;
        while self.replies.is_empty() && !server.is_finished() {
            thread::park_timeout(LIVENESS_CHECK);
        }
        self.replies.pop().ok()
    }
}

/// The epoch thread's end.
pub(crate) struct ControlQueue {
    requests: Consumer<(Request, Thread)>,
    replies: Producer<Reply>,
    caller: Option<Thread>,
}

impl ControlQueue {
    pub(crate) fn next(&mut self) -> Option<Request> {
        let (request, caller) = self.requests.pop().ok()?;
        self.caller = Some(caller);
        Some(request)
    }

    /// Answers the last request, if it is still unanswered.
    pub(crate) fn reply(&mut self, reply: Reply) {
        if let Some(caller) = self.caller.take()
            && self.replies.push(reply).is_ok()
        {
            caller.unpark();
        }
    }
}
