//! A client's policy routing: what goes into the tunnel, what may go round it, and the kill switch.
//!
//! The main table is not touched, so roaming and DHCP work as before, and no route that a local network pushes can draw
//! traffic out of the tunnel. The rules have consecutive priorities, which follow from the device's name:
//!
//! ```text
//! Exempt    to SERVER ipproto udp dport PORT goto End     the tunnel's own packets
//! Lookup    lookup TABLE                                  routes through the device, which vanish with it
//! Routes    to ROUTE unreachable                          so these apply while there is no device, or no address
//! Gateway   to GATEWAY unreachable                        the same, for the server's address in the tunnel
//! Handover                                                a copy of one of those two, while it is replaced
//! End       nop
//! ```
//!
//! Rules outlast their process. The next one finds them by their priorities, and replaces them without a gap.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use itertools::Itertools;
use ring::digest;

use super::client::Transport;
use super::device::{Device, DeviceName};
use super::iproute::{Family, Script};
use super::wire::Assignment;

/// A value of `connect --route`: a network, an address, or `all`.
#[derive(Clone, Debug)]
pub struct TunRoute(Vec<IpNet>);

impl FromStr for TunRoute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "all" {
            return Ok(Self(vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]));
        }
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if network == network.trunc() => Ok(Self(vec![network])),
            Ok(network) => {
                Err(format!("give the network {}, or the address {}", network.trunc(), network.addr()))
            }
            Err(_) => {
                Err("expected a network such as 10.0.0.0/8 or 2001:db8::/32, an address, or `all`".into())
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Rule {
    Exempt,
    Lookup,
    Routes,
    Gateway,
    Handover,
    End,
}

/// In the order in which to remove them.
const RULES: [Rule; 6] = [Rule::Routes, Rule::Gateway, Rule::Handover, Rule::Lookup, Rule::Exempt, Rule::End];

pub(super) struct Routing {
    /// The priority of the first rule, and the number of the table.
    first: u32,
    routes: Vec<IpNet>,
}

impl Routing {
    pub(super) fn new(device: &DeviceName, routes: &[TunRoute]) -> Self {
        let hash = digest::digest(&digest::SHA256, device.to_string().as_bytes());
        let slot = u16::from_be_bytes([hash.as_ref()[0], hash.as_ref()[1]]) % 2000;
        let routes = routes.iter().flat_map(|route| &route.0).copied().sorted().dedup().collect();
        Self { first: 10_000 + 10 * u32::from(slot), routes }
    }

    /// The families in which every destination is routed.
    pub(super) fn default_routes(&self) -> usize {
        self.routes.iter().filter(|route| route.prefix_len() == 0).count()
    }

    /// Sets up the rules. From then on, nothing reaches a route by another way.
    pub(super) fn install(&self) -> Script {
        let mut script = Script::default();
        for &family in Family::all() {
            // The exemptions have no effect until the rule that they go to exists.
            self.replace(&mut script, family, Rule::End, ["nop".into()]);
            self.block(&mut script, family, Rule::Routes, &self.routes);
            self.replace(&mut script, family, Rule::Lookup, [format!("lookup {}", self.first)]);
        }
        script
    }

    /// Lets the packets to these ports at these addresses, and no others, go round the tunnel.
    pub(super) fn exempt(&self, servers: &[SocketAddr], ports: &[(Transport, u16)]) -> Script {
        let (mut script, end) = (Script::default(), self.priority(Rule::End));
        for &family in Family::all() {
            let servers = servers.iter().map(|server| server.ip().to_canonical());
            let rules = servers.filter(|&ip| Family::of(ip) == family).cartesian_product(ports).map(
                |(ip, (transport, port))| {
                    format!("to {ip} ipproto {} dport {port} goto {end}", transport.protocol().0)
                },
            );
            self.replace(&mut script, family, Rule::Exempt, rules.unique());
        }
        script
    }

    /// Gives the device its addresses, and the routes of their families. Any other family stays unreachable.
    pub(super) fn assign(&self, device: &Device, assignment: &Assignment) -> Script {
        let mut script = Script::default();
        let gateways: Vec<_> = assignment.0.iter().map(|ends| IpNet::from(ends.server)).collect();
        for &family in Family::all() {
            self.block(&mut script, family, Rule::Gateway, &gateways);
        }
        let usable: Vec<_> = assignment.clients().filter(|own| own.is_ipv4() || device.has_ipv6()).collect();
        script.set_addresses(device, usable.iter().map(|&own| (own, IpNet::from(own).prefix_len())));
        for family in usable.into_iter().map(Family::of) {
            for route in of_family(family, &gateways).chain(of_family(family, &self.routes)) {
                script
                    .push(family, format!("route replace {route} dev {} table {}", device.name, self.first));
            }
        }
        script
    }

    pub(super) fn remove(&self) -> Script {
        let mut script = Script::default();
        for (&family, rule) in Family::all().iter().cartesian_product(RULES) {
            self.replace(&mut script, family, rule, []);
        }
        script
    }

    /// A shell command that does what [`remove`](Self::remove) does.
    pub(super) fn removal_command(&self) -> String {
        let (first, last) = (self.first, self.priority(Rule::End));
        format!(
            "for p in $(seq {first} {last}); do ip -4 rule flush priority $p; ip -6 rule flush priority $p; done"
        )
    }

    /// Replaces the networks that `rule` makes unreachable. One that is in both sets is never reachable.
    fn block(&self, script: &mut Script, family: Family, rule: Rule, networks: &[IpNet]) {
        let rules = || of_family(family, networks).map(|network| format!("to {network} unreachable"));
        self.replace(script, family, Rule::Handover, rules());
        self.replace(script, family, rule, rules());
        self.replace(script, family, Rule::Handover, []);
    }

    fn replace(
        &self,
        script: &mut Script,
        family: Family,
        rule: Rule,
        new: impl IntoIterator<Item = String>,
    ) {
        let priority = self.priority(rule);
        script.push(family, format!("rule flush priority {priority}"));
        new.into_iter().for_each(|new| script.push(family, format!("rule add priority {priority} {new}")));
    }

    fn priority(&self, rule: Rule) -> u32 {
        self.first + rule as u32
    }
}

fn of_family(family: Family, networks: &[IpNet]) -> impl Iterator<Item = &IpNet> {
    networks.iter().filter(move |network| Family::of(network.addr()) == family)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guide_has_the_command_that_removes_the_default_device_s_rules() {
        let command = Routing::new(&"pacer-connect".parse().unwrap(), &[]).removal_command();
        assert!(include_str!("../../../../docs/guide/ip.md").contains(&command), "{command}");
    }

    #[test]
    fn a_route_is_a_network_an_address_or_all() {
        let parse = |text: &str| text.parse().map(|TunRoute(networks)| networks.iter().join(" "));
        assert_eq!(parse("all").unwrap(), "0.0.0.0/0 ::/0");
        assert_eq!(parse("10.0.0.0/8").unwrap(), "10.0.0.0/8");
        assert_eq!(parse("2001:db8::7").unwrap(), "2001:db8::7/128");
        assert_eq!(parse("10.1.2.3/8").unwrap_err(), "give the network 10.0.0.0/8, or the address 10.1.2.3");
        assert!(["", "default", "10.0.0.0/33", "example.com"].iter().all(|text| parse(text).is_err()));
    }
}
