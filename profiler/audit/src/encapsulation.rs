//! The headers that networks put around IP. Those in the clear are taken off, and the others are named.

use etherparse::{EtherType, IpNumber};

/// Bytes that start with a header of a known kind.
#[derive(Clone, Copy)]
pub(crate) enum Layer<'a> {
    Ethernet(&'a [u8]),
    Typed(EtherType, &'a [u8]),
    /// Of either version.
    Ip(&'a [u8]),
}

/// What a payload carries.
pub(crate) enum Inner<'a> {
    /// `None` if the header before it is cut short.
    Layer(Option<Layer<'a>>),
    /// Something with this name, which cannot be read.
    Opaque(String),
    /// No IP traffic.
    Other,
}

/// The payload of an Ethernet frame that is not IP.
pub(crate) fn over_ethernet(ether_type: EtherType, bytes: &[u8]) -> Inner<'_> {
    match ether_type.0 {
        0x8864 => pppoe(bytes),
        0x8847 | 0x8848 => mpls(bytes),
        // Transparent Ethernet bridging, in GRE or Geneve.
        0x6558 => Inner::Layer(Some(Layer::Ethernet(bytes))),
        0x88be | 0x22eb => Inner::Opaque("ERSPAN".into()),
        // IEEE 802.3 with a length, as spanning tree uses; ARP; LACP; PPPoE discovery; EAPOL; LLDP; PTP.
        ..=1500 | 0x0806 | 0x8809 | 0x8863 | 0x888e | 0x88cc | 0x88f7 => Inner::Other,
        other => Inner::Opaque(format!("EtherType {other:#06x}")),
    }
}

/// The payload of an IP packet that is neither TCP nor UDP.
pub(crate) fn over_ip(protocol: IpNumber, bytes: &[u8]) -> Inner<'_> {
    match protocol.0 {
        4 | 41 => Inner::Layer(Some(Layer::Ip(bytes))),
        47 => Inner::Layer(gre(bytes)),
        50 => Inner::Opaque("IPsec ESP".into()),
        // ICMP, IGMP and ICMPv6.
        1 | 2 | 58 => Inner::Other,
        other => {
            Inner::Opaque(format!("IP protocol {other} ({})", protocol.keyword_str().unwrap_or("unassigned")))
        }
    }
}

/// The payload of a UDP datagram between these ports.
pub(crate) fn over_udp(from: u16, to: u16, bytes: &[u8]) -> Inner<'_> {
    let name = |port| match port {
        1194 => Some("OpenVPN"),
        1701 => Some("L2TP"),
        2152 => Some("GTP-U"),
        4500 => Some("IPsec ESP"),
        51820 => Some("WireGuard"),
        _ => None,
    };
    match to {
        // VXLAN (RFC 7348), on its own port and on Linux's.
        4789 | 8472 => Inner::Layer(bytes.get(8..).map(Layer::Ethernet)),
        6081 => Inner::Layer(geneve(bytes)),
        _ => name(to).or(name(from)).map_or(Inner::Other, |name| Inner::Opaque(name.into())),
    }
}

/// The name of a common link type that is not read.
pub(crate) fn link_name(link: i32) -> Option<&'static str> {
    match link {
        9 | 50 | 51 => Some("PPP"),
        105 | 119 | 127 | 163 => Some("raw 802.11"),
        239 => Some("NFLOG"),
        _ => None,
    }
}

/// RFC 2516: a header of 6 bytes, and PPP's protocol.
fn pppoe(bytes: &[u8]) -> Inner<'_> {
    match word(bytes, 6) {
        None | Some(0x0021 | 0x0057) => Inner::Layer(bytes.get(8..).map(Layer::Ip)),
        // The link's own control protocols.
        Some(0x8000..) => Inner::Other,
        Some(other) => Inner::Opaque(format!("PPP protocol {other:#06x} in PPPoE")),
    }
}

/// RFC 3032: labels of 4 bytes, down to one that is marked as the last. Nothing states what follows them.
fn mpls(bytes: &[u8]) -> Inner<'_> {
    let last = bytes.as_chunks::<4>().0.iter().position(|label| label[2] & 1 == 1);
    match last.map(|last| &bytes[4 * (last + 1)..]) {
        Some([first, ..]) if !matches!(first >> 4, 4 | 6) => Inner::Opaque("an MPLS pseudowire".into()),
        inner => Inner::Layer(inner.map(Layer::Ip)),
    }
}

/// RFC 2890: flags and a protocol, and 4 bytes for each of a checksum, a key and a sequence number that is flagged.
fn gre(bytes: &[u8]) -> Option<Layer<'_>> {
    let length = 4 + 4 * (word(bytes, 0)? & 0xb000).count_ones() as usize;
    Some(Layer::Typed(EtherType(word(bytes, 2)?), bytes.get(length..)?))
}

/// RFC 8926: 8 bytes, which start with the length of the options in fours.
fn geneve(bytes: &[u8]) -> Option<Layer<'_>> {
    let length = 8 + 4 * usize::from(bytes.first()? & 0x3f);
    Some(Layer::Typed(EtherType(word(bytes, 2)?), bytes.get(length..)?))
}

/// The big-endian number in the two bytes from `at`.
pub(crate) fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
