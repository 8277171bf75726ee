//! One flow's state.

use pacer_abi::Nanos;

use crate::buffer::Storage;
use crate::frame::State;
use crate::list::{Link, NONE, Node};
use crate::stream::{Receiver, Sender};
use crate::{Error, Readiness, Reason};

/// The lists that a flow can be in.
pub(crate) mod kind {
    /// Its tunnel's flows, or those that wait for a tunnel.
    pub(crate) const MEMBER: usize = 0;
    /// A bucket of the table that finds it by number.
    pub(crate) const BUCKET: usize = 1;
    /// Those with something to tell the peer.
    pub(crate) const TALK: usize = 2;
    /// Those with bytes for a steady lane.
    pub(crate) const SEND: usize = 3;
    /// Those that wait for cells in a steady lane to settle.
    pub(crate) const SETTLE: usize = 4;
    /// Those whose request for an exchange is not yet with the shaper, or that wait for an anchored one.
    pub(crate) const OPEN: usize = 5;
    /// Those with a deadline.
    pub(crate) const TIMER: usize = 6;
    /// Those whose application should look again.
    pub(crate) const READY: usize = 7;
    /// Those not yet accepted, or the free places.
    pub(crate) const IDLE: usize = 8;
}

/// Where a flow stands in the round of exchanges. A flow in a steady tunnel stays `Idle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Turn {
    /// A client's flow that has had no exchange.
    Fresh,
    /// Between exchanges.
    #[default]
    Idle,
    /// A client's flow that needs an exchange.
    Wanted,
    /// The shaper has been asked for it.
    Asked,
    /// It has this lane: at a client until the response has arrived, at a server until the last slot has left.
    Running(u32),
}

/// The end-to-end check of what was sent.
///
/// The shaper acknowledges cells that its guest never got. So once the cells up to some offset have settled,
/// the sender asks the peer's guest; an answer to that very question that is short of the offset is a gap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Check {
    #[default]
    None,
    /// The steady lane's cells before `position` hold everything up to `offset`.
    Settling { offset: u64, position: u32 },
    /// The question is this change.
    Asking { offset: u64, change: u16 },
}

/// Whether the peer would like to hear how the flow stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owed {
    #[default]
    No,
    Yes,
    /// The mailbox has it.
    Posted,
}

/// What the two guests have told each other of a flow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Talk {
    /// The last change that needs the peer's confirmation.
    pub(crate) change: u16,
    /// The last one that it confirmed.
    pub(crate) confirmed: u16,
    /// The peer's last change.
    pub(crate) heard: u16,
    pub(crate) owed: Owed,
    /// Set if the flow was reset here.
    pub(crate) reset: Option<Reason>,
}

impl Talk {
    /// Makes the flow's state repeat until the peer confirms it.
    pub(crate) fn announce(&mut self) -> u16 {
        self.change = self.change.wrapping_add(1).max(1);
        self.change
    }
}

/// Whether a wrapping counter is at or past another.
pub(crate) fn reached(counter: u16, mark: u16) -> bool {
    counter.wrapping_sub(mark).cast_signed() >= 0
}

/// Who holds a place in the table of flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    #[default]
    Nobody,
    /// The application, or the queue from which it accepts.
    Application,
    /// The guest, which finishes the flow. `spurned` says that bytes came which nobody read.
    Guest { spurned: bool },
}

pub(crate) struct Flow<S: Storage> {
    pub(crate) serial: u32,
    /// How many flows the guest had opened with this one.
    pub(crate) ordinal: u64,
    pub(crate) owner: Owner,
    /// Its tunnel, while the peer may still speak of it.
    pub(crate) tunnel: u32,
    /// The dial whose tunnel it waits for.
    pub(crate) dial: u32,
    /// Its number in the tunnel.
    pub(crate) number: u32,
    pub(crate) tx: Sender<S>,
    pub(crate) rx: Receiver<S>,
    /// The most bytes that `tx` buffers, and that `rx` gives credit for.
    pub(crate) window: u64,
    /// Whether the last write found no room, perhaps because the buffer could not grow to the window.
    pub(crate) cramped: bool,
    pub(crate) turn: Turn,
    /// Whether it has had an exchange of its own.
    pub(crate) introduced: bool,
    /// How many exchanges in a row took none of its cells.
    pub(crate) misses: u8,
    /// Whether what arrives is kept from the application until the exchange ends.
    pub(crate) holding: bool,
    pub(crate) check: Check,
    pub(crate) talk: Talk,
    pub(crate) failure: Option<Error>,
    pub(crate) born: Nanos,
    /// When its last exchange had its last slot.
    pub(crate) idle_since: Nanos,
    /// The number of the class that the guest named for that exchange.
    pub(crate) named: Option<u32>,
    pub(crate) deadline: Option<Nanos>,
    /// When it stops waiting for an exchange of an anchored class.
    pub(crate) patience: Option<Nanos>,
    /// What the application was last told.
    pub(crate) shown: Readiness,
    links: [Link; 9],
}

impl<S: Storage> Default for Flow<S> {
    fn default() -> Self {
        Self {
            serial: 0,
            ordinal: 0,
            owner: Owner::Nobody,
            tunnel: NONE,
            dial: NONE,
            number: 0,
            tx: Sender::default(),
            rx: Receiver::default(),
            window: 0,
            cramped: false,
            turn: Turn::Idle,
            introduced: false,
            misses: 0,
            holding: false,
            check: Check::None,
            talk: Talk::default(),
            failure: None,
            born: 0,
            idle_since: 0,
            named: None,
            deadline: None,
            patience: None,
            shown: Readiness::default(),
            links: Default::default(),
        }
    }
}

impl<S: Storage> Node for Flow<S> {
    fn links(&mut self) -> &mut [Link] {
        &mut self.links
    }
}

impl<S: Storage> Flow<S> {
    /// The failure, if the application may know of it yet.
    pub(crate) fn visible_failure(&self) -> Option<Error> {
        self.failure.filter(|_| !self.holding)
    }

    /// Whether the peer has confirmed all that was written, as far as the application may know.
    pub(crate) fn is_delivered(&self) -> bool {
        self.tx.acked >= self.tx.written && !self.holding
    }

    pub(crate) fn readiness(&self) -> Readiness {
        let failed = self.visible_failure().is_some();
        let ended = self.rx.end_released || failed;
        let room = if self.cramped { self.window.min(self.tx.buffer.capacity()) } else { self.window };
        Readiness {
            readable: ended || self.rx.read < self.rx.released,
            // Half of the window, so that a writer wakes for large writes.
            writable: failed || self.tx.closed || self.tx.buffered() <= room >> 1,
            delivered: failed || self.is_delivered(),
            ended,
            failed,
        }
    }

    /// Whether its tail is still on its way.
    pub(crate) fn has_tail(&self) -> bool {
        self.tx.tail && !self.tx.is_acked() && self.failure.is_none()
    }

    /// Whether it needs an answer from the peer.
    pub(crate) fn asks(&self) -> bool {
        self.talk.reset.is_some() || self.talk.confirmed != self.talk.change || self.has_tail()
    }

    pub(crate) fn state(&self) -> State {
        let received = self.rx.acknowledgement();
        State {
            flow: self.number,
            received,
            room: self.rx.granted.saturating_sub(received).try_into().unwrap_or(u32::MAX),
            change: self.talk.change,
            echo: self.talk.heard,
            ask: self.asks(),
            reset: self.talk.reset,
        }
    }
}
