//! The handle on a running shaper.

use std::io;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use pacer_abi::{Ledger, Traffic};
use pacer_carrier::Carrier;
use pacer_engine::{Engine, TenantConfig, TenantId};
use pacer_epoch::EpochLoop;
use pacer_xdp::Steering;

use super::attachment::Attachment;
use super::control::{self, ControlClient, Reply, Request};
use super::notifier::Notifier;
use super::platform::{Linux, Threads};
use super::poller::Poller;
use super::region::Region;
use super::tcp::Tcp;
use super::tenant::Resources;
use super::throttling::Throttle;
use super::transmitters;
use super::tuning::{self, Tuning};
use super::waker::Dispatcher;
use super::xdp::Xdp;
use crate::bind::any_udp_port;
use crate::settings::{Options, Settings, invalid};
use crate::status::{Gauges, Standing, Status};
use crate::worker::Worker;

/// A running shaper. Dropping it tells each peer that its tunnel is closed, and ends its threads.
pub struct Shaper {
    caller: Mutex<ControlClient>,
    gauges: Arc<Gauges>,
    /// By transmitter core.
    tunings: Vec<Tuning>,
    settings: Settings,
    options: Options,
    /// With AF_XDP.
    steering: Option<Steering>,
    /// The epoch thread, then the rest.
    threads: Vec<JoinHandle<()>>,
}

impl Shaper {
    /// Starts a shaper with no tenants.
    ///
    /// A core or a priority that the system refuses is logged, and shows in [`Self::status`].
    pub fn start(settings: Settings) -> io::Result<Self> {
        Self::start_with(settings, Options::default())
    }

    /// Like [`start`](Self::start), with more than the settings can say. With several cores, one that the system refuses is an
    /// error, since two transmitters on one processor would hold each other up.
    pub fn start_with(settings: Settings, options: Options) -> io::Result<Self> {
        Self::spawn(settings, options, false)
    }

    /// Starts a shaper for one guest in this process, which dials. Each new attempt leaves from a new port, since a NAT's
    /// mapping can stick. Returns the guest's attachment, and the shaper's own mapping of the region.
    pub fn start_client(settings: Settings, config: TenantConfig) -> io::Result<(Self, Attachment, Region)> {
        let shaper = Self::spawn(settings, Options::default(), true)?;
        let (_, attachment, region) = shaper.add_local_tenant(vec![any_udp_port()?], config)?;
        Ok((shaper, attachment, region))
    }

    fn spawn(mut settings: Settings, options: Options, owns_port: bool) -> io::Result<Self> {
        let has_several_cores = !options.more_cores.is_empty();
        if has_several_cores && settings.realtime && tuning::are_all(&options.cores(&settings)) {
            tracing::warn!(
                "`cores` leaves no processor for other work, so the shaper does without real-time priority, which would \
                 starve that: leave one out"
            );
            settings.realtime = false;
        }
        options.validate()?;
        let engine = Engine::with_cores(settings.engine, 1 + options.more_cores.len()).map_err(invalid)?;
        let barrier = settings.random_barrier()?;
        let wakeup = Arc::new(Notifier::new()?);
        let poller = Poller::new(&wakeup)?;
        let open = |name| Xdp::open(name, &settings, engine.cores(), barrier.grid());
        let (xdp, steering) = options.xdp.as_deref().map(open).transpose()?.unzip();
        xdp.iter().flat_map(|xdp| xdp.port.sources()).try_for_each(|source| poller.watch(&source))?;
        let (caller, requests) = control::channel(wakeup.clone());
        // Started from here, so that it inherits neither the epoch thread's core nor its priority.
        let (worker, worker_thread) = Worker::spawn(move || wakeup.notify())?;
        let dispatcher = Dispatcher::spawn(options.cores(&settings), settings.realtime)?;
        let (cores, others) = transmitters::spawn(&settings, &options.more_cores)?;
        let gauges = Arc::new(Gauges { margin: barrier.margin().into(), ..Gauges::default() });

        let (kept, (tuned, tuning), shared) = (settings.clone(), mpsc::channel(), gauges.clone());
        let epoch_thread = thread::Builder::new().name("pacer-epoch".into()).spawn(move || {
            let epochs = EpochLoop::new(&engine, barrier, 0);
            let platform = Linux::new(
                &settings,
                owns_port,
                poller,
                requests,
                Threads { worker, dispatcher, cores },
                shared,
                xdp,
            );
            let tuning = Tuning::apply(settings.core, settings.realtime);
            let throttle = tuning.is_realtime().then(Throttle::new);
            if tuned.send(tuning).is_ok() {
                platform.run(epochs, engine, throttle);
            }
        })?;
        let own = (epoch_thread, tuning.recv().map_err(|_| stopped())?);
        let (mut threads, tunings): (Vec<_>, Vec<_>) = std::iter::once(own).chain(others).unzip();
        threads.push(worker_thread);
        let shaper =
            Self { caller: Mutex::new(caller), gauges, tunings, settings: kept, options, steering, threads };
        if let Some(core) = shaper.tunings.iter().find_map(Tuning::refused_core).filter(|_| has_several_cores)
        {
            return Err(invalid(format!(
                "CPU {core} is not online, or this process may not use it: correct `cores`"
            )));
        }
        shaper.tunings.iter().for_each(Tuning::log_refusals);
        Ok(shaper)
    }

