//! Builds frames. Every header field is a constant or follows from addresses and lengths, but for
//! the checksums, which follow from bytes that are on the wire anyway. IPv4 packets are atomic
//! (RFC 6864): don't-fragment is set and the identification is zero. The IPv6 flow label is zero.

use alloc::vec;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use crate::{ETHERNET_HEADER, Mac};

pub(super) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
pub(super) const BROADCAST: Mac = [0xff; 6];

/// Proves that a packet crossed no router (RFC 4861 §3.1).
pub(super) const DISCOVERY_HOP_LIMIT: u8 = 255;
const HOP_LIMIT: u8 = 64;

/// Ethernet's minimum, without the CRC.
const MIN_FRAME: usize = 60;

/// A frame's source and destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MacPair {
    pub(crate) from: Mac,
    pub(crate) to: Mac,
}

/// Whether `ip` can name one host on a network.
#[inline]
pub(super) fn is_host(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || ip == Ipv4Addr::BROADCAST)
}

/// RFC 4291 §2.7.1.
pub(super) fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | ip.to_bits() & 0xff_ffff)
}

/// RFC 2464 §7.
pub(super) fn multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

/// The size of the IP packet that carries `payload` bytes of UDP.
#[inline]
pub(crate) fn packet_len(ip: IpAddr, payload: usize) -> usize {
    payload.saturating_add(UDP_HEADER_LEN + if ip.is_ipv4() { IPV4_HEADER_LEN } else { IPV6_HEADER_LEN })
}

fn frame_len(packet_len: usize) -> usize {
    (ETHERNET_HEADER + packet_len).max(MIN_FRAME)
}

/// Passes the parts of a datagram's frame to `send`: its headers, its payload and any padding. The addresses are of one
/// family.
#[inline]
pub(crate) fn datagram<R>(
    macs: MacPair,
    (source, source_port): (IpAddr, u16),
    (destination, destination_port): (IpAddr, u16),
    payload: &[u8],
    send: impl FnOnce(&[&[u8]]) -> R,
) -> R {
    let len = u16::try_from(UDP_HEADER_LEN + payload.len()).expect("no MTU is that large");
    let (source, destination) = (source.into(), destination.into());
    let header = IpRepr::new(source, destination, IpProtocol::Udp, len.into(), HOP_LIMIT);
    let mut headers = [0; ETHERNET_HEADER + IPV6_HEADER_LEN + UDP_HEADER_LEN];
    let headers = &mut headers[..ETHERNET_HEADER + header.header_len() + UDP_HEADER_LEN];

    let mut udp = UdpPacket::new_unchecked(ip_header(headers, macs, &header));
    udp.set_src_port(source_port);
    udp.set_dst_port(destination_port);
    udp.set_len(len);
    let pseudo_header = checksum::pseudo_header(&source, &destination, IpProtocol::Udp, len.into());
    let sum =
        checksum::combine(&[pseudo_header, source_port, destination_port, len, checksum::data(payload)]);
    // Zero would say that there is no checksum (RFC 768).
    udp.set_checksum(if sum == 0xffff { sum } else { !sum });

    let padding = MIN_FRAME.saturating_sub(headers.len() + payload.len());
    send(&[headers, payload, &[0; MIN_FRAME][..padding]])
}

/// An ARP request or a neighbour solicitation for `target`.
pub(crate) fn solicitation(mac: Mac, source: IpAddr, target: IpAddr) -> Option<Vec<u8>> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => {
            Some(arp(MacPair { from: mac, to: BROADCAST }, ArpOperation::Request, source, target))
        }
        (IpAddr::V6(source), IpAddr::V6(target)) => {
            let group = solicited_node(target);
            let lladdr = Some(EthernetAddress(mac).into());
            let message = Icmpv6Repr::Ndisc(NdiscRepr::NeighborSolicit { target_addr: target, lladdr });
            Some(icmpv6(MacPair { from: mac, to: multicast_mac(group) }, source, group, message))
        }
        _ => None,
    }
}

