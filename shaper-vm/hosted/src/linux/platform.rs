//! The epoch thread: the epoch loop over UDP sockets, the monotonic clock and eventfds.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{MICROS, MILLIS, SECONDS};
use pacer_engine::{Batch, Engine, Packet, PortChange, TenantConfig, TenantId};
use pacer_epoch::{Control, EpochLoop, ForkJoin, Pause, Platform, RateLimit, Release};
use pacer_timing::{Clock, Nanos};

use super::clock::Monotonic;
use super::control::{ControlQueue, Reply, Request};
use super::net::{Datagram, FaultLog, Inbox, Outbox, Refused, Socket};
use super::poller::Poller;
use super::region::Region;
use super::tcp::{BothCarriers, Tcp};
use super::tenant::Resources;
use super::tenants::{Tenant, Tenants};
use super::throttling::Throttle;
use super::transmitters::SpinThenSleep;
use super::waker::{Dispatcher, Waker};
use super::xdp::Xdp;
use crate::bind::any_udp_port;
use crate::entropy::entropy;
use crate::settings::{Settings, invalid};
use crate::status::{Gauges, Standing};
use crate::worker::{LogEvent, Worker};

const ONE_TENANT: &str = "a shaper with a TCP carrier has exactly one tenant, and one carrier";
const NO_TCP: &str =
    "AF_XDP carries only UDP, and TCP would leave through sockets: remove --tcp, or `xdp` in [shaper]";

/// The epoch thread's ends of the shaper's other threads.
pub(crate) struct Threads {
    pub(crate) worker: Worker,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) cores: ForkJoin<SpinThenSleep>,
}

pub(crate) struct Linux {
    poller: Poller,
    requests: ControlQueue,
    worker: Worker,
    dispatcher: Dispatcher,
    cores: ForkJoin<SpinThenSleep>,
    gauges: Arc<Gauges>,
    inbox: Inbox,
    /// By core.
    outboxes: Vec<Outbox>,
    tenants: Tenants,
    /// Only while there is exactly one tenant.
    tcp: Option<Box<Tcp>>,
    /// If there is one, no socket is read or written.
    xdp: Option<Xdp>,
    /// Whether its one tenant has a port of the shaper's choosing, which may change.
    owns_port: bool,
    /// The socket that it has left, and may return to.
    kept_socket: Option<Socket>,
    offload: bool,
    stopping: bool,
    fault_checks: RateLimit<{ 100 * MILLIS }>,
    send_warnings: RateLimit<{ 10 * SECONDS }>,
    /// The last refusal since the last warning.
    unlogged: Option<Refused>,
    launch_faults: FaultLog,
}

impl Linux {
    pub(crate) fn new(
        settings: &Settings,
        owns_port: bool,
        poller: Poller,
        requests: ControlQueue,
        Threads { worker, dispatcher, cores }: Threads,
        gauges: Arc<Gauges>,
        xdp: Option<Xdp>,
    ) -> Self {
        Self {
            poller,
            requests,
            worker,
            dispatcher,
            gauges,
            inbox: Inbox::new(),
            outboxes: (0..cores.cores())
                .map(|_| Outbox::new(settings.engine.batch_limit, settings.spin))
                .collect(),
            cores,
            tenants: Tenants::default(),
            tcp: None,
            xdp,
            owns_port,
            kept_socket: None,
            offload: settings.offload,
            stopping: false,
            fault_checks: RateLimit::default(),
            send_warnings: RateLimit::default(),
            unlogged: None,
            launch_faults: FaultLog::default(),
        }
    }

    /// Runs epochs until it has been told to stop and every tenant is gone.
    pub(crate) fn run(
        mut self,
        mut epochs: EpochLoop,
        mut engine: Engine<Region>,
        mut throttle: Option<Throttle>,
    ) {
        while !(self.stopping && self.tenants.list.is_empty()) {
            let pause = epochs.step(&mut engine, &mut self);
            if let Some(tcp) = &mut self.tcp {
                tcp.carrier.read(|| Monotonic.now());
            }
            if let Some(throttle) = &mut throttle {
                throttle.check();
            }
            match pause {
                Pause::Sleep(until) if until > Monotonic.now() => Monotonic.sleep_until(until),
                Pause::Listen(until) if !self.stopping => self.poller.wait(until),
                Pause::Sleep(_) | Pause::Listen(_) => {}
            }
        }
    }

