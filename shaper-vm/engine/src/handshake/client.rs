//! A client's side of the handshake: it keeps a tunnel up for as long as the guest wants one.
//!
//! While a tunnel's server is not heard, the client sends *probes*: hellos that any server refuses. The refusal shows that the
//! server can be reached, and says where it runs and when it started.
//!
//! A tunnel with a credential also has *renewals*: whole handshakes that give it new keys, every `renew_after`.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;

use pacer_abi::{ClientKey, Credential, DialError, Fault, MAX_DIALS, MILLIS, Name, Nanos, SECONDS};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{DialId, Established, Instant, ProbeAnswer, REPEAT_PERIOD, Role, TunnelId};
use snow::HandshakeState;

use super::credential::{self, Identity, Renewal};
use super::flood::CookieReply;
use super::job::{Task, TaskResult};
use super::message::{Hello, Tag, Welcome};
use super::source_port::{PortChange, SourcePort};
use super::terms::Refusal;
use super::{Emit, EntryId, HandshakeEvent, Handshakes, Stage, shared_key};
use crate::keys::Secret;
use crate::wire::HANDSHAKE_SIZE;

/// A hello is sent this many times. Then the guest is told that no answer came, and a new attempt begins.
const MAX_HELLOS: u32 = 10;
const RETRY_AFTER_REFUSAL: Nanos = 2 * SECONDS;
/// Keeps a peer that closes each tunnel at once from causing a stream of handshakes.
const RETRY_AFTER_CLOSE: Nanos = 50 * MILLIS;
/// Probes and renewals that may be under way at once.
pub(super) const MAX_UNPLACED: usize = 16;
/// Unanswered probes after which the next takes a new port. A server that cannot hear its client still sends heartbeats, which
/// cut each probe short.
const PROBES_PER_PORT: u8 = 2;

/// Where the guest wants a tunnel to.
pub(crate) struct Destination {
    server: SocketAddr,
    pub(super) class: Name,
    /// The shared key, or the credential's secret.
    pub(super) secret: Secret,
    /// The rest of the credential. It is larger than all else here, and a shared key needs no room for it.
    pub(super) identity: Option<Box<Identity>>,
}

impl Destination {
    pub(crate) fn new(server: SocketAddr, key: &ClientKey, class: Name) -> Self {
        let (secret, identity) = match *key {
            ClientKey::Shared(key) => (key, None),
            ClientKey::Credential(Credential { server, claims, secret, service }) => {
                (secret, Some(Box::new(Identity { server, claims, service })))
            }
        };
        Self { server, class, secret: Secret(secret.0), identity }
    }
}

struct Dial {
    /// Shared with jobs, so that the key has one copy.
    to: Arc<Destination>,
    tunnel: Option<DialledTunnel>,
    /// The entry of the attempt, the probe or the renewal that is under way.
    entry: Option<EntryId>,
    /// When to begin an attempt, or to repeat its message.
    due: Option<Instant>,
}

#[derive(Clone, Copy)]
struct DialledTunnel {
    id: TunnelId,
    since: Instant,
    /// Whether its server has been heard lately.
    is_alive: bool,
    /// Probes in a row that have had no answer.
    unanswered: u8,
    /// When its next renewal is due, if it has a credential.
    renew_at: Option<Instant>,
}

/// What a handshake is for.
#[derive(Clone, Copy)]
enum Goal {
    /// A new tunnel, in this place.
    Tunnel(TunnelId),
    Probe,
    Renewal(Renewal),
}

pub(super) struct Attempt {
    dial: DialId,
    is_renewal: bool,
    hello: Option<Hello>,
    /// `None` while a job has it.
    state: Option<Box<HandshakeState>>,
    sent: u32,
    first_sent: Instant,
    /// Whether any of its hellos left from another port than the one on which a tunnel last worked.
    was_away: bool,
}

/// The dials, by number. A tree would take over twice the room.
#[derive(Default)]
struct Dials(Vec<Option<Dial>>);

