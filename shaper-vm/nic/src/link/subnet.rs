//! The addresses that a tenant reaches without a router.

use core::net::IpAddr;

use super::frame::is_host;

/// An address and its prefix. IPv4 is kept in the low 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Subnet {
    is_ipv4: bool,
    address: u128,
    host_bits: u128,
}

impl Subnet {
    /// Returns `None` if the prefix is longer than the address.
    pub(super) fn new(ip: IpAddr, prefix: u8) -> Option<Self> {
        let host_len = if ip.is_ipv4() { 32_u32 } else { 128 }.checked_sub(prefix.into())?;
        let host_bits = u128::MAX.unbounded_shr(128 - host_len);
        Some(Self { is_ipv4: ip.is_ipv4(), address: bits(ip), host_bits })
    }

    #[inline]
    pub(super) fn is_on_link(self, ip: IpAddr) -> bool {
        let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.is_ipv4 == ip.is_ipv4() && (is_link_local || (bits(ip) ^ self.address) <= self.host_bits)
    }

    /// Whether `ip` is a host of the same family that only a router reaches.
    #[inline]
    pub(super) fn is_remote(self, ip: IpAddr) -> bool {
        self.is_ipv4 == ip.is_ipv4() && is_host(ip) && !self.is_on_link(ip)
    }

    /// A subnet of one or two addresses has no such address (RFC 3021).
    pub(super) fn is_broadcast(self, ip: IpAddr) -> bool {
        self.is_ipv4 && ip.is_ipv4() && self.host_bits > 1 && bits(ip) == self.address | self.host_bits
    }
}

#[inline]
fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::IpCidr;

    use super::*;

    #[test]
    fn every_prefix_agrees_with_smoltcp() {
        let v4 = |bits: u128| IpAddr::from(u32::try_from(bits & 0xffff_ffff).unwrap().to_be_bytes());
        let v6 = |bits: u128| IpAddr::from(bits.to_be_bytes());
        let ours = 0x2001_0db8_1234_5678_9abc_def0_c633_6407;
        for (ip, len) in [(&v4 as &dyn Fn(u128) -> IpAddr, 32), (&v6, 128)] {
            assert!(Subnet::new(ip(ours), len + 1).is_none());
            for prefix in 0..=len {
                let (subnet, cidr) =
                    (Subnet::new(ip(ours), prefix).unwrap(), IpCidr::new(ip(ours).into(), prefix));
                let broadcast = if let IpCidr::Ipv4(cidr) = cidr { cidr.broadcast() } else { None };
                for other in (0..len).flat_map(|bit| [ours ^ 1 << bit, ours | u128::MAX >> (127 - bit)]) {
                    assert_eq!(subnet.is_on_link(ip(other)), cidr.contains_addr(&ip(other).into()));
                    assert_eq!(subnet.is_broadcast(ip(other)), broadcast.map(IpAddr::V4) == Some(ip(other)));
                }
            }
        }
    }
}