    /// Returns `None` if the reply has to wait for [`Platform::tenant_removed`], or nobody waits for one.
    fn handle(
        &mut self,
        request: Request,
        engine: &mut Engine<Region>,
        control: &mut Control,
    ) -> Option<Reply> {
        Some(match request {
            Request::Add { resources, .. } if self.tcp.is_some() => {
                Reply::Refused(invalid(ONE_TENANT), resources)
            }
            Request::AddCarrier(tcp) => Reply::CarrierAdded(self.add_carrier(tcp)),
            Request::SetGateways(gateways) => {
                self.xdp.iter_mut().for_each(|xdp| xdp.port.set_gateways(gateways));
                Reply::GatewaysSet
            }
            Request::Add { resources, config, generation } => self.add(engine, resources, config, generation),
            Request::Remove(id) if self.tenants.find(id).is_none() => Reply::Removed(None),
            Request::Remove(id) => {
                control.remove_tenant(engine, id, Monotonic.now());
                return None;
            }
            Request::Census(mut census) => {
                census.extend(self.tenants.list.iter().filter_map(|&Tenant { id, .. }| {
                    Some(Standing { tenant: id, traffic: engine.traffic(id)?, fault: engine.fault(id) })
                }));
                Reply::Census(census)
            }
            Request::Ledger => Reply::Ledger(Box::new(engine.ledger())),
            Request::Drain => Reply::Draining(engine.drain()),
            Request::Stop => {
                self.stopping = true;
                self.tenants
                    .list
                    .iter()
                    .for_each(|tenant| control.remove_tenant(engine, tenant.id, Monotonic.now()));
                return None;
            }
        })
    }

    fn add(
        &mut self,
        engine: &mut Engine<Region>,
        resources: Box<Resources>,
        config: TenantConfig,
        generation: u64,
    ) -> Reply {
        let added = (self.poller.add(&resources, Tenants::first_socket(self.tenants.list.len())))
            .and_then(|()| engine.add_tenant(resources.region.clone(), config, generation).map_err(invalid));
        let id = match added {
            Ok(id) => id,
            Err(error) => {
                self.poller.remove(&resources);
                return Reply::Refused(error, resources);
            }
        };
        if let Some(Err(error)) = self.xdp.as_mut().map(|xdp| xdp.port.add(id, &resources.endpoints)) {
            engine.remove_tenant(id);
            self.poller.remove(&resources);
            return Reply::Refused(invalid(format!("with `xdp`, {error}")), resources);
        }
        resources.site.iter().for_each(|site| engine.set_site(id, site.as_bytes()));
        let index = self.tenants.list.partition_point(|tenant| tenant.id < id);
        let logged_gso = resources.group.sockets.iter().all(Socket::has_gso);
        self.tenants.list.insert(index, Tenant { id, resources, logged_gso, logged_fault: false });
        self.renumber(index);
        Reply::Added(id)
    }

    fn add_carrier(&mut self, tcp: Box<Tcp>) -> io::Result<()> {
        if self.xdp.is_some() {
            return Err(invalid(NO_TCP));
        }
        if self.tenants.list.len() != 1 || self.tcp.is_some() {
            return Err(invalid(ONE_TENANT));
        }
        self.poller.watch(&tcp.carrier)?;
        self.tcp = Some(tcp);
        Ok(())
    }

    /// Moves the first tenant to another source port.
    fn change_port(&mut self, change: PortChange) -> io::Result<()> {
        let socket = match change {
            PortChange::Leave | PortChange::Replace => Socket::new(any_udp_port()?, self.offload, true, 0)?,
            PortChange::Return => self.kept_socket.take().ok_or(io::ErrorKind::NotFound)?,
        };
        self.poller.add_socket(&socket, 0)?;
        let old = std::mem::replace(&mut self.tenants[0], socket);
        self.poller.remove_socket(&old);
        if change == PortChange::Leave {
            self.kept_socket = Some(old);
        }
        Ok(())
    }

    /// Updates the poller's tokens, after the tenants from `first` on have moved.
    fn renumber(&mut self, first: usize) {
        for (index, tenant) in self.tenants.list.iter().enumerate().skip(first) {
            self.poller.moved(&tenant.resources, Tenants::first_socket(index));
        }
        self.publish_tenants();
    }

