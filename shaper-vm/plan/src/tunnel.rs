//! A tunnel's public state: its path, its windows and the times of its notes.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::mem::offset_of;
use core::net::SocketAddr;
use core::ops::Range;

use pacer_vocabulary::{Class, ClassOptions, Congestion, Ending, MILLIS, Nanos, Schedule};

use crate::ack_frequency::{self, CELLS_PER_NOTE};
use crate::exchange::Exchange;
use crate::follow_up::FollowUpGrid;
use crate::lane_table::LaneTable;
use crate::liveness::Liveness;
use crate::number_set::NumberSet;
use crate::packet::NUMBER_SPACE;
use crate::received::ReceivedCells;
use crate::recovery::Recovery;
use crate::requests::Requests;
use crate::rtt::RttEstimator;
use crate::{
    ClientId, ControlFrame, Credit, DialId, Form, Instant, Label, LaneId, PublicDirectory, Settings, TunnelId,
};

/// A client repeats its hello, and then its first note, this often until the server answers.
pub const REPEAT_PERIOD: Nanos = 400 * MILLIS;
/// A long path needs fewer notes, and its way back is often narrow. So cells that come in order wait for their
/// acknowledgement for a sixteenth of a round trip, up to this. A peer's probe timeout allows for more.
const MAX_ACK_DELAY: Nanos = 10 * MILLIS;
/// The extra notes that follow each exchange. They carry the closes and confirmations that follow a response, so
/// that room for those grows with the number of exchanges.
const TRAILING_NOTES: u32 = 3;
const MAX_TRAILING_NOTES: u32 = 2048;
/// The guess at a round trip after a handshake that took so long that a message may have been repeated.
const UNKNOWN_RTT: Nanos = 100 * MILLIS;
/// The least time between two challenges.
const CHALLENGE_PERIOD: Nanos = 10 * MILLIS;

/// A shared key's public name, or the digest of the name in a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(pub u64);

/// What a handshake negotiates, as one end sees it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Terms {
    /// The newest version of the protocol that both ends speak.
    pub version: u8,
    /// The class that the client named.
    pub class: Class,
    /// Its options.
    pub options: ClassOptions,
    /// The time between notes while the tunnel is idle.
    pub heartbeat: Nanos,
    /// How many exchanges the client may run at once.
    pub exchanges: u32,
    /// The longest that the peer delays an acknowledgement.
    pub peer_ack_delay: Nanos,
    /// Where the server runs, or 0 if it does not say. See [`ProbeAnswer`](crate::ProbeAnswer).
    pub site: u64,
    /// A cell's UDP payload.
    pub cell_size: usize,
}

/// Which end of a tunnel this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "a variant's comment covers its field")]
pub enum Role {
    /// It was dialled, under the guest's number.
    Client { dial: DialId },
    /// It was accepted, under this key.
    Server { key: KeyId },
}

/// What a handshake has established.
#[derive(Clone, Copy, Debug)]
pub struct Established {
    /// Which end this is.
    pub role: Role,
    /// The other end's address.
    pub peer: SocketAddr,
    /// What it negotiated.
    pub terms: Terms,
    /// How long it took.
    pub rtt: Nanos,
}

/// A new address of the peer that is being validated (RFC 9000, section 8.2).
#[derive(Debug)]
struct Candidate {
    address: SocketAddr,
    token: u64,
    /// When its challenge is due, if one is.
    due: Option<Instant>,
    /// When the packet that caused its last challenge arrived.
    asked: Instant,
}

/// A tunnel's public state.
#[derive(Debug)]
#[repr(C)]
pub struct Tunnel {
    /// What the handshake negotiated.
    pub terms: Terms,
    /// The other end's validated address.
    pub peer: SocketAddr,
    /// Set when only its closing note is left to send.
    pub(crate) ending: Option<Ending>,
    /// At a client: the server has lanes for the exchanges that are numbered below this.
    pub(crate) credit: u64,
    pub(crate) recovery: Recovery,
    /// Which end this is.
    pub role: Role,
    /// Its client, at a server.
    pub(crate) client: Option<ClientId>,
    pub(crate) received: ReceivedCells,
    pub(crate) liveness: Liveness,
    pub(crate) lanes: LaneTable,
    /// The numbers of all exchanges that ever opened, so that none opens twice.
    pub(crate) opened: NumberSet,
    /// One more than the largest of those.
    pub(crate) opened_end: u64,
    /// A leased tunnel's exchange, while it has no lane.
    pub(crate) dormant: Option<Box<Exchange>>,
    /// Its box, while it has one.
    pub(crate) vacant: Option<Box<Exchange>>,
    /// Since when exchanges have waited for more credit, and none has come.
    pub(crate) parked_since: Option<Instant>,
    /// Lanes that congestion control holds back.
    pub(crate) blocked: VecDeque<LaneId>,
    /// When the first of them may go on, unless it waits for an acknowledgement.
    pub(crate) unblock_at: Option<Instant>,
    pub(crate) requests: Requests,
    pub(crate) follow_up: FollowUpGrid,
    /// Whether it is in the planner's queue for lanes: a client's has a request waiting, and a server's has refused one.
    pub(crate) awaits_lane: bool,
    /// At a client: whether the server has said that `credit` is final.
    pub(crate) is_credit_final: bool,
    /// Whether it is in the planner's queue of notes.
    pub(crate) note_queued: bool,
    notes_sent: u64,
    /// For [`ack_frequency::head_start`].
    seed: u64,
    /// One more than the number of the newest note received.
    pub(crate) next_peer_note: u64,
    last_note: Instant,
    /// When a note is due that acknowledges a cell or answers a challenge.
    reply_due: Option<Instant>,
    /// The cells that have arrived since the last note.
    unacknowledged: u8,
    trailing_notes: u32,
    candidate: Option<Candidate>,
    /// A challenge to answer.
    response: Option<u64>,
}

