//! The destinations that `serve --allow` lets clients name.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::destination::Destination;
use super::pattern::{Conflict, Pattern, PatternError, best_match};
use super::status::Refusal;
use crate::backend::{Backend, Upstream};
use crate::resolved::Resolved;
use crate::scope::OwnAddresses;

/// Some destinations that clients may name, such as `example.com:443`, `*.example.com:443`, `10.0.0.0/8:8000-8100` or
/// `*:*`. After an `=` may follow the [`Backend`] to connect to in their place.
#[derive(Clone, Debug)]
pub struct AllowRule {
    pattern: Pattern,
    to: Option<Backend>,
}

impl AllowRule {
    /// Where its flows go, if that is a single server.
    pub fn backend(&self) -> Option<Backend> {
        self.known_host().filter(|_| self.to.is_some() || self.pattern.has_one_port())
    }

    /// Whether the DNS of a domain can lead its flows to any address, even a private one.
    pub fn trusts_domain(&self) -> bool {
        self.to.is_none() && self.pattern.is_domain_at_one_port()
    }

    /// The one host that its flows go to, if there is one. Of a range of ports, this has the first.
    fn known_host(&self) -> Option<Backend> {
        self.to.clone().or_else(|| Some(Backend::Tcp(self.pattern.first_of_one_host()?.address())))
    }
}

impl FromStr for AllowRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (pattern, to) = text.split_once('=').map_or((text, None), |(pattern, to)| (pattern, Some(to)));
        let pattern = Pattern::parse(pattern).map_err(|error| match error {
            PatternError::Syntax => {
                "expected HOST:PORT or HOST:PORT=HOST:PORT, such as example.com:443, '*.example.com:443', '*:443', \
                 10.0.0.0/8:22 or example.com:443=127.0.0.1:8443"
            }
            PatternError::WildcardAddress => {
                "a wildcard covers names, not addresses; give a network, such as 10.0.0.0/8:443"
            }
            PatternError::Network => {
                "a network is its first address and the length of its prefix, then the port, as in 10.0.0.0/8:443 or \
                 [fd00::]/8:443"
            }
            PatternError::Ports => {
                "expected HOST:PORT, with a port from 1 to 65535, a range such as 8000-8100, or *"
            }
        })?;
        Ok(Self { pattern, to: to.map(str::parse).transpose()? })
    }
}

impl fmt::Display for AllowRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pattern.fmt(f)?;
        self.to.iter().try_for_each(|to| write!(f, "={to}"))
    }
}

/// All the destinations that a server allows. It refuses any other.
pub struct AllowList(Vec<Entry>);

struct Entry {
    rule: AllowRule,
    known_host: Option<Upstream>,
}

/// Where an allowed flow goes.
pub(super) struct Permit {
    pub(super) to: Upstream,
    /// Whether that is the right side of an `=`, and so one of the tenant's own back ends.
    pub(super) is_rewritten: bool,
}

impl AllowList {
    /// Fails if, for some destination, no rule would be the most specific.
    pub fn new(rules: &[AllowRule]) -> Result<Self> {
        let mut list: Vec<Entry> = Vec::new();
        for rule @ AllowRule { pattern, .. } in rules {
            for other in list.iter().map(|entry| &entry.rule.pattern) {
                match pattern.conflict_with(other) {
                    Some(Conflict::Same) => bail!("--allow names {pattern} twice; give it once"),
                    Some(Conflict::PortsOverlap) => {
                        bail!("--allow {other} and {pattern} share ports; narrow one")
                    }
                    None => {}
                }
            }
            list.push(Entry { rule: rule.clone(), known_host: rule.known_host().map(Upstream::new) });
        }
        Ok(Self(list))
    }

    /// All that can be looked up ahead of its use.
    pub(crate) fn names(&self) -> impl Iterator<Item = &Arc<Resolved>> {
        self.0.iter().filter_map(|entry| entry.known_host.as_ref()?.name())
    }

    /// The right side of each `=`.
    pub(crate) fn rewrites(&self) -> impl Iterator<Item = &Upstream> {
        self.0.iter().filter(|entry| entry.rule.to.is_some()).filter_map(|entry| entry.known_host.as_ref())
    }