    fn publish_tenants(&self) {
        let all = |has: fn(&Socket) -> bool| {
            !self.tenants.list.is_empty() && self.tenants.list.iter().all(|tenant| tenant.has(has))
        };
        self.gauges.tenants.store(self.tenants.list.len() as u64, Relaxed);
        self.gauges.gso.store(all(Socket::has_gso), Relaxed);
        self.gauges.gro.store(all(|socket| socket.gro), Relaxed);
    }

    /// Updates the gauges, and logs refused sends, lost offloads and guests that have been cut off.
    fn report(&mut self, engine: &Engine<Region>, control: &Control, now: Nanos) {
        self.gauges.epochs.store(control.epochs, Relaxed);
        self.gauges.missed.store(control.missed, Relaxed);
        self.gauges.margin.store(control.margin, Relaxed);
        for refused in self.outboxes.iter_mut().filter_map(|outbox| outbox.refused.take()) {
            self.gauges.send_errors.fetch_add(refused.count as u64, Relaxed);
            self.unlogged = Some(refused);
        }
        if let Some(Refused { to, error, .. }) = self.unlogged.take_if(|_| self.send_warnings.allows(now)) {
            self.worker.log(LogEvent::SendFailed { to, error, total: self.gauges.send_errors.load(Relaxed) });
        }
        if let Some(xdp) = &mut self.xdp {
            self.gauges.send_errors.store(xdp.report(&mut self.worker, now), Relaxed);
        }
        while let Some(event) = self.tcp.as_mut().and_then(|tcp| tcp.carrier.poll_event()) {
            self.worker.log(LogEvent::Carrier(event));
        }
        if !self.fault_checks.allows(now) {
            return;
        }
        for tenant in &mut self.tenants.list {
            let (address, gso) = (tenant.resources.group.address(), tenant.has(Socket::has_gso));
            if std::mem::replace(&mut tenant.logged_gso, gso) != gso {
                self.worker.log(LogEvent::SegmentationOff { tenant: address });
            }
            for faults in tenant.resources.group.sockets.iter_mut().filter_map(Socket::take_launch_faults) {
                self.launch_faults.add(address, faults, &mut self.worker, now);
            }
            let fault = engine.fault(tenant.id);
            if !std::mem::replace(&mut tenant.logged_fault, fault.is_some())
                && let Some(fault) = fault
            {
                self.worker.log(LogEvent::CutOff { tenant: address, fault });
            }
        }
        self.publish_tenants();
    }
}

impl Platform for Linux {
    type Region = Region;
    type Clock = Monotonic;

    const WAKE_TIME: Nanos = 20 * MICROS;

    fn clock(&self) -> Monotonic {
        Monotonic
    }

    fn entropy(&mut self) -> u64 {
        entropy()
    }

