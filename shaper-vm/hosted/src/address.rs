//! An IPv4 peer is the same peer on a socket of either family.

use std::net::SocketAddr;

/// `peer` as the engine knows it.
pub(crate) fn canonical(peer: SocketAddr) -> SocketAddr {
    match peer.ip().to_canonical() {
        ip if ip.is_ipv4() => (ip, peer.port()).into(),
        _ => peer,
    }
}

/// `peer` as a socket that is bound to `local` must name it.
pub(crate) fn in_family_of(local: SocketAddr, peer: SocketAddr) -> SocketAddr {
    match (local, peer) {
        (SocketAddr::V6(_), SocketAddr::V4(peer)) => (peer.ip().to_ipv6_mapped(), peer.port()).into(),
        _ => peer,
    }
}