impl Dials {
    fn get(&self, number: DialId) -> Option<&Dial> {
        self.0.get(number.0 as usize)?.as_ref()
    }

    fn get_mut(&mut self, number: DialId) -> Option<&mut Dial> {
        self.0.get_mut(number.0 as usize)?.as_mut()
    }

    /// The room for a new dial, unless its number is too large or in use.
    fn vacancy(&mut self, number: DialId) -> Option<&mut Option<Dial>> {
        let index = Some(number.0 as usize).filter(|&index| index < MAX_DIALS)?;
        if self.0.len() <= index {
            self.0.reserve_exact((index + 1).next_power_of_two() - self.0.len());
            self.0.resize_with(index + 1, || None);
        }
        Some(&mut self.0[index]).filter(|room| room.is_none())
    }

    fn remove(&mut self, number: DialId) -> Option<Dial> {
        self.0.get_mut(number.0 as usize)?.take()
    }
}

#[derive(Default)]
pub(super) struct Client {
    dials: Dials,
    timers: BTreeSet<(Instant, DialId)>,
    /// The attempts with a credential, by the MAC of their hello.
    by_mac: BTreeMap<Tag, EntryId>,
    /// Probes and renewals that are under way. They take no tunnel's place.
    unplaced: usize,
    port: SourcePort,
}

/// The most heap that dials take, with attempts in this many entries.
pub(super) fn footprint(entries: usize) -> usize {
    tree::<(Tag, EntryId)>(entries)
        + MAX_DIALS * size_of::<(Destination, [usize; 2], Identity)>()
        + vector::<Option<Dial>>(MAX_DIALS)
        + tree::<(Instant, DialId)>(MAX_DIALS)
        + vector::<HandshakeEvent>(MAX_DIALS)
}

impl Client {
    pub(super) fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    fn set(&mut self, number: DialId, entry: Option<EntryId>, due: Option<Instant>) {
        let Some(dial) = self.dials.get_mut(number) else { return };
        if let Some(old) = dial.due {
            self.timers.remove(&(old, number));
        }
        (dial.entry, dial.due) = (entry, due);
        self.timers.extend(due.map(|due| (due, number)));
    }

    fn forget(&mut self, attempt: &Attempt) {
        attempt.hello.iter().for_each(|hello| _ = self.by_mac.remove(&hello.mac()));
    }
}

impl Handshakes {
    /// Begins to keep a tunnel up. It is a fault if the number is too large or in use.
    pub(crate) fn dial(&mut self, number: DialId, to: Destination, now: Instant) -> Result<(), Fault> {
        let room = self.client.dials.vacancy(number).ok_or(Fault::Command)?;
        *room = Some(Dial { to: Arc::new(to), tunnel: None, entry: None, due: None });
        self.client.set(number, None, Some(now));
        Ok(())
    }

    /// Forgets a dial, and returns its tunnel if that is up and must be closed.
    pub(crate) fn hang_up(&mut self, number: DialId) -> Option<TunnelId> {
        self.stop_attempt(number, None);
        let tunnel = self.client.dials.remove(number)?.tunnel?;
        if tunnel.is_alive {
            self.client.port.on_not_working(false);
        }
        Some(tunnel.id)
    }

    pub(crate) fn take_port_change(&mut self) -> Option<PortChange> {
        self.client.port.take_change()
    }

    /// Has a tunnel that another replica's answer puts in doubt try the port on which it last worked.
    pub(crate) fn try_old_port(&mut self) {
        self.client.port.go_back();
    }

    /// Starts or stops the probes of a dial's tunnel.
    pub(crate) fn set_alive(
        &mut self,
        number: DialId,
        id: TunnelId,
        is_alive: bool,
        rtt: Nanos,
        now: Instant,
    ) {
        if let Some(tunnel) = self.dialled(number, id).filter(|tunnel| tunnel.is_alive != is_alive) {
            tunnel.is_alive = is_alive;
            let next = if is_alive { tunnel.renew_at } else { Some(now) };
            self.client.port.rtt = rtt;
            if is_alive {
                self.client.port.on_working();
            } else {
                self.client.port.on_not_working(true);
            }
            self.stop_attempt(number, next);
        }
    }