    /// Where a destination's flows go. DNS is asked now only for a name under a wildcard that has no `=`, and only once:
    /// the addresses that are checked are those that are connected to.
    pub(super) async fn resolve(&self, destination: &Destination) -> Result<Permit, Refusal> {
        let Entry { rule, known_host } = self.entry_for(destination)?;
        let found = |addresses: Vec<SocketAddr>| {
            Upstream::Tcp(Arc::new(Resolved::with_addresses(destination.address(), addresses)))
        };
        let to = match known_host {
            Some(Upstream::Tcp(host)) if rule.to.is_none() && !rule.pattern.has_one_port() => {
                let mut addresses = host.addresses().to_vec();
                addresses.iter_mut().for_each(|address| address.set_port(destination.port));
                found(addresses)
            }
            Some(to) => to.clone(),
            None => {
                let addresses = destination.address().resolve().await.map_err(|_| Refusal::UNRESOLVED)?;
                let own = OwnAddresses::list().map_err(|_| Refusal::UNREACHABLE)?;
                found(self.screen(rule, addresses, &own)?)
            }
        };
        if to.name().is_some_and(|name| name.addresses().is_empty()) {
            return Err(Refusal::UNRESOLVED);
        }
        Ok(Permit { to, is_rewritten: rule.to.is_some() })
    }

    fn entry_for(&self, destination: &Destination) -> Result<&Entry, Refusal> {
        let refusal = if self.0.is_empty() { Refusal::NO_LIST } else { Refusal::NOT_ALLOWED };
        best_match(self.0.iter().map(|entry| (&entry.rule.pattern, entry)), destination).ok_or(refusal)
    }

    /// Those of the addresses that a flow under `rule` may go to.
    fn screen(
        &self,
        rule: &AllowRule,
        mut addresses: Vec<SocketAddr>,
        own: &OwnAddresses,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        addresses.retain(|&address| rule.trusts_domain() || self.is_open(address, own));
        if addresses.is_empty() { Err(Refusal::PRIVATE) } else { Ok(addresses) }
    }

