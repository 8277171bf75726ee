//! Flows: their state here, their table in [`table`], what changes them in [`transitions`], and what follows from
//! each change in [`review`]. `docs/internals/flows.md` has the state diagram.

mod continuation;
mod review;
mod shares;
mod table;
mod transitions;

pub(crate) use review::FlowMut;
pub(crate) use table::Flows;

use self::continuation::Continuation;
use crate::closes::Close;
use crate::frame::State;
use crate::stream::{Receiver, Sender};
use crate::tunnel::{Tunnel, Tunnels};
use crate::{
    ClientIndex, DialIndex, Error, FlowId, Instant, LaneIndex, Readiness, Reason, Storage, TunnelIndex,
};

/// A server that closes every tunnel at once would otherwise keep a flow waiting for ever.
const MAX_RESTARTS: u8 = 8;

/// Who holds an entry in the table of flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    #[default]
    Free,
    /// The application, or the queue from which it accepts.
    Application,
    /// The application has closed its handle, and the guest finishes the flow.
    Orphan { unread_after_close: bool },
}

/// What connects a flow to its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Binding {
    /// Nothing: the flow has ended on the wire.
    #[default]
    None,
    /// It waits for this dial's tunnel to come up.
    Dial(DialIndex),
    Tunnel(TunnelIndex),
}

/// A flow's progress in getting an exchange. A flow in a steady tunnel stays `Idle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ExchangeState {
    /// A client's flow that waits for its first write.
    New,
    /// Between exchanges.
    #[default]
    Idle,
    /// A client's flow that needs an exchange.
    Needed,
    /// The shaper has been asked for one.
    Requested,
    /// It has this lane: at a client until the response has arrived, at a server until the last slot has left.
    Active(LaneIndex),
}

/// The end-to-end check that the peer's guest has what was sent.
///
/// The peer's shaper acknowledges even cells that its guest never got. So once the cells up to `offset` have been
/// acknowledged, the sender asks the peer's guest for its state. If the reply to that request confirms less than
/// `offset`, bytes were lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeliveryCheck {
    #[default]
    None,
    /// It waits until the steady lane's cells before `position` are acknowledged.
    AwaitingAcks { offset: u64, position: u32 },
    /// It waits for a state frame that echoes the sequence number `change`.
    AwaitingReply { offset: u64, change: u16 },
}

/// Whether the peer should be sent the flow's state once, in reply to its data or its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Reply {
    #[default]
    None,
    Due,
    /// It is in the mailbox, and has not left yet.
    Posted,
}

/// The exchange of state frames with the peer's guest.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PeerSync {
    /// The sequence number of the last change of state that the peer must confirm.
    change: u16,
    /// The last one that it confirmed.
    confirmed: u16,
    /// The sequence number of the peer's last change.
    peer_change: u16,
    pub(crate) reply: Reply,
    /// Whether that reply must echo a change, which only a state frame can.
    owes_echo: bool,
    /// Set if the flow was reset at this end.
    pub(crate) reset: Option<Reason>,
}

impl PeerSync {
    /// Makes the flow's state repeat until the peer confirms it, and returns the sequence number of this change.
    fn announce(&mut self) -> u16 {
        self.change = self.change.wrapping_add(1).max(1);
        self.change
    }
}

/// Whether a wrapping sequence number is at or past another.
pub(crate) fn at_or_after(number: u16, other: u16) -> bool {
    number.wrapping_sub(other).cast_signed() >= 0
}

pub(crate) struct Flow<S: Storage> {
    pub(crate) id: FlowId,
    /// Counts flows from 1 since the guest started.
    pub(crate) trace_id: u64,
    /// Its number in the tunnel.
    pub(crate) number: u32,
    owner: Owner,
    client: ClientIndex,
    /// The bytes of buffers that its client is charged for it.
    charged: u64,
    /// A server's new flow is kept from `accept` until its request has had its turn.
    awaits_turn: bool,
    /// When that is, in a steady tunnel.
    accept_at: Option<Instant>,
    continuation: Continuation,
    pub(crate) binding: Binding,
    pub(crate) exchange: ExchangeState,
    pub(crate) failure: Option<Error>,
    pub(crate) tx: Sender<S>,
    pub(crate) rx: Receiver<S>,
    /// The most bytes that `tx` buffers, and that `rx` gives credit for.
    window: u64,
    /// Whether the last write found no room, perhaps because the buffer could not grow to the window.
    tx_blocked: bool,
    /// Whether what arrives, a failure included, is hidden from the application: at a client until the exchange ends,
    /// and at a server until the request has had its turn.
    pub(crate) rx_held: bool,
    pub(crate) had_exchange: bool,
    /// How many exchanges in a row took none of its cells.
    missed_exchanges: u8,
    /// The number of the class in force for its last exchange, if the application indicated it.
    pub(crate) indicated_class: Option<u32>,
    pub(crate) check: DeliveryCheck,
    pub(crate) sync: PeerSync,
    /// How often it has started over in another tunnel.
    restarts: u8,
    pub(crate) opened_at: Instant,
    /// When the last slot of its last exchange left.
    idle_since: Instant,
    /// When its wait for a first write, a close or a continuation ends.
    deadline: Option<Instant>,
    /// When it stops waiting for an exchange of an anchored class.
    call_deadline: Option<Instant>,
    /// The readiness that the application last had a chance to see.
    reported: Readiness,
}