    /// The guest may have hung up, and even given the number to another dial.
    fn dialled(&mut self, number: DialId, id: TunnelId) -> Option<&mut DialledTunnel> {
        self.client.dials.get_mut(number)?.tunnel.as_mut().filter(|tunnel| tunnel.id == id)
    }

    /// The numbers of all dials, and unused ones.
    pub(crate) fn dial_numbers(&self) -> impl Iterator<Item = DialId> + use<> {
        (0..).map(DialId).take(self.client.dials.0.len())
    }

    /// Processes what may be a server's reply.
    pub(crate) fn on_welcome(&mut self, packet: &[u8]) {
        if let Some((welcome, id)) = self.addressee(packet)
            && let Some(Stage::Dialling(_, attempt)) = self.table.get(id)
            && let Some(state) = attempt.state.take()
        {
            let (is_renewal, parameters) = (attempt.is_renewal, self.parameters(id));
            self.tasks.push_back((id, Task::ReadWelcome { state, welcome, parameters, is_renewal }));
        }
    }

    /// A welcome, and the attempt that it is for. That is always of the same kind of handshake.
    fn addressee(&mut self, packet: &[u8]) -> Option<(Welcome, EntryId)> {
        if let Some((welcome, mac)) = credential::parse_welcome(packet) {
            return Some((welcome, *self.client.by_mac.get(&mac)?));
        }
        let (welcome, wire_id) = shared_key::parse_welcome(packet)?;
        let id = self.table.by_wire_id(wire_id)?;
        let Stage::Dialling(_, attempt) = self.table.get(id)? else { return None };
        self.client.dials.get(attempt.dial)?.to.identity.is_none().then_some((welcome, id))
    }

    /// Processes what may be a cookie. Only the first hurries its hello, so that forged ones cause no stream of hellos.
    pub(crate) fn on_cookie(&mut self, packet: &[u8], now: Instant) {
        if let Some(CookieReply { mac, cookie: cookie @ 1.. }) = CookieReply::parse(packet)
            && let Some(&id) = self.client.by_mac.get(&mac)
            && let Some(Stage::Dialling(_, attempt)) = self.table.get(id)
            && let Some(hello) = &mut attempt.hello
        {
            if hello.cookie() == 0 {
                attempt.sent = attempt.sent.min(MAX_HELLOS - 1);
                self.client.set(attempt.dial, Some(id), Some(now));
            }
            hello.set_cookie(cookie);
            self.client.port.on_answer(now);
        }
    }

    pub(super) fn redial(&mut self, number: DialId, ended: TunnelId, now: Instant) {
        let dial = self.client.dials.get_mut(number);
        if let Some(tunnel) = dial.and_then(|dial| dial.tunnel.take_if(|tunnel| tunnel.id == ended)) {
            if tunnel.is_alive {
                self.client.port.on_not_working(true);
            }
            self.client.port.on_tunnel_down(now);
            self.stop_attempt(number, Some(now + RETRY_AFTER_CLOSE));
        }
    }

