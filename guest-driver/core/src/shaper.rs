//! The guest's session with its shaper: attaching, liveness in both directions, and sending commands.

use core::ops::Deref;

use pacer_abi::word::Word;
use pacer_abi::{AnyCommand, Attachment, Command, Geometry, GuestEnd, Ledger, Trouble};

use crate::clock::RETRY_INTERVAL;
use crate::frame::Preamble;
use crate::past_leaks::PastLeaks;
use crate::{Clock, Instant, Outcome, Skip};

/// Sweeps without a heartbeat after which the shaper counts as dead. They are counted, not timed, so that a
/// machine that resumes from suspend does not time out at once.
const MAX_MISSED_HEARTBEATS: u32 = 12;

/// The shared memory of one region.
pub(crate) trait Region: Deref<Target = [Self::Word]> {
    type Word: Word;
}

impl<W: Word, M: Deref<Target = [W]>> Region for M {
    type Word = W;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Session {
    Detached { retry_at: Instant },
    Attaching,
    Attached,
}

pub(crate) struct ShaperLink<M> {
    pub(crate) end: GuestEnd<M>,
    pub(crate) session: Session,
    /// Whether the shaper has something new to read.
    pub(crate) doorbell: bool,
    /// Why the guest last detached, until it attaches again.
    trouble: Option<Trouble>,
    last_heartbeat: u64,
    missed_heartbeats: u32,
    /// The low bits of the session's incarnation, never 0 once attached.
    pub(crate) incarnation: u16,
    /// Counts sweeps, to show peers that this guest is alive.
    pub(crate) pulse: u32,
    past_leaks: PastLeaks,
}

impl<M: Region> ShaperLink<M> {
    pub(crate) fn new(region: M) -> Self {
        let (retry_at, doorbell, trouble, last_heartbeat, missed_heartbeats, incarnation, pulse) =
            Default::default();
        let (end, session) = (GuestEnd::new(region), Session::Detached { retry_at });
        let past_leaks = PastLeaks::default();
        Self {
            end,
            session,
            doorbell,
            trouble,
            last_heartbeat,
            missed_heartbeats,
            incarnation,
            pulse,
            past_leaks,
        }
    }

    pub(crate) fn replace_region(&mut self, region: M) {
        self.past_leaks.observe(&self.end);
        (self.end, self.session) = (GuestEnd::new(region), Session::Detached { retry_at: Instant(0) });
    }

    /// The ledgers of this shaper and of those before it.
    pub(crate) fn ledger(&self) -> Ledger {
        let mut ledger = self.end.ledger();
        self.past_leaks.add_to(&mut ledger, &self.end);
        ledger
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.session == Session::Attached
    }

    /// Advances the attach handshake, and returns whether it has just completed. `allocate` makes the tables for
    /// the region's geometry.
    pub(crate) fn attach(
        &mut self,
        now: Instant,
        allocate: impl FnOnce(&Geometry) -> Result<(), Trouble>,
    ) -> Result<bool, Trouble> {
        self.past_leaks.observe(&self.end);
        if let Session::Detached { retry_at } = self.session {
            if now < retry_at {
                return Ok(false);
            }
            allocate(&self.end.greet_newest()?)?;
            (self.session, self.doorbell) = (Session::Attaching, true);
        }
        match (self.end.attachment()?, self.session) {
            (Attachment::Attached(incarnation), Session::Attaching) => {
                self.incarnation = u16::try_from(incarnation & 0xffff).unwrap_or(0).max(1);
                (self.session, self.trouble) = (Session::Attached, None);
                Ok(true)
            }
            (Attachment::Pending, Session::Attached) => Err(Trouble::Corrupt),
            _ => Ok(false),
        }
    }

    /// Schedules the next attempt to attach, and returns whether the reason differs from the last one.
    pub(crate) fn detach(&mut self, trouble: Trouble, now: Instant) -> bool {
        self.session = Session::Detached { retry_at: now.plus(RETRY_INTERVAL) };
        self.trouble.replace(trouble) != Some(trouble)
    }

    /// Advances the guest's pulse, and fails if it has been without a live shaper for too long.
    pub(crate) fn sweep(&mut self) -> Result<(), Trouble> {
        self.pulse = self.pulse.wrapping_add(1);
        let heartbeat = self.end.heartbeat();
        let alive = core::mem::replace(&mut self.last_heartbeat, heartbeat) != heartbeat;
        self.missed_heartbeats =
            if alive && self.is_attached() { 0 } else { self.missed_heartbeats.saturating_add(1) };
        if self.missed_heartbeats < MAX_MISSED_HEARTBEATS {
            return Ok(());
        }
        self.missed_heartbeats = 0;
        Err(self.trouble.filter(|_| alive).unwrap_or(Trouble::NoShaper))
    }

    /// Sends a command. If the ring is full, it asks for an early poll in which to try again.
    pub(crate) fn send(&mut self, command: &Command, clock: &mut Clock) -> Outcome {
        self.send_any(&AnyCommand::V1(*command), clock)
    }

    /// Like [`send`](Self::send), for any command of the shaper's version.
    pub(crate) fn send_any(&mut self, command: &AnyCommand, clock: &mut Clock) -> Outcome {
        self.doorbell = true;
        self.end.send_any(command).then_some(()).ok_or(Skip::Full).inspect_err(|_| clock.retry_soon())
    }

    /// Whether the shaper reserves buffers for responses, and sends standby cells.
    pub(crate) fn is_version_2(&self) -> bool {
        self.end.version() >= 2
    }

    /// The preamble of a payload for the peer with this incarnation.
    pub(crate) fn preamble(&self, to: u16) -> Preamble {
        Preamble { from: self.incarnation, to, pulse: self.pulse }
    }
}
