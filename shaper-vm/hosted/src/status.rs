//! What a shaper says about itself. Nothing here depends on what a guest sends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use pacer_abi::{Fault, Nanos, Traffic};
use pacer_engine::TenantId;
use serde::{Deserialize, Serialize};

/// A shaper's state, as its provider may see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// All of its threads are alive.
    pub running: bool,
    /// The epoch thread's id, for `taskset`, `chrt` and `perf`.
    pub thread: i32,
    /// The epoch thread, and any other that transmits, is pinned to one processor.
    pub pinned: bool,
    /// They run at real-time priority: on Linux, under `SCHED_FIFO`.
    pub realtime: bool,
    /// There are tenants, and all their sockets send with segmentation offload.
    pub gso: bool,
    /// There are tenants, and all their sockets receive with offload.
    pub gro: bool,
    /// Tenants attached.
    pub tenants: u64,
    /// Epochs run. An idle shaper skips most.
    pub epochs: u64,
    /// Those whose batch was late.
    pub missed: u64,
    /// The margin now.
    pub margin: Nanos,
    /// Datagrams that the kernel refused to send, or that its queueing discipline dropped. The engine treats them as lost.
    pub send_errors: u64,
    /// Datagrams read, genuine or not.
    pub received: u64,
}

/// One tenant's state.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// The tenant.
    pub tenant: TenantId,
    /// Its public counters.
    pub traffic: Traffic,
    /// Why its guest is cut off, if it is.
    pub fault: Option<Fault>,
}

/// The part of [`Status`] that changes. Only the epoch thread writes it.
#[derive(Default)]
pub(crate) struct Gauges {
    pub(crate) gso: AtomicBool,
    pub(crate) gro: AtomicBool,
    pub(crate) tenants: AtomicU64,
    pub(crate) epochs: AtomicU64,
    pub(crate) missed: AtomicU64,
    pub(crate) margin: AtomicU64,
    pub(crate) send_errors: AtomicU64,
    pub(crate) received: AtomicU64,
}

impl Gauges {
    pub(crate) fn read(&self) -> Status {
        Status {
            gso: self.gso.load(Relaxed),
            gro: self.gro.load(Relaxed),
            tenants: self.tenants.load(Relaxed),
            epochs: self.epochs.load(Relaxed),
            missed: self.missed.load(Relaxed),
            margin: self.margin.load(Relaxed),
            send_errors: self.send_errors.load(Relaxed),
            received: self.received.load(Relaxed),
            ..Status::default()
        }
    }
}
