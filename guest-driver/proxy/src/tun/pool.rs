//! A server's networks, and which client has which address in them.
//!
//! A client has one *host number*, which gives its address in both families. The first choice is a hash of its name, so
//! it is the same after a restart and on a replica, with nothing stored.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::{IpAdd, IpNet};
use itertools::Itertools;
use ring::digest;

use super::packet::is_routable;
use super::wire::{Assignment, DeviceId, Ends, Refusal};

const SERVER_HOST: u32 = 1;
const FIRST_CLIENT_HOST: u32 = 2;
/// The machines on which one client may have an address at once.
const MAX_DEVICES: usize = 8;
/// How many addresses are kept for clients that have left.
const MAX_IDLE: usize = 4096;

/// The networks from which a server gives addresses: one of IPv4, one of IPv6, or both.
#[derive(Clone, Debug)]
pub struct TunNetworks(pub(super) Vec<IpNet>);

impl TunNetworks {
    /// Checks the values of `serve --tun`.
    pub fn new(networks: &[IpNet]) -> Result<Self> {
        ensure!(
            !networks.is_empty() && networks.iter().map(|network| network.addr().is_ipv4()).all_unique(),
            "give --tun one IPv4 network, one IPv6 network, or one of each"
        );
        for &network in networks {
            let (whole, longest) = (network.trunc(), network.max_prefix_len() - 2);
            ensure!(network == whole, "--tun {network} is an address in a network; give {whole}");
            ensure!(
                network.prefix_len() <= longest,
                "--tun {network} has no room for a client; give a /{longest} or a larger network"
            );
            ensure!(
                is_routable(network.network()) && is_routable(network.broadcast()),
                "--tun {network} has special addresses; give a private network, such as 10.77.0.0/16"
            );
        }
        Ok(Self(networks.iter().copied().sorted().collect()))
    }

    /// The server's own addresses, each with its network's prefix length.
    pub(super) fn server(&self) -> impl Iterator<Item = (IpAddr, u8)> {
        self.0.iter().map(|network| (address(network, SERVER_HOST), network.prefix_len()))
    }

    pub(super) fn assignment(&self, host: u32) -> Assignment {
        let ends = |network| Ends { client: address(network, host), server: address(network, SERVER_HOST) };
        Assignment(self.0.iter().map(ends).collect())
    }

    /// Whether it is in one of the networks, and not the server's.
    pub(super) fn is_for_clients(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&ip) && ip != address(network, SERVER_HOST))
    }

    pub(super) fn host_of(&self, ip: IpAddr) -> Option<u32> {
        let offset = match (self.0.iter().find(|network| network.contains(&ip))?, ip) {
            (IpNet::V4(network), IpAddr::V4(ip)) => (ip & network.hostmask()).to_bits().into(),
            (IpNet::V6(network), IpAddr::V6(ip)) => (ip & network.hostmask()).to_bits(),
            _ => return None,
        };
        offset.try_into().ok()
    }

    /// How many clients fit in the smaller network. Its last address is left out.
    pub(super) fn capacity(&self) -> u32 {
        let host_bits = self.0.iter().map(|network| network.max_prefix_len() - network.prefix_len());
        (u32::MAX >> (32 - host_bits.fold(32, u8::min))) - FIRST_CLIENT_HOST
    }
}

fn address(network: &IpNet, host: u32) -> IpAddr {
    match network {
        IpNet::V4(network) => network.network().saturating_add(host).into(),
        IpNet::V6(network) => network.network().saturating_add(u128::from(host)).into(),
    }
}

/// The host numbers that are taken. `L` is the way to a client that is connected.
pub(super) struct Pool<L> {
    capacity: u32,
    holders: HashMap<u32, Holder<L>>,
    by_name: HashMap<String, Vec<u32>>,
    /// Those whose holder has left, the earliest first. Another client gets one only when no other is free, since
    /// replies to its last holder may still come.
    idle: VecDeque<u32>,
}

struct Holder<L> {
    name: String,
    device: DeviceId,
    link: Option<L>,
}

impl<L> Pool<L> {
    pub(super) fn new(capacity: u32) -> Self {
        Self { capacity, holders: HashMap::new(), by_name: HashMap::new(), idle: VecDeque::new() }
    }

    pub(super) fn link(&self, host: u32) -> Option<&L> {
        self.holders.get(&host)?.link.as_ref()
    }

    /// Gives a client's device a host number. Also returns the link that this one replaces: a client may be back
    /// before the server has missed it.
    pub(super) fn assign(
        &mut self,
        name: &str,
        device: DeviceId,
        link: L,
    ) -> Result<(u32, Option<L>), Refusal> {
        let own = self.by_name.get(name).map_or(&[][..], Vec::as_slice);
        let find = |wanted: &dyn Fn(&Holder<L>) -> bool| {
            own.iter().copied().find(|host| wanted(&self.holders[host]))
        };
        let host =
            match find(&|holder| holder.device == device).or_else(|| find(&|holder| holder.link.is_none())) {
                Some(host) => host,
                None if own.len() >= MAX_DEVICES => return Err(Refusal::TOO_MANY_DEVICES),
                None => self.free_host(name).or(self.idle.front().copied()).ok_or(Refusal::NO_ADDRESS)?,
            };
        let replaced = self.forget(host);
        self.holders.insert(host, Holder { name: name.into(), device, link: Some(link) });
        self.by_name.entry(name.into()).or_default().push(host);
        Ok((host, replaced))
    }

