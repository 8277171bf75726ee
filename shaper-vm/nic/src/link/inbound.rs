//! Parses received frames, and queues replies to them. Fragments, IPv6 extension headers,
//! VLAN tags, redirects and router advertisements are dropped, and no ICMP error is sent or acted on.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::ops::Range;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use super::Link;
use super::frame::{self, DISCOVERY_HOP_LIMIT, MacPair};
use crate::{ETHERNET_HEADER, Mac};

/// The echo data that fills a standard frame, over IPv4 and over IPv6.
const MAX_ECHO_V4: usize = 1472;
const MAX_ECHO_V6: usize = 1452;

/// A tenant, a peer, and the payload's range in the frame.
type Datagram<T> = (T, SocketAddr, Range<usize>);

/// What is known of a packet before its payload is read.
#[derive(Clone, Copy)]
struct RxInfo {
    /// The addresses for a reply.
    reply_macs: MacPair,
    now: u64,
}

impl<T: Copy + Eq> Link<T> {
    pub(super) fn parse(&mut self, frame: &[u8], now: u64) -> Option<Datagram<T>> {
        self.last_route = None;
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let sender = frame.src_addr().0;
        if !self.is_peer(sender) || (frame.dst_addr().is_unicast() && frame.dst_addr().0 != self.mac) {
            return None;
        }
        let rx = RxInfo { reply_macs: MacPair { from: self.mac, to: sender }, now };
        match frame.ethertype() {
            EthernetProtocol::Ipv4 => self.ipv4(frame.payload(), rx),
            EthernetProtocol::Ipv6 => self.ipv6(frame.payload(), rx),
            EthernetProtocol::Arp => self.arp(frame.payload(), now).and(None),
            EthernetProtocol::Unknown(_) => None,
        }
    }

