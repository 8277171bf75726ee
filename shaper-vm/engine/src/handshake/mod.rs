//! A tenant's handshakes, in both directions, and the keys of the tunnels that they lead to.
//!
//! This module, and not the planner, decides when handshake packets leave. It has no region: all that it does follows
//! from the network and from the guest's commands, which are public.

mod client;
mod noise;
mod server;
mod table;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::net::SocketAddr;

use pacer_abi::{DialError, Limit, Nanos};
use pacer_plan::footprint::vector;
use pacer_plan::{DialId, Established, Instant, KeyId, Role, TunnelId};

pub(crate) use self::client::Destination;
pub use self::noise::{Job, Outcome};
use self::noise::{Parameters, Task};
pub(crate) use self::noise::{Session, TaskResult};
pub(crate) use self::table::EntryId;
use self::table::{Stage, Table};
use crate::wire::{Header, NOTE_SIZE};
use crate::{Config, TenantConfig};

/// A Noise state with the primitives that it boxes, rounded up.
const NOISE_STATE: usize = size_of::<snow::HandshakeState>() + 2048;

/// How a handshake ended.
pub(crate) enum HandshakeEvent {
    /// Start this tunnel.
    TunnelUp(TunnelId, Box<Established>),
    /// Tell the guest of this dial.
    DialFailed(DialId, DialError),
    /// This tunnel's server has answered a probe. If it has restarted since the tunnel began, it did at least so long ago.
    ProbeAnswered(TunnelId, Option<Nanos>),
    /// A client with this address and key was told that there is no room.
    Refused(Limit, SocketAddr, KeyId),
}

pub(crate) struct Handshakes {
    config: Config,
    tenant: TenantConfig,
    table: Table,
    tasks: VecDeque<(EntryId, Task)>,
    events: VecDeque<HandshakeEvent>,
    server: server::Server,
    client: client::Client,
    /// The first epoch in which the tenant was served.
    pub(crate) started: Option<Instant>,
}

impl Handshakes {
    pub(crate) fn new(config: Config, tenant: TenantConfig) -> Self {
        let (table, tasks, events, server, client) = Default::default();
        Self { config, tenant, table, tasks, events, server, client, started: None }
    }

    /// The handshakes' part of [`TenantConfig::heap`].
    pub(crate) fn footprint(tenant: &TenantConfig) -> usize {
        let (tunnels, entries) = (tenant.geometry.tunnels as usize, max_entries(tenant));
        let attempts = tunnels + client::MAX_PROBES;
        let outward = if tenant.outward { attempts * NOISE_STATE + client::footprint(attempts) } else { 0 };
        entries * size_of::<Session>()
            + Table::footprint(entries, tunnels)
            + vector::<(EntryId, Task)>(if tenant.outward { entries } else { server::MAX_UNREAD })
            + server::footprint(entries)
            + outward
    }

    /// Authenticates and decrypts a cell or a note, and returns its tunnel and its body. The first that comes from a
    /// half-open tunnel's address starts that tunnel.
    #[inline]
    pub(crate) fn open<'a>(
        &mut self,
        packet: &'a mut [u8],
        from: SocketAddr,
        stamp: Instant,
    ) -> Option<(TunnelId, Header, &'a [u8])> {
        let header = Header::parse(packet)?;
        let id = self.table.by_wire_id(header.tunnel)?;
        let (tunnel, session) = self.table.keys(id)?;
        let size = if header.is_cell { session.terms.cell_size } else { NOTE_SIZE };
        let body = (packet.len() == size).then(|| session.keys.open(&header, packet))??;
        Some((tunnel.or_else(|| self.confirm(id, from, stamp))?, header, body))
    }

    #[inline]
    pub(crate) fn session(&mut self, tunnel: TunnelId) -> Option<&mut Session> {
        self.table.session(tunnel)
    }

    pub(crate) fn poll_task(&mut self) -> Option<(EntryId, Task)> {
        self.tasks.pop_front()
    }

    pub(crate) fn poll_event(&mut self) -> Option<HandshakeEvent> {
        self.events.pop_front()
    }

    /// Takes back a job's result.
    pub(crate) fn finish(&mut self, id: EntryId, result: TaskResult, now: Instant) {
        match self.table.get(id) {
            Some(Stage::Answering(_)) => self.finish_answer(id, result),
            Some(Stage::Dialling(..)) => self.finish_dial(id, result, now),
            Some(Stage::Up(_)) | None => {}
        }
    }

    /// Frees the entry of a tunnel that has ended, and dials again if the guest still wants it.
    pub(crate) fn on_tunnel_down(&mut self, tunnel: TunnelId, role: Role, now: Instant) {
        let Some(id) = self.table.entry_at(tunnel) else { return };
        self.table.remove(id);
        if let Role::Client { dial } = role {
            self.redial(dial, tunnel, now);
        }
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.server.next_due().into_iter().chain(self.client.next_due()).min()
    }

    /// Runs the timers, and passes up to `quota` messages that are due, without their padding, to `emit`.
    pub(crate) fn plan(
        &mut self,
        now: Instant,
        quota: usize,
        mut emit: impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        let replies = self.plan_replies(now, quota, &mut emit);
        replies + self.plan_dials(now, quota - replies, &mut emit)
    }

    fn parameters(&self, id: EntryId) -> Parameters {
        Parameters {
            wire_id: id.wire_id(),
            cell_size: self.config.cell_size,
            ack_delay: self.config.ack_delay + self.config.epoch,
            heartbeat: self.config.heartbeat,
            uptime: 0,
        }
    }
}

/// Room for every tunnel and probe, and for as many hellos as may wait to be read.
fn max_entries(tenant: &TenantConfig) -> usize {
    tenant.geometry.tunnels as usize + client::MAX_PROBES + server::MAX_UNREAD
}
