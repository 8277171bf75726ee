//! The handle on a running shaper.

use std::io;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use pacer_abi::{Ledger, Traffic};
use pacer_engine::{Engine, TenantConfig, TenantId};

use crate::control::{self, Caller, Reply, Request};
use crate::epoch::{EpochLoop, Parts};
use crate::poller::Poller;
use crate::signal::Signal;
use crate::status::Gauges;
use crate::tenant::{Resources, invalid};
use crate::tuning::Tuning;
use crate::worker::Worker;
use crate::{Attachment, Settings, Standing, Status};

/// A running shaper. Dropping it tells each peer that its tunnel is closed, and ends its threads.
pub struct Shaper {
    caller: Mutex<Caller>,
    gauges: Arc<Gauges>,
    tuning: Tuning,
    offload: bool,
    /// The epoch thread, then the worker.
    threads: Vec<JoinHandle<()>>,
}

impl Shaper {
    /// Starts a shaper with no tenants.
    ///
    /// A core or a priority that the system refuses is logged, and shows in [`Self::status`].
    pub fn start(settings: Settings) -> io::Result<Self> {
        let engine = Engine::new(settings.engine).map_err(invalid)?;
        // A random origin keeps shapers on one machine from all wanting the same instant.
        let gate = settings.gate(getrandom::u64()?)?;
        let attention = Arc::new(Signal::new()?);
        let poller = Poller::new(&attention)?;
        let (caller, desk) = control::channel(attention.clone());
        // Started from here, so that it inherits neither the epoch thread's core nor its priority.
        let (worker, worker_thread) = Worker::spawn(attention)?;
        let gauges = Arc::new(Gauges { margin: gate.margin().into(), ..Gauges::default() });

        let parts = Parts { engine, gate, poller, desk, worker, gauges: gauges.clone() };
        let (offload, (tuned, tuning)) = (settings.offload, mpsc::channel());
        let epoch_thread = thread::Builder::new().name("pacer-epoch".into()).spawn(move || {
            let epochs = EpochLoop::new(parts, &settings);
            if tuned.send(Tuning::apply(&settings)).is_ok() {
                epochs.run();
            }
        })?;
        let tuning = tuning.recv().map_err(|_| stopped())?;
        tuning.log_refusals();
        Ok(Self {
            caller: Mutex::new(caller),
            gauges,
            tuning,
            offload,
            threads: vec![epoch_thread, worker_thread],
        })
    }

    /// Starts shaping for a guest on `socket`, which must be bound, and of which nobody else should
    /// keep a copy. The guest joins through the attachment.
    pub fn add_tenant(&self, socket: UdpSocket, config: TenantConfig) -> io::Result<(TenantId, Attachment)> {
        let (resources, attachment) = Resources::new(socket, &config, self.offload)?;
        match self.ask(Request::Add { resources: Box::new(resources), config, generation: getrandom::u64()? })
        {
            Some(Reply::Added(id)) => Ok((id, attachment)),
            Some(Reply::Refused(error, resources)) => {
                drop(resources);
                Err(error)
            }
            _ => Err(stopped()),
        }
    }

    /// Closes a tenant's tunnels, and returns once its socket is closed too. Others carry on.
    pub fn remove_tenant(&self, tenant: TenantId) {
        if let Some(Reply::Removed(resources)) = self.ask(Request::Remove(tenant)) {
            drop(resources);
        }
    }

    /// How every tenant stands at one moment. It takes one epoch, however many there are.
    pub fn census(&self) -> Vec<Standing> {
        let room = Vec::with_capacity(usize::try_from(self.gauges.read().tenants).unwrap_or(0));
        match self.ask(Request::Census(room)) {
            Some(Reply::Census(census)) => census,
            _ => Vec::new(),
        }
    }

    /// A tenant's public counters, or `None` if there is no such tenant or the shaper has stopped.
    pub fn traffic(&self, tenant: TenantId) -> Option<Traffic> {
        self.census().iter().find(|standing| standing.tenant == tenant).map(|standing| standing.traffic)
    }

    /// The shaper's own leak ledger, or `None` if it has stopped.
    pub fn ledger(&self) -> Option<Ledger> {
        match self.ask(Request::Ledger)? {
            Reply::Ledger(ledger) => Some(*ledger),
            _ => None,
        }
    }

    /// Winds the tenants down as [`Engine::drain`] does, and returns how many tunnels are left.
    pub fn drain(&self) -> io::Result<usize> {
        match self.ask(Request::Drain) {
            Some(Reply::Draining(tunnels)) => Ok(tunnels),
            _ => Err(stopped()),
        }
    }

    /// The shaper's state. Reading it does not disturb the epoch thread.
    pub fn status(&self) -> Status {
        Status {
            running: !self.threads.iter().any(JoinHandle::is_finished),
            thread: self.tuning.thread,
            pinned: self.tuning.is_pinned(),
            realtime: self.tuning.is_realtime(),
            ..self.gauges.read()
        }
    }

    fn ask(&self, request: Request) -> Option<Reply> {
        self.caller.lock().unwrap_or_else(PoisonError::into_inner).ask(request, self.threads.first()?)
    }
}

impl Drop for Shaper {
    fn drop(&mut self) {
        self.caller.get_mut().unwrap_or_else(PoisonError::into_inner).tell(Request::Stop);
        for thread in self.threads.drain(..) {
            // A panic has been reported already, by the thread that had it.
            let _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the shaper's epoch thread has stopped: see the log for its last words")
}
