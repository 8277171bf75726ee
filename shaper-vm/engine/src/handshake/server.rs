//! A server's side of the handshake.
//!
//! A hello can be a replay, so it gets only one reply of its own size and a half-open entry, which
//! a newer one may push out. The tunnel starts, and takes its place, when a packet under the new keys comes from
//! the address that the reply went to.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use core::net::SocketAddr;

use pacer_abi::{DialError, Limit, Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{Established, Instant, KeyId, Role, Room, TunnelId};

use super::noise::{Hello, Parameters, Session, Task, TaskResult, Welcome};
use super::{EntryId, HandshakeEvent, Handshakes, Stage, max_entries};
use crate::directory::Directory;

/// Hellos that may wait for key agreement. More are dropped, and their senders repeat them.
pub(super) const MAX_UNREAD: usize = 64;
/// Entries for one hello from different addresses, so that replays of it cannot push other clients out.
const MAX_COPIES: usize = 2;
/// Half-open entries. Beyond this, the oldest is dropped.
const MAX_HALF_OPEN: usize = 256;
const HALF_OPEN_LIFE: Nanos = 10 * SECONDS;
const MAX_REPLIES: usize = 256;

/// A hello, and where it came from.
type HelloFrom = (Hello, SocketAddr);

pub(super) struct Attempt {
    hello_from: HelloFrom,
    key: KeyId,
    room: Room,
    reply_at: Instant,
    welcome: Option<Welcome>,
    pub(super) session: Option<Box<Session>>,
}

#[derive(Default)]
pub(super) struct Server {
    /// Every attempt, so that a repeated message costs no key agreement.
    attempts: BTreeMap<HelloFrom, EntryId>,
    /// The expiry of each half-open entry, oldest first.
    half_open: BTreeMap<EntryId, Instant>,
    replies: VecDeque<(Instant, SocketAddr, Welcome)>,
}

/// The most heap that attempts in this many entries take.
pub(super) fn footprint(entries: usize) -> usize {
    let attempts = entries.min(MAX_UNREAD + MAX_HALF_OPEN);
    attempts * size_of::<Attempt>()
        + tree::<(HelloFrom, EntryId)>(attempts)
        + tree::<(EntryId, Instant)>(attempts)
        + vector::<(Instant, SocketAddr, Welcome)>(MAX_REPLIES)
}

impl Server {
    pub(super) fn next_due(&self) -> Option<Instant> {
        self.replies.front().map(|&(due, ..)| due)
    }

    fn has_room_for(&self, hello: Hello) -> bool {
        let from_any = self.attempts.range((hello, SocketAddr::from(([0; 4], 0)))..);
        let copies = from_any.take_while(|((other, _), _)| *other == hello).take(MAX_COPIES).count();
        copies < MAX_COPIES && self.attempts.len() - self.half_open.len() < MAX_UNREAD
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
}

impl Handshakes {
    /// Processes what may be a hello. `room` says what the planner has left for the holder of a key.
    pub(crate) fn on_hello(
        &mut self,
        packet: &[u8],
        from: SocketAddr,
        stamp: Instant,
        directory: &Arc<Directory>,
        room: impl FnOnce(KeyId) -> Room,
    ) {
        let Some((hello, key)) = Hello::parse(packet) else { return };
        if directory.key(key).is_none() {
            return;
        }
        let (hello_from, reply_at) = ((hello, from), stamp + self.config.handshake_delay);
        if let Some(&id) = self.server.attempts.get(&hello_from) {
            if let Some(Stage::Answering(attempt)) = self.table.get(id)
                && let Some(welcome) = attempt.welcome
            {
                self.server.reply(reply_at, from, welcome);
            }
        } else if self.server.has_room_for(hello) {
            let mut room = room(key);
            room.tunnel = room
                .tunnel
                .and(self.table.free_place(self.tenant.geometry.tunnels).map(drop).ok_or(Limit::Tunnels));
            let attempt = Attempt { hello_from, key, room, reply_at, welcome: None, session: None };
            let id = self.add_entry(Stage::Answering(Box::new(attempt)));
            self.server.attempts.insert(hello_from, id);
            let uptime = reply_at.since(self.started.unwrap_or(reply_at));
            let (directory, parameters) =
                (Arc::clone(directory), Parameters { uptime, ..self.parameters(id) });
            self.tasks.push_back((id, Task::AnswerHello { hello, key, directory, parameters, room }));
        }
    }

    /// Adds an entry. In a full table the oldest half-open one makes way, and there is one: the others are within
    /// their own limits.
    pub(super) fn add_entry(&mut self, stage: Stage) -> EntryId {
        if self.table.entry_count() >= max_entries(&self.tenant)
            && let Some((&oldest, _)) = self.server.half_open.first_key_value()
        {
            self.drop_attempt(oldest);
        }
        self.table.insert(stage)
    }

    /// Starts a half-open tunnel, if an authentic packet came from its address. If others have taken the last places
    /// since its welcome, it stays half-open, and the client repeats the packet.
    #[cold]
    pub(super) fn confirm(&mut self, id: EntryId, from: SocketAddr, stamp: Instant) -> Option<TunnelId> {
        let place = self.table.free_place(self.tenant.geometry.tunnels)?;
        let Stage::Answering(attempt) = self.table.get(id)? else { return None };
        let session = attempt.session.take_if(|_| attempt.hello_from.1 == from)?;
        let (role, rtt) = (Role::Server { key: attempt.key }, stamp.since(attempt.reply_at));
        let tunnel = Established { role, peer: from, terms: session.terms, rtt };
        self.events.push_back(HandshakeEvent::TunnelUp(place, Box::new(tunnel)));
        self.server.forget(id, attempt);
        self.table.take_place(id);
        self.table.establish(place, session);
        Some(place)
    }

    pub(super) fn finish_answer(&mut self, id: EntryId, result: TaskResult) {
        if let (Some(Stage::Answering(attempt)), TaskResult::HelloAnswered(welcome, session)) =
            (self.table.get(id), result)
        {
            self.server.reply(attempt.reply_at, attempt.hello_from.1, welcome);
            match (session, attempt.room.tunnel.and(attempt.room.lane)) {
                (Ok(session), _) => {
                    (attempt.welcome, attempt.session) = (Some(welcome), Some(session));
                    self.server.half_open.insert(id, attempt.reply_at + HALF_OPEN_LIFE);
                    return self.expire(Instant(0));
                }
                (Err(DialError::Full), Err(limit)) => {
                    self.events.push_back(HandshakeEvent::Refused(limit, attempt.hello_from.1, attempt.key));
                }
                (Err(_), _) => {}
            }
        }
        self.drop_attempt(id);
    }

    pub(super) fn plan_replies(
        &mut self,
        now: Instant,
        quota: usize,
        emit: &mut impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        self.expire(now);
        let due = core::iter::from_fn(|| self.server.replies.pop_front_if(|(due, ..)| *due <= now));
        due.take(quota).map(|(_, to, welcome)| emit(to, &welcome.0)).count()
    }

    /// Drops the half-open entries that are too old or too many.
    fn expire(&mut self, now: Instant) {
        while let Some((&id, &expiry)) = self.server.half_open.first_key_value()
            && (expiry <= now || self.server.half_open.len() > MAX_HALF_OPEN)
        {
            self.drop_attempt(id);
        }
    }

    fn drop_attempt(&mut self, id: EntryId) {
        if let Some(Stage::Answering(attempt)) = self.table.remove(id) {
            self.server.forget(id, &attempt);
        }
    }
}
