//! The client's end: a device that outlasts its flows and tunnels.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use etherparse::IpNumber;
use itertools::Itertools;
use pacer_user::{Client, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::counters::{Counters, Fate, TunStatus};
use super::device::{Device, DeviceName};
use super::link::{Link, lock};
use super::packet::{Header, is_routable};
use super::routing::{Routing, TunRoute};
use super::slots::Slots;
use super::wire::{ACCEPTED, Assignment, DeviceId, IP_FLOW, Malformed, Refusal};
use crate::resolved::Resolved;

/// Between a flow's failure and the next flow.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The same, after a refusal.
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

/// What carries a tunnel's own packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Datagrams.
    Udp,
    /// A connection.
    Tcp,
}

impl Transport {
    pub(super) fn protocol(self) -> IpNumber {
        match self {
            Self::Udp => IpNumber::UDP,
            Self::Tcp => IpNumber::TCP,
        }
    }
}

/// A client's TUN device, and the routes into it.
///
/// Those routes stay unreachable after a drop, and after the process has ended, unless [`unblock`](Self::unblock) is
/// called.
pub struct TunClient {
    device: Device,
    id: DeviceId,
    /// `None` for a device that was made beforehand.
    routing: Option<Routing>,
    has_blocked: AtomicBool,
    /// The server's addresses. The tunnel's own packets go to `ports` there.
    exempt: Mutex<Vec<SocketAddr>>,
    ports: Vec<(Transport, u16)>,
    /// The latest. It is kept while the tunnel is down, so that connections through the device can wait.
    assignment: Mutex<Assignment>,
    link: Mutex<Option<Arc<Link>>>,
    counters: Arc<Counters>,
}

impl TunClient {
    /// Makes the device, or attaches to one that exists already. The tunnel's own packets go to these `ports` of the server.
    pub fn open(name: &DeviceName, routes: &[TunRoute], ports: Vec<(Transport, u16)>) -> Result<Self> {
        let device = Device::open(name)?;
        ensure!(
            !device.existed || routes.is_empty(),
            "{name} was made beforehand, so Pacer leaves its routes alone; leave out --route, or delete the device"
        );
        let routing = (!device.existed).then(|| Routing::new(name, routes));
        if routing.as_ref().is_some_and(|routing| routing.default_routes() == 1) {
            warn!(
                "only one of IPv4 and IPv6 is routed, and the other goes round the tunnel; give --route all"
            );
        }
        let (has_blocked, exempt, assignment, link, counters) = Default::default();
        Ok(Self { id: device.id()?, device, routing, has_blocked, exempt, ports, assignment, link, counters })
    }

    /// Closes every other way to the routes, except for the tunnel's own packets.
    pub async fn block(&self, server: &Resolved) -> Result<()> {
        self.has_blocked.store(true, Ordering::Relaxed);
        self.exempt(&server.addresses()).await?;
        let Some(routing) = &self.routing else { return Ok(()) };
        if routing.default_routes() > 0 && !server.is_fixed() {
            warn!(
                "DNS cannot find {server} while the tunnel is down; give its address, or list it in /etc/hosts"
            );
        }
        routing.install().spawn().await
    }

    /// After [`block`](Self::block), carries the device's packets through `client`. That must have dialled `server`
    /// with a [`socks_key`](crate::socks_key).
    ///
    /// Fails if the device does, or if the server's settings keep it from giving a first address.
    pub async fn run(&self, client: &Client, server: &Resolved) -> Result<Infallible> {
        tokio::select! {
            Err(error) = self.device.read_packets(&self.counters, |header, packet| self.forward(header, packet)) => {
                Err(error.into())
            }
            error = self.follow(server) => error,
            error = self.keep_flow(client) => error,
        }
    }

    /// Its addresses and counters.
    pub fn status(&self) -> TunStatus {
        let addresses = lock(&self.assignment).clients().collect();
        TunStatus { device: self.device.name.to_string(), addresses, packets: self.counters.read() }
    }

    /// Lets what was routed into the device take its ordinary way again.
    pub fn unblock(&self) -> Result<()> {
        self.routing.as_ref().map_or(Ok(()), |routing| routing.remove().run())
    }

    /// A shell command that does the same, if anything is blocked.
    pub fn unblock_command(&self) -> Option<String> {
        self.routing
            .as_ref()
            .filter(|_| self.has_blocked.load(Ordering::Relaxed))
            .map(Routing::removal_command)
    }