    /// A private address is opened only by a network that is itself private, so `0.0.0.0/0` opens none.
    fn is_open(&self, address: SocketAddr, own: &OwnAddresses) -> bool {
        let Some(range) = own.private_range(address.ip()) else { return true };
        let direct = self.0.iter().map(|entry| &entry.rule).filter(|rule| rule.to.is_none());
        direct.filter_map(|rule| rule.pattern.network_with(address)).any(|network| range.contains(&network))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::socks::destination::Host;

    fn list(rules: &str) -> Result<AllowList> {
        AllowList::new(&rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>())
    }

    /// The port that each destination's flows go to. No destination here takes a lookup, and none is connected to.
    async fn check(rules: &str, cases: &[(&str, u16, Result<u16, Refusal>)]) {
        let list = list(rules).unwrap();
        for name in list.names() {
            name.refresh().await;
        }
        for &(host, port, expected) in cases {
            let destination = Destination { host: Host::parse(host.as_bytes()).unwrap(), port };
            let permit = list.resolve(&destination).await;
            let found = permit.map(|permit| permit.to.name().unwrap().addresses()[0].port());
            assert_eq!(found, expected, "{destination}");
        }
    }

    #[tokio::test]
    async fn the_most_exact_rule_decides() {
        const NO: Result<u16, Refusal> = Err(Refusal::NOT_ALLOWED);
        let rules = "*.a.site.test:443=127.0.0.1:1 *.Site.Test:443=127.0.0.1:2 www.site.test:443=127.0.0.1:3 \
                     127.0.0.1:4 [::1]:5";
        let cases = [
            ("x.y.a.site.test", 443, Ok(1)),
            ("a.site.test", 443, Ok(2)),
            ("WWW.site.test.", 443, Ok(3)),
            ("::ffff:127.0.0.1", 4, Ok(4)),
            ("0:0:0:0:0:0:0:1", 5, Ok(5)),
            ("www.site.test", 80, NO),
            ("site.test", 443, NO),
            ("offsite.test", 443, NO),
            ("www.site.test.other.test", 443, NO),
            ("127.0.0.1", 1, NO),
            ("127.1", 4, NO),
        ];
        check(rules, &cases).await;

        let rules = "*:*=[::1]:1 *:80=[::1]:2 *.test:*=[::1]:3 *.test:70-90=[::1]:4 0.0.0.0/0:*=[::1]:5 \
                     10.1.0.0/16:*=[::1]:6 [fd00::/8]:22=[::1]:7 localhost:100-200";
        let cases = [
            ("a.example", 65535, Ok(1)),
            ("a.example", 80, Ok(2)),
            ("a.test", 91, Ok(3)),
            ("a.test", 80, Ok(4)),
            ("10.2.0.0", 80, Ok(5)),
            ("::ffff:10.1.255.255", 80, Ok(6)),
            ("fdff::1", 22, Ok(7)),
            ("fdff::1", 23, Ok(1)),
            ("localhost", 200, Ok(200)),
            ("a.example", 0, NO),
        ];
        check(rules, &cases).await;
    }

    #[tokio::test]
    async fn no_spelling_takes_a_wildcard_to_loopback() {
        let private = ["localhost", "LOCALHOST.", "127.0.0.1", "0.0.0.0", "::", "[::1]", "::ffff:7f00:1"];
        check("*:*", &private.map(|host| (host, 80, Err(Refusal::PRIVATE)))).await;
        let numeric = ["127.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.0.0.01", "127.0.0.1.", "0"];
        check("*:*", &numeric.map(|host| (host, 80, Err(Refusal::NOT_ALLOWED)))).await;
    }

    #[test]
    fn a_private_address_takes_a_rule_that_says_so() {
        const ANSWER: &str = "127.0.0.1 10.0.0.1 10.9.0.1 11.0.0.7 11.0.0.8 ::ffff:10.0.0.1 fd00::1";
        let own = OwnAddresses(vec!["11.0.0.7".parse().unwrap()]);
        let answer: Vec<_> = ANSWER.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 80)).collect();
        for (rules, kept) in [
            ("*:80", "11.0.0.8"),
            ("*.site.test:*", "11.0.0.8"),
            ("*.site.test:80-80", "11.0.0.8"),
            ("*:* 0.0.0.0/0:* 0.0.0.0/1:* [::]/0:* [8000::]/1:* 11.0.0.0/24:*", "11.0.0.8"),
            ("*:* 10.0.0.0/8:81 10.0.0.1:80=[::1]:1 localhost:80", "11.0.0.8"),
            ("*:* 10.0.0.0/16:80", "10.0.0.1 11.0.0.8 ::ffff:10.0.0.1"),
            ("*:* 127.0.0.0/8:1-80 11.0.0.7:* [fc00::]/7:*", "127.0.0.1 11.0.0.7 11.0.0.8 fd00::1"),
            ("*.site.test:80", ANSWER),
        ] {
            let list = list(rules).unwrap();
            let entry = list.entry_for(&Destination::parse("www.site.test:80").unwrap()).unwrap();
            let found = list.screen(&entry.rule, answer.clone(), &own).unwrap();
            assert_eq!(itertools::join(found.iter().map(SocketAddr::ip), " "), kept, "{rules}");
        }
    }

    #[test]
    fn a_rule_is_shown_as_it_can_be_typed() {
        for rule in ["*:*", "*.a.test:1-2=unix:/a=b", "10.0.0.0/8:22", "[fd00::]/8:*", "[::1]:1=a.test:2"] {
            assert_eq!(rule.parse::<AllowRule>().unwrap().to_string(), rule);
        }
    }

    #[test]
    fn rules_that_tie_are_refused() {
        for rules in
            ["a.test:1 a.test:1-1", "*:* *:1-65535", "10.0.0.1:1 10.0.0.1/32:1", "*:1-5 *:5-9", "*:5-9 *:1-6"]
        {
            assert!(list(rules).is_err(), "{rules}");
        }
        assert!(list("*:1-5 *:6-9 *:1-9 *:1 *:9 a.test:3-7").is_ok());
    }

    #[test]
    fn a_rule_that_could_mean_more_than_it_says_is_refused() {
        for rule in [
            "",
            "*",
            "a.test",
            "a.test:0",
            "a.test:0-9",
            "a.test:9-1",
            "a.test:1-",
            "*.:443",
            "a*.test:443",
            "*.*.test:443",
            "*.0.0.1:80",
            "*.0x1:80",
            "*.127.0.0.1:80",
            "::1:80",
            "10.0.0.0/8",
            "10.0.0.1/8:80",
            "10.0.0.0/33:80",
            "010.0.0.0/8:80",
            "10/8:80",
            "fd00::/8:80",
            "[::ffff:10.0.0.0]/8:80",
            "a.test/8:80",
            "https://a.test:443",
            "a.test:443=",
            "a.test:443=8443",
            "a.test:443=unix:",
        ] {
            assert!(rule.parse::<AllowRule>().is_err(), "{rule}");
        }
    }
}
