//! What is read of an IP packet.

use std::net::IpAddr;

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};

/// A packet's five-tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Header {
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) protocol: IpNumber,
    /// The source's and the destination's, for TCP and UDP. No fragment has any, so that a datagram's stay together.
    pub(super) ports: Option<(u16, u16)>,
}

impl Header {
    /// `None` unless it is IPv4 or IPv6, and exactly as long as it says.
    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        let (source, destination, protocol, payload) = if let Ok(ip) = Ipv4HeaderSlice::from_slice(packet) {
            if usize::from(ip.total_len()) != packet.len() {
                return None;
            }
            let payload = if ip.is_fragmenting_payload() { &[] } else { &packet[ip.slice().len()..] };
            (ip.source_addr().into(), ip.destination_addr().into(), ip.protocol(), payload)
        } else {
            let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
            let payload = &packet[ip.slice().len()..];
            if usize::from(ip.payload_length()) != payload.len() {
                return None;
            }
            (ip.source_addr().into(), ip.destination_addr().into(), ip.next_header(), payload)
        };
        let ports = match (protocol, payload) {
            (IpNumber::TCP | IpNumber::UDP, &[a, b, c, d, ..]) => {
                Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
            }
            _ => None,
        };
        Some(Self { source, destination, protocol, ports })
    }
}

/// Whether it names one host, and means the same on the next link. A cloud's metadata service is link-local.
pub(super) fn is_routable(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.is_unspecified() || v6.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_loopback() || address.is_multicast())
}

#[cfg(test)]
pub(super) mod tests {
    use etherparse::PacketBuilder;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A UDP packet between two addresses of one family.
    pub(in crate::tun) fn udp(
        source: IpAddr,
        destination: IpAddr,
        ports: (u16, u16),
        data: &[u8],
    ) -> Vec<u8> {
        let builder = match (source, destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
            _ => panic!("{source} and {destination} are of different families"),
        };
        let mut packet = Vec::new();
        builder.udp(ports.0, ports.1).write(&mut packet, data).unwrap();
        packet
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_packet_gives_its_five_tuple_only_at_its_own_length(
            v4: [[u8; 4]; 2], v6: [[u8; 16]; 2], ports: (u16, u16), data in vec(any::<u8>(), 0..50),
        ) {
            for [source, destination] in [v4.map(IpAddr::from), v6.map(IpAddr::from)] {
                let packet = udp(source, destination, ports, &data);
                let header = Header { source, destination, protocol: IpNumber::UDP, ports: Some(ports) };
                prop_assert_eq!(Header::parse(&packet), Some(header));
                prop_assert!((0..packet.len()).all(|cut| Header::parse(&packet[..cut]).is_none()));
                prop_assert_eq!(Header::parse(&[&packet[..], &[0]].concat()), None);
            }
        }

        #[test]
        fn the_source_is_where_the_kernel_reads_it(first in 0x40..0x70u8, mut packet in vec(any::<u8>(), 6..80)) {
            let length = u16::try_from(packet.len()).unwrap();
            packet[0] = first;
            packet[2..4].copy_from_slice(&length.to_be_bytes());
            packet[4..6].copy_from_slice(&length.wrapping_sub(40).to_be_bytes());
            match Header::parse(&packet).map(|header| header.source) {
                Some(IpAddr::V4(source)) => prop_assert_eq!((first >> 4, &source.octets()[..]), (4, &packet[12..16])),
                Some(IpAddr::V6(source)) => prop_assert_eq!((first >> 4, &source.octets()[..]), (6, &packet[8..24])),
                None => prop_assert!(length < 60 || matches!(first, 0x40..0x45 | 0x50..0x60)),
            }
        }
    }

    #[test]
    fn no_fragment_has_ports() {
        let mut packet = udp([10, 0, 0, 2].into(), [10, 0, 0, 1].into(), (1, 2), &[]);
        for flags_and_offset in [[0x20, 0], [0, 1]] {
            packet[6..8].copy_from_slice(&flags_and_offset);
            assert_eq!(Header::parse(&packet).unwrap().ports, None);
        }
    }
}
