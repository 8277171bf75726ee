//! A `Link` on a card that records frames, and frames written byte by byte from the RFCs.

use std::net::{IpAddr, SocketAddr};

use pacer_nic::{Gateways, Link, Mac, Nic, SendError};

pub(crate) const MS: u64 = 1_000_000;
pub(crate) const OURS: Mac = [2, 0, 0, 0, 0, 1];
pub(crate) const ROUTER: Mac = [2, 0, 0, 0, 0, 2];
pub(crate) const PEER: Mac = [2, 0, 0, 0, 0, 3];
pub(crate) const OTHER: Mac = [2, 0, 0, 0, 0, 4];

/// The addresses of one family.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    pub(crate) tenant: IpAddr,
    pub(crate) gateway: IpAddr,
    pub(crate) near: IpAddr,
    pub(crate) far: IpAddr,
}

pub(crate) fn families() -> [Family; 2] {
    [["10.0.0.5", "10.0.0.1", "10.0.0.9", "192.0.2.7"], ["fd00::5", "fe80::1", "fd00::9", "2001:db8::7"]]
        .map(|ips| ips.map(|ip| ip.parse().unwrap()))
        .map(|[tenant, gateway, near, far]| Family { tenant, gateway, near, far })
}

#[derive(Default)]
pub(crate) struct Card {
    pub(crate) staged: Vec<Vec<u8>>,
    pub(crate) groups: Vec<Mac>,
}

impl Nic for Card {
    fn mac(&self) -> Mac {
        OURS
    }
    fn mtu(&self) -> usize {
        1500
    }
    fn link_up(&mut self) -> bool {
        true
    }
    fn set_multicast(&mut self, groups: &[Mac]) {
        self.groups = groups.to_vec();
    }
    fn room(&mut self) -> usize {
        usize::MAX
    }
    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut frame = vec![0xee; len]; // What an earlier frame left there.
        fill(&mut frame);
        self.staged.push(frame);
        true
    }
    fn release(&mut self) {
        panic!("the link layer never releases")
    }
    fn receive(&mut self, _: usize, _: impl FnMut(&mut [u8])) -> usize {
        0
    }
}

/// Another core's queue.
#[derive(Default)]
pub(crate) struct Queue(pub(crate) Card);

impl pacer_nic::TxQueue for Queue {
    fn mtu(&self) -> usize {
        self.0.mtu()
    }
    fn room(&mut self) -> usize {
        self.0.room()
    }
    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.0.stage(len, fill)
    }
    fn release(&mut self) {
        self.0.release();
    }
}

pub(crate) struct Host {
    pub(crate) link: Link<u8>,
    pub(crate) card: Card,
    pub(crate) now: u64,
}

impl Host {
    /// Tenant 1 on port 7443, before any frame.
    pub(crate) fn new(family: Family) -> Self {
        let (gateways, prefix) = match family.gateway {
            IpAddr::V4(ip) => (Gateways { v4: Some(ip), v6: None }, 16),
            IpAddr::V6(ip) => (Gateways { v4: None, v6: Some(ip) }, 64),
        };
        let mut link = Link::new(OURS, gateways);
        link.add_address(family.tenant, prefix, 7443, 1).unwrap();
        Self { link, card: Card::default(), now: 0 }
    }

    /// With its gateway known and its announcements over.
    pub(crate) fn settled(family: Family) -> Self {
        let mut host = Self::new(family);
        host.after(0);
        host.hear(answer(ROUTER, family.gateway, OURS, family.tenant));
        host.after(2000 * MS);
        host
    }

    pub(crate) fn hear(&mut self, mut frame: Vec<u8>) -> Option<(u8, SocketAddr, Vec<u8>)> {
        self.link.receive(&mut frame, self.now).map(|(token, from, payload)| (token, from, payload.to_vec()))
    }

    pub(crate) fn send(&mut self, to: IpAddr, payload: &[u8]) -> Result<(), SendError> {
        self.link.stage_datagram(&mut self.card, 1, (to, 9000).into(), payload, self.now)
    }

