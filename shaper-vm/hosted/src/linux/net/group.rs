//! The sockets of one tenant, and which of them each peer uses.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use pacer_abi::Nanos;

use super::inbox::Inbox;
use super::socket::Socket;
use super::sources::SourceAddresses;
use crate::address::canonical;

pub(crate) struct SocketGroup {
    /// There is at least one.
    pub(crate) sockets: Box<[Socket]>,
    /// Only if there are several.
    by_peer: Option<SourceAddresses<usize>>,
}

impl SocketGroup {
    /// As [`Socket::new`], for each socket.
    pub(crate) fn new(sockets: Vec<UdpSocket>, offload: bool, dials: bool, peers: usize) -> io::Result<Self> {
        let by_peer = (sockets.len() > 1).then(|| SourceAddresses::new(peers));
        let sockets = sockets.into_iter().map(|socket| Socket::new(socket, offload, dials, peers));
        Ok(Self { sockets: sockets.collect::<io::Result<_>>()?, by_peer })
    }

    /// The address by which the tenant is known.
    pub(crate) fn address(&self) -> SocketAddr {
        self.sockets[0].address
    }

    /// As [`Inbox::drain`], for the socket with this index.
    pub(crate) fn drain(
        &mut self,
        index: usize,
        inbox: &mut Inbox,
        limit: usize,
        mut deliver: impl FnMut(SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> usize {
        inbox.drain(&mut self.sockets[index], limit, |from, datagram, stamp| {
            let authentic = deliver(from, datagram, stamp);
            if let Some(by_peer) = &mut self.by_peer {
                by_peer.heard(from, index, authentic, stamp);
            }
            authentic
        })
    }

    /// The index of the socket that `peer` has used, or else of the first in its family.
    #[inline]
    pub(crate) fn choose(&mut self, peer: SocketAddr, now: Nanos) -> usize {
        let (Some(by_peer), peer) = (&mut self.by_peer, canonical(peer)) else { return 0 };
        let in_family = || self.sockets.iter().position(|socket| socket.address.is_ipv4() == peer.is_ipv4());
        by_peer.choose(peer, false, now).or_else(in_family).unwrap_or(0)
    }
}