    fn arp(&mut self, packet: &[u8], now: u64) -> Option<()> {
        let ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: EthernetAddress(mac),
            source_protocol_addr: theirs,
            target_protocol_addr: target,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(packet).ok()?).ok()?
        else {
            return None;
        };
        if !self.is_peer(mac) {
            return None;
        }
        match (operation, self.addresses.is_ours(target.into())) {
            (ArpOperation::Request, true) => {
                self.learn(theirs.into(), mac);
                let reply_macs = MacPair { from: self.mac, to: mac };
                self.neighbour_replies
                    .push(now, || frame::arp(reply_macs, ArpOperation::Reply, target, theirs));
            }
            (ArpOperation::Reply, true) => self.neighbours.confirm(theirs.into(), mac, now),
            _ => self.neighbours.mark_stale(theirs.into(), mac),
        }
        Some(())
    }

    fn ipv4(&mut self, packet: &[u8], rx: RxInfo) -> Option<Datagram<T>> {
        let checksums = ChecksumCapabilities::default();
        let packet = Ipv4Packet::new_checked(packet).ok()?;
        let Ipv4Repr { src_addr: from, dst_addr: to, next_header, .. } =
            Ipv4Repr::parse(&packet, &checksums).ok()?;
        if packet.more_frags() || packet.frag_offset() != 0 || !frame::is_host(from.into()) {
            return None;
        }
        if next_header == IpProtocol::Udp {
            return self.udp(packet.payload(), packet.header_len().into(), from.into(), to.into(), rx);
        }
        if next_header == IpProtocol::Icmp && self.addresses.is_ours(to.into()) {
            let message = Icmpv4Packet::new_checked(packet.payload()).ok()?;
            if message.msg_type() == Icmpv4Message::EchoRequest
                && let Icmpv4Repr::EchoRequest { ident, seq_no, data } =
                    Icmpv4Repr::parse(&message, &checksums).ok()?
                && data.len() <= MAX_ECHO_V4
            {
                let reply = Icmpv4Repr::EchoReply { ident, seq_no, data };
                self.echo_replies.push(rx.now, || frame::icmpv4(rx.reply_macs, to, from, reply));
            }
        }
        None
    }

    fn ipv6(&mut self, packet: &[u8], rx: RxInfo) -> Option<Datagram<T>> {
        let packet = Ipv6Packet::new_checked(packet).ok()?;
        let header = Ipv6Repr::parse(&packet).ok()?;
        let (from, to) = (header.src_addr.into(), header.dst_addr.into());
        match header.next_header {
            IpProtocol::Udp if frame::is_host(from) => {
                self.udp(packet.payload(), IPV6_HEADER_LEN, from, to, rx)
            }
            IpProtocol::Icmpv6 => self.icmpv6(packet.payload(), &header, rx).and(None),
            _ => None,
        }
    }

    fn udp(
        &mut self,
        packet: &[u8],
        ip_header: usize,
        from: IpAddr,
        to: IpAddr,
        rx: RxInfo,
    ) -> Option<Datagram<T>> {
        let packet = UdpPacket::new_checked(packet).ok()?;
        let token = self.addresses.tenant_at(SocketAddr::new(to, packet.dst_port()))?;
        // Only IPv4 may leave the checksum out (RFC 8200 §8.1). Over veth, the sender leaves it to a NIC that is not there.
        let is_valid = if packet.checksum() == 0 {
            from.is_ipv4()
        } else {
            packet.verify_partial_checksum(&from.into(), &to.into())
                || packet.verify_checksum(&from.into(), &to.into())
        };
        if !is_valid || packet.src_port() == 0 {
            return None;
        }
        self.learn(from, rx.reply_macs.to);
        let start = ETHERNET_HEADER + ip_header + UDP_HEADER_LEN;
        Some((token, SocketAddr::new(from, packet.src_port()), start..start + packet.payload().len()))
    }

    fn icmpv6(&mut self, packet: &[u8], header: &Ipv6Repr, rx: RxInfo) -> Option<()> {
        let (from, to) = (header.src_addr, header.dst_addr);
        let packet = Icmpv6Packet::new_checked(packet).ok()?;
        let wanted = match packet.msg_type() {
            Icmpv6Message::EchoRequest => frame::is_host(from.into()) && self.addresses.is_ours(to.into()),
            Icmpv6Message::NeighborSolicit | Icmpv6Message::NeighborAdvert => {
                header.hop_limit == DISCOVERY_HOP_LIMIT
            }
            _ => false,
        };
        if !wanted {
            return None;
        }
        match Icmpv6Repr::parse(&from, &to, &packet, &ChecksumCapabilities::default()).ok()? {
            Icmpv6Repr::EchoRequest { ident, seq_no, data } if data.len() <= MAX_ECHO_V6 => {
                let reply = Icmpv6Repr::EchoReply { ident, seq_no, data };
                self.echo_replies.push(rx.now, || frame::icmpv6(rx.reply_macs, to, from, reply));
            }
            Icmpv6Repr::Ndisc(NdiscRepr::NeighborSolicit { target_addr, lladdr }) => {
                let mac = self.link_address(lladdr, rx)?;
                self.handle_solicitation(target_addr, from, mac, rx.now);
            }
            Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert { flags, target_addr, lladdr }) => {
                let mac = self.link_address(lladdr, rx)?;
                if flags.contains(NdiscNeighborFlags::SOLICITED) && self.addresses.is_ours(to.into()) {
                    self.neighbours.confirm(target_addr.into(), mac, rx.now);
                } else {
                    self.neighbours.mark_stale(target_addr.into(), mac);
                }
            }
            _ => {}
        }
        Some(())
    }

    fn handle_solicitation(&mut self, target: Ipv6Addr, from: Ipv6Addr, mac: Mac, now: u64) {
        if !self.addresses.is_ours(target.into()) {
            return;
        }
        let reply_macs = MacPair { from: self.mac, to: mac };
        if from.is_unspecified() {
            // Another host is testing whether the address is free (RFC 4861 §7.2.4).
            self.neighbour_replies.push(now, || frame::announcement(reply_macs.from, target.into()));
        } else if frame::is_host(from.into()) {
            self.learn(from.into(), mac);
            self.neighbour_replies.push(now, || frame::advertisement(reply_macs, target, from));
        }
    }

    /// The address in a discovery option, or without one the frame's sender.
    fn link_address(&self, option: Option<RawHardwareAddress>, rx: RxInfo) -> Option<Mac> {
        let mac = option.map_or(Some(rx.reply_macs.to), |raw| raw.as_bytes().try_into().ok())?;
        self.is_peer(mac).then_some(mac)
    }

    /// A gateway carries every tenant's traffic, so its address is learnt only from solicited replies.
    fn learn(&mut self, ip: IpAddr, mac: Mac) {
        if self.addresses.is_gateway(ip) {
            self.neighbours.mark_stale(ip, mac);
        } else if self.addresses.is_neighbour(ip) {
            self.neighbours.learn(ip, mac);
        }
    }

    fn is_peer(&self, mac: Mac) -> bool {
        EthernetAddress(mac).is_unicast() && mac != [0; 6] && mac != self.mac
    }
}
