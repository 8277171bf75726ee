//! The destinations that `serve --allow` lets clients name.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::destination::Destination;
use super::pattern::{Pattern, PatternError, best_match};
use super::status::Refusal;
use crate::address::Address;
use crate::resolved::Resolved;

/// A destination that SOCKS clients may name, parsed from `HOST:PORT` or `*.DOMAIN:PORT`. After an `=` may follow
/// the `HOST:PORT` to connect to in its place.
#[derive(Clone, Debug)]
pub struct AllowRule {
    pattern: Pattern,
    to: Option<Address>,
}

impl AllowRule {
    /// Where its flows go, as `HOST:PORT`. With a wildcard, that may be no single server.
    pub fn target(&self) -> String {
        self.to.as_ref().map_or_else(|| self.pattern.to_string(), Address::to_string)
    }
}

impl FromStr for AllowRule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected HOST:PORT or HOST:PORT=HOST:PORT, such as example.com:443, \
                                '*.example.com:443' or example.com:443=127.0.0.1:8443";
        let (pattern, to) = text.split_once('=').map_or((text, None), |(pattern, to)| (pattern, Some(to)));
        let pattern = Pattern::parse(pattern).map_err(|error| match error {
            PatternError::Syntax => EXPECTED,
            PatternError::WildcardAddress => {
                "a wildcard covers names, not addresses; give each address its own --allow"
            }
        })?;
        let to = to.map(str::parse).transpose().map_err(|_| EXPECTED)?;
        Ok(Self { pattern, to })
    }
}

/// All the destinations that a server allows. It refuses any other.
pub struct AllowList(Vec<(AllowRule, Option<Arc<Resolved>>)>);

impl AllowList {
    /// Fails if two rules have the same pattern.
    pub fn new(rules: &[AllowRule]) -> Result<Self> {
        let mut list: Vec<(AllowRule, _)> = Vec::new();
        for rule in rules {
            let is_new = list.iter().all(|(other, _)| other.pattern != rule.pattern);
            ensure!(is_new, "--allow names {} twice; give it once", rule.pattern);
            let to = rule.to.clone().or_else(|| rule.pattern.exact().map(Destination::address));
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
        let rules = self.0.iter().map(|(rule, to)| (&rule.pattern, to));
        let refusal = if self.0.is_empty() { Refusal::NO_LIST } else { Refusal::NOT_ALLOWED };
        let to = match best_match(rules, destination).ok_or(refusal)? {
            Some(to) => Arc::clone(to),
            None => Arc::new(Resolved::once(destination.address()).await),
        };
        if to.addresses().is_empty() { Err(Refusal::UNRESOLVED) } else { Ok(to) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::socks::destination::Host;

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
