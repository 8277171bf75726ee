//! A server's side of the handshake.
//!
//! A hello can be a replay, so it gets only one reply of its own size and a half-open entry, which
//! a newer one may push out. The tunnel starts, and takes its place, when a packet under the new keys comes from
//! the address that the reply went to.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use core::net::SocketAddr;

use pacer_abi::{DialError, Holder, Limit, Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{Established, Instant, KeyId, REPEAT_PERIOD, Role, Room, Terms, TunnelId};

use super::flood::{Backlog, MAX_UNREAD};
use super::job::{Task, TaskResult};
use super::message::{Hello, Tag, Welcome};
use super::session::BoxedSession;
use super::terms::{Parameters, Refusal};
use super::{Emit, EntryId, HandshakeEvent, Handshakes, Stage, max_entries, shared_key};
use crate::directory::Directory;
use crate::wire::HANDSHAKE_SIZE;

/// Entries for one hello from different addresses, so that replays of it cannot push other clients out.
const MAX_COPIES: usize = 2;
/// Half-open entries. Beyond this, one is dropped.
const MAX_HALF_OPEN: usize = 256;
/// A client that has this many of them makes way for its own next one.
const OWN_HALF_OPEN: usize = 16;
const HALF_OPEN_LIFE: Nanos = 10 * SECONDS;
const MAX_REPLIES: usize = 256;
/// The last hellos with a credential that started a tunnel. A replay of one gets no answer.
const MAX_SPENT: usize = 1024;

/// A hello's MAC or digest, and where it came from.
type HelloFrom = (Tag, SocketAddr);

pub(super) struct Attempt {
    hello_from: HelloFrom,
    pub(super) reply_at: Instant,
    /// Under a shared key, that key and the limit that a refusal would be for.
    shared: Option<(KeyId, Result<(), Limit>)>,
    /// With the time from which a repeated hello gets it again.
    welcome: Option<(Welcome, Instant)>,
    /// What it will be, once the client confirms it.
    pub(super) tunnel: Option<(Terms, BoxedSession)>,
}

impl Attempt {
    pub(super) fn peer(&self) -> SocketAddr {
        self.hello_from.1
    }
}

#[derive(Default)]
pub(super) struct Server {
    /// Every attempt, so that a repeated message costs no key agreement.
    attempts: BTreeMap<HelloFrom, EntryId>,
    backlog: Backlog,
    /// The expiry and the key of each half-open entry, oldest first.
    half_open: BTreeMap<EntryId, (Instant, KeyId)>,
    replies: VecDeque<(Instant, SocketAddr, Welcome)>,
    spent: VecDeque<Tag>,
}

/// The most heap that attempts in this many entries take.
pub(super) fn footprint(entries: usize) -> usize {
    let attempts = entries.min(MAX_UNREAD + MAX_HALF_OPEN);
    attempts * size_of::<Attempt>()
        + tree::<(HelloFrom, EntryId)>(attempts)
        + tree::<(EntryId, Instant, KeyId)>(attempts)
        + vector::<(Instant, SocketAddr, Welcome)>(MAX_REPLIES)
        + vector::<Tag>(MAX_SPENT)
        + Backlog::footprint()
}

impl Server {
    pub(super) fn next_due(&self) -> Option<Instant> {
        if self.backlog.cookies.is_empty() {
            self.replies.front().map(|&(due, ..)| due)
        } else {
            Some(Instant(0))
        }
    }

    fn has_copies_of(&self, hello: Tag) -> bool {
        let from_any = self.attempts.range((hello, SocketAddr::from(([0; 4], 0)))..);
        from_any.take_while(|((other, _), _)| *other == hello).nth(MAX_COPIES - 1).is_some()
    }

    fn reply(&mut self, due: Instant, to: SocketAddr, welcome: Welcome) {
        if self.replies.len() < MAX_REPLIES {
            self.replies.push_back((due, to, welcome));
        }
    }

    fn forget(&mut self, id: EntryId, attempt: &Attempt) {
        self.attempts.remove(&attempt.hello_from);
        self.half_open.remove(&id);
    }

    /// The half-open entry to drop for a newer one of this key.
    fn victim(&self, key: Option<KeyId>) -> Option<EntryId> {
        let mut own = self.half_open.iter().filter(|(_, (_, other))| Some(*other) == key);
        let oldest = own.next().filter(|_| own.nth(OWN_HALF_OPEN - 2).is_some());
        oldest.or(self.half_open.first_key_value()).map(|(&id, _)| id)
    }
}

impl Handshakes {
    /// Processes what may be a hello under a shared key. `room` says what the planner has left for the holder of a key.
    pub(crate) fn on_shared_hello(
        &mut self,
        packet: &[u8],
        from: SocketAddr,
        stamp: Instant,
        directory: &Arc<Directory>,
        room: impl FnOnce(KeyId) -> Room,
    ) {
        let parsed = shared_key::parse_hello(packet).filter(|&(_, key)| directory.key(key).is_some());
        let Some((hello, key)) = parsed else { return };
        let hello_from = (shared_key::digest(&hello), from);
        if self.is_new(hello_from, stamp) && self.server.backlog.admits_shared_key(directory.has_server_key())
        {
            let room = self.room_left(room(key));
            let (id, reply_at) = self.add_unread(hello_from, stamp, Some((key, room.tunnel.and(room.lane))));
            let (directory, parameters) = (Arc::clone(directory), self.server_parameters(id, reply_at));
            self.tasks.push_back((id, Task::AnswerHello { hello, key, directory, parameters, room }));
        }
    }

    /// Processes what may be a hello with a credential. Each check costs less than the next.
    pub(crate) fn on_credential_hello(
        &mut self,
        packet: &[u8],
        from: SocketAddr,
        stamp: Instant,
        directory: &Arc<Directory>,
    ) {
        let Some(hello) = Hello::parse(packet) else { return };
        let mac = hello.mac();
        if let Some(issuer) = directory.issuers().position(|issuer| hello.expected_mac(&issuer.public) == mac)
            && self.is_new((mac, from), stamp)
            && !self.server.spent.contains(&mac)
            && let Some(secrets) = &self.secrets
            && self.server.backlog.admits(&hello, from, &secrets.cookies, stamp)
        {
            let (id, _) = self.add_unread((mac, from), stamp, None);
            self.tasks.push_back((id, Task::ProveHello { hello, issuer, directory: Arc::clone(directory) }));
        }
    }

    /// Whether a hello needs key agreement. One that has been answered is answered again, but not so often that it
    /// could crowd out first answers.
    fn is_new(&mut self, hello_from @ (hello, from): HelloFrom, stamp: Instant) -> bool {
        let Some(&id) = self.server.attempts.get(&hello_from) else {
            return !self.server.has_copies_of(hello);
        };
        if let Some(Stage::Answering(attempt)) = self.table.get(id)
            && let Some((welcome, repeat_from)) = &mut attempt.welcome
            && *repeat_from <= stamp
            && self.server.replies.len() < MAX_REPLIES / 2
        {
            *repeat_from = stamp + REPEAT_PERIOD / 2;
            self.server.reply(stamp + self.config.handshake_delay, from, *welcome);
        }
        false
    }

    fn add_unread(
        &mut self,
        hello_from: HelloFrom,
        stamp: Instant,
        shared: Option<(KeyId, Result<(), Limit>)>,
    ) -> (EntryId, Instant) {
        let reply_at = stamp + self.config.handshake_delay;
        let attempt = Attempt { hello_from, reply_at, shared, welcome: None, tunnel: None };
        let id = self.add_entry(Stage::Answering(Box::new(attempt)));
        self.server.attempts.insert(hello_from, id);
        self.server.backlog.add(id, hello_from.1);
        (id, reply_at)
    }

    /// What is left of the planner's room, given the places that dials have taken.
    pub(super) fn room_left(&self, room: Room) -> Room {
        let place = self.table.free_place(self.tenant.geometry.tunnels).map(drop).ok_or(Limit::Tunnels);
        Room { tunnel: room.tunnel.and(place), ..room }
    }

    pub(super) fn server_parameters(&self, id: EntryId, reply_at: Instant) -> Parameters {
        Parameters { uptime: reply_at.since(self.started.unwrap_or(reply_at)), ..self.parameters(id) }
    }

    /// Adds an entry. In a full table a half-open one makes way, and there is one: the others are within their own limits.
    pub(super) fn add_entry(&mut self, stage: Stage) -> EntryId {
        if self.table.entry_count() >= max_entries(&self.tenant) {
            let newest = self.server.half_open.last_key_value().map(|(_, &(_, key))| key);
            self.server.victim(newest).into_iter().for_each(|id| self.drop_attempt(id));
        }
        self.table.insert(stage)
    }

    /// Starts a half-open tunnel, if an authentic packet came from its address. If others have taken the last places
    /// since its welcome, it stays half-open, and the client repeats the packet.
    #[cold]
    pub(super) fn confirm(&mut self, id: EntryId, from: SocketAddr, stamp: Instant) -> Option<TunnelId> {
        let place = self.table.free_place(self.tenant.geometry.tunnels)?;
        let (Stage::Answering(attempt), &(_, key)) = (self.table.get(id)?, self.server.half_open.get(&id)?)
        else {
            return None;
        };
        let (terms, session) = attempt.tunnel.take_if(|_| attempt.hello_from.1 == from)?;
        let tunnel =
            Established { role: Role::Server { key }, peer: from, terms, rtt: stamp.since(attempt.reply_at) };
        self.events.push_back(HandshakeEvent::TunnelUp(place, Box::new(tunnel)));
        if attempt.shared.is_none() {
            self.server.spent.drain(..self.server.spent.len().saturating_sub(MAX_SPENT - 1));
            self.server.spent.push_back(attempt.hello_from.0);
        }
        self.server.forget(id, attempt);
        self.table.take_place(id);
        self.table.establish(place, session);
        Some(place)
    }

    pub(super) fn finish_answer(
        &mut self,
        id: EntryId,
        result: TaskResult,
        directory: &Directory,
        room: impl FnOnce(KeyId) -> Option<Room>,
    ) {
        self.server.backlog.remove(id);
        let Some(Stage::Answering(attempt)) = self.table.get(id) else { return };
        match (result, attempt.shared, attempt.peer()) {
            (TaskResult::HelloAnswered(welcome, Ok(tunnel)), Some((key, _)), _) => {
                self.accept(id, welcome, key, Some(tunnel));
            }
            (TaskResult::HelloAnswered(welcome, Err(refusal)), Some((key, room)), peer) => {
                self.log_if_full(refusal, room, peer, directory.key_number(key).map(Holder::Key));
                self.refuse(id, welcome);
            }
            (TaskResult::HelloProved(proved), ..) => self.decide(id, proved, directory, room),
            _ => self.drop_attempt(id),
        }
    }

    pub(super) fn log_if_full(
        &mut self,
        refusal: Refusal,
        room: Result<(), Limit>,
        peer: SocketAddr,
        holder: Option<Holder>,
    ) {
        if let (DialError::Full, Err(limit)) = (refusal.error, room) {
            self.count_refusal(limit, peer, holder);
        }
    }

    /// Sends a welcome, and keeps it for a repeated hello. A renewal has no `tunnel`.
    pub(super) fn accept(
        &mut self,
        id: EntryId,
        welcome: Welcome,
        key: KeyId,
        tunnel: Option<(Terms, BoxedSession)>,
    ) {
        let Some(Stage::Answering(attempt)) = self.table.get(id) else { return };
        (attempt.welcome, attempt.tunnel) = (Some((welcome, Instant(0))), tunnel);
        self.server.reply(attempt.reply_at, attempt.peer(), welcome);
        self.server.half_open.insert(id, (attempt.reply_at + HALF_OPEN_LIFE, key));
        if self.server.half_open.len() > MAX_HALF_OPEN {
            self.server.victim(Some(key)).into_iter().for_each(|id| self.drop_attempt(id));
        }
    }

    /// Sends a welcome that refuses, and keeps nothing.
    pub(super) fn refuse(&mut self, id: EntryId, welcome: Welcome) {
        if let Some(Stage::Answering(attempt)) = self.table.get(id) {
            self.server.reply(attempt.reply_at, attempt.peer(), welcome);
        }
        self.drop_attempt(id);
    }

    pub(super) fn plan_replies(&mut self, now: Instant, quota: usize, emit: &mut impl Emit) -> usize {
        while let Some((&id, &(expiry, _))) = self.server.half_open.first_key_value()
            && expiry <= now
        {
            self.drop_attempt(id);
        }
        let due = core::iter::from_fn(|| self.server.replies.pop_front_if(|(due, ..)| *due <= now));
        due.take(quota).map(|(_, to, welcome)| emit(to, &welcome.0, HANDSHAKE_SIZE)).count()
    }

    pub(super) fn plan_cookies(&mut self, quota: usize, emit: &mut impl Emit) -> usize {
        let waiting = core::iter::from_fn(|| self.server.backlog.cookies.pop_front());
        waiting
            .take(quota)
            .map(|(to, reply)| (to, reply.emit()))
            .map(|(to, bytes)| emit(to, &bytes, bytes.len()))
            .count()
    }

    pub(super) fn drop_attempt(&mut self, id: EntryId) {
        if let Some(Stage::Answering(attempt)) = self.table.remove(id) {
            self.server.forget(id, &attempt);
        }
    }
}
