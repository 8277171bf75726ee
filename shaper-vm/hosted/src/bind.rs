//! Binding the addresses of one service, in the same way on every host.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, getsockname, socket_with, sockopt};

/// The most addresses that one tenant may have.
pub const MAX_ADDRESSES: usize = 16;

/// A UDP socket for each address. `[::]` takes IPv4 too, whatever `net.ipv6.bindv6only` says, unless an IPv4 address has the
/// same port. After the first address, port 0 means the first one's port. An error names its address.
pub fn bind_udp(addresses: &[SocketAddr]) -> io::Result<Vec<UdpSocket>> {
    bind_all(addresses, SocketType::DGRAM)
}

/// Like [`bind_udp`], for TCP. The sockets do not listen yet.
pub fn bind_tcp<S: From<OwnedFd>>(addresses: &[SocketAddr]) -> io::Result<Vec<S>> {
    bind_all(addresses, SocketType::STREAM)
}

/// A free port that reaches both IPv4 and IPv6, or IPv4 alone on a host without IPv6.
pub(crate) fn any_udp_port() -> io::Result<UdpSocket> {
    let any = |ip| bind(SocketAddr::new(ip, 0), SocketType::DGRAM, false);
    any(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| any(Ipv4Addr::UNSPECIFIED.into())).map(UdpSocket::from)
}

fn bind_all<S: From<OwnedFd>>(addresses: &[SocketAddr], kind: SocketType) -> io::Result<Vec<S>> {
    let (mut sockets, mut first_port) = (Vec::new(), 0);
    for &(mut address) in addresses {
        let port_of = |address: &SocketAddr| match (address.port(), first_port) {
            (0, 0) => addresses[0].port(),
            (0, port) | (port, _) => port,
        };
        let ipv4_is_taken =
            addresses.iter().any(|other| other.is_ipv4() && port_of(other) == port_of(&address));
        address.set_port(port_of(&address));
        let socket = bind(address, kind, ipv4_is_taken).map_err(|error| {
            let protocol = if kind == SocketType::DGRAM { "UDP" } else { "TCP" };
            io::Error::new(error.kind(), format!("cannot listen on {protocol} {address}: {error}"))
        })?;
        if sockets.is_empty() {
            first_port = SocketAddr::try_from(getsockname(&socket)?)?.port();
        }
        sockets.push(socket.into());
    }
    Ok(sockets)
}

fn bind(address: SocketAddr, kind: SocketType, v6_only: bool) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, v6_only && address.ip().is_unspecified())?;
    }
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_wildcards_can_share_a_port_in_either_order() {
        for addresses in [["0.0.0.0:0", "[::]:0"], ["[::]:0", "0.0.0.0:0"]] {
            let sockets = bind_udp(&addresses.map(|address| address.parse().unwrap())).unwrap();
            assert_eq!(sockets[0].local_addr().unwrap().port(), sockets[1].local_addr().unwrap().port());
        }
    }

    #[test]
    fn an_error_names_its_address() {
        let error = bind_udp(&["127.0.0.1:0".parse().unwrap(); 2]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
        assert!(error.to_string().starts_with("cannot listen on UDP 127.0.0.1:"), "{error}");
    }
}