impl Tunnel {
    /// The bytes that planning a cell uses, which the order of the fields brings together.
    pub(crate) const SENDING: Range<usize> = offset_of!(Self, terms.cell_size)..offset_of!(Self, role);

    pub(crate) fn new(
        id: TunnelId,
        established: Established,
        congestion: Congestion,
        epoch: Nanos,
        now: Instant,
    ) -> Self {
        let Established { role, peer, terms, rtt } = established;
        let rtt =
            RttEstimator::new(if rtt < REPEAT_PERIOD { rtt } else { UNKNOWN_RTT }, terms.peer_ack_delay)
                .with_hold(ack_frequency::hold(&terms, matches!(role, Role::Client { .. })));
        Self {
            role,
            peer,
            terms,
            client: None,
            recovery: Recovery::new(rtt, congestion, terms.cell_size, epoch),
            liveness: Liveness::new(terms.heartbeat, matches!(role, Role::Client { .. }), now),
            received: ReceivedCells::default(),
            lanes: LaneTable::default(),
            opened: NumberSet::default(),
            opened_end: 0,
            dormant: None,
            vacant: None,
            credit: u64::MAX,
            parked_since: None,
            blocked: VecDeque::new(),
            unblock_at: None,
            requests: Requests::default(),
            follow_up: FollowUpGrid::default(),
            awaits_lane: false,
            is_credit_final: false,
            ending: None,
            note_queued: false,
            notes_sent: 0,
            seed: now.0 ^ u64::from(id.0) << 40,
            next_peer_note: 0,
            last_note: now,
            // The first note leaves at once. A client's proves to the server that its hello was no replay.
            reply_due: Some(now),
            unacknowledged: 0,
            trailing_notes: 0,
            candidate: None,
            response: None,
        }
    }

    /// Whether this end dialled it.
    pub fn is_client(&self) -> bool {
        matches!(self.role, Role::Client { .. })
    }

    /// Its smoothed round trip.
    pub fn rtt(&self) -> Nanos {
        self.recovery.rtt.smoothed()
    }

    /// At a server, the lowest number from which on no exchange has a lane or has had its last.
    pub(crate) fn first_without_lane(&self) -> u64 {
        if self.dormant.is_some() { 0 } else { self.opened_end }
    }

    /// Has a note leave no later than `due`.
    pub(crate) fn reply_by(&mut self, due: Instant) {
        self.reply_due = Some(self.reply_due.map_or(due, |sooner| sooner.min(due)));
    }

    /// Records a new cell.
    pub(crate) fn on_cell(&mut self, number: u64, label: &Label, stamp: Instant, settings: &Settings) {
        let may_wait = self.received.is_next(number) && !label.last;
        let longer = if may_wait { (self.recovery.rtt.min() / 16).min(MAX_ACK_DELAY) } else { 0 };
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        let is_held = may_wait && self.unacknowledged < CELLS_PER_NOTE;
        let hold = if is_held { ack_frequency::hold(&self.terms, !self.is_client()) } else { 0 };
        let delay = settings.ack_delay.max(longer);
        let is_stream = may_wait && self.unacknowledged == 1 && stamp < self.last_note + delay / 2;
        let sooner = if is_stream { ack_frequency::head_start(self.seed, self.notes_sent, delay) } else { 0 };
        self.reply_by(stamp + (delay - sooner).max(hold));
        self.received.insert(number, stamp);
    }

    /// Records a new note's number, and acts on its control frame.
    pub(crate) fn on_note(
        &mut self,
        number: u64,
        frame: ControlFrame,
        from: SocketAddr,
        stamp: Instant,
        settings: &Settings,
    ) {
        self.next_peer_note = number + 1;
        match frame {
            ControlFrame::Challenge(token) => {
                self.response = Some(token);
                self.reply_by(stamp + settings.ack_delay);
            }
            ControlFrame::Response(token) => {
                if self.candidate.take_if(|c| c.address == from && c.token == token).is_some() {
                    self.recovery.on_path_restored();
                    // A NAT that changed only the port is the same path.
                    if from.ip() != self.peer.ip() {
                        self.recovery.on_path_change(self.terms.cell_size);
                    }
                    self.peer = from;
                }
            }
            ControlFrame::None | ControlFrame::Close => {}
        }
    }

