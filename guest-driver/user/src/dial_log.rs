//! Follows the tunnel of one client: logs its changes, and keeps the latest for `Client::next_change`.

use std::net::SocketAddr;

use pacer_abi::{Denial, DialError, Name};
use pacer_core::DialId;
use tracing::{info, warn};

use crate::status::TunnelState;

pub(crate) struct DialLog {
    server: SocketAddr,
    class: Name,
    /// Its dial, if the core runs in this process. Others are trying the server's other addresses, or are closing.
    pub dial: Option<DialId>,
    state: TunnelState,
    /// Why its credential is refused, if it is.
    pub denial: Option<Denial>,
    /// The latest change, until `Client::next_change` takes it.
    pub unread_change: Option<TunnelState>,
}

impl DialLog {
    pub(crate) fn new(server: SocketAddr, class: Name, dial: Option<DialId>) -> Self {
        Self { server, class, dial, state: TunnelState::Dialing, denial: None, unread_change: None }
    }

    pub(crate) fn is_to(&self, peer: SocketAddr) -> bool {
        (self.server.ip().to_canonical(), self.server.port()) == (peer.ip(), peer.port())
    }

    /// Takes the tunnel's present state, and returns whether that has changed.
    pub(crate) fn observe(&mut self, state: TunnelState) -> bool {
        match (self.state, state) {
            (before, _) if before == state => return false,
            (_, TunnelState::Up(tunnel)) => {
                info!("the tunnel with {} is up, in class `{}`", tunnel.peer, tunnel.class.name);
            }
            (_, TunnelState::Failed(reason)) => self.log_failure(reason),
            // A core in this process has given a notice, with the reason.
            (TunnelState::Up(tunnel), TunnelState::Dialing) if self.dial.is_none() => {
                info!("the tunnel with {} ended", tunnel.peer);
            }
            (_, TunnelState::Dialing) => {}
        }
        (self.state, self.unread_change) = (state, Some(state));
        true
    }

    /// Each attempt that fails is a change. Attempts go on for ever, so only a new reason is logged.
    pub(crate) fn attempt_failed(&mut self, reason: DialError) {
        self.observe(TunnelState::Failed(reason));
        self.unread_change = Some(self.state);
    }

    fn log_failure(&self, reason: DialError) {
        let Self { server, class, .. } = self;
        match reason {
            DialError::Silence if matches!(self.state, TunnelState::Up(_)) => {
                warn!("{server} has gone silent; waiting for it, and keeping its connections")
            }
            DialError::Silence => warn!(
                "{server} does not answer. Likely causes: the server does not hold this key, or did not issue this credential; \
                 the address is wrong, or no server runs there; a firewall drops UDP; the path MTU is under \
                 1,280 bytes; with a credential, this machine's clock is over five minutes off"
            ),
            DialError::UnknownClass => warn!("{server} has no class `{class}`"),
            DialError::CellSize => warn!("no tunnel to {server}: {reason}; raise `cell_size` at this end"),
            DialError::Forbidden if let Some(denial) = self.denial => {
                warn!("no tunnel to {server}: {denial}")
            }
            DialError::Full | DialError::Forbidden => warn!("no tunnel to {server}: {reason}"),
        }
    }
}
