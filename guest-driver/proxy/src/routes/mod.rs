//! Which tunnel each of a client's connections takes.
//!
//! The choice depends only on the local port and on a SOCKS request's destination. An observer sees which tunnel is used.

mod file;
#[cfg(test)]
mod tests;

use std::time::Duration;

use pacer_abi::Name;

pub use self::file::parse_lease_grid;
use crate::address::Address;
use crate::socks::Destination;
use crate::socks::pattern::{Pattern, best_match};

/// All that tells one of a client's tunnels from another. Routes that agree on it share a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelSpec {
    /// The server's class.
    pub class: Name,
    /// Its leases start only at multiples of this.
    pub lease_grid: Option<Duration>,
    /// Whether its flows name their destinations. It must then be dialled with a [`socks_key`](crate::socks_key).
    pub names_destinations: bool,
}

/// A client's local addresses, and the tunnels that they lead to.
#[derive(Debug, Default)]
pub struct Routes {
    tunnels: Vec<TunnelSpec>,
    pub(crate) routes: Vec<Route>,
}

/// What becomes of the connections to some local addresses. Tunnels are given by their index.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) listen: Vec<Address>,
    pub(crate) tunnel: usize,
    pub(crate) target: Target,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    /// The server's `--to`.
    Backend,
    Destination(Destination),
    /// What each connection asks for. Those that a pattern covers take its tunnel, in place of the route's.
    Socks(Vec<(Pattern, usize)>),
}

impl Routes {
    /// Adds a route to the server's back end or, if `tunnel` names destinations, a SOCKS proxy.
    pub fn add(&mut self, listen: &[Address], tunnel: TunnelSpec) {
        let target = if tunnel.names_destinations { Target::Socks(Vec::new()) } else { Target::Backend };
        let tunnel = self.index_of(tunnel);
        self.routes.push(Route { listen: listen.to_vec(), tunnel, target });
    }

    /// The tunnels to keep up, in the order of their first mention.
    pub fn tunnels(&self) -> &[TunnelSpec] {
        &self.tunnels
    }

    /// The local addresses of each route.
    pub fn listen(&self) -> impl Iterator<Item = &[Address]> {
        self.routes.iter().map(|route| &route.listen[..])
    }

    /// The index of this tunnel, which is added if it is new.
    pub fn index_of(&mut self, tunnel: TunnelSpec) -> usize {
        self.tunnels.iter().position(|known| *known == tunnel).unwrap_or_else(|| {
            self.tunnels.push(tunnel);
            self.tunnels.len() - 1
        })
    }
}

impl Route {
    /// The destinations that have a tunnel of their own.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = (&Pattern, usize)> {
        let patterns = if let Target::Socks(patterns) = &self.target { &patterns[..] } else { &[] };
        patterns.iter().map(|(pattern, tunnel)| (pattern, *tunnel))
    }

    pub(crate) fn tunnel_for(&self, destination: &Destination) -> usize {
        best_match(self.patterns(), destination).unwrap_or(self.tunnel)
    }
}
