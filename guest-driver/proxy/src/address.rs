//! Addresses as people type them.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use pacer_hosted::MAX_ADDRESSES;
use tokio::net::lookup_host;

/// `HOST:PORT`, where the host is a name, an IPv4 address, or an IPv6 address in brackets. That may have a zone, which
/// is an interface's name or number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Address {
    /// Its port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether it stands for the same addresses at all times.
    pub(crate) fn is_fixed(&self) -> bool {
        self.is_localhost() || self.to_string().parse::<SocketAddr>().is_ok()
    }

    fn is_localhost(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
    }

    /// Every address that the host has now, in the order in which to try them: the best first, and then the families
    /// in turn (RFC 8305, section 4). There is at least one.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        // RFC 6761, section 6.3. Many hosts files give it only one.
        if self.is_localhost() {
            return Ok(vec![
                (Ipv4Addr::LOCALHOST, self.port).into(),
                (Ipv6Addr::LOCALHOST, self.port).into(),
            ]);
        }
        let found = lookup_host((self.host.as_str(), self.port)).await;
        let hint =
            if self.host.contains('%') { ", whose zone must be an interface of this host" } else { "" };
        let found: Vec<_> = found.with_context(|| format!("cannot resolve {self}{hint}"))?.unique().collect();
        ensure!(!found.is_empty(), "{self} has no address");
        let (preferred, other): (Vec<_>, Vec<_>) =
            found.iter().partition(|it| it.is_ipv4() == found[0].is_ipv4());
        Ok(preferred.into_iter().interleave(other).collect())
    }

    /// The addresses to listen on. Of a name's, those that this host does not have are left out, unless it has none.
    /// Fails if they are too many, or could not all be bound at once.
    pub async fn resolve_local(list: &[Self]) -> Result<Vec<SocketAddr>> {
        let mut all = Vec::<SocketAddr>::new();
        for address in list {
            let found = address.resolve().await?;
            let is_ours = |&(mut probe): &SocketAddr| {
                probe.set_port(0);
                UdpSocket::bind(probe).is_ok()
            };
            let ours: Vec<_> = found.iter().copied().filter(is_ours).collect();
            all.extend(if ours.is_empty() { found } else { ours });
            all = all.into_iter().unique().collect();
            ensure!(
                all.len() <= MAX_ADDRESSES,
                "with {address}, --listen has over {MAX_ADDRESSES} addresses; give fewer"
            );
        }
        let port = |address: &SocketAddr| if address.port() == 0 { all[0].port() } else { address.port() };
        for (a, b) in all.iter().tuple_combinations() {
            let overlap = a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified();
            let clash = overlap && a.is_ipv4() == b.is_ipv4() && port(a) == port(b) && zone(a) == zone(b);
            ensure!(!clash, "--listen {a} and {b} overlap; leave one out, or give it another port");
        }
        Ok(all)
    }
}

fn zone(address: &SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected HOST:PORT, such as 127.0.0.1:7443, [::1]:7443 or localhost:7443";
        let (host, port) = text.rsplit_once(':').ok_or(EXPECTED)?;
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_valid = match bracketed.map(|host| host.split_once('%').unwrap_or((host, "0"))) {
            Some((ip, zone)) => ip.parse::<Ipv6Addr>().is_ok() && !zone.is_empty(),
            None => !host.is_empty() && !host.contains(':'),
        };
        if bracketed.and_then(|host| host.parse().ok()).is_some_and(|ip: Ipv6Addr| ip.is_unicast_link_local())
        {
            return Err("a link-local address needs its interface, as in [fe80::1%eth0]:7443");
        }
        let port = port.parse().ok().filter(|_| is_valid).ok_or(EXPECTED)?;
        Ok(Self { host: bracketed.unwrap_or(host).into(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_zone_is_an_interface_by_name_or_number() {
        for text in ["[fe80::1%lo]:7", "[fe80::1%1]:7"] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), text);
            assert_eq!(address.resolve().await.unwrap(), ["[fe80::1%1]:7".parse().unwrap()]);
        }
    }

    #[tokio::test]
    async fn addresses_that_overlap_are_refused() {
        for (list, is_ok) in [
            (["0.0.0.0:7", "127.0.0.1:7"], false),
            (["127.0.0.1:7", "127.0.0.1:0"], false),
            (["[::]:7", "localhost:7"], false),
            (["[::]:7", "0.0.0.0:7"], true),
            (["0.0.0.0:7", "127.0.0.1:8"], true),
        ] {
            let found = Address::resolve_local(&list.map(|text| text.parse().unwrap())).await;
            assert_eq!(found.is_ok(), is_ok, "{list:?}");
        }
    }

    #[test]
    fn what_is_no_address_is_refused() {
        for text in [
            "",
            "a",
            ":1",
            "a:",
            "a:65536",
            "::1:7",
            "[a]:7",
            "[::1%]:7",
            "[fe80::1]:7",
            "[::1:7",
            "http://a:7",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