    fn receive(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> Option<Nanos> {
        // A notifier does not say when it was written.
        let mut since = Monotonic.now();
        let mut any = self.poller.ready(|token, sources, has_errors| {
            let (tenant, socket) = Tenants::locate(token);
            let Tenant { id, resources, .. } = &mut self.tenants.list[tenant];
            if has_errors
                && let Some(faults) =
                    self.inbox.drain_errors(&mut resources.group.sockets[socket], limit / sources)
            {
                self.gauges.send_errors.fetch_add(faults.dropped, Relaxed);
                self.launch_faults.add(resources.group.address(), faults, &mut self.worker, Monotonic.now());
            }
            let count =
                resources.group.drain(socket, &mut self.inbox, limit / sources, |from, datagram, stamp| {
                    since = since.min(stamp);
                    let is_authentic = deliver(*id, from, datagram, stamp);
                    if let Some(tcp) = &mut self.tcp {
                        tcp.carrier.on_udp(from, is_authentic, stamp);
                    }
                    is_authentic
                });
            self.gauges.received.fetch_add(count as u64, Relaxed);
        });
        if let (Some(tcp), [Tenant { id, .. }]) = (&mut self.tcp, &self.tenants.list[..]) {
            any |= tcp.carrier.receive(limit, |from, datagram, stamp| {
                since = since.min(stamp);
                self.gauges.received.fetch_add(1, Relaxed);
                deliver(*id, from, datagram, stamp)
            });
        }
        if let Some(xdp) = &mut self.xdp {
            let mut count = 0;
            any |= xdp.receive(limit, |tenant, from, datagram, stamp| {
                (since, count) = (since.min(stamp), count + 1);
                deliver(tenant, from, datagram, stamp);
            });
            self.gauges.received.fetch_add(count, Relaxed);
        }
        any.then_some(since)
    }

    fn control(&mut self, engine: &mut Engine<Region>, control: &mut Control) -> bool {
        let mut input_pending = self.xdp.as_mut().is_some_and(Xdp::stage_control);
        while let Some(outcome) = self.worker.outcome() {
            engine.finish(outcome);
            input_pending = true;
        }
        self.worker.submit(|| engine.poll_job());
        if self.owns_port
            && let Some(change) =
                self.tenants.list.first().and_then(|tenant| engine.take_port_change(tenant.id))
        {
            // If there is no other port to be had, the old one may still work.
            let _ = self.change_port(change);
        }
        for miss in self.launch_faults.take_misses().chain(self.xdp.iter_mut().flat_map(Xdp::take_misses)) {
            engine.record(miss);
            control.missed += 1;
        }
        self.report(engine, control, Monotonic.now());
        let Some(request) = self.requests.next() else { return input_pending };
        if let Some(reply) = self.handle(request, engine, control) {
            self.requests.reply(reply);
        }
        true
    }

    fn fork<T: Send>(
        &mut self,
        items: impl Iterator<Item = Option<T>>,
        job: impl Fn(T, Monotonic, &mut dyn FnMut() -> u64) + Sync,
    ) {
        self.cores.run(items, |item| job(item, Monotonic, &mut entropy));
    }

    fn send(&mut self, batches: &[Batch], releases: &mut [Release], boundary: Nanos) {
        if let Some(xdp) = &mut self.xdp {
            return xdp.send(&mut self.cores, batches, releases, boundary);
        }
        for (outbox, batch) in self.outboxes.iter_mut().zip(batches) {
            outbox.clear();
            for run in batch.packets().chunk_by(|a, b| (a.tenant, a.to) == (b.tenant, b.to)) {
                let Some((socket, route)) = self.tenants.route(run[0].tenant, run[0].to, boundary) else {
                    continue;
                };
                for packet @ &Packet { offset, len, .. } in run {
                    let tcp = self.tcp.as_mut();
                    if tcp.is_none_or(|tcp| tcp.carrier.stage(packet.to, batch.datagram(packet), boundary)) {
                        outbox.push(Datagram { socket, route, offset, len });
                    }
                }
            }
        }
        // Core 0 writes to every TCP connection.
        let any = batches.iter().any(|batch| !batch.is_empty());
        let mut tcp = self.tcp.as_deref_mut().filter(|tcp| any || tcp.carrier.needs_boundary(boundary));
        let work = self.outboxes.iter_mut().zip(batches).zip(releases).map(|((outbox, batch), release)| {
            (tcp.is_some() || !batch.is_empty()).then(|| (outbox, batch, release, tcp.take()))
        });
        self.cores.run(work, |(outbox, batch, release, tcp)| {
            release.run(BothCarriers { udp: outbox.stage(&self.tenants, batch.bytes()), tcp }, &Monotonic);
        });
    }

    fn wake_guests(&mut self, tenants: impl Iterator<Item = TenantId>) {
        let wakers =
            tenants.filter_map(|id| Some(&self.tenants.list[self.tenants.find(id)?].resources.waker));
        // A guest that is alone on its shaper can delay only itself, and is spared the detour.
        if self.tenants.list.len() == 1 {
            wakers.for_each(Waker::wake_directly)
        } else {
            self.dispatcher.wake(wakers)
        }
    }

    fn tenant_removed(&mut self, tenant: TenantId) {
        let Some(index) = self.tenants.find(tenant) else { return };
        let resources = self.tenants.list.remove(index).resources;
        self.poller.remove(&resources);
        self.tcp = None;
        self.xdp.iter_mut().for_each(|xdp| xdp.port.remove(tenant));
        self.renumber(index);
        self.requests.reply(Reply::Removed(Some(resources)));
    }
}
