//! A tenant's handshakes, in both directions, and the keys of the tunnels that they lead to.
//!
//! This module, and not the planner, decides when handshake packets leave. It has no region: all that it does follows
//! from the network and from the guest's commands, which are public.

mod admission;
mod client;
mod credential;
mod flood;
#[cfg(any(test, feature = "hostile"))]
pub(crate) mod hostile;
mod job;
mod message;
mod noise;
mod server;
mod session;
mod shared_key;
mod source_port;
mod table;
mod terms;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::net::SocketAddr;

use pacer_abi::{Denial, DialError, Holder, Limit, Nanos, Refusal, Refusals, SECONDS};
use pacer_plan::footprint::vector;
use pacer_plan::{DialId, Established, Instant, KeyId, ProbeAnswer, Role, Room, TunnelId};
use spin::mutex::SpinMutex;

pub(crate) use self::client::Destination;
use self::flood::MAX_UNREAD;
use self::job::Task;
pub(crate) use self::job::TaskResult;
pub use self::job::{Job, Outcome};
use self::session::Protection;
pub(crate) use self::session::{Bearer, Session};
pub use self::source_port::PortChange;
pub(crate) use self::table::EntryId;
use self::table::{Stage, Table};
use self::terms::Parameters;
use crate::directory::Directory;
use crate::header_key::HeaderKey;
use crate::keys::Secret;
use crate::wire::{Header, NOTE_SIZE, kind};
use crate::{Config, TenantConfig};

/// A Noise state with the primitives that it boxes, rounded up.
const NOISE_STATE: usize = size_of::<snow::HandshakeState>() + 2048;

/// How a handshake ended.
pub(crate) enum HandshakeEvent {
    /// Start this tunnel.
    TunnelUp(TunnelId, Box<Established>),
    /// Tell the guest of this dial.
    DialFailed(DialId, DialError, Option<Denial>),
    /// A server has answered this tunnel's probe.
    ProbeAnswered(TunnelId, ProbeAnswer),
}

/// Takes a packet: its destination, its message, and the size that zeros pad that to.
pub(crate) trait Emit: FnMut(SocketAddr, &[u8], usize) {}

impl<F: FnMut(SocketAddr, &[u8], usize)> Emit for F {}

/// What a tenant draws at random before its first handshake with a credential.
struct Secrets {
    cookies: Secret,
    /// What peers are told, and the cipher under it.
    header_key: (u128, HeaderKey),
}

pub(crate) struct Handshakes {
    config: Config,
    tenant: TenantConfig,
    table: Table,
    tasks: VecDeque<(EntryId, Task)>,
    events: VecDeque<HandshakeEvent>,
    server: server::Server,
    client: client::Client,
    secrets: Option<Box<Secrets>>,
    /// The hellos that got no tunnel, since the guest was last told.
    pub(crate) refusals: Refusals,
    /// The first epoch in which the tenant was served.
    pub(crate) started: Option<Instant>,
    /// See [`Engine::set_site`](crate::Engine::set_site).
    pub(crate) site: u64,
}

impl Handshakes {
    pub(crate) fn new(config: Config, tenant: TenantConfig) -> Self {
        let (table, tasks, events, server, client) = Default::default();
        Self {
            config,
            tenant,
            table,
            tasks,
            events,
            server,
            client,
            secrets: None,
            refusals: Refusals::NONE,
            started: None,
            site: 0,
        }
    }

    /// The handshakes' part of [`TenantConfig::heap`].
    pub(crate) fn footprint(tenant: &TenantConfig) -> usize {
        let (tunnels, entries) = (tenant.geometry.tunnels as usize, max_entries(tenant));
        let session = size_of::<SpinMutex<Session>>() + size_of::<Protection>();
        let (attempts, attempt) =
            (tunnels + client::MAX_UNPLACED, NOISE_STATE + size_of::<client::Attempt>());
        // An entry has no session for as long as it dials.
        let outward = attempts * attempt.saturating_sub(session) + client::footprint(attempts);
        entries * session
            + size_of::<Secrets>()
            + Table::footprint(entries, tunnels)
            + vector::<(EntryId, Task)>(if tenant.outward { entries } else { MAX_UNREAD })
            + server::footprint(entries)
            + if tenant.outward { outward } else { 0 }
    }

