//! How many connections a server keeps, and whose.
//!
//! A *stranger* has yet to bring an authentic datagram. A new one always gets in, in place of an older one if need be, so
//! holding connections open shuts nobody out. Strangers never displace a connection that has proved itself.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

const STRANGERS: usize = 1024;
const STRANGERS_PER_HOST: usize = 64;

pub(crate) struct Admission {
    /// The oldest first.
    strangers: VecDeque<SocketAddr>,
    proven: usize,
    proven_by_host: HashMap<IpAddr, usize>,
    /// The most proven connections of one host. All hosts together may have twice as many.
    share: usize,
}

impl Admission {
    /// One host may have a connection for each of the tenant's tunnels, since a whole office can be behind one NAT.
    pub(crate) fn new(tunnels: usize) -> Self {
        let (strangers, proven_by_host) =
            (VecDeque::with_capacity(STRANGERS), HashMap::with_capacity(tunnels));
        Self { strangers, proven: 0, proven_by_host, share: tunnels }
    }

    /// The most connections that it admits.
    pub(crate) fn capacity(&self) -> usize {
        STRANGERS + 2 * self.share
    }

    /// Takes in a stranger, and returns the one whose place it takes.
    pub(crate) fn admit(&mut self, peer: SocketAddr) -> Option<SocketAddr> {
        let mut own = (0..).zip(&self.strangers).filter(|&(_, &other)| host(other) == host(peer));
        let oldest_own = own.next().filter(|_| own.count() + 1 >= STRANGERS_PER_HOST).map(|(place, _)| place);
        let victim = oldest_own.or((self.strangers.len() == STRANGERS).then_some(0));
        let victim = victim.and_then(|place| self.strangers.remove(place));
        self.strangers.push_back(peer);
        victim
    }

    /// Gives up the oldest stranger.
    pub(crate) fn evict(&mut self) -> Option<SocketAddr> {
        self.strangers.pop_front()
    }

    /// A stranger has proved itself. Returns false if there is no room for it, and then it is still a stranger.
    pub(crate) fn promote(&mut self, peer: SocketAddr) -> bool {
        let held = self.proven_by_host.get(&host(peer)).copied().unwrap_or(0);
        let has_room = held < self.share && self.proven < 2 * self.share;
        if has_room {
            self.release(peer, false);
            self.proven_by_host.insert(host(peer), held + 1);
            self.proven += 1;
        }
        has_room
    }

    /// A connection has been closed.
    pub(crate) fn release(&mut self, peer: SocketAddr, was_proven: bool) {
        if !was_proven {
            self.strangers.retain(|&stranger| stranger != peer);
        } else if let Entry::Occupied(mut held) = self.proven_by_host.entry(host(peer)) {
            self.proven -= 1;
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

/// An IPv4 address, or the /64 of an IPv6 address, all of which one host may use.
fn host(peer: SocketAddr) -> IpAddr {
    match peer.ip() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip @ IpAddr::V4(_) => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(host: u16, port: u16) -> SocketAddr {
        ([0x2001, 0xdb8, 0, host, 0, 0, 0, port], port).into()
    }

    #[test]
    fn a_host_with_many_strangers_displaces_only_its_own() {
        let mut admission = Admission::new(1);
        assert_eq!(admission.admit(peer(1, 0)), None);
        for port in 0..5000_u16 {
            assert_eq!(admission.admit(peer(2, port)), port.checked_sub(64).map(|port| peer(2, port)));
        }
        assert_eq!(admission.evict(), Some(peer(1, 0)));
    }

    #[test]
    fn many_hosts_displace_the_oldest_stranger_and_no_proven_connection() {
        let mut admission = Admission::new(1);
        admission.admit(peer(9999, 0));
        assert!(admission.promote(peer(9999, 0)));
        for host in 0..5000_u16 {
            assert_eq!(admission.admit(peer(host, 0)), host.checked_sub(1024).map(|host| peer(host, 0)));
        }
    }

    #[test]
    fn one_host_cannot_take_all_proven_places() {
        let mut admission = Admission::new(2);
        let peers = [peer(1, 1), peer(1, 2), peer(1, 3), peer(2, 1), peer(3, 1), peer(4, 1)];
        assert_eq!(peers.map(|peer| admission.promote(peer)), [true, true, false, true, true, false]);
        [0, 1, 3, 4].into_iter().for_each(|index| admission.release(peers[index], true));
        assert_eq!((admission.proven, admission.proven_by_host.len()), (0, 0));
    }
}
