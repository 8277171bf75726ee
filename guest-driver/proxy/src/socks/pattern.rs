//! A set of destinations: some hosts, at some ports.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::destination::{Destination, Host};

const ALL_PORTS: RangeInclusive<u16> = 1..=u16::MAX;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    One(Host),
    /// The names below a domain, and not that name itself.
    Subdomains(String),
    /// The addresses of a network that has several.
    Network(IpNet),
    Any,
}

#[derive(Clone, Debug)]
enum Ports {
    One(u16),
    Range(RangeInclusive<u16>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PatternError {
    Syntax,
    WildcardAddress,
    Network,
    Ports,
}

/// Why two patterns cannot be in one list: for some destination, neither would be the more specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    Same,
    PortsOverlap,
}

impl Pattern {
    /// Reads `HOSTS:PORTS`. The first is a host, `*.DOMAIN`, `ADDRESS/BITS` or `*`, and the second a port, `LOW-HIGH` or `*`.
    pub(crate) fn parse(text: &str) -> Result<Self, PatternError> {
        let (hosts, ports) = text.rsplit_once(':').ok_or(PatternError::Syntax)?;
        Ok(Self { hosts: Hosts::parse(hosts)?, ports: Ports::parse(ports).ok_or(PatternError::Ports)? })
    }

    /// If it has only one host, that host at the lowest port.
    pub(super) fn first_of_one_host(&self) -> Option<Destination> {
        let Hosts::One(host) = &self.hosts else { return None };
        Some(Destination { host: host.clone(), port: *self.ports.range().start() })
    }

    pub(super) fn has_one_port(&self) -> bool {
        matches!(self.ports, Ports::One(_))
    }

    /// Whether it is `*.DOMAIN:PORT`.
    pub(super) fn is_domain_at_one_port(&self) -> bool {
        matches!(self.hosts, Hosts::Subdomains(_)) && self.has_one_port()
    }

    /// The network or the single address by which it covers `address`. A `*` is neither.
    pub(super) fn network_with(&self, address: SocketAddr) -> Option<IpNet> {
        let network = match self.hosts {
            Hosts::One(Host::Ip(ip)) => ip.into(),
            Hosts::Network(network) => network,
            _ => return None,
        };
        (network.contains(&address.ip().to_canonical()) && self.ports.range().contains(&address.port()))
            .then_some(network)
    }

    pub(crate) fn conflict_with(&self, other: &Self) -> Option<Conflict> {
        let (own, others) = (self.ports.range(), other.ports.range());
        let ends_within = |a: &RangeInclusive<u16>, b: &RangeInclusive<u16>| {
            a.start() < b.start() && a.end() < b.end() && b.contains(a.end())
        };
        if self.hosts != other.hosts {
            None
        } else if own == others {
            Some(Conflict::Same)
        } else {
            (ends_within(&own, &others) || ends_within(&others, &own)).then_some(Conflict::PortsOverlap)
        }
    }

    /// How specific it is, if it covers `destination`: by its hosts first, and then by its ports.
    fn specificity_for(&self, destination: &Destination) -> Option<(usize, Reverse<usize>)> {
        let ports = Some(self.ports.range()).filter(|ports| ports.contains(&destination.port))?;
        Some((self.hosts.specificity_for(&destination.host)?, Reverse(ports.len())))
    }
}

impl Hosts {
    fn parse(text: &str) -> Result<Self, PatternError> {
        let host = |text: &str| {
            Host::parse(text.as_bytes()).filter(|_| !text.contains(':') || text.starts_with('['))
        };
        if text == "*" {
            Ok(Self::Any)
        } else if let Some(domain) = text.strip_prefix("*.") {
            match host(domain).ok_or(PatternError::Syntax)? {
                Host::Name(name) if is_domain(&name) => Ok(Self::Subdomains(name)),
                _ => Err(PatternError::WildcardAddress),
            }
        } else if text.contains("://") {
            Err(PatternError::Syntax)
        } else if let Some((address, bits)) = text.split_once('/') {
            // The brackets may be around the address, or around the whole network.
            let parts = match bits.strip_suffix(']') {
                Some(bits) => host(&format!("{address}]")).zip(bits.parse().ok()),
                None => host(address).zip(bits.parse().ok()),
            };
            let Some((Host::Ip(ip), bits)) = parts else { return Err(PatternError::Network) };
            // An IPv4-mapped address has become IPv4, and its bits would be counted wrongly.
            let is_exact = |network: &IpNet| network.network() == ip && ip.is_ipv6() == text.contains(':');
            let network = IpNet::new(ip, bits).ok().filter(is_exact).ok_or(PatternError::Network)?;
            Ok(if network == ip.into() { Self::One(Host::Ip(ip)) } else { Self::Network(network) })
        } else {
            host(text).map(Self::One).ok_or(PatternError::Syntax)
        }
    }

    fn specificity_for(&self, host: &Host) -> Option<usize> {
        match (self, host) {
            (Self::One(own), _) => (own == host).then_some(usize::MAX),
            (Self::Subdomains(parent), Host::Name(name)) => {
                name.strip_suffix(parent)?.ends_with('.').then_some(parent.len())
            }
            (Self::Network(network), Host::Ip(ip)) => {
                network.contains(ip).then_some(1 + usize::from(network.prefix_len()))
            }
            (Self::Any, Host::Name(name)) => is_domain(name).then_some(0),
            (Self::Any, Host::Ip(_)) => Some(0),
            _ => None,
        }
    }
}

/// The resolver reads a name that ends in a number, such as `127.1` or `0x7f000001`, as an address.
fn is_domain(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| !last.starts_with(|c: char| c.is_ascii_digit()))
}

impl Ports {
    fn parse(text: &str) -> Option<Self> {
        let port = |text: &str| text.parse().ok().filter(|port| ALL_PORTS.contains(port));
        match text.split_once('-') {
            None if text == "*" => Some(Self::Range(ALL_PORTS)),
            None => port(text).map(Self::One),
            Some((low, high)) => {
                Some(port(low)?..=port(high)?).filter(|range| !range.is_empty()).map(Self::Range)
            }
        }
    }

    fn range(&self) -> RangeInclusive<u16> {
        match self {
            Self::One(port) => *port..=*port,
            Self::Range(range) => range.clone(),
        }
    }
}

/// The value of the most specific pattern that covers `destination`.
pub(crate) fn best_match<'a, T>(
    rules: impl IntoIterator<Item = (&'a Pattern, T)>,
    destination: &Destination,
) -> Option<T> {
    let covering =
        rules.into_iter().filter_map(|(pattern, value)| Some((pattern.specificity_for(destination)?, value)));
    covering.max_by_key(|(specificity, _)| *specificity).map(|(_, value)| value)
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bracketed = |ip: IpAddr| if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
        match &self.hosts {
            Hosts::One(Host::Ip(ip)) => f.write_str(&bracketed(*ip)),
            Hosts::One(Host::Name(name)) => f.write_str(name),
            Hosts::Subdomains(parent) => write!(f, "*.{parent}"),
            Hosts::Network(network) => write!(f, "{}/{}", bracketed(network.addr()), network.prefix_len()),
            Hosts::Any => f.write_str("*"),
        }?;
        match &self.ports {
            Ports::One(port) => write!(f, ":{port}"),
            Ports::Range(range) if *range == ALL_PORTS => f.write_str(":*"),
            Ports::Range(range) => write!(f, ":{}-{}", range.start(), range.end()),
        }
    }
}