impl<S: Storage> Default for Flow<S> {
    fn default() -> Self {
        Self {
            id: FlowId::default(),
            trace_id: 0,
            number: 0,
            owner: Owner::Free,
            client: ClientIndex::default(),
            charged: 0,
            awaits_turn: false,
            accept_at: None,
            continuation: Continuation::default(),
            binding: Binding::None,
            exchange: ExchangeState::Idle,
            failure: None,
            tx: Sender::default(),
            rx: Receiver::default(),
            window: 0,
            tx_blocked: false,
            rx_held: false,
            had_exchange: false,
            missed_exchanges: 0,
            indicated_class: None,
            check: DeliveryCheck::None,
            sync: PeerSync::default(),
            restarts: 0,
            opened_at: Instant(0),
            idle_since: Instant(0),
            deadline: None,
            call_deadline: None,
            reported: Readiness::default(),
        }
    }
}

impl<S: Storage> Flow<S> {
    pub(crate) fn tunnel<'a>(&self, tunnels: &'a Tunnels<S>) -> Option<&'a Tunnel> {
        if let Binding::Tunnel(index) = self.binding { tunnels.get(index) } else { None }
    }

    pub(crate) fn is_in(&self, state: ExchangeState, tunnel: TunnelIndex) -> bool {
        self.exchange == state && self.binding == Binding::Tunnel(tunnel)
    }

    /// The failure, if the application may know of it yet.
    pub(crate) fn visible_failure(&self) -> Option<Error> {
        self.failure.filter(|_| !self.rx_held)
    }

    /// Whether the peer has confirmed all that was written, as far as the application may know.
    pub(crate) fn is_delivered(&self) -> bool {
        self.tx.acked >= self.tx.written && !self.rx_held
    }

    pub(crate) fn readiness(&self) -> Readiness {
        let failed = self.visible_failure().is_some();
        let ended = self.rx.end_released || failed;
        let room = if self.tx_blocked { self.window.min(self.tx.buffer.capacity()) } else { self.window };
        Readiness {
            readable: ended || self.rx.read < self.rx.released,
            // Half of the window must be free, so that a writer is not woken for small writes.
            writable: failed || self.tx.closed || self.tx.buffered() <= room >> 1,
            delivered: failed || self.is_delivered(),
            ended,
            failed,
        }
    }

    /// Whether a client's flow has had no exchange, or only such as were over before it had a cell ready.
    pub(crate) fn is_unsent(&self) -> bool {
        !self.had_exchange || self.missed_exchanges > 0 && self.tx.sent == 0
    }

    /// Whether nothing has come of it yet, and it has not started over too often.
    pub(crate) fn may_start_over(&self) -> bool {
        self.restarts < MAX_RESTARTS
            && self.failure.is_none()
            && self.tx.acked == 0
            && self.rx.acknowledgement() == 0
    }

    /// When to review it even if nothing changes.
    fn next_review(&self) -> Option<Instant> {
        self.accept_at.or(self.deadline)
    }

    /// Whether its server has asked for another exchange.
    pub(crate) fn needs_continuation(&self) -> bool {
        self.continuation.is_needed()
    }

    /// Whether it has a tail that the peer has not confirmed.
    pub(crate) fn has_tail(&self) -> bool {
        self.tx.tail && !self.tx.is_acked() && self.failure.is_none()
    }

    fn needs_reply(&self) -> bool {
        self.sync.reset.is_some() || self.sync.confirmed != self.sync.change || self.has_tail()
    }

    pub(crate) fn has_state_to_send(&self) -> bool {
        self.sync.reply != Reply::None || self.needs_reply()
    }

    pub(crate) fn state(&self) -> State {
        let received = self.rx.acknowledgement();
        let state = State {
            flow: self.number,
            received,
            room: self.rx.granted.saturating_sub(received).try_into().unwrap_or(u32::MAX),
            change: self.sync.change,
            echo: self.sync.peer_change,
            ask: self.needs_reply(),
            reset: self.sync.reset,
        };
        self.continuation
            .asked()
            .filter(|_| state.reset.is_none())
            .map_or(state, |n| state.with_continuation(n))
    }

    /// Its state as an entry in a list of closes, if that says all that the peer needs to hear.
    pub(crate) fn close(&self) -> Option<Close> {
        let (tx, sync) = (&self.tx, &self.sync);
        if let Some(reason) = sync.reset {
            return (reason == Reason::Aborted && sync.reply != Reply::Due).then_some(Close::Aborted);
        }
        let (fin, has_all) = (self.has_tail(), self.rx.is_complete());
        let is_enough = if fin { tx.acked == tx.written } else { has_all };
        (is_enough && !sync.owes_echo && sync.confirmed == sync.change)
            .then_some(Close::Ending { fin, has_all })
    }
}