    /// Draws its secrets, unless it has them.
    pub(crate) fn seed(&mut self, mut entropy: impl FnMut() -> u64) {
        self.secrets.get_or_insert_with(|| {
            let mut seed = Secret([0; 32]);
            seed.0.as_chunks_mut().0.iter_mut().for_each(|word| *word = entropy().to_le_bytes());
            let key = seed.derive(b"pacer header key").half();
            Box::new(Secrets {
                cookies: seed.derive(b"pacer cookies"),
                header_key: (key, HeaderKey::new(key)),
            })
        });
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
        let is_masked = packet.first()? & kind::CREDENTIAL != 0;
        if is_masked {
            self.secrets.as_ref()?.header_key.1.toggle(packet);
        }
        let header = Header::parse(packet)?;
        let id = self.table.by_wire_id(header.tunnel)?;
        let (tunnel, session) = self.table.keys(id)?;
        let size = if header.is_cell { session.cell_size } else { NOTE_SIZE };
        let is_in_form = packet.len() == size && is_masked == session.protection.is_some();
        let body = is_in_form.then(|| session.keys.open(&header, packet))??;
        Some((tunnel.or_else(|| self.confirm(id, from, stamp))?, header, body))
    }

    #[inline]
    pub(crate) fn session(&mut self, tunnel: TunnelId) -> Option<&mut Session> {
        self.table.session(tunnel)
    }

    /// The same, for a transmitter core.
    #[inline]
    pub(crate) fn shared_session(&self, tunnel: TunnelId) -> Option<&SpinMutex<Session>> {
        self.table.shared_session(tunnel)
    }

    /// The client of an inward tunnel, if it has a credential.
    pub(crate) fn bearer(&self, tunnel: TunnelId) -> Option<Bearer> {
        self.shared_session(tunnel)?.lock().bearer()
    }

    pub(crate) fn poll_task(&mut self) -> Option<(EntryId, Task)> {
        self.tasks.pop_front()
    }

    pub(crate) fn poll_event(&mut self) -> Option<HandshakeEvent> {
        self.events.pop_front()
    }

    /// Takes back a job's result. `room` says what the planner has left for a client, unless it takes no more.
    pub(crate) fn finish(
        &mut self,
        id: EntryId,
        result: TaskResult,
        now: Instant,
        directory: &Directory,
        room: impl FnOnce(KeyId) -> Option<Room>,
    ) {
        match self.table.get(id) {
            Some(Stage::Answering(_)) => self.finish_answer(id, result, directory, room),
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

    /// Runs the timers, and passes up to `quota` packets that are due to `emit`.
    pub(crate) fn plan(&mut self, now: Instant, quota: usize, mut emit: impl Emit) -> usize {
        let mut sent = self.plan_replies(now, quota, &mut emit);
        sent += self.plan_dials(now, quota - sent, &mut emit);
        sent + self.plan_cookies(quota - sent, &mut emit)
    }

    fn count_refusal(&mut self, limit: Limit, peer: SocketAddr, holder: Option<Holder>) {
        self.refusals.add(limit, Refusal { count: 1, peer, holder });
    }

    fn renewal_period(&self) -> Nanos {
        self.config.renew_after.max(SECONDS)
    }

    fn parameters(&self, id: EntryId) -> Parameters {
        Parameters {
            wire_id: id.wire_id(),
            cell_size: self.config.cell_size,
            ack_delay: self.config.ack_delay + self.config.epoch,
            heartbeat: self.config.heartbeat,
            uptime: 0,
            site: self.site,
            renewal_period: self.renewal_period(),
            header_key: self.secrets.as_ref().map_or(0, |secrets| secrets.header_key.0),
        }
    }
}

/// Room for every tunnel, probe and renewal, and for as many hellos as may wait to be read.
fn max_entries(tenant: &TenantConfig) -> usize {
    let unplaced = if tenant.outward { client::MAX_UNPLACED } else { 0 };
    tenant.geometry.tunnels as usize + unplaced + MAX_UNREAD
}
