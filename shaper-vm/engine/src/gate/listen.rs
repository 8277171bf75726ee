//! A server's side of the handshake.
//!
//! A first message can be a replay, so it earns one reply of its own size and a half-open seat. The tunnel
//! starts when a packet under the new keys comes from the address that the reply went to.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use core::net::SocketAddr;

use pacer_abi::{Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{KeyId, Role, Tunnel};

use super::{Gate, News, Stage};
use crate::directory::Directory;
use crate::handshake::{Done, Hello, Task, Ticket, Welcome};

/// First messages that may wait for key agreement. More are dropped, and their senders repeat them.
pub(super) const MOST_UNREAD: usize = 64;
/// Seats for one message from different addresses, so that replays of it cannot push other clients out.
const MOST_COPIES: usize = 2;
/// Half-open seats. The oldest gives way.
const MOST_HALF_OPEN: usize = 256;
const HALF_OPEN_LIFE: Nanos = 10 * SECONDS;
const MOST_REPLIES: usize = 256;

/// A first message, and where it came from.
type Visit = (Hello, SocketAddr);

pub(super) struct Attempt {
    visit: Visit,
    key: KeyId,
    reply_at: Nanos,
    welcome: Option<Welcome>,
}

#[derive(Default)]
pub(super) struct Inward {
    /// Every attempt, so that a repeated message costs no key agreement.
    visits: BTreeMap<Visit, u32>,
    /// The index and the expiry of each half-open seat, by its serial.
    half_open: BTreeMap<u64, (u32, Nanos)>,
    replies: VecDeque<(Nanos, SocketAddr, Welcome)>,
}

/// The most heap that attempts in this many seats take.
pub(super) fn footprint(seats: usize) -> usize {
    let attempts = seats.min(MOST_UNREAD + MOST_HALF_OPEN);
    attempts * size_of::<Attempt>()
        + tree::<(Visit, u32)>(attempts)
        + tree::<(u64, u32, Nanos)>(attempts)
        + vector::<(Nanos, SocketAddr, Welcome)>(MOST_REPLIES)
}

impl Inward {
    pub(super) fn next_due(&self) -> Option<Nanos> {
        self.replies.front().map(|&(due, ..)| due)
    }

    fn has_room_for(&self, hello: Hello) -> bool {
        let from_any = self.visits.range((hello, SocketAddr::from(([0; 4], 0)))..);
        let copies = from_any.take_while(|((other, _), _)| *other == hello).take(MOST_COPIES).count();
        copies < MOST_COPIES && self.visits.len() - self.half_open.len() < MOST_UNREAD
    }

    fn reply(&mut self, due: Nanos, to: SocketAddr, welcome: Welcome) {
        if self.replies.len() < MOST_REPLIES {
            self.replies.push_back((due, to, welcome));
        }
    }

    fn forget(&mut self, serial: u64, attempt: &Attempt) {
        self.visits.remove(&attempt.visit);
        self.half_open.remove(&serial);
    }
}

impl Gate {
    /// Takes in what may be a first message. `has_lane` says whether the planner could start an exchange.
    pub(crate) fn on_hello(
        &mut self,
        packet: &[u8],
        from: SocketAddr,
        stamp: Nanos,
        directory: &Arc<Directory>,
        has_lane: bool,
    ) {
        let Some((hello, id)) = Hello::parse(packet) else { return };
        let Some(&key) = directory.key(id) else { return };
        let (visit, reply_at) = ((hello, from), stamp + self.config.handshake_delay);
        if let Some(&index) = self.inward.visits.get(&visit) {
            if let Some(Stage::Answering(attempt)) = self.seats.at(index).map(|seat| &seat.stage)
                && let Some(welcome) = attempt.welcome
            {
                self.inward.reply(reply_at, from, welcome);
            }
        } else if self.inward.has_room_for(hello) {
            let attempt = Attempt { visit, key: id, reply_at, welcome: None };
            let ticket = self.seats.take(Stage::Answering(Box::new(attempt)));
            self.inward.visits.insert(visit, ticket.index);
            let room = has_lane && ticket.index < self.tenant.geometry.tunnels;
            let (directory, offer) = (Arc::clone(directory), self.offer(ticket));
            self.tasks.push_back((ticket, Task::Answer { hello, key, directory, offer, room }));
        }
    }

    /// Starts a half-open tunnel, if an authentic packet came from its address.
    pub(crate) fn confirm(&mut self, name: u32, from: SocketAddr, stamp: Nanos) {
        let Some((ticket, seat)) = self.seats.named(name) else { return };
        let (Stage::Answering(attempt), Some(agreement)) = (&seat.stage, &seat.agreement) else { return };
        if attempt.visit.1 == from {
            let (role, rtt) = (Role::Server { key: attempt.key }, stamp.saturating_sub(attempt.reply_at));
            let tunnel = Tunnel::new(role, from, agreement.terms, rtt, stamp);
            self.news.push_back(News::Up(ticket.index, Box::new(tunnel)));
            self.inward.forget(ticket.serial, attempt);
            seat.stage = Stage::Up;
        }
    }

    pub(super) fn finish_answer(&mut self, ticket: Ticket, done: Done) {
        let Some(seat) = self.seats.get(ticket) else { return };
        if let (Stage::Answering(attempt), Done::Answered(welcome, agreement)) = (&mut seat.stage, done) {
            self.inward.reply(attempt.reply_at, attempt.visit.1, welcome);
            if agreement.is_some() {
                (attempt.welcome, seat.agreement) = (Some(welcome), agreement);
                self.inward
                    .half_open
                    .insert(ticket.serial, (ticket.index, attempt.reply_at + HALF_OPEN_LIFE));
                return self.expire(0);
            }
        }
        self.dismiss(ticket);
    }

    pub(super) fn plan_replies(
        &mut self,
        now: Nanos,
        quota: usize,
        emit: &mut impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        self.expire(now);
        let due = core::iter::from_fn(|| self.inward.replies.pop_front_if(|(due, ..)| *due <= now));
        due.take(quota).map(|(_, to, welcome)| emit(to, &welcome.0)).count()
    }

    /// Drops the half-open seats that are too old or too many.
    fn expire(&mut self, now: Nanos) {
        while let Some((&serial, &(index, expiry))) = self.inward.half_open.first_key_value()
            && (expiry <= now || self.inward.half_open.len() > MOST_HALF_OPEN)
        {
            self.dismiss(Ticket { index, serial });
        }
    }

    fn dismiss(&mut self, ticket: Ticket) {
        if let Some(Stage::Answering(attempt)) = self.seats.leave(ticket.index).map(|seat| seat.stage) {
            self.inward.forget(ticket.serial, &attempt);
        }
    }
}
