//! The destinations that `serve --allow` lets clients name.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::destination::{Destination, Host};
use super::status::Refusal;
use crate::address::Address;
use crate::resolved::Resolved;

/// A destination that SOCKS clients may name, parsed from `HOST:PORT` or `*.DOMAIN:PORT`. After an `=` may follow
/// the `HOST:PORT` to connect to in its place.
#[derive(Clone, Debug)]
pub struct AllowRule {
    pattern: Destination,
    /// Whether it matches the pattern's subdomains, and not the pattern's own name.
    wildcard: bool,
    to: Option<Address>,
}

impl AllowRule {
    /// Where its flows go, as `HOST:PORT`. With a wildcard, that may be no single server.
    pub fn target(&self) -> String {
        self.to.as_ref().map_or_else(|| self.pattern_text(), Address::to_string)
    }

    fn pattern_text(&self) -> String {
        format!("{}{}", if self.wildcard { "*." } else { "" }, self.pattern)
    }

    fn covers(&self, destination: &Destination) -> bool {
        self.pattern.port == destination.port
            && match (&self.pattern.host, &destination.host) {
                (Host::Name(parent), Host::Name(name)) if self.wildcard => {
                    name.strip_suffix(parent).is_some_and(|labels| labels.ends_with('.'))
                }
                (own, host) => own == host,
            }
    }

    /// Of the rules that cover a name, the one with the longest pattern is the most specific, and wins.
    fn specificity(&self) -> usize {
        match &self.pattern.host {
            Host::Name(name) => name.len(),
            Host::Ip(_) => 0,
        }
    }
}

impl FromStr for AllowRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected HOST:PORT or HOST:PORT=HOST:PORT, such as example.com:443, \
                                '*.example.com:443' or example.com:443=127.0.0.1:8443";
        let (pattern, to) = text.split_once('=').map_or((text, None), |(pattern, to)| (pattern, Some(to)));
        let (host, port) = pattern.rsplit_once(':').ok_or(EXPECTED)?;
        let port = port.parse().ok().filter(|&port| port != 0).ok_or(EXPECTED)?;
        let (host, wildcard) = host.strip_prefix("*.").map_or((host, false), |parent| (parent, true));
        let is_ambiguous = host.contains(':') && !host.starts_with('[');
        let host = Host::parse(host.as_bytes()).filter(|_| !is_ambiguous).ok_or(EXPECTED)?;
        // The resolver reads a name that ends in a number, such as `127.1`, as an address.
        let is_domain = matches!(&host, Host::Name(name)
            if name.rsplit('.').next().is_some_and(|last| !last.starts_with(|c: char| c.is_ascii_digit())));
        if wildcard && !is_domain {
            return Err("a wildcard covers names, not addresses; give each address its own --allow");
        }
        let to = to.map(str::parse).transpose().map_err(|_| EXPECTED)?;
        Ok(Self { pattern: Destination { host, port }, wildcard, to })
    }
}

/// All the destinations that a server allows. It refuses any other.
pub struct AllowList(Vec<(AllowRule, Option<Arc<Resolved>>)>);

impl AllowList {
    /// Fails if two rules have the same pattern.
    pub fn new(rules: &[AllowRule]) -> Result<Self> {
        let mut list: Vec<(AllowRule, _)> = Vec::new();
        for rule in rules {
            let is_same =
                |other: &AllowRule| (&other.pattern, other.wildcard) == (&rule.pattern, rule.wildcard);
            ensure!(
                !list.iter().any(|(other, _)| is_same(other)),
                "--allow names {} twice; give it once",
                rule.pattern_text()
            );
            let to = rule.to.clone().or_else(|| (!rule.wildcard).then(|| rule.pattern.address()));
            list.push((rule.clone(), to.map(|to| Arc::new(Resolved::new(to)))));
        }
        Ok(Self(list))
    }

    /// All that can be looked up ahead of its use.
    pub(crate) fn names(&self) -> impl Iterator<Item = &Arc<Resolved>> {
        self.0.iter().filter_map(|(_, to)| to.as_ref())
    }

    /// Where a destination's flows go. DNS is asked now only for a name under a wildcard that has no `=`.
    pub(super) async fn resolve(&self, destination: &Destination) -> Result<Arc<Resolved>, Refusal> {
        let covering = self.0.iter().filter(|(rule, _)| rule.covers(destination));
        let refusal = if self.0.is_empty() { Refusal::NO_LIST } else { Refusal::NOT_ALLOWED };
        let to = match covering.max_by_key(|(rule, _)| rule.specificity()).ok_or(refusal)? {
            (_, Some(to)) => Arc::clone(to),
            (_, None) => Arc::new(Resolved::once(destination.address()).await),
        };
        if to.addresses().is_empty() { Err(Refusal::UNRESOLVED) } else { Ok(to) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_most_exact_rule_decides() {
        let rules = [
            "*.a.site.test:443=127.0.0.1:1",
            "*.Site.Test:443=127.0.0.1:2",
            "www.site.test:443=127.0.0.1:3",
            "127.0.0.1:4",
            "[::1]:5",
        ];
        let list = AllowList::new(&rules.map(|rule| rule.parse().unwrap())).unwrap();
        for name in list.names() {
            name.refresh().await;
        }
        for (host, port, goes_to) in [
            ("x.y.a.site.test", 443, Some(1)),
            ("a.site.test", 443, Some(2)),
            ("WWW.site.test.", 443, Some(3)),
            ("::ffff:127.0.0.1", 4, Some(4)),
            ("0:0:0:0:0:0:0:1", 5, Some(5)),
            ("www.site.test", 80, None),
            ("site.test", 443, None),
            ("offsite.test", 443, None),
            ("www.site.test.other.test", 443, None),
            ("127.0.0.1", 1, None),
            ("127.1", 4, None),
        ] {
            let destination = Destination { host: Host::parse(host.as_bytes()).unwrap(), port };
            let found = list.resolve(&destination).await.map(|to| to.addresses()[0].port());
            assert_eq!(found, goes_to.ok_or(Refusal::NOT_ALLOWED), "{destination}");
        }
    }

    #[test]
    fn a_rule_that_could_mean_more_than_it_says_is_refused() {
        for rule in [
            "",
            "a.test",
            "a.test:0",
            "a.test:*",
            "*:443",
            "*.:443",
            "a*.test:443",
            "*.*.test:443",
            "*.0.0.1:80",
            "*.0x1:80",
            "*.127.0.0.1:80",
            "::1:80",
            "https://a.test:443",
            "a.test:443=",
            "a.test:443=8443",
        ] {
            assert!(rule.parse::<AllowRule>().is_err(), "{rule}");
        }
    }
}
