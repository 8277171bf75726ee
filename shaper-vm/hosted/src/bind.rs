//! Binding the addresses of one service, in the same way on every host.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

// On Windows, this is `OwnedSocket`.
use rustix::fd::OwnedFd;
use socket2::{Domain, Socket, Type};

/// The most addresses that one tenant may have.
pub const MAX_ADDRESSES: usize = 16;

/// A UDP socket for each address. `[::]` takes IPv4 too, whatever `net.ipv6.bindv6only` says, unless an IPv4 address has the
/// same port. After the first address, port 0 means the first one's port. An error names its address.
pub fn bind_udp(addresses: &[SocketAddr]) -> io::Result<Vec<UdpSocket>> {
    bind_all(addresses, Type::DGRAM)
}

/// Like [`bind_udp`], for TCP. The sockets do not listen yet.
pub fn bind_tcp<S: From<OwnedFd>>(addresses: &[SocketAddr]) -> io::Result<Vec<S>> {
    bind_all(addresses, Type::STREAM)
}

/// A free port that reaches both IPv4 and IPv6, or IPv4 alone on a host without IPv6.
pub(crate) fn any_udp_port() -> io::Result<UdpSocket> {
    let any = |ip| bind(SocketAddr::new(ip, 0), Type::DGRAM, false);
    any(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| any(Ipv4Addr::UNSPECIFIED.into())).map(UdpSocket::from)
}

fn bind_all<S: From<OwnedFd>>(addresses: &[SocketAddr], kind: Type) -> io::Result<Vec<S>> {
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
            let protocol = if kind == Type::DGRAM { "UDP" } else { "TCP" };
            io::Error::new(error.kind(), format!("cannot listen on {protocol} {address}: {error}"))
        })?;
        if sockets.is_empty() {
            first_port = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?.port();
        }
        sockets.push(OwnedFd::from(socket).into());
    }
    Ok(sockets)
}

fn bind(address: SocketAddr, kind: Type, v6_only: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(v6_only && address.ip().is_unspecified())?;
    }
    // Windows reuses a port in TIME_WAIT anyway, and there the option would let another program share the port.
    socket.set_reuse_address(kind == Type::STREAM && !cfg!(windows))?;
    socket.bind(&address.into())?;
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
