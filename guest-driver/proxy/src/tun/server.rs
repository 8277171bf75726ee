//! The server's end: one device for all clients, each with an address of its own.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use itertools::Itertools;
use pacer_user::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tracing::{info, warn};

use super::counters::{Counters, Fate, TunStatus};
use super::device::{Device, DeviceName};
use super::iproute::{Family, Script};
use super::link::{Link, lock};
use super::packet::{Header, is_routable};
use super::pool::{Pool, TunNetworks};
use super::slots::Slots;
use super::wire::{ACCEPTED, Assignment, DeviceId, Refusal};
use crate::peer::Peer;
use crate::socks::server::refuse;

/// A server's TUN device, and the addresses of its clients.
pub struct TunServer {
    device: Device,
    networks: TunNetworks,
    pool: Mutex<Pool<Arc<Link>>>,
    counters: Arc<Counters>,
}

impl TunServer {
    /// Makes the device, with the first address of each network. One that exists already is used as it is.
    pub async fn open(name: &DeviceName, networks: TunNetworks) -> Result<Self> {
        let device = Device::open(name)?;
        let pool = Mutex::new(Pool::new(networks.capacity()));
        if device.existed {
            device.warn_unless_it_has(
                networks.server().map(|(address, prefix)| (address, format!("/{prefix}"))),
            );
        } else {
            ensure!(
                device.has_ipv6() || networks.server().all(|(address, _)| address.is_ipv4()),
                "IPv6 is turned off on this host; turn it on, or give --tun only an IPv4 network"
            );
            let mut script = fallback_routes("replace", &networks);
            script.set_addresses(&device, networks.server());
            script.spawn().await?;
        }
        let addresses = networks.server().map(|(address, _)| address).join(" and ");
        info!("{name} is {addresses}, with addresses for {} clients", networks.capacity());
        Ok(Self { device, networks, pool, counters: Arc::default() })
    }

    /// Its addresses and counters.
    pub fn status(&self) -> TunStatus {
        let addresses = self.networks.server().map(|(address, _)| address).collect();
        TunStatus { device: self.device.name.to_string(), addresses, packets: self.counters.read() }
    }

    /// Queues each packet from the host for its client, until the device fails.
    pub async fn run(&self) -> io::Result<Infallible> {
        let forward = |header: &Header, packet: &[u8]| {
            if self.networks.is_for_clients(header.source) {
                return Err(Fate::Source);
            }
            let host = self.networks.host_of(header.destination).ok_or(Fate::Destination)?;
            lock(&self.pool).link(host).map(|link| link.send(header, packet)).ok_or(Fate::Down)
        };
        self.device.read_packets(&self.counters, forward).await
    }

    fn admit(&self, flow: &Stream, peer: &Peer, device: DeviceId) -> Result<Seat<'_>, Refusal> {
        let slots = flow.tunnel().as_ref().and_then(Slots::of_server).ok_or(Refusal::NOT_STEADY)?;
        let link = Link::new(slots, &self.counters);
        let (host, replaced) = lock(&self.pool).assign(&peer.name, device, Arc::clone(&link))?;
        replaced.inspect(|link| link.close());
        Ok(Seat { server: self, host, link })
    }
}

impl Drop for TunServer {
    fn drop(&mut self) {
        if !self.device.existed
            && let Err(error) = fallback_routes("delete", &self.networks).run()
        {
            warn!("cannot remove the routes of {}: {error:#}", self.device.name);
        }
    }
}

/// If `serve` is killed its device goes, and these keep its clients' packets from taking the default route.
fn fallback_routes(verb: &str, networks: &TunNetworks) -> Script {
    let mut script = Script::default();
    for network in &networks.0 {
        script.push(
            Family::of(network.addr()),
            format!("route {verb} unreachable {network} metric {}", i32::MAX),
        );
    }
    script
}

/// One flow's hold on an address.
struct Seat<'a> {
    server: &'a TunServer,
    host: u32,
    link: Arc<Link>,
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut pool = lock(&self.server.pool);
        if pool.link(self.host).is_some_and(|link| Arc::ptr_eq(link, &self.link)) {
            pool.release(self.host);
        }
    }
}

/// Serves a flow whose first byte was [`IP_FLOW`](super::IP_FLOW), or tells its client why not.
pub(crate) async fn serve(server: Option<&TunServer>, flow: Stream, peer: &Peer) -> io::Result<()> {
    let mut device = DeviceId::default();
    (&flow).read_exact(&mut device).await?;
    let seat = match server.ok_or(Refusal::NO_DEVICE).and_then(|server| server.admit(&flow, peer, device)) {
        Ok(seat) => seat,
        Err(refusal) => {
            warn!("refused IP traffic from {peer}: {refusal}");
            return refuse(&flow, refusal.0).await.and(Err(io::Error::other(refusal)));
        }
    };
    let TunServer { device, networks, .. } = seat.server;
    let assignment = networks.assignment(seat.host);
    let addresses = assignment.clients().join(" and ");
    info!("{peer} has {addresses}");
    (&flow).write_all(&[&[ACCEPTED], &assignment.encode()[..]].concat()).await?;
    let deliver = |packet: &[u8]| device.deliver(packet, |header| check(header, &assignment, networks));
    let Err(error) = seat.link.run(&flow, &flow, deliver).await;
    info!("{peer} has left {addresses}: {error}");
    Err(error)
}

/// Whether a client may send this. It may not reach another client, whose replies would show it how busy that one is.
fn check(header: &Header, own: &Assignment, networks: &TunNetworks) -> Result<(), Fate> {
    if !own.has_client(header.source) {
        Err(Fate::Source)
    } else if !is_routable(header.destination) || networks.is_for_clients(header.destination) {
        Err(Fate::Destination)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tun::packet::tests::udp;
    use crate::tun::pool::tests::networks;

    #[test]
    fn a_client_sends_only_from_its_own_address_and_not_to_other_clients() {
        let networks = networks("10.0.0.0/24 fd00::/64").unwrap();
        for (source, destination, verdict) in [
            ("10.0.0.7", "10.0.0.1", Ok(())),
            ("10.0.0.7", "198.51.100.1", Ok(())),
            ("fd00::7", "2001:db8::1", Ok(())),
            ("10.0.0.8", "10.0.0.1", Err(Fate::Source)),
            ("10.0.0.1", "198.51.100.1", Err(Fate::Source)),
            ("fd00::1:0:7", "fd00::1", Err(Fate::Source)),
            ("::ffff:10.0.0.7", "fd00::1", Err(Fate::Source)),
            ("10.0.0.7", "10.0.0.8", Err(Fate::Destination)),
            ("10.0.0.7", "10.0.0.255", Err(Fate::Destination)),
            ("10.0.0.7", "127.0.0.1", Err(Fate::Destination)),
            ("10.0.0.7", "169.254.0.1", Err(Fate::Destination)),
            ("10.0.0.7", "224.0.0.251", Err(Fate::Destination)),
            ("fd00::7", "fd00::8", Err(Fate::Destination)),
            ("fd00::7", "fe80::1", Err(Fate::Destination)),
            ("fd00::7", "::ffff:127.0.0.1", Err(Fate::Destination)),
        ] {
            let packet = udp(source.parse().unwrap(), destination.parse().unwrap(), (1, 2), &[]);
            let header = Header::parse(&packet).unwrap();
            assert_eq!(check(&header, &networks.assignment(7), &networks), verdict, "{header:?}");
        }
    }
}
