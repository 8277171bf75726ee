//! Logs the core's notices, and keeps the state that a listener or a client reads from them.

use std::net::SocketAddr;
use std::time::Duration;

use pacer_abi::{DialError, Name};
use pacer_core::{DialId, Notice, Overrun, TunnelInfo};
use tracing::{debug, error, info, warn};

use crate::refusals::RefusalLog;
use crate::status::TunnelState;

#[derive(Default)]
pub(crate) struct NoticeLog {
    /// The state of a client's tunnel.
    tunnel: TunnelState,
    /// Its latest change, until `Client::next_change` takes it.
    pub unread_change: Option<TunnelState>,
    /// Why the shaper left out a part of the configuration.
    pub refusal: Option<String>,
    pub limits: RefusalLog,
    /// The server and the class that a client asks for.
    target: Option<(SocketAddr, Name)>,
    /// Its dial. Others are trying the server's other addresses, or are closing.
    dial: Option<DialId>,
}

impl NoticeLog {
    pub(crate) fn dialing(&mut self, server: SocketAddr, class: Name, dial: Option<DialId>) {
        (self.target, self.dial) = (Some((server, class)), dial);
        self.tunnel = TunnelState::Dialing;
        self.unread_change = None;
    }

    pub(crate) fn record(&mut self, notice: Notice) {
        match notice {
            Notice::Attached => debug!("attached to the shaper"),
            Notice::Detached(why) => {
                warn!("lost the shaper: {why}");
                self.change(TunnelState::Dialing);
            }
            Notice::TunnelUp(TunnelInfo { peer, .. }) | Notice::TunnelDown { peer, .. }
                if !self.is_followed(peer) => {}
            Notice::DialFailed { dial, .. } if self.dial != Some(dial) => {}
            Notice::TunnelUp(tunnel) => {
                info!("the tunnel with {} is up, in class `{}`", tunnel.peer, tunnel.class.name);
                self.change(TunnelState::Up(tunnel));
            }
            Notice::TunnelDown { peer, reason } => {
                info!("the tunnel with {peer} ended: {reason}");
                if matches!(self.tunnel, TunnelState::Up(tunnel) if tunnel.peer == peer) {
                    self.change(TunnelState::Dialing);
                }
            }
            Notice::DialFailed { reason, .. } => self.dial_failed(reason),
            Notice::Overrun { class, kind: Overrun::TooLarge { at_least, capacity } } => warn!(
                "overrun in class `{class}`: the response is at least {at_least} bytes and the class holds \
                 {capacity}, so its flow was reset; raise `cells`, or use a steady class"
            ),
            Notice::Overrun { class, kind: Overrun::Late { by } } => warn!(
                "overrun in class `{class}`: the response was late by {:.1?}, so its flow was reset; raise \
                 `delay`, slow the pace in [queue] if the server is busy, or allow it with overrun = \"extend\" \
                 and enough `leak_budget`",
                Duration::from_nanos(by)
            ),
            Notice::LateIndicator { class } => warn!(
                "the indicator for class `{class}` came too late and was ignored; give it sooner, or raise \
                 `indicator_at`"
            ),
            Notice::Rejected(why) => {
                error!("the shaper refused a part of the configuration: {why}");
                self.refusal = Some(why.to_string());
            }
        }
    }

    /// Follows a tunnel by its state, as a kernel driver's must be. The device's notices are left to its listener, since
    /// each can be read only once.
    pub(crate) fn observe(&mut self, state: TunnelState) {
        match (self.tunnel, state) {
            (before, _) if before == state => {}
            (_, TunnelState::Up(tunnel)) => self.record(Notice::TunnelUp(tunnel)),
            (_, TunnelState::Failed(reason)) => self.dial_failed(reason),
            (before, TunnelState::Dialing) => {
                if let TunnelState::Up(tunnel) = before {
                    info!("the tunnel with {} ended", tunnel.peer);
                }
                self.change(state);
            }
        }
    }

    /// Attempts go on for ever, so a failure is logged only when it differs from the last.
    fn dial_failed(&mut self, reason: DialError) {
        let repeated = matches!(self.tunnel, TunnelState::Failed(last) if last == reason);
        let was_up = matches!(self.tunnel, TunnelState::Up(_));
        self.change(TunnelState::Failed(reason));
        let (Some((server, class)), false) = (self.target, repeated) else { return };
        match reason {
            DialError::Silence if was_up => {
                warn!("{server} has gone silent; waiting for it, and keeping its connections")
            }
            DialError::Silence => warn!(
                "{server} does not answer. Likely causes: the server does not hold this key; \
                 the address is wrong, or no server runs there; a firewall drops UDP; the path MTU is under \
                 1,280 bytes"
            ),
            DialError::UnknownClass => warn!("{server} has no class `{class}`"),
            DialError::CellSize => warn!("no tunnel to {server}: {reason}; raise `cell_size` at this end"),
            DialError::Full | DialError::Forbidden => warn!("no tunnel to {server}: {reason}"),
        }
    }

    /// Whether the tunnel with `peer` is a listener's, or is a client's own.
    fn is_followed(&self, peer: SocketAddr) -> bool {
        self.target
            .is_none_or(|(server, _)| (server.ip().to_canonical(), server.port()) == (peer.ip(), peer.port()))
    }

    fn change(&mut self, state: TunnelState) {
        if self.target.is_some() {
            (self.tunnel, self.unread_change) = (state, Some(state));
        }
    }
}
