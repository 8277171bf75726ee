//! A server's side of the handshake.
//!
//! A hello can be a replay, so it gets only one reply of its own size and a half-open entry. The tunnel
//! starts when a packet under the new keys comes from the address that the reply went to.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use core::net::SocketAddr;

use pacer_abi::{Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{Instant, KeyId, Role, Tunnel, TunnelId};

use super::noise::{Hello, Task, TaskResult, Welcome};
use super::{EntryId, HandshakeEvent, Handshakes, Stage};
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
    reply_at: Instant,
    welcome: Option<Welcome>,
}

#[derive(Default)]
pub(super) struct Server {
    /// Every attempt, so that a repeated message costs no key agreement.
    attempts: BTreeMap<HelloFrom, TunnelId>,
    /// The index and the expiry of each half-open entry, by its serial.
    half_open: BTreeMap<u64, (TunnelId, Instant)>,
    replies: VecDeque<(Instant, SocketAddr, Welcome)>,
}

/// The most heap that attempts in this many entries take.
pub(super) fn footprint(entries: usize) -> usize {
    let attempts = entries.min(MAX_UNREAD + MAX_HALF_OPEN);
    attempts * size_of::<Attempt>()
        + tree::<(HelloFrom, TunnelId)>(attempts)
        + tree::<(u64, TunnelId, Instant)>(attempts)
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

    fn forget(&mut self, serial: u64, attempt: &Attempt) {
        self.attempts.remove(&attempt.hello_from);
        self.half_open.remove(&serial);
    }
}

impl Handshakes {
    /// Processes what may be a hello. `has_lane` says whether the planner could start an exchange.
    pub(crate) fn on_hello(
        &mut self,
        packet: &[u8],
        from: SocketAddr,
        stamp: Instant,
        directory: &Arc<Directory>,
        has_lane: bool,
    ) {
        let Some((hello, key_id)) = Hello::parse(packet) else { return };
        let Some(&key) = directory.key(key_id) else { return };
        let (hello_from, reply_at) = ((hello, from), stamp + self.config.handshake_delay);
        if let Some(&tunnel) = self.server.attempts.get(&hello_from) {
            if let Some(Stage::Answering(attempt)) = self.table.at(tunnel).map(|entry| &entry.stage)
                && let Some(welcome) = attempt.welcome
            {
                self.server.reply(reply_at, from, welcome);
            }
        } else if self.server.has_room_for(hello) {
            let attempt = Attempt { hello_from, key: key_id, reply_at, welcome: None };
            let id = self.table.insert(Stage::Answering(Box::new(attempt)));
            self.server.attempts.insert(hello_from, id.tunnel);
            let room = has_lane && id.tunnel.0 < self.tenant.geometry.tunnels;
            let (directory, parameters) = (Arc::clone(directory), self.parameters(id));
            self.tasks.push_back((id, Task::AnswerHello { hello, key, directory, parameters, room }));
        }
    }

    /// Starts a half-open tunnel, if an authentic packet came from its address.
    pub(crate) fn confirm(&mut self, wire_id: u32, from: SocketAddr, stamp: Instant) {
        let Some((id, entry)) = self.table.by_wire_id(wire_id) else { return };
        let (Stage::Answering(attempt), Some(session)) = (&entry.stage, &entry.session) else { return };
        if attempt.hello_from.1 == from {
            let (role, rtt) = (Role::Server { key: attempt.key }, stamp.since(attempt.reply_at));
            let tunnel = Tunnel::new(role, from, session.terms, rtt, stamp);
            self.events.push_back(HandshakeEvent::TunnelUp(id.tunnel, Box::new(tunnel)));
            self.server.forget(id.serial, attempt);
            entry.stage = Stage::Up;
        }
    }

    pub(super) fn finish_answer(&mut self, id: EntryId, result: TaskResult) {
        let Some(entry) = self.table.get(id) else { return };
        if let (Stage::Answering(attempt), TaskResult::HelloAnswered(welcome, session)) =
            (&mut entry.stage, result)
        {
            self.server.reply(attempt.reply_at, attempt.hello_from.1, welcome);
            if session.is_some() {
                (attempt.welcome, entry.session) = (Some(welcome), session);
                self.server.half_open.insert(id.serial, (id.tunnel, attempt.reply_at + HALF_OPEN_LIFE));
                return self.expire(Instant(0));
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
        while let Some((&serial, &(tunnel, expiry))) = self.server.half_open.first_key_value()
            && (expiry <= now || self.server.half_open.len() > MAX_HALF_OPEN)
        {
            self.drop_attempt(EntryId { tunnel, serial });
        }
    }

    fn drop_attempt(&mut self, id: EntryId) {
        if let Some(Stage::Answering(attempt)) = self.table.remove(id.tunnel).map(|entry| entry.stage) {
            self.server.forget(id.serial, &attempt);
        }
    }
}