    /// The batch of an epoch that much later.
    pub(crate) fn after(&mut self, time: u64) -> Vec<Vec<u8>> {
        self.now += time;
        self.link.stage_control(&mut self.card, self.now, 1000);
        std::mem::take(&mut self.card.staged)
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

fn length(len: usize) -> [u8; 2] {
    u16::try_from(len).unwrap().to_be_bytes()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: usize =
        bytes.chunks(2).map(|c| usize::from(c[0]) << 8 | usize::from(*c.get(1).unwrap_or(&0))).sum();
    length(0xffff - sum % 0xffff)
}

fn ethernet(from: Mac, to: Mac, kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&to[..], &from, &kind.to_be_bytes(), payload].concat();
    frame.resize(frame.len().max(60), 0);
    frame
}

/// An IP packet, with the checksum of its UDP or ICMP `body` filled in.
pub(crate) fn packet(
    from: (Mac, IpAddr),
    to: (Mac, IpAddr),
    protocol: u8,
    hops: u8,
    mut body: Vec<u8>,
) -> Vec<u8> {
    let ips = [octets(from.1), octets(to.1)].concat();
    let pseudo =
        if protocol == 1 { vec![] } else { [&ips[..], &[0, protocol], &length(body.len())].concat() };
    let sum = checksum(&[&pseudo[..], &body].concat());
    body[if protocol == 17 { 6..8 } else { 2..4 }].copy_from_slice(&sum);
    if from.1.is_ipv6() {
        let packet = [&[0x60, 0, 0, 0][..], &length(body.len()), &[protocol, hops], &ips, &body].concat();
        return ethernet(from.0, to.0, 0x86dd, &packet);
    }
    let mut header =
        [&[0x45, 0][..], &length(20 + body.len()), &[0, 0, 0x40, 0, hops, protocol, 0, 0], &ips].concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum);
    ethernet(from.0, to.0, 0x0800, &[header, body].concat())
}

pub(crate) fn udp(from: (Mac, IpAddr, u16), to: (Mac, IpAddr, u16), payload: &[u8]) -> Vec<u8> {
    let body = [&from.2.to_be_bytes()[..], &to.2.to_be_bytes(), &length(8 + payload.len()), &[0, 0], payload];
    packet((from.0, from.1), (to.0, to.1), 17, 64, body.concat())
}

pub(crate) fn echo(from: (Mac, IpAddr), to: (Mac, IpAddr), reply: bool) -> Vec<u8> {
    let (protocol, kinds) = if from.1.is_ipv4() { (1, [8, 0]) } else { (58, [128, 129]) };
    packet(from, to, protocol, 64, vec![kinds[usize::from(reply)], 0, 0, 0, 1, 2, 3, 4, 5, 6, 7])
}

fn arp(operation: u8, mac: Mac, ip: IpAddr, target_mac: Mac, target: IpAddr) -> Vec<u8> {
    [&[0, 1, 8, 0, 6, 4, 0, operation][..], &mac, &octets(ip), &target_mac, &octets(target)].concat()
}

/// An ARP request or a neighbour solicitation.
pub(crate) fn question(mac: Mac, ip: IpAddr, target: IpAddr) -> Vec<u8> {
    let IpAddr::V6(target6) = target else {
        return ethernet(mac, [0xff; 6], 0x0806, &arp(1, mac, ip, [0; 6], target));
    };
    let [.., a, b, c] = target6.octets();
    let group = IpAddr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
    let body = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &octets(target), &[1, 1], &mac].concat();
    packet((mac, ip), ([0x33, 0x33, 0xff, a, b, c], group), 58, 255, body)
}

/// An ARP reply or a solicited neighbour advertisement.
pub(crate) fn answer(mac: Mac, ip: IpAddr, to_mac: Mac, to: IpAddr) -> Vec<u8> {
    if ip.is_ipv4() {
        return ethernet(mac, to_mac, 0x0806, &arp(2, mac, ip, to_mac, to));
    }
    packet(
        (mac, ip),
        (to_mac, to),
        58,
        255,
        [&[136, 0, 0, 0, 0x60, 0, 0, 0][..], &octets(ip), &[2, 1], &mac].concat(),
    )
}
