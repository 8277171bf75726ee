//! A load balancer that tracks connections, as kube-proxy has Linux do for a UDP Service.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fastrand::Rng;

use crate::Datagram;

/// Sends each new client address to a replica at random, and keeps it there.
pub struct Balancer {
    /// The replicas that new addresses go to.
    pub rotation: Vec<SocketAddr>,
    /// The replica of each client address that it has seen.
    pub mappings: BTreeMap<SocketAddr, SocketAddr>,
    rng: Rng,
}

impl Balancer {
    /// What clients dial.
    pub const ADDRESS: SocketAddr =
        SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 100)), 7443);

    pub(crate) fn new(seed: u64) -> Self {
        Self { rotation: Vec::new(), mappings: BTreeMap::new(), rng: Rng::with_seed(seed) }
    }

    /// Rewrites the addresses of a datagram to or from a replica. One from a replica that has lost its mapping passes unchanged.
    pub(crate) fn translate(&mut self, datagram: &mut Datagram) {
        if datagram.to == Self::ADDRESS {
            let replica =
                self.mappings.get(&datagram.from).or_else(|| self.rng.choice(&self.rotation)).copied();
            self.mappings.extend(replica.map(|replica| (datagram.from, replica)));
            datagram.to = replica.unwrap_or(datagram.to);
        } else if self.mappings.get(&datagram.to) == Some(&datagram.from) {
            datagram.from = Self::ADDRESS;
        }
    }
}
