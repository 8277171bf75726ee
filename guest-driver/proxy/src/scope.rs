//! Which addresses are on the public internet, and which lead to this host or to the networks behind it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6([a, b, c]: [u16; 3], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0)), prefix)
}

/// All of IPv6 that is given out to the public.
const GLOBAL_UNICAST: IpNet = v6([0x2000, 0, 0], 3);
/// A translator takes these to the IPv4 address in their last 32 bits (RFC 6052).
const NAT64: IpNet = v6([0x64, 0xff9b, 0], 96);

const PRIVATE: [IpNet; 25] = [
    v4([0, 0, 0, 0], 8),        // "this network"; Linux takes 0.0.0.0 for loopback
    v4([10, 0, 0, 0], 8),       // private
    v4([100, 64, 0, 0], 10),    // shared, behind a carrier's NAT
    v4([127, 0, 0, 0], 8),      // loopback
    v4([168, 63, 129, 16], 32), // an Azure guest's own host
    v4([169, 254, 0, 0], 16),   // link-local, with most clouds' metadata
    v4([172, 16, 0, 0], 12),    // private
    v4([192, 0, 0, 0], 24),     // protocol assignments
    v4([192, 0, 2, 0], 24),     // documentation
    v4([192, 88, 99, 0], 24),   // 6to4 relays
    v4([192, 168, 0, 0], 16),   // private
    v4([198, 18, 0, 0], 15),    // benchmarking
    v4([198, 51, 100, 0], 24),  // documentation
    v4([203, 0, 113, 0], 24),   // documentation
    v4([224, 0, 0, 0], 4),      // multicast
    v4([240, 0, 0, 0], 4),      // reserved, and broadcast
    v6([0x64, 0xff9b, 1], 48),  // a site's own NAT64
    v6([0x2001, 0, 0], 23),     // protocol assignments, with Teredo
    v6([0x2001, 0xdb8, 0], 32), // documentation
    v6([0x2002, 0, 0], 16),     // 6to4
    v6([0x3fff, 0, 0], 20),     // documentation
    v6([0xfc00, 0, 0], 7),      // unique local
    v6([0xfe80, 0, 0], 10),     // link-local
    v6([0xfec0, 0, 0], 10),     // site-local
    v6([0xff00, 0, 0], 8),      // multicast
];

/// The addresses of this host's interfaces.
pub(crate) struct OwnAddresses(pub(crate) Vec<IpAddr>);

impl OwnAddresses {
    pub(crate) fn list() -> io::Result<Self> {
        let ips = getifaddrs()?.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        });
        Ok(Self(ips.collect()))
    }

    /// Whether a connection to `ip` stays on this host.
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        ip.is_loopback() || ip.is_unspecified() || self.0.contains(&ip)
    }

    /// The private range that `ip` is in, or `None` if it is another host's public address. An address that is in no
    /// well-known range, such as this host's public one, is a range by itself.
    pub(crate) fn private_range(&self, ip: IpAddr) -> Option<IpNet> {
        let ip = ip.to_canonical();
        let stands_alone = match ip {
            IpAddr::V6(v6) if NAT64.contains(&ip) => {
                let [.., a, b, c, d] = v6.octets();
                self.private_range([a, b, c, d].into()).is_some()
            }
            IpAddr::V6(_) => !GLOBAL_UNICAST.contains(&ip),
            IpAddr::V4(_) => false,
        };
        let range = PRIVATE.into_iter().find(|range| range.contains(&ip));
        range.or((stands_alone || self.contains(ip)).then(|| ip.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_private(ip: &str) -> bool {
        let own = OwnAddresses(vec!["11.0.0.7".parse().unwrap(), "2a00::7".parse().unwrap()]);
        own.private_range(ip.parse().unwrap()).is_some()
    }

    #[test]
    fn an_ipv4_address_is_judged_alike_in_each_of_its_forms() {
        let private = "0.0.0.0 0.255.0.1 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.255.0.9 \
                       169.254.0.1 172.16.0.0 172.31.255.255 192.0.0.8 192.168.0.1 198.19.255.255 224.0.0.1 \
                       239.255.255.255 240.0.0.0 255.255.255.255 11.0.0.7";
        let public = "1.0.0.0 9.255.255.255 11.0.0.8 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 \
                      169.253.255.255 172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 223.255.255.255";
        for (list, expected) in [(private, true), (public, false)] {
            for ip in list.split(' ') {
                for prefix in ["", "::ffff:", "64:ff9b::"] {
                    assert_eq!(is_private(&format!("{prefix}{ip}")), expected, "{prefix}{ip}");
                }
            }
        }
    }

    #[test]
    fn of_ipv6_only_other_hosts_global_addresses_are_public() {
        let private = ":: ::1 ::127.0.0.1 ::ffff:0:127.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:7f00:1:: \
                       3fff::1 5f00::1 fc00::1 fdff::1 fe80::1 fec0::1 ff02::1 2a00::7";
        assert_eq!(private.split(' ').find(|ip| !is_private(ip)), None);
        assert_eq!(["2001:200::1", "2003::1", "2a00::8"].into_iter().find(|ip| is_private(ip)), None);
    }

    #[test]
    fn the_interfaces_are_listed() {
        assert!(OwnAddresses::list().unwrap().0.contains(&Ipv4Addr::LOCALHOST.into()));
    }
}