    fn forward(&self, header: &Header, packet: &[u8]) -> Result<(), Fate> {
        let is_own_port = |&(transport, port): &(Transport, u16)| {
            header.protocol == transport.protocol() && header.ports.is_some_and(|(_, to)| to == port)
        };
        let is_own = self.ports.iter().any(is_own_port)
            && lock(&self.exempt).iter().any(|server| server.ip().to_canonical() == header.destination);
        // Whatever the routes say, the tunnel never carries itself.
        if !is_routable(header.destination) || is_own {
            return Err(Fate::Destination);
        }
        lock(&self.link).as_ref().map(|link| link.send(header, packet)).ok_or(Fate::Down)
    }

    async fn exempt(&self, addresses: &[SocketAddr]) -> Result<()> {
        *lock(&self.exempt) = addresses.into();
        let Some(routing) = &self.routing else { return Ok(()) };
        routing.exempt(addresses, &self.ports).spawn().await
    }

    /// Exempts the server's new addresses. The last ones stay so too, since a silent tunnel may revive there.
    async fn follow(&self, server: &Resolved) -> Result<Infallible> {
        let mut known = lock(&self.exempt).clone();
        loop {
            let new = server.moved_from(&known).await;
            self.exempt(&[&new[..], &known].concat()).await?;
            known = new.to_vec();
        }
    }

    /// Opens one flow after another.
    async fn keep_flow(&self, client: &Client) -> Result<Infallible> {
        let mut last_refusal = None;
        loop {
            let pause = match self.request(client).await {
                Ok(Ok((flow, slots, assignment))) => {
                    last_refusal = None;
                    self.adopt(&assignment, &slots).await?;
                    let Err(error) = self.carry(&flow, slots, &assignment).await;
                    warn!("{} drops its packets until it has a new flow: {error}", self.device.name);
                    RETRY_PAUSE
                }
                Ok(Err(refusal)) => {
                    if !refusal.is_temporary() && lock(&self.assignment).0.is_empty() {
                        bail!("the server refused IP traffic: {refusal}");
                    }
                    if last_refusal.replace(refusal) != Some(refusal) {
                        warn!("the server refused IP traffic: {refusal}. Trying again");
                    }
                    REFUSED_PAUSE
                }
                Err(error) => {
                    debug!("no flow for {}: {error}", self.device.name);
                    RETRY_PAUSE
                }
            };
            sleep(pause).await;
        }
    }

    /// Opens a flow, and asks for addresses.
    async fn request(&self, client: &Client) -> io::Result<Result<(Stream, Slots, Assignment), Refusal>> {
        let mut flow = client.connect()?;
        flow.set_abort_on_drop(true);
        flow.write_all(&[&[IP_FLOW], &self.id[..]].concat()).await?;
        let status = flow.read_u8().await?;
        if status != ACCEPTED {
            return Ok(Err(Refusal(status)));
        }
        let mut assignment = [0; Assignment::LEN];
        flow.read_exact(&mut assignment).await?;
        let slots = flow.tunnel().as_ref().and_then(Slots::of_client).ok_or(Malformed)?;
        Ok(Ok((flow, slots, Assignment::decode(&assignment)?)))
    }

    /// Gives the device these addresses, unless it has them.
    async fn adopt(&self, assignment: &Assignment, slots: &Slots) -> Result<()> {
        let name = &self.device.name;
        if *lock(&self.assignment) != *assignment {
            match &self.routing {
                Some(routing) => routing.assign(&self.device, assignment).spawn().await?,
                None => self.device.warn_unless_it_has(
                    assignment.0.iter().map(|ends| (ends.client, format!(" peer {}", ends.server))),
                ),
            }
            if slots.is_leased {
                warn!(
                    "this class has a lease, so an observer sees when {name} is in use; take one without to hide that"
                );
            }
            *lock(&self.assignment) = assignment.clone();
        }
        let servers = assignment.0.iter().map(|ends| ends.server).join(" and ");
        info!("{name} is {}, and the server {servers}", assignment.clients().join(" and "));
        Ok(())
    }

    async fn carry(&self, flow: &Stream, slots: Slots, assignment: &Assignment) -> io::Result<Infallible> {
        let link = Link::new(slots, &self.counters);
        *lock(&self.link) = Some(Arc::clone(&link));
        // The server may not use this host as a router.
        let check = |header: &Header| {
            assignment.has_client(header.destination).then_some(()).ok_or(Fate::Destination)
        };
        let error = link.run(flow, flow, |packet| self.device.deliver(packet, check)).await;
        *lock(&self.link) = None;
        error
    }
}
