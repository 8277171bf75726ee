//! Tells a back end which client a connection is from.
//!
//! All of this is added after the tunnel, so it takes no room in a cell.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::AsyncWriteExt;

use crate::backend::Upstream;
use crate::connection::Connection;
use crate::peer::Peer;

/// A back end may copy a name into a header, a log or a command, so only characters that are harmless there stay as they are.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'@');

const PP2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// Version 2, and the command PROXY.
const PP2_VERSION_COMMAND: u8 = 0x21;
const PP2_TCP_OVER_IPV4: u8 = 0x11;
const PP2_TCP_OVER_IPV6: u8 = 0x21;
/// The first type of TLV that the protocol leaves to applications. None of its own is for a client's name.
const PP2_TYPE_CLIENT_NAME: u8 = 0xe0;

/// The ways in which back ends learn a client's name and address. By default they do not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// Each connection to one of the tenant's own back ends starts with a header of the PROXY protocol, version 2.
    pub proxy_protocol: bool,
    /// Each HTTP request has `Pacer-Client`, `Forwarded` and `X-Forwarded-For`, and none that the client wrote.
    pub header: bool,
}

impl Identity {
    /// Connects on behalf of `peer`, and sends what goes ahead of its bytes.
    pub(crate) async fn connect(self, to: &Upstream, peer: &Peer) -> io::Result<Connection> {
        let header = if self.proxy_protocol { proxy_header(peer)? } else { Vec::new() };
        let mut connection = to.connect().await?;
        // In one write, since a receiver need not wait for the rest of a header.
        connection.write_all(&header).await?;
        Ok(connection)
    }
}

/// The lines that each of a client's HTTP requests gains.
pub(crate) fn http_fields(peer: &Peer) -> io::Result<String> {
    let (name, ip) = (encoded_name(peer)?, peer.address.ip().to_canonical());
    let node = SocketAddr::new(ip, peer.address.port());
    Ok(format!("Pacer-Client: {name}\r\nForwarded: for=\"{node}\"\r\nX-Forwarded-For: {ip}\r\n"))
}

/// The destination is left as zeros: a guest is not told at which of its shaper's addresses a tunnel arrived.
fn proxy_header(peer: &Peer) -> io::Result<Vec<u8>> {
    let length = |bytes: &[u8]| {
        let too_long = |_| io::Error::new(ErrorKind::InvalidInput, "the client's name is too long");
        u16::try_from(bytes.len()).map(u16::to_be_bytes).map_err(too_long)
    };
    let (family, addresses) = match peer.address.ip().to_canonical() {
        IpAddr::V4(ip) => (PP2_TCP_OVER_IPV4, [ip.octets(), [0; 4]].concat()),
        IpAddr::V6(ip) => (PP2_TCP_OVER_IPV6, [ip.octets(), [0; 16]].concat()),
    };
    let ports = [peer.address.port().to_be_bytes(), [0; 2]].concat();
    let name = encoded_name(peer)?.into_bytes();
    let rest = [&addresses[..], &ports, &[PP2_TYPE_CLIENT_NAME], &length(&name)?, &name].concat();
    Ok([PP2_SIGNATURE, &[PP2_VERSION_COMMAND, family], &length(&rest)?, &rest].concat())
}

/// Fails for a client that has no name, since a back end could take that for anyone.
fn encoded_name(peer: &Peer) -> io::Result<String> {
    if peer.name.is_empty() {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "the client has no name"));
    }
    Ok(utf8_percent_encode(&peer.name, ESCAPED).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(name: &str, address: &str) -> Peer {
        Peer { address: address.parse().unwrap(), name: name.into(), names_destinations: false }
    }

    #[test]
    fn a_proxy_header_has_the_address_in_its_own_family() {
        let v4 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x11\xc0\0\x02\x09\0\0\0\0\x01\x02\0\0\xe0\0\x02al";
        assert_eq!(proxy_header(&peer("al", "192.0.2.9:258")).unwrap(), v4);
        assert_eq!(proxy_header(&peer("al", "[::ffff:192.0.2.9]:258")).unwrap(), v4);
        let v6 = [&v4[..13], b"\x21\0\x29\x20\x01\x0d\xb8", &[0; 11], &[9], &[0; 16], &v4[24..]].concat();
        assert_eq!(proxy_header(&peer("al", "[2001:db8::9]:258")).unwrap(), v6);
    }

    #[test]
    fn a_name_stays_text() {
        let peer = peer("a.b@c \"é\",+%41\r\nX: \0", "[fe80::9%3]:7");
        let name = "a.b@c%20%22%C3%A9%22%2C%2B%2541%0D%0AX%3A%20%00";
        assert_eq!(
            http_fields(&peer).unwrap(),
            format!("Pacer-Client: {name}\r\nForwarded: for=\"[fe80::9]:7\"\r\nX-Forwarded-For: fe80::9\r\n")
        );
        assert!(proxy_header(&peer).unwrap().ends_with(name.as_bytes()));
    }

    #[test]
    fn a_name_is_passed_whole_or_not_at_all() {
        assert!(http_fields(&peer("", "192.0.2.9:7")).is_err());
        for name in ["", &"a".repeat(65_530)] {
            assert!(proxy_header(&peer(name, "192.0.2.9:7")).is_err());
        }
    }
}
