//! A client's side of the handshake: it keeps a tunnel up for as long as the guest wants one.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use core::net::SocketAddr;

use pacer_abi::{DialError, Key, MAX_DIALS, MILLIS, Name, Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{REPEAT_PERIOD, Role, Tunnel};
use snow::HandshakeState;

use super::{Gate, News, Stage};
use crate::handshake::{Done, Hello, Task, Ticket, Welcome};

/// A first message is sent this many times. Then the guest hears of the silence, and a new attempt begins.
const HELLOS: u32 = 10;
const AFTER_REFUSAL: Nanos = 2 * SECONDS;
/// Keeps a peer that closes each tunnel at once from drawing a stream of handshakes.
const AFTER_CLOSE: Nanos = 50 * MILLIS;

/// Where the guest wants a tunnel to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    pub(crate) server: SocketAddr,
    pub(crate) key: Key,
    pub(crate) class: Name,
}

struct Dial {
    to: Destination,
    seat: Option<u32>,
    /// When to begin an attempt, or to repeat its message.
    due: Option<Nanos>,
}

pub(super) struct Attempt {
    dial: u32,
    hello: Option<Hello>,
    /// `None` while a job has it.
    state: Option<Box<HandshakeState>>,
    sent: u32,
    first_sent: Nanos,
}

#[derive(Default)]
pub(super) struct Outward {
    dials: BTreeMap<u32, Dial>,
    timers: BTreeSet<(Nanos, u32)>,
}

/// The most heap that dials take, with attempts in this many seats.
pub(super) fn footprint(seats: usize) -> usize {
    seats * size_of::<Attempt>()
        + tree::<(u32, Dial)>(MAX_DIALS)
        + tree::<(Nanos, u32)>(MAX_DIALS)
        + vector::<News>(MAX_DIALS)
}

impl Outward {
    pub(super) fn next_due(&self) -> Option<Nanos> {
        self.timers.first().map(|&(due, _)| due)
    }

    fn set(&mut self, number: u32, seat: Option<u32>, due: Option<Nanos>) {
        let Some(dial) = self.dials.get_mut(&number) else { return };
        if let Some(old) = dial.due {
            self.timers.remove(&(old, number));
        }
        (dial.seat, dial.due) = (seat, due);
        self.timers.extend(due.map(|due| (due, number)));
    }
}

impl Gate {
    /// Begins to keep a tunnel up, and returns whether the number was free.
    pub(crate) fn dial(&mut self, number: u32, to: Destination, now: Nanos) -> bool {
        let free = !self.outward.dials.contains_key(&number);
        if free {
            self.outward.dials.insert(number, Dial { to, seat: None, due: None });
            self.outward.set(number, None, Some(now));
        }
        free
    }

    /// Forgets a dial, and returns its tunnel if that is up and must be closed.
    pub(crate) fn hang_up(&mut self, number: u32) -> Option<u32> {
        let seat = self.outward.dials.get(&number)?.seat;
        self.outward.set(number, None, None);
        self.outward.dials.remove(&number);
        let index = seat?;
        if matches!(self.seats.at(index)?.stage, Stage::Up) {
            return Some(index);
        }
        self.abandon(index);
        None
    }

    /// The number of some dial.
    pub(crate) fn any_dial(&self) -> Option<u32> {
        self.outward.dials.keys().next().copied()
    }

    /// Takes in what may be a server's reply.
    pub(crate) fn on_welcome(&mut self, packet: &[u8]) {
        if let Some((welcome, name)) = Welcome::parse(packet)
            && let Some((ticket, seat)) = self.seats.named(name)
            && let Stage::Dialling(attempt) = &mut seat.stage
            && let Some(state) = attempt.state.take()
        {
            self.tasks.push_back((ticket, Task::Finish { state, welcome, offer: self.offer(ticket) }));
        }
    }

    pub(super) fn redial(&mut self, number: u32, index: u32, now: Nanos) {
        // The guest may have hung up, and even given the number to another dial.
        if self.outward.dials.get(&number).is_some_and(|dial| dial.seat == Some(index)) {
            self.outward.set(number, None, Some(now + AFTER_CLOSE));
        }
    }

    pub(super) fn finish_dial(&mut self, ticket: Ticket, done: Done, now: Nanos) {
        let Some(seat) = self.seats.get(ticket) else { return };
        let Stage::Dialling(attempt) = &mut seat.stage else { return };
        let number = attempt.dial;
        let Some(dial) = self.outward.dials.get(&number) else { return };
        match done {
            Done::Greeted(hello, state) => {
                (attempt.hello, attempt.state) = (Some(hello), Some(state));
                self.outward.set(number, Some(ticket.index), Some(now));
            }
            Done::Finished(Ok(agreement)) => {
                let (role, rtt) = (Role::Client { dial: number }, now.saturating_sub(attempt.first_sent));
                let tunnel = Tunnel::new(role, dial.to.server, agreement.terms, rtt, now);
                self.news.push_back(News::Up(ticket.index, Box::new(tunnel)));
                (seat.stage, seat.agreement) = (Stage::Up, Some(agreement));
                self.outward.set(number, Some(ticket.index), None);
            }
            Done::Finished(Err(error)) => self.fail(number, error, now + AFTER_REFUSAL),
            Done::Failed(Some(state)) => attempt.state = Some(state),
            Done::Failed(None) | Done::Answered(..) => {
                self.fail(number, DialError::Silence, now + AFTER_REFUSAL)
            }
        }
    }

    pub(super) fn plan_dials(
        &mut self,
        now: Nanos,
        quota: usize,
        emit: &mut impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        let mut sent = 0;
        for _ in 0..quota {
            let Some(&(_, number)) = self.outward.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            let Dial { to, seat, .. } = self.outward.dials[&number];
            match seat.and_then(|index| self.seats.at(index)).map(|seat| &mut seat.stage) {
                Some(Stage::Dialling(attempt)) if attempt.sent < HELLOS => {
                    if attempt.sent == 0 {
                        attempt.first_sent = now;
                    }
                    attempt.sent += 1;
                    sent += attempt.hello.iter().map(|hello| emit(to.server, &hello.0)).count();
                    self.outward.set(number, seat, Some(now + REPEAT_PERIOD));
                }
                Some(_) => self.fail(number, DialError::Silence, now),
                None => self.begin(number, to, now),
            }
        }
        sent
    }

    fn begin(&mut self, number: u32, to: Destination, now: Nanos) {
        if self.seats.vacancy() >= self.tenant.geometry.tunnels {
            return self.fail(number, DialError::Full, now + AFTER_REFUSAL);
        }
        let attempt = Attempt { dial: number, hello: None, state: None, sent: 0, first_sent: now };
        let ticket = self.seats.take(Stage::Dialling(Box::new(attempt)));
        self.tasks
            .push_back((ticket, Task::Greet { key: to.key, class: to.class, offer: self.offer(ticket) }));
        self.outward.set(number, Some(ticket.index), None);
    }

    fn fail(&mut self, number: u32, error: DialError, retry: Nanos) {
        if let Some(index) = self.outward.dials.get(&number).and_then(|dial| dial.seat) {
            self.abandon(index);
        }
        self.outward.set(number, None, Some(retry));
        self.news.push_back(News::DialFailed(number, error));
    }

    /// Frees an attempt's seat, with any job that has not started, so that tasks never outnumber seats.
    fn abandon(&mut self, index: u32) {
        self.seats.leave(index);
        self.tasks.retain(|(ticket, _)| ticket.index != index);
    }
}