    /// Keeps a host number for its holder, who has left.
    pub(super) fn release(&mut self, host: u32) {
        if self.holders.get_mut(&host).and_then(|holder| holder.link.take()).is_some() {
            self.idle.push_back(host);
        }
        if self.idle.len() > MAX_IDLE {
            self.forget(self.idle[0]);
        }
    }

    /// The first free one from where the name hashes to.
    fn free_host(&self, name: &str) -> Option<u32> {
        if self.holders.len() >= self.capacity as usize {
            return None;
        }
        let hash = digest::digest(&digest::SHA256, name.as_bytes());
        let first = u32::from_be_bytes(*hash.as_ref().first_chunk()?) % self.capacity;
        let mut hosts = (first..self.capacity).chain(0..first).map(|index| FIRST_CLIENT_HOST + index);
        hosts.find(|host| !self.holders.contains_key(host))
    }

    fn forget(&mut self, host: u32) -> Option<L> {
        let Holder { name, link, .. } = self.holders.remove(&host)?;
        if let Some(index) = self.idle.iter().position(|&idle| idle == host) {
            self.idle.remove(index);
        }
        let own = self.by_name.get_mut(&name)?;
        own.retain(|&other| other != host);
        if own.is_empty() {
            self.by_name.remove(&name);
        }
        link
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::tun) fn networks(text: &str) -> Result<TunNetworks> {
        TunNetworks::new(&text.split(' ').map(|network| network.parse().unwrap()).collect::<Vec<_>>())
    }

    fn assign(pool: &mut Pool<u8>, name: &str, device: u8) -> Result<u32, Refusal> {
        pool.assign(name, [device; 8], device).map(|(host, _)| host)
    }

    #[test]
    fn a_network_that_cannot_work_is_refused_with_the_fix() {
        for (text, fix) in [
            ("10.0.0.1/24", "give 10.0.0.0/24"),
            ("10.0.0.0/31", "give a /30"),
            ("fd00::/128", "give a /126"),
            ("0.0.0.0/0", "private network"),
            ("127.0.0.0/24", "private network"),
            ("fe80::/64", "private network"),
            ("10.0.0.0/24 10.0.1.0/24", "one of each"),
        ] {
            assert!(networks(text).unwrap_err().to_string().contains(fix), "{text}");
        }
    }

    #[test]
    fn a_host_number_names_one_address_in_each_family() {
        assert_eq!(networks("10.0.0.0/30").unwrap().capacity(), 1);
        assert_eq!(networks("fd00::/48").unwrap().capacity(), u32::MAX - 2);
        let both = networks("fd00::/64 10.0.0.0/24").unwrap();
        assert_eq!(both.capacity(), 253);
        assert_eq!(both.assignment(23).clients().join(" "), "10.0.0.23 fd00::17");
        assert!(both.assignment(23).clients().all(|address| both.host_of(address) == Some(23)));
        assert_eq!(both.host_of("fd00::1:0:17".parse().unwrap()), None);
    }

    #[test]
    fn a_device_keeps_its_address_across_reconnects_and_restarts() {
        let mut pool = Pool::new(253);
        // From `printf alice | sha256sum`. A change here would renumber every client.
        let host = 2 + 0x2bd8_06c9 % 253;
        assert_eq!(pool.assign("alice", [1; 8], 1), Ok((host, None)));
        assert_eq!(pool.assign("alice", [1; 8], 2), Ok((host, Some(1))));
        assert_eq!(pool.link(host), Some(&2));
        assert_eq!(assign(&mut pool, "alice", 2), Ok(host + 1));
        pool.release(host);
        pool.release(host + 1);
        assert_eq!(pool.link(host), None);
        assert_eq!(assign(&mut pool, "alice", 2), Ok(host + 1));
        assert_eq!(assign(&mut pool, "alice", 3), Ok(host));
    }

    #[test]
    fn nobody_gets_an_address_in_use_or_an_idle_one_while_another_is_free() {
        let mut pool = Pool::new(3);
        let first = assign(&mut pool, "first", 1).unwrap();
        pool.release(first);
        let hosts = ["a", "b", "c"].map(|name| assign(&mut pool, name, 1).unwrap());
        assert!(hosts.iter().all_unique() && hosts[2] == first);
        assert_eq!(assign(&mut pool, "first", 1), Err(Refusal::NO_ADDRESS));
    }

    #[test]
    fn neither_one_client_nor_many_that_have_left_hold_more_than_their_limit() {
        let mut pool = Pool::new(u32::MAX - 2);
        assert!((0..8).all(|device| assign(&mut pool, "alice", device).is_ok()));
        assert_eq!(assign(&mut pool, "alice", 8), Err(Refusal::TOO_MANY_DEVICES));
        for visitor in 0..MAX_IDLE + 100 {
            let host = assign(&mut pool, &visitor.to_string(), 1).unwrap();
            pool.release(host);
        }
        assert_eq!((pool.holders.len(), pool.by_name.len()), (MAX_IDLE + MAX_DEVICES, MAX_IDLE + 1));
    }
}
