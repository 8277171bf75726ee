//! What the host knows of an interface: its link, its addresses and its default routes.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use pacer_netlink::{Attributes, dump, records, u16_at, u32_at};
use pacer_nic::{Gateways, Mac};

use crate::Error;
use crate::socket::ETHERNET_HEADER;

/// The start of each frame, which the kernel keeps for itself (`XDP_PACKET_HEADROOM`).
const HEADROOM: usize = 256;
/// Zero-copy wants room for two VLAN tags and a checksum too.
const FRAME_SLACK: usize = 12;

/// A network interface of the calling thread's namespace, as it was when it was looked up.
#[derive(Clone, Debug)]
pub struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    /// `None` unless it is Ethernet.
    pub(crate) mac: Option<Mac>,
    pub(crate) mtu: usize,
    pub(crate) is_up: bool,
    /// Whether it belongs to a bridge, a bond or Hyper-V's synthetic interface.
    has_master: bool,
    /// As many as it could have. Its driver may use fewer.
    pub(crate) rx_queues: u32,
}

impl Interface {
    /// Looks one up by its name.
    pub fn find(name: &str) -> Result<Self, Error> {
        let mut all = Vec::new();
        dump(libc::RTM_GETLINK, |link, attributes| all.extend(Self::parse(link, attributes)))
            .map_err(|error| unreadable(name, &error))?;
        all.iter().find(|interface| interface.name == name).cloned().ok_or_else(|| {
            let ethernet: Vec<_> =
                all.iter().filter(|it| it.mac.is_some()).map(|it| &*it.name).take(8).collect();
            let fix = match &ethernet[..] {
                [] => "this host has no Ethernet interface, so remove `xdp`".into(),
                names => format!("name one of this host's in `xdp`: {}", names.join(", ")),
            };
            Error::new(format!("there is no interface `{}`", name.escape_debug()), fix)
        })
    }

    /// From an `ifinfomsg`.
    fn parse(link: &[u8; 16], attributes: Attributes<'_>) -> Option<Self> {
        let is_ethernet = u16_at(link, 2)? == libc::ARPHRD_ETHER;
        Some(Self {
            name: String::from_utf8_lossy(attributes.get(libc::IFLA_IFNAME)?.strip_suffix(&[0])?).into(),
            index: u32_at(link, 4)?,
            mac: attributes
                .get(libc::IFLA_ADDRESS)
                .filter(|_| is_ethernet)
                .and_then(|mac| mac.try_into().ok()),
            mtu: attributes.number(libc::IFLA_MTU)? as usize,
            is_up: u32_at(link, 8)?.cast_signed() & libc::IFF_UP != 0,
            has_master: attributes.get(libc::IFLA_MASTER).is_some(),
            rx_queues: attributes.number(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
        })
    }

    /// The largest IP packet that it carries.
    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// The smaller of the two sizes that AF_XDP's frames can have, if that holds any packet.
    pub(crate) fn frame_size(&self) -> u32 {
        if HEADROOM + ETHERNET_HEADER + self.mtu + FRAME_SLACK <= 2048 { 2048 } else { 4096 }
    }

    /// The largest IP packet that fits both the interface and one such frame.
    pub(crate) fn largest_packet(&self) -> usize {
        self.mtu.min(self.frame_size() as usize - HEADROOM - ETHERNET_HEADER)
    }

    /// Refuses an address at which AF_XDP cannot serve cells of `cell_size` bytes, and returns its prefix length.
    pub fn check(&self, ip: IpAddr, cell_size: usize) -> Result<u8, Error> {
        let (name, ip, largest) = (&self.name, ip.to_canonical(), self.largest_packet());
        let (prefix, room) =
            (self.prefix_of(ip)?, largest.saturating_sub(if ip.is_ipv4() { 20 + 8 } else { 40 + 8 }));
        if cell_size > room {
            let remedy = if largest == self.mtu { "raise the MTU" } else { "remove `xdp`" };
            return Err(Error::new(
                format!(
                    "AF_XDP on {name} carries packets of {largest} bytes, too few for a cell of {cell_size} at {ip}"
                ),
                format!("set `cell_size = {room}`, or {remedy}"),
            ));
        }
        Ok(prefix)
    }

    /// The prefix length with which it has `ip`. It is an error if it does not.
    fn prefix_of(&self, ip: IpAddr) -> Result<u8, Error> {
        let (name, mut own) = (&self.name, Vec::new());
        // An `ifaddrmsg`. On a point-to-point link, `IFA_ADDRESS` is the peer's.
        dump::<8>(libc::RTM_GETADDR, |address, attributes| {
            let ip = attributes.get(libc::IFA_LOCAL).or(attributes.get(libc::IFA_ADDRESS)).and_then(parse_ip);
            own.extend(ip.filter(|_| u32_at(address, 4) == Some(self.index)).map(|ip| (ip, address[1])));
        })
        .map_err(|error| unreadable(name, &error))?;
        if let Some(&(_, prefix)) = own.iter().find(|(other, _)| *other == ip) {
            return Ok(prefix);
        }
        let fix = match own.iter().find(|(other, _)| other.is_ipv4() == ip.is_ipv4()) {
            Some((other, _)) => format!("listen on an address of {name}, such as {other}"),
            None if self.has_master => {
                format!("{name} is part of another interface, so name that one in `xdp`")
            }
            None => format!("give {name} an address with `ip address add`, and listen on that"),
        };
        Err(if ip.is_unspecified() {
            Error::new(format!("with `xdp`, the shaper cannot listen on the wildcard {ip}"), fix)
        } else {
            Error::new(format!("{ip} is not an address of {name}, which `xdp` names"), fix)
        })
    }

    /// The routers of its default routes. Clouds put a second NIC's in a table of its own, so any table will do, but the
    /// main one comes first, and then the lowest metric.
    pub fn gateways(&self) -> Result<Gateways, Error> {
        let mut found = Vec::new();
        // An `rtmsg`.
        dump::<12>(libc::RTM_GETROUTE, |&[family, prefix, _, _, table, ..], attributes| {
            if prefix == 0 && matches!(family.into(), libc::AF_INET | libc::AF_INET6) {
                let rank = (table != libc::RT_TABLE_MAIN, attributes.number(libc::RTA_PRIORITY));
                found.extend(self.router(attributes).map(|router| (rank, router)));
            }
        })
        .map_err(|error| unreadable(&self.name, &error))?;
        found.sort_unstable();
        let mut gateways = Gateways::default();
        for (_, router) in found {
            match router {
                IpAddr::V4(router) => gateways.v4 = gateways.v4.or(Some(router)),
                IpAddr::V6(router) => gateways.v6 = gateways.v6.or(Some(router)),
            }
        }
        Ok(gateways)
    }

    /// A route's first next hop on this interface.
    fn router(&self, route: Attributes<'_>) -> Option<IpAddr> {
        let hop = match route.get(libc::RTA_MULTIPATH) {
            Some(hops) => Attributes(records(hops).find(|hop| u32_at(hop, 4) == Some(self.index))?.get(8..)?),
            None if route.number(libc::RTA_OIF) == Some(self.index) => route,
            None => return None,
        };
        parse_ip(hop.get(libc::RTA_GATEWAY)?)
    }
}

fn parse_ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(|octets| Ipv4Addr::from(octets).into());
    v4.or(<[u8; 16]>::try_from(bytes).map(|octets| Ipv6Addr::from(octets).into())).ok()
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    Error::new(format!("cannot ask the kernel about {name}: {error}"), "let the service use AF_NETLINK")
}