    /// Records where a new, authentic packet came from. A server challenges any address but its peer's, at most
    /// once a round trip; a client ignores a change of address.
    pub(crate) fn on_packet(
        &mut self,
        address: SocketAddr,
        stamp: Instant,
        settings: &Settings,
        token: impl FnOnce() -> u64,
    ) {
        self.liveness.on_packet(stamp);
        if address == self.peer || self.is_client() {
            return;
        }
        let period = self.recovery.rtt.smoothed().max(CHALLENGE_PERIOD);
        let token = match &self.candidate {
            Some(candidate) if stamp < candidate.asked + period => return,
            Some(candidate) if candidate.address == address => candidate.token,
            _ => token(),
        };
        self.candidate =
            Some(Candidate { address, token, due: Some(stamp + settings.ack_delay), asked: stamp });
    }

    pub(crate) fn add_trailing_notes(&mut self) {
        self.trailing_notes = (self.trailing_notes + TRAILING_NOTES).min(MAX_TRAILING_NOTES);
    }

    /// When the next note is due.
    pub(crate) fn note_due(&self, settings: &Settings) -> Instant {
        let unconfirmed = self.is_client() && self.next_peer_note == 0;
        let heartbeat =
            if unconfirmed { self.terms.heartbeat.min(REPEAT_PERIOD) } else { self.terms.heartbeat };
        let period =
            if self.trailing_notes > 0 { heartbeat.min(2 * settings.guest_delay) } else { heartbeat };
        let challenge = self.candidate.as_ref().and_then(|candidate| candidate.due);
        [self.reply_due, challenge, self.liveness.challenge_due()]
            .into_iter()
            .flatten()
            .fold(self.last_note + period, Instant::min)
    }

    /// The next time that the planner must look at the tunnel.
    pub(crate) fn deadline(&self, settings: &Settings) -> Instant {
        let note = (!self.note_queued).then(|| self.note_due(settings));
        let poll = self.dormant.as_ref().map(|exchange| exchange.next);
        let timers = [note, poll, self.unblock_at, self.recovery.deadline()];
        timers.into_iter().flatten().fold(self.liveness.deadline(), Instant::min)
    }

    /// Whether its responses may be given classes that have since been counted in cells of another size.
    pub(crate) fn is_outdated(&self, directory: &impl PublicDirectory) -> bool {
        let Terms { class, options: ClassOptions { cell_size: own @ Some(_), .. }, .. } = &self.terms else {
            return false;
        };
        let names_classes =
            matches!(class.schedule, Schedule::Exchange(class) if class.indicator_at.is_some());
        names_classes
            && !self.is_client()
            && directory.options(&class.name).is_none_or(|now| now.cell_size != *own)
    }

    /// Why the tunnel cannot go on, if it cannot. `may_wait` says whether it may outlast an outage.
    pub(crate) fn failure(&self, may_wait: impl FnOnce() -> bool, now: Instant) -> Option<Ending> {
        let numbers = self.recovery.next_number().max(self.notes_sent);
        let is_exhausted = numbers >= NUMBER_SPACE / 2 || self.opened.floor() >= u64::from(u32::MAX / 2);
        self.liveness.failure(may_wait, now).or(is_exhausted.then_some(Ending::Exhausted))
    }

    /// The note that leaves at `now`: its destination, its number and its body.
    pub(crate) fn take_note(
        &mut self,
        credit: Option<Credit>,
        ack_delay: Nanos,
        now: Instant,
    ) -> (SocketAddr, u64, Form) {
        let challenge =
            self.candidate.as_mut().filter(|candidate| candidate.due.is_some_and(|due| due <= now));
        let (to, frame) = match challenge {
            _ if self.ending.is_some() => (self.peer, ControlFrame::Close),
            Some(candidate) => {
                candidate.due = None;
                (candidate.address, ControlFrame::Challenge(candidate.token))
            }
            None => {
                (self.last_note, self.reply_due, self.unacknowledged) = (now, None, 0);
                self.trailing_notes = self.trailing_notes.saturating_sub(1);
                let frame = match self.response.take() {
                    Some(token) => ControlFrame::Response(token),
                    // Any answer will do, so the token does not matter.
                    None if self.liveness.take_challenge(self.recovery.rtt.pto(), now) => {
                        ControlFrame::Challenge(0)
                    }
                    None => ControlFrame::None,
                };
                (self.peer, frame)
            }
        };
        self.notes_sent += 1;
        let ack = self.received.take_ack(now);
        if self.received.has_news() {
            self.reply_by(now + ack_delay.max(1));
        }
        (to, self.notes_sent - 1, Form::Note { ack, frame, credit })
    }
}