    /// Starts shaping for a guest on `socket`, which must be bound, and of which nobody else should
    /// keep a copy. The guest joins through the attachment.
    pub fn add_tenant(&self, socket: UdpSocket, config: TenantConfig) -> io::Result<(TenantId, Attachment)> {
        self.add_local_tenant(vec![socket], config).map(|(id, attachment, _)| (id, attachment))
    }

    /// Like [`add_tenant`](Self::add_tenant), with a socket for each of the guest's addresses. It also returns the
    /// shaper's own mapping of the region, for a guest in this process.
    pub fn add_local_tenant(
        &self,
        sockets: Vec<UdpSocket>,
        config: TenantConfig,
    ) -> io::Result<(TenantId, Attachment, Region)> {
        let (resources, attachment) =
            Resources::new(sockets, &config, &self.settings, &self.options, self.steering.as_ref())?;
        let region = resources.region.clone();
        match self.call(Request::Add {
            resources: Box::new(resources),
            config,
            generation: getrandom::u64()?,
        }) {
            Some(Reply::Added(id)) => Ok((id, attachment, region)),
            Some(Reply::Refused(error, resources)) => {
                drop(resources);
                Err(error)
            }
            _ => Err(stopped()),
        }
    }

    /// Lets the shaper's one tenant use TCP as well. The shaper then takes no other tenant, since the cost of one
    /// tenant's connections is not hidden from the rest.
    pub fn add_carrier(&self, carrier: Carrier) -> io::Result<()> {
        match self.call(Request::AddCarrier(Box::new(Tcp::new(carrier, self.settings.spin)))) {
            Some(Reply::CarrierAdded(outcome)) => outcome,
            _ => Err(stopped()),
        }
    }

    /// With AF_XDP, takes up the host's new routes. Call it about once a second. It is an error if the interface has
    /// gone, or has changed so that only a new shaper can use it.
    pub fn follow_interface(&self) -> io::Result<()> {
        match self.steering.as_ref().map_or(Ok(None), Steering::poll_changes)? {
            Some(gateways) => self.call(Request::SetGateways(gateways)).map(drop).ok_or_else(stopped),
            None => Ok(()),
        }
    }

    /// Closes a tenant's tunnels, and returns once its socket is closed too. Others carry on.
    pub fn remove_tenant(&self, tenant: TenantId) {
        if let Some(Reply::Removed(resources)) = self.call(Request::Remove(tenant)) {
            drop(resources);
        }
    }

    /// Every tenant's counters and fault, read at one moment. It takes one epoch, however many there are.
    pub fn census(&self) -> Vec<Standing> {
        let census = Vec::with_capacity(usize::try_from(self.gauges.read().tenants).unwrap_or(0));
        match self.call(Request::Census(census)) {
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
        match self.call(Request::Ledger)? {
            Reply::Ledger(ledger) => Some(*ledger),
            _ => None,
        }
    }

    /// Winds the tenants down as [`Engine::drain`] does, and returns how many tunnels are left.
    pub fn drain(&self) -> io::Result<usize> {
        match self.call(Request::Drain) {
            Some(Reply::Draining(tunnels)) => Ok(tunnels),
            _ => Err(stopped()),
        }
    }

    /// The shaper's state. Reading it does not disturb the epoch thread.
    pub fn status(&self) -> Status {
        Status {
            running: !self.threads.iter().any(JoinHandle::is_finished),
            thread: self.tunings[0].thread,
            pinned: self.tunings.iter().all(Tuning::is_pinned),
            realtime: self.tunings.iter().all(Tuning::is_realtime),
            ..self.gauges.read()
        }
    }

    fn call(&self, request: Request) -> Option<Reply> {
        self.caller.lock().unwrap_or_else(PoisonError::into_inner).call(request, self.threads.first()?)
    }
}

impl Drop for Shaper {
    fn drop(&mut self) {
        self.caller.get_mut().unwrap_or_else(PoisonError::into_inner).send(Request::Stop);
        for thread in self.threads.drain(..) {
            // A panic has been reported already, by the thread that had it.
            let _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the shaper's epoch thread has stopped: the log says why")
}
