//! A client's side of the handshake: it keeps a tunnel up for as long as the guest wants one.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use core::net::SocketAddr;

use pacer_abi::{DialError, MAX_DIALS, MILLIS, Name, Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{DialId, Instant, REPEAT_PERIOD, Role, Tunnel, TunnelId};
use snow::HandshakeState;

use super::noise::{Hello, Task, TaskResult, Welcome};
use super::{EntryId, HandshakeEvent, Handshakes, Stage};
use crate::keys::Secret;

/// A hello is sent this many times. Then the guest is told that no answer came, and a new attempt begins.
const MAX_HELLOS: u32 = 10;
const RETRY_AFTER_REFUSAL: Nanos = 2 * SECONDS;
/// Keeps a peer that closes each tunnel at once from causing a stream of handshakes.
const RETRY_AFTER_CLOSE: Nanos = 50 * MILLIS;

/// Where the guest wants a tunnel to.
pub(crate) struct Destination {
    pub(crate) server: SocketAddr,
    pub(crate) key: Secret,
    pub(crate) class: Name,
}

struct Dial {
    /// Shared with jobs, so that the key has one copy.
    to: Arc<Destination>,
    entry: Option<EntryId>,
    /// When to begin an attempt, or to repeat its message.
    due: Option<Instant>,
}

pub(super) struct Attempt {
    dial: DialId,
    hello: Option<Hello>,
    /// `None` while a job has it.
    state: Option<Box<HandshakeState>>,
    sent: u32,
    first_sent: Instant,
}

#[derive(Default)]
pub(super) struct Client {
    dials: BTreeMap<DialId, Dial>,
    timers: BTreeSet<(Instant, DialId)>,
}

/// The most heap that dials take, with attempts in this many entries.
pub(super) fn footprint(entries: usize) -> usize {
    entries * size_of::<Attempt>()
        + MAX_DIALS * size_of::<(Destination, [usize; 2])>()
        + tree::<(DialId, Dial)>(MAX_DIALS)
        + tree::<(Instant, DialId)>(MAX_DIALS)
        + vector::<HandshakeEvent>(MAX_DIALS)
}

impl Client {
    pub(super) fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    fn set(&mut self, number: DialId, entry: Option<EntryId>, due: Option<Instant>) {
        let Some(dial) = self.dials.get_mut(&number) else { return };
        if let Some(old) = dial.due {
            self.timers.remove(&(old, number));
        }
        (dial.entry, dial.due) = (entry, due);
        self.timers.extend(due.map(|due| (due, number)));
    }
}

impl Handshakes {
    /// Begins to keep a tunnel up, and returns whether the number was free.
    pub(crate) fn dial(&mut self, number: DialId, to: Destination, now: Instant) -> bool {
        let free = !self.client.dials.contains_key(&number);
        if free {
            self.client.dials.insert(number, Dial { to: Arc::new(to), entry: None, due: None });
            self.client.set(number, None, Some(now));
        }
        free
    }

    /// Forgets a dial, and returns its tunnel if that is up and must be closed.
    pub(crate) fn hang_up(&mut self, number: DialId) -> Option<TunnelId> {
        let entry = self.client.dials.get(&number)?.entry;
        self.client.set(number, None, None);
        self.client.dials.remove(&number);
        if let &mut Stage::Up(tunnel) = self.table.get(entry?)? {
            return Some(tunnel);
        }
        self.abandon_attempt(entry?);
        None
    }

    /// The number of some dial.
    pub(crate) fn any_dial(&self) -> Option<DialId> {
        self.client.dials.keys().next().copied()
    }

    /// Processes what may be a server's reply.
    pub(crate) fn on_welcome(&mut self, packet: &[u8]) {
        if let Some((welcome, wire_id)) = Welcome::parse(packet)
            && let Some(id) = self.table.by_wire_id(wire_id)
            && let Some(Stage::Dialling(_, attempt)) = self.table.get(id)
            && let Some(state) = attempt.state.take()
        {
            self.tasks.push_back((id, Task::ReadWelcome { state, welcome, parameters: self.parameters(id) }));
        }
    }

    pub(super) fn redial(&mut self, number: DialId, ended: EntryId, now: Instant) {
        // The guest may have hung up, and even given the number to another dial.
        if self.client.dials.get(&number).is_some_and(|dial| dial.entry == Some(ended)) {
            self.client.set(number, None, Some(now + RETRY_AFTER_CLOSE));
        }
    }

    pub(super) fn finish_dial(&mut self, id: EntryId, result: TaskResult, now: Instant) {
        let Some(&mut Stage::Dialling(place, ref mut attempt)) = self.table.get(id) else { return };
        let number = attempt.dial;
        let Some(dial) = self.client.dials.get(&number) else { return };
        match result {
            TaskResult::HelloWritten(hello, state) => {
                (attempt.hello, attempt.state) = (Some(hello), Some(state));
                self.client.set(number, Some(id), Some(now));
            }
            TaskResult::WelcomeRead(Ok(session)) => {
                let (role, rtt) = (Role::Client { dial: number }, now.since(attempt.first_sent));
                let tunnel = Tunnel::new(role, dial.to.server, session.terms, rtt, now);
                self.events.push_back(HandshakeEvent::TunnelUp(place, Box::new(tunnel)));
                self.table.establish(place, session);
                self.client.set(number, Some(id), None);
            }
            TaskResult::WelcomeRead(Err(error)) => {
                self.fail_attempt(number, error, now + RETRY_AFTER_REFUSAL)
            }
            TaskResult::Failed(Some(state)) => attempt.state = Some(state),
            TaskResult::Failed(None) | TaskResult::HelloAnswered(..) => {
                self.fail_attempt(number, DialError::Silence, now + RETRY_AFTER_REFUSAL)
            }
        }
    }

    pub(super) fn plan_dials(
        &mut self,
        now: Instant,
        quota: usize,
        emit: &mut impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        let mut sent = 0;
        for _ in 0..quota {
            let Some(&(_, number)) = self.client.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            let Dial { ref to, entry, .. } = self.client.dials[&number];
            match entry.and_then(|id| self.table.get(id)) {
                Some(Stage::Dialling(_, attempt)) if attempt.sent < MAX_HELLOS => {
                    if attempt.sent == 0 {
                        attempt.first_sent = now;
                    }
                    attempt.sent += 1;
                    sent += attempt.hello.iter().map(|hello| emit(to.server, &hello.0)).count();
                    self.client.set(number, entry, Some(now + REPEAT_PERIOD));
                }
                Some(_) => self.fail_attempt(number, DialError::Silence, now),
                None => self.begin_attempt(number, Arc::clone(to), now),
            }
        }
        sent
    }

    fn begin_attempt(&mut self, number: DialId, to: Arc<Destination>, now: Instant) {
        let Some(place) = self.table.free_place(self.tenant.geometry.tunnels) else {
            return self.fail_attempt(number, DialError::Full, now + RETRY_AFTER_REFUSAL);
        };
        let attempt = Attempt { dial: number, hello: None, state: None, sent: 0, first_sent: now };
        let id = self.add_entry(Stage::Dialling(place, Box::new(attempt)));
        self.table.take_place(id);
        self.tasks.push_back((id, Task::WriteHello { to, parameters: self.parameters(id) }));
        self.client.set(number, Some(id), None);
    }

    fn fail_attempt(&mut self, number: DialId, error: DialError, retry: Instant) {
        if let Some(id) = self.client.dials.get(&number).and_then(|dial| dial.entry) {
            self.abandon_attempt(id);
        }
        self.client.set(number, None, Some(retry));
        self.events.push_back(HandshakeEvent::DialFailed(number, error));
    }

    /// Frees an attempt's entry, with any job that has not started, so that tasks never outnumber entries.
    fn abandon_attempt(&mut self, id: EntryId) {
        self.table.remove(id);
        self.tasks.retain(|&(task, _)| task != id);
    }
}
