//! The tenants' addresses, and the next hop from each.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::frame::{self, ALL_NODES};
use super::subnet::Subnet;
use crate::Mac;

const MAX_ADDRESSES: usize = 256;

/// The routers for peers outside a tenant's prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gateways {
    /// For IPv4.
    pub v4: Option<Ipv4Addr>,
    /// For IPv6. It may be link-local.
    pub v6: Option<Ipv6Addr>,
}

impl Gateways {
    pub(super) fn iter(self) -> impl Iterator<Item = IpAddr> {
        [self.v4.map(IpAddr::V4), self.v6.map(IpAddr::V6)].into_iter().flatten()
    }
}

/// Why an address was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    /// It is unspecified, loopback, multicast, broadcast or the gateway's.
    #[error("{0} cannot be a tenant's address: give a unicast address other than the gateway's")]
    Unusable(IpAddr),
    /// The prefix is longer than the address.
    #[error("the prefix /{0} is longer than the address")]
    Prefix(u8),
    /// The port is zero.
    #[error("port 0 cannot be served: give a port from 1 to 65535")]
    PortZero,
    /// Another tenant has this address and port.
    #[error("{0} belongs to another tenant: give another address or port")]
    Taken(SocketAddr),
    /// The tenant has an address of this family.
    #[error("a tenant has at most one IPv4 and one IPv6 address")]
    SecondOfFamily,
    /// The table is full.
    #[error("the limit of {MAX_ADDRESSES} addresses is reached")]
    TooMany,
}

pub(super) struct Address<T> {
    pub(super) token: T,
    pub(super) socket: SocketAddr,
    subnet: Subnet,
    /// How many gratuitous ARPs or unsolicited advertisements are still to send, and when the next is due.
    pub(super) announcements: u8,
    pub(super) announce_at: u64,
}

impl<T> Address<T> {
    /// From RFC 5227.
    pub(super) const ANNOUNCE_NUM: u8 = 2;
}

pub(super) struct Addresses<T> {
    pub(super) gateways: Gateways,
    pub(super) list: Vec<Address<T>>,
    /// Where in the list the last source was found. A tenant's packets are neighbours in a batch.
    last_source: usize,
}

impl<T: Copy + Eq> Addresses<T> {
    pub(super) fn new(gateways: Gateways) -> Self {
        Self { gateways, list: Vec::new(), last_source: 0 }
    }

    pub(super) fn add(&mut self, ip: IpAddr, prefix: u8, port: u16, token: T) -> Result<(), AddressError> {
        let socket = SocketAddr::new(ip, port);
        let subnet = Subnet::new(ip, prefix).ok_or(AddressError::Prefix(prefix))?;
        if !frame::is_host(ip) || subnet.is_broadcast(ip) || self.is_gateway(ip) {
            Err(AddressError::Unusable(ip))
        } else if port == 0 {
            Err(AddressError::PortZero)
        } else if self.tenant_at(socket).is_some() {
            Err(AddressError::Taken(socket))
        } else if self.source(token, ip).is_some() {
            Err(AddressError::SecondOfFamily)
        } else if self.list.len() == MAX_ADDRESSES {
            Err(AddressError::TooMany)
        } else {
            let announcements = Address::<T>::ANNOUNCE_NUM;
            self.list.push(Address { token, socket, subnet, announcements, announce_at: 0 });
            Ok(())
        }
    }

    pub(super) fn tenant_at(&self, socket: SocketAddr) -> Option<T> {
        self.list.iter().find(|address| address.socket == socket).map(|address| address.token)
    }

    pub(super) fn is_ours(&self, ip: IpAddr) -> bool {
        self.list.iter().any(|address| address.socket.ip() == ip)
    }

    pub(super) fn is_gateway(&self, ip: IpAddr) -> bool {
        self.gateways.iter().any(|gateway| gateway == ip)
    }

    /// Whether `ip` is another host on the link.
    pub(super) fn is_neighbour(&self, ip: IpAddr) -> bool {
        !self.is_ours(ip) && self.list.iter().any(|address| address.subnet.is_on_link(ip))
    }

    /// The source address, its subnet and the next hop for a packet from a tenant to `peer`.
    pub(super) fn route(&mut self, token: T, peer: IpAddr) -> Option<(SocketAddr, Subnet, IpAddr)> {
        self.last_source = self.source(token, peer)?;
        let source = &self.list[self.last_source];
        Some((source.socket, source.subnet, self.next_hop(source, peer)?))
    }

    /// The position of the tenant's address in the family of `peer`.
    fn source(&self, token: T, peer: IpAddr) -> Option<usize> {
        let fits =
            |address: &Address<T>| address.token == token && address.socket.is_ipv4() == peer.is_ipv4();
        if self.list.get(self.last_source).is_some_and(fits) {
            return Some(self.last_source);
        }
        self.list.iter().position(fits)
    }

    /// The source address for soliciting a neighbour: one on its subnet, else any of its family.
    pub(super) fn solicitation_source(&self, neighbour: IpAddr) -> Option<IpAddr> {
        let family = self.list.iter().filter(|address| address.socket.is_ipv4() == neighbour.is_ipv4());
        family.min_by_key(|address| !address.subnet.is_on_link(neighbour)).map(|address| address.socket.ip())
    }

    /// A packet for another tenant goes to the gateway, like any that is not for a neighbour.
    fn next_hop(&self, from: &Address<T>, to: IpAddr) -> Option<IpAddr> {
        if !frame::is_host(to) || from.subnet.is_broadcast(to) {
            None
        } else if from.subnet.is_on_link(to) && !self.is_ours(to) {
            Some(to)
        } else {
            self.gateways.iter().find(|gateway| gateway.is_ipv4() == to.is_ipv4())
        }
    }

    /// The multicast groups on which neighbour discovery reaches these addresses.
    pub(super) fn groups(&self) -> Vec<Mac> {
        let mut groups = Vec::new();
        for address in &self.list {
            if let IpAddr::V6(ip) = address.socket.ip() {
                groups.extend([ALL_NODES, frame::solicited_node(ip)].map(frame::multicast_mac));
            }
        }
        groups.sort_unstable();
        groups.dedup();
        groups
    }
}