    pub(super) fn finish_dial(&mut self, id: EntryId, result: TaskResult, now: Instant) {
        let period = self.renewal_period();
        let Some(&mut Stage::Dialling(place, ref mut attempt)) = self.table.get(id) else { return };
        let (number, elapsed, was_repeated) = (attempt.dial, now.since(attempt.first_sent), attempt.sent > 1);
        let Some(dial) = self.client.dials.get_mut(number) else { return };
        let renew_at = dial.to.identity.as_ref().map(|_| now + period);
        match (result, place, dial.tunnel) {
            (TaskResult::HelloWritten(hello, state), ..) => {
                (attempt.hello, attempt.state) = (Some(hello), Some(state));
                if dial.to.identity.is_some() {
                    self.client.by_mac.insert(hello.mac(), id);
                }
                self.client.set(number, Some(id), Some(now));
            }
            (TaskResult::WelcomeRead(terms, session), Some(place), _) => {
                let tunnel = Established {
                    role: Role::Client { dial: number },
                    peer: dial.to.server,
                    terms,
                    rtt: elapsed,
                };
                dial.tunnel =
                    Some(DialledTunnel { id: place, since: now, is_alive: true, unanswered: 0, renew_at });
                self.client.forget(attempt);
                self.client.port.rtt = elapsed;
                self.client.port.on_working();
                self.events.push_back(HandshakeEvent::TunnelUp(place, Box::new(tunnel)));
                self.table.establish(place, session);
                self.client.set(number, None, renew_at);
            }
            (TaskResult::Renewed(chains, generations), None, Some(tunnel)) => {
                dial.tunnel = Some(DialledTunnel { renew_at, ..tunnel });
                self.table
                    .session(tunnel.id)
                    .into_iter()
                    .for_each(|session| session.keys.adopt(&chains, generations));
                self.stop_attempt(number, renew_at);
            }
            (TaskResult::RefusalRead(Refusal { uptime, site, .. }), None, Some(tunnel))
                if !attempt.is_renewal =>
            {
                dial.tunnel = Some(DialledTunnel { unanswered: 0, ..tunnel });
                // The refusal left at some time since the first hello. If that leaves a doubt, a new probe will not.
                let age = now.since(tunnel.since);
                let started = uptime.filter(|&uptime| uptime.saturating_add(elapsed) < age);
                let is_in_doubt =
                    was_repeated && started.is_none() && uptime.is_some_and(|uptime| uptime < age);
                let answer = ProbeAnswer { site, started, is_by_own_port: !attempt.was_away };
                self.client.port.on_answer(now);
                self.events.push_back(HandshakeEvent::ProbeAnswered(tunnel.id, answer));
                self.stop_attempt(number, is_in_doubt.then_some(now));
            }
            (TaskResult::RefusalRead(refusal), ..) => {
                self.client.port.on_answer(now);
                self.fail_attempt(number, refusal, now + RETRY_AFTER_REFUSAL)
            }
            (TaskResult::Failed(Some(state)), ..) => attempt.state = Some(state),
            _ => self.fail_attempt(number, DialError::Silence, now + RETRY_AFTER_REFUSAL),
        }
    }

    pub(super) fn plan_dials(&mut self, now: Instant, quota: usize, emit: &mut impl Emit) -> usize {
        let mut sent = 0;
        for _ in 0..quota {
            let Some(&(_, number)) = self.client.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            let &Dial { ref to, entry, tunnel, .. } =
                self.client.dials.get(number).expect("a dial's timer ends before it does");
            match entry.and_then(|id| self.table.get(id)) {
                // A server answers one hello at only a few addresses, so each port gets its own.
                Some(_) if self.client.port.search_on(now) => self.stop_attempt(number, Some(now)),
                Some(Stage::Dialling(_, attempt)) if attempt.sent < MAX_HELLOS => {
                    if attempt.sent == 0 {
                        attempt.first_sent = now;
                    }
                    attempt.sent += 1;
                    attempt.was_away |= self.client.port.is_away();
                    sent +=
                        attempt.hello.iter().map(|hello| emit(to.server, &hello.0, HANDSHAKE_SIZE)).count();
                    let due =
                        self.client.port.on_hello(now).into_iter().fold(now + REPEAT_PERIOD, Instant::min);
                    self.client.set(number, entry, Some(due));
                }
                Some(_) => {
                    self.client.port.change(now);
                    self.fail_attempt(number, DialError::Silence, now);
                }
                None if tunnel.is_none() => self.begin_attempt(number, now),
                None if self.client.unplaced == MAX_UNPLACED => {
                    self.client.set(number, None, Some(now + REPEAT_PERIOD))
                }
                None if tunnel.is_some_and(|tunnel| tunnel.is_alive) => self.begin_renewal(number, now),
                None => self.begin_probe(number, now),
            }
        }
        sent
    }

