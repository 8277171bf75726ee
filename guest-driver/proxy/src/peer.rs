//! The client at the other end of a flow.

use std::fmt;
use std::net::SocketAddr;

use pacer_user::{Caller, Listener, Stream, TunnelInfo};

use crate::socks;

/// What a server knows of the client that opened a flow.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    /// The UDP address of its tunnel.
    pub(crate) address: SocketAddr,
    /// It may hold any character, since it can be a file's.
    pub(crate) name: String,
    /// Whether each of the tunnel's flows begins with its destination.
    pub(crate) names_destinations: bool,
}

impl Peer {
    /// `None` if the tunnel has ended.
    pub(crate) fn of(flow: &Stream, tunnel: &TunnelInfo, listener: &Listener) -> Option<Self> {
        let Caller { name, holder, .. } = listener.caller(flow)?;
        Some(Self { address: tunnel.peer, name, names_destinations: socks::names_destinations(holder) })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name.escape_debug(), self.address)
    }
}