/// A gratuitous ARP or an unsolicited advertisement: `ip` is at `mac` (RFC 5227 §2.3, RFC 4861 §7.2.6).
pub(super) fn announcement(mac: Mac, ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => arp(MacPair { from: mac, to: BROADCAST }, ArpOperation::Request, ip, ip),
        IpAddr::V6(ip) => advertisement(MacPair { from: mac, to: multicast_mac(ALL_NODES) }, ip, ALL_NODES),
    }
}

pub(super) fn arp(macs: MacPair, operation: ArpOperation, ours: Ipv4Addr, theirs: Ipv4Addr) -> Vec<u8> {
    let message = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(macs.from),
        source_protocol_addr: ours,
        target_hardware_addr: EthernetAddress(if macs.to == BROADCAST { [0; 6] } else { macs.to }),
        target_protocol_addr: theirs,
    };
    let mut frame = vec![0; MIN_FRAME];
    message.emit(&mut ArpPacket::new_unchecked(ethernet(&mut frame, macs, EthernetProtocol::Arp)));
    frame
}

pub(super) fn advertisement(macs: MacPair, ours: Ipv6Addr, to: Ipv6Addr) -> Vec<u8> {
    let mut flags = NdiscNeighborFlags::OVERRIDE;
    flags.set(NdiscNeighborFlags::SOLICITED, !to.is_multicast());
    let lladdr = Some(EthernetAddress(macs.from).into());
    icmpv6(macs, ours, to, Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert { flags, target_addr: ours, lladdr }))
}

pub(super) fn icmpv4(macs: MacPair, from: Ipv4Addr, to: Ipv4Addr, message: Icmpv4Repr<'_>) -> Vec<u8> {
    let header = IpRepr::new(from.into(), to.into(), IpProtocol::Icmp, message.buffer_len(), HOP_LIMIT);
    let mut frame = vec![0; frame_len(header.buffer_len())];
    let mut packet = Icmpv4Packet::new_unchecked(ip(&mut frame, macs, &header));
    message.emit(&mut packet, &ChecksumCapabilities::default());
    frame
}

pub(super) fn icmpv6(macs: MacPair, from: Ipv6Addr, to: Ipv6Addr, message: Icmpv6Repr<'_>) -> Vec<u8> {
    let hop_limit = if matches!(message, Icmpv6Repr::Ndisc(_)) { DISCOVERY_HOP_LIMIT } else { HOP_LIMIT };
    let header = IpRepr::new(from.into(), to.into(), IpProtocol::Icmpv6, message.buffer_len(), hop_limit);
    let mut frame = vec![0; frame_len(header.buffer_len())];
    let mut packet = Icmpv6Packet::new_unchecked(ip(&mut frame, macs, &header));
    message.emit(&from, &to, &mut packet, &ChecksumCapabilities::default());
    frame
}

/// Writes both headers into a zeroed frame, and returns the part for the payload, without any padding.
fn ip<'a>(frame: &'a mut [u8], macs: MacPair, header: &IpRepr) -> &'a mut [u8] {
    &mut ip_header(frame, macs, header)[..header.payload_len()]
}

/// Writes both headers into zeroed bytes, and returns those after them.
#[inline]
fn ip_header<'a>(bytes: &'a mut [u8], macs: MacPair, header: &IpRepr) -> &'a mut [u8] {
    let protocol = match header {
        IpRepr::Ipv4(_) => EthernetProtocol::Ipv4,
        IpRepr::Ipv6(_) => EthernetProtocol::Ipv6,
    };
    let packet = ethernet(bytes, macs, protocol);
    header.emit(&mut *packet, &ChecksumCapabilities::default());
    &mut packet[header.header_len()..]
}

#[inline]
fn ethernet(frame: &mut [u8], macs: MacPair, ethertype: EthernetProtocol) -> &mut [u8] {
    EthernetRepr { src_addr: EthernetAddress(macs.from), dst_addr: EthernetAddress(macs.to), ethertype }
        .emit(&mut EthernetFrame::new_unchecked(&mut *frame));
    &mut frame[ETHERNET_HEADER..]
}