    fn begin_attempt(&mut self, number: DialId, now: Instant) {
        let Some(place) = self.table.free_place(self.tenant.geometry.tunnels) else {
            return self.fail_attempt(number, DialError::Full, now + RETRY_AFTER_REFUSAL);
        };
        self.client.port.change(now);
        self.begin_handshake(number, Goal::Tunnel(place), now);
    }

    fn begin_probe(&mut self, number: DialId, now: Instant) {
        if let Some(tunnel) = self.client.dials.get_mut(number).and_then(|dial| dial.tunnel.as_mut()) {
            let is_stuck = tunnel.unanswered == PROBES_PER_PORT;
            tunnel.unanswered = if is_stuck { 1 } else { tunnel.unanswered + 1 };
            if is_stuck {
                self.client.port.change(now);
            }
        }
        self.begin_handshake(number, Goal::Probe, now);
    }

    fn begin_renewal(&mut self, number: DialId, now: Instant) {
        self.client.set(number, None, Some(now + REPEAT_PERIOD));
        let Some(tunnel) = self.client.dials.get(number).and_then(|dial| dial.tunnel) else {
            return;
        };
        // A server keeps only its latest offer, so the last renewal must be seen to have worked.
        let Some(session) = self.table.session(tunnel.id).filter(|session| session.keys.is_settled()) else {
            return;
        };
        let Some(protection) = &mut session.protection else { return };
        protection.renewals += 1;
        let renewal =
            Renewal { number: protection.renewals, wire_id: session.peer_wire_id, token: protection.token };
        self.begin_handshake(number, Goal::Renewal(renewal), now);
    }

    /// Gives a dial an entry, and queues the job that writes its hello.
    fn begin_handshake(&mut self, number: DialId, goal: Goal, now: Instant) {
        let Some(to) = self.client.dials.get(number).map(|dial| Arc::clone(&dial.to)) else { return };
        let (place, renewal) = match goal {
            Goal::Tunnel(place) => (Some(place), None),
            Goal::Probe => (None, None),
            Goal::Renewal(renewal) => (None, Some(renewal)),
        };
        let is_renewal = renewal.is_some();
        let attempt = Attempt {
            dial: number,
            is_renewal,
            hello: None,
            state: None,
            sent: 0,
            first_sent: now,
            was_away: false,
        };
        let id = self.add_entry(Stage::Dialling(place, Box::new(attempt)));
        match place {
            Some(_) => self.table.take_place(id),
            None => self.client.unplaced += 1,
        }
        self.client.set(number, Some(id), None);

        let mut parameters = self.parameters(id);
        if let Goal::Probe = goal {
            // No server has cells so small, so each refuses.
            parameters.cell_size = 0;
        }
        self.tasks.push_back((id, Task::WriteHello { to, parameters, renewal }));
    }

    /// The guest is not told of a probe or a renewal that failed, since it still has its tunnel.
    fn fail_attempt(&mut self, number: DialId, why: impl Into<Refusal>, retry: Instant) {
        let Refusal { error, denial, .. } = why.into();
        self.stop_attempt(number, Some(retry));
        if self.client.dials.get(number).is_some_and(|dial| dial.tunnel.is_none()) {
            self.events.push_back(HandshakeEvent::DialFailed(number, error, denial));
        }
    }

    /// Ends a dial's attempt, probe or renewal, and sets the time of the next. Any job that has not started goes too, so that tasks
    /// never outnumber entries.
    fn stop_attempt(&mut self, number: DialId, next: Option<Instant>) {
        if let Some(id) = self.client.dials.get(number).and_then(|dial| dial.entry) {
            if let Some(Stage::Dialling(place, attempt)) = self.table.remove(id) {
                self.client.unplaced -= usize::from(place.is_none());
                self.client.forget(&attempt);
            }
            self.tasks.retain(|&(task, _)| task != id);
        }
        self.client.set(number, None, next);
    }
}
