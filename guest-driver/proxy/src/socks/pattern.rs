//! A set of destinations: one host, or all names below a domain, at one port.

use std::fmt;

use super::destination::{Destination, Host};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    base: Destination,
    /// Whether it covers the subdomains of `base`, and not that name itself.
    wildcard: bool,
}

pub(crate) enum PatternError {
    Syntax,
    WildcardAddress,
}

impl Pattern {
    /// Reads `HOST:PORT` or `*.DOMAIN:PORT`.
    pub(crate) fn parse(text: &str) -> Result<Self, PatternError> {
        let (rest, wildcard) = text.strip_prefix("*.").map_or((text, false), |rest| (rest, true));
        let base = Destination::parse(rest).ok_or(PatternError::Syntax)?;
        // The resolver reads a name that ends in a number, such as `127.1`, as an address.
        let is_domain = matches!(&base.host, Host::Name(name)
            if name.rsplit('.').next().is_some_and(|last| !last.starts_with(|c: char| c.is_ascii_digit())));
        if wildcard && !is_domain { Err(PatternError::WildcardAddress) } else { Ok(Self { base, wildcard }) }
    }

    /// Its one destination, unless it has a wildcard.
    pub(super) fn exact(&self) -> Option<&Destination> {
        (!self.wildcard).then_some(&self.base)
    }

    /// How specific it is, if it covers `destination`. Of those that do, the longest wins.
    fn specificity_for(&self, destination: &Destination) -> Option<usize> {
        let length = match (&self.base.host, &destination.host) {
            (Host::Name(parent), Host::Name(name)) if self.wildcard => {
                name.strip_suffix(parent)?.ends_with('.').then_some(parent.len())
            }
            (own, host) => (own == host).then_some(usize::MAX),
        };
        length.filter(|_| self.base.port == destination.port)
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
        write!(f, "{}{}", if self.wildcard { "*." } else { "" }, self.base)
    }
}
