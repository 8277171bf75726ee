//! An IPv4 peer is the same peer on a socket of either family.

use std::net::SocketAddr;

pub(crate) use pacer_carrier::canonical;

/// `peer` as a socket that is bound to `local` must name it.
pub(crate) fn in_family_of(local: SocketAddr, peer: SocketAddr) -> SocketAddr {
    match (local, peer) {
        (SocketAddr::V6(_), SocketAddr::V4(peer)) => (peer.ip().to_ipv6_mapped(), peer.port()).into(),
        _ => peer,
    }
}
