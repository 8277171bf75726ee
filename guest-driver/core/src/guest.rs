//! The guest: its state, its attachment to the shaper, and the poll that drives it.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{
    Attachment, GuestEnd, Incoming, Leak, Ledger, MAX_DIALS, MILLIS, Nanos, SECONDS, Traffic, Trouble,
    code_bits,
};

use crate::buffer::{Budget, Storage};
use crate::control::Control;
use crate::flow::{Flow, kind};
use crate::list::List;
use crate::state::{INITIAL_CREDIT, Tables};
use crate::trace::Trace;
use crate::{Counters, Error, Limits, Notice, Reason};

/// The period of housekeeping, and so of an idle guest's polls.
const SWEEP: Nanos = 250 * MILLIS;
/// Sweeps without a heartbeat after which the shaper counts as dead. Sweeps are counted, not timed, so that a
/// machine that was suspended gives up on nobody.
const SHAPER_PATIENCE: u32 = 12;
/// Heartbeats without a pulse after which a peer's guest counts as dead,
const PEER_PATIENCE: u64 = 20;
/// and the least time.
const LEAST_PEER_PATIENCE: Nanos = 10 * SECONDS;
/// How soon to look again at something that no event will announce.
const RETRY: Nanos = 10 * MILLIS;
/// Records read in one poll, so that it ends even if the ring never empties.
const RECORDS: usize = 8192;
const NOTICES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Session {
    /// It will greet the shaper at this time.
    Detached(Nanos),
    Greeted,
    Attached,
}

/// The guest's side of one region.
pub struct Guest<M, S: Storage> {
    pub(crate) end: GuestEnd<M>,
    pub(crate) budget: Budget<S>,
    pub(crate) window: u64,
    pub(crate) now: Nanos,
    pub(crate) tables: Tables<S>,
    pub(crate) control: Control<S>,
    pub(crate) trace: Option<Trace<S>>,

    pub(crate) flows: S::Table<Flow<S>>,
    pub(crate) buckets: S::Table<List<{ kind::BUCKET }>>,
    pub(crate) vacant: List<{ kind::IDLE }>,
    pub(crate) unaccepted: List<{ kind::IDLE }>,
    /// Flows that wait for their dial's tunnel.
    pub(crate) unbound: List<{ kind::MEMBER }>,
    pub(crate) opening: List<{ kind::OPEN }>,
    pub(crate) timed: List<{ kind::TIMER }>,
    pub(crate) ready: List<{ kind::READY }>,

    /// The low bits of the session's incarnation, never 0.
    pub(crate) incarnation: u16,
    pub(crate) pulse: u32,
    pub(crate) doorbell: bool,
    /// When the next poll is needed, as far as this one knows.
    pub(crate) wake_at: Nanos,
    pub(crate) counters: Counters,
    /// Exchanges and flows begun: the occasions on which something could leak.
    pub(crate) occasions: u64,
    last_leak: [u64; Leak::ALL.len()],
    ledger: Ledger,
    session: Session,
    trouble: Option<Trouble>,
    next_sweep: Nanos,
    heartbeat: u64,
    missed_beats: u32,
    notices: S::Table<Option<Notice>>,
    notices_read: usize,
    notices_written: usize,
}

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Makes a guest, which attaches when it is polled. `None` means that the storage ran out.
    pub fn new(region: M, storage: S, limits: Limits) -> Option<Self> {
        let count = limits.flows.clamp(1, 1 << 16);
        let mut flows = storage.table(count as usize)?;
        let mut vacant = List::default();
        (0..count).for_each(|index| vacant.push(&mut flows, index));
        Some(Self {
            end: GuestEnd::new(region),
            window: u64::from(limits.window).clamp(INITIAL_CREDIT, 1 << 30),
            now: 0,
            tables: Tables::new(&storage, None)?,
            control: Control::new(&storage, (limits.dials as usize).min(MAX_DIALS))?,
            trace: None,
            flows,
            buckets: storage.table(count.checked_next_power_of_two()? as usize)?,
            vacant,
            unaccepted: List::default(),
            unbound: List::default(),
            opening: List::default(),
            timed: List::default(),
            ready: List::default(),
            incarnation: 0,
            pulse: 0,
            doorbell: false,
            wake_at: 0,
            counters: Counters::default(),
            occasions: 0,
            last_leak: Default::default(),
            ledger: Ledger::default(),
            session: Session::Detached(0),
            trouble: None,
            next_sweep: 0,
            heartbeat: 0,
            missed_beats: 0,
            notices: storage.table(NOTICES)?,
            notices_read: 0,
            notices_written: 0,
            budget: Budget { storage, limit: limits.memory, used: 0 },
        })
    }

    /// Moves to the region of a shaper that has restarted. Flows fail; dials and the configuration carry over.
    pub fn replace_region(&mut self, region: M) {
        self.detach(Trouble::Restarted);
        self.end = GuestEnd::new(region);
        self.session = Session::Detached(0);
    }

    /// Does all that is due, and returns when to call again at the latest. Call it also when the shaper wakes
    /// the guest, and after the calls that write, read, open or close. Its work is bounded.
    pub fn poll(&mut self, now: Nanos) -> Nanos {
        self.tick(now);
        if self.now >= self.next_sweep {
            self.next_sweep = self.now.saturating_add(SWEEP);
            self.sweep();
        }
        self.wake_at = self.next_sweep;
        if let Err(trouble) = self.attend().and_then(|()| self.serve()) {
            self.detach(trouble);
        }
        if self.session != Session::Attached {
            self.retry_soon();
        }
        self.wake_at
    }

    /// Whether the shaper has something to read since this was last called. A client wakes its own shaper
    /// then, because the start of an exchange is public. A server never wakes its shaper.
    pub fn take_doorbell(&mut self) -> bool {
        core::mem::take(&mut self.doorbell)
    }

    /// Whether the shaper has accepted the guest.
    pub fn is_attached(&self) -> bool {
        self.session == Session::Attached
    }

    /// Whether no tunnel has a flow or a running lane, so that a guest without wake-ups may poll slowly.
    pub fn is_idle(&self) -> bool {
        self.counters.open_flows == 0 && self.tables.busy.is_empty()
    }

    /// Whether nothing can happen until it is configured or dials, so that it may poll more slowly still.
    pub fn is_dormant(&self) -> bool {
        self.is_idle() && self.control.is_unused()
    }

    /// The size of the region's cell buffers.
    pub fn payload_size(&self) -> Option<usize> {
        self.is_attached().then_some(self.tables.payload as usize)
    }

    /// The next thing to log. Only the last 64 are kept.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.get_mut(self.notices_read % NOTICES)?.take()?;
        self.notices_read = self.notices_read.wrapping_add(1);
        Some(notice)
    }

    /// The counts that depend on secrets.
    pub fn counters(&self) -> Counters {
        Counters { memory: self.budget.used, ..self.counters }
    }

    /// The shaper's public counts, up to 50 ms old.
    pub fn traffic(&self) -> Traffic {
        self.end.traffic()
    }

    /// The guest's leaks, and the shaper's since it started.
    pub fn ledger(&self) -> Ledger {
        let mut ledger = self.end.ledger();
        ledger.merge(&self.ledger);
        ledger
    }

    pub(crate) fn tick(&mut self, now: Nanos) {
        self.now = self.now.max(now);
    }

    pub(crate) fn wake_by(&mut self, time: Nanos) {
        self.wake_at = self.wake_at.min(time);
    }

    pub(crate) fn retry_soon(&mut self) {
        self.wake_by(self.now.saturating_add(RETRY));
    }

    pub(crate) fn notify(&mut self, notice: Notice) {
        let place = self.notices.get_mut(self.notices_written % NOTICES);
        if place.and_then(|place| place.replace(notice)).is_some() {
            self.notices_read = self.notices_read.wrapping_add(1);
        }
        self.notices_written = self.notices_written.wrapping_add(1);
    }

    /// Charges the ledger for saying on which occasion a leak happened, and `extra` bits for the rest.
    pub(crate) fn charge(&mut self, leak: Leak, extra: u64) {
        let last =
            self.last_leak.get_mut(leak as usize).map_or(0, |last| core::mem::replace(last, self.occasions));
        self.ledger.charge(leak, code_bits(self.occasions.wrapping_sub(last)).saturating_add(extra));
    }

    /// Moves the attachment along.
    fn attend(&mut self) -> Result<(), Trouble> {
        if let Session::Detached(retry) = self.session {
            if self.now < retry {
                return Ok(());
            }
            let geometry = self.end.greet()?;
            self.tables = Tables::new(&self.budget.storage, Some(&geometry)).ok_or(Trouble::NoMemory)?;
            (self.session, self.doorbell) = (Session::Greeted, true);
        }
        match (self.end.attachment()?, self.session) {
            (Attachment::Attached(incarnation), Session::Greeted) => {
                self.incarnation = u16::try_from(incarnation & 0xffff).unwrap_or(0).max(1);
                (self.session, self.trouble) = (Session::Attached, None);
                self.control.restart();
                self.notify(Notice::Attached);
                Ok(())
            }
            (Attachment::Pending, Session::Attached) => Err(Trouble::Corrupt),
            _ => Ok(()),
        }
    }

    fn serve(&mut self) -> Result<(), Trouble> {
        if self.session != Session::Attached {
            return Ok(());
        }
        let mut scratch = self.tables.scratch.take().ok_or(Trouble::Corrupt)?;
        let drained = self.drain(&mut scratch);
        if drained.is_ok() {
            self.run_timers();
            self.send_commands();
            self.serve_lanes(&mut scratch);
            self.serve_memos();
        }
        self.tables.scratch = Some(scratch);
        drained
    }

    fn drain(&mut self, scratch: &mut [u8]) -> Result<(), Trouble> {
        for _ in 0..RECORDS {
            let incoming = self.end.receive(scratch)?;
            self.end.release();
            match incoming {
                None => return Ok(()),
                Some(Incoming::Event(event)) => self.on_event(&event).ok_or(Trouble::Corrupt)?,
                Some(Incoming::Payload { tunnel, lane, len }) => {
                    self.on_payload(tunnel, lane, scratch.get(..len).unwrap_or_default());
                }
            }
        }
        self.wake_by(self.now);
        Ok(())
    }

    /// Fails every flow that had a tunnel, and schedules a new greeting.
    fn detach(&mut self, trouble: Trouble) {
        // Each failed greeting comes here too, and has nothing to end.
        if !matches!(self.session, Session::Detached(_)) {
            self.end_session(trouble);
        }
        self.session = Session::Detached(self.now.saturating_add(RETRY));
        if self.trouble.replace(trouble) != Some(trouble) {
            self.notify(Notice::Detached(trouble));
        }
    }

    fn end_session(&mut self, trouble: Trouble) {
        for index in (0..).take(self.tables.tunnels.len()) {
            self.drop_tunnel(index, Error::Detached(trouble));
        }
        // A flow that has already left its tunnel can still wait for its exchange to end.
        for index in (0..).take(self.flows.len()) {
            if self.flows.get_mut(index as usize).is_some_and(|flow| core::mem::take(&mut flow.holding)) {
                self.review(index);
            }
        }
    }

    /// Shows that this guest lives, and gives up on a shaper or a peer that does not.
    fn sweep(&mut self) {
        self.pulse = self.pulse.wrapping_add(1);
        let heartbeat = self.end.heartbeat();
        let beating = core::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat;
        self.missed_beats =
            if beating && self.is_attached() { 0 } else { self.missed_beats.saturating_add(1) };
        if self.missed_beats >= SHAPER_PATIENCE {
            self.missed_beats = 0;
            let trouble = self.trouble.filter(|_| beating).unwrap_or(Trouble::NoShaper);
            self.detach(trouble);
            self.fail_unbound(None, Error::Detached(trouble));
        }
        self.sweep_retired();
        self.control.sweep(self.end.is_drained() || !self.is_attached());
        for index in (0..).take(self.tables.tunnels.len()) {
            self.sweep_tunnel(index);
        }
    }

    fn sweep_tunnel(&mut self, index: u32) -> Option<()> {
        let tunnel = self.tables.tunnel(index)?;
        let patience = tunnel.up.as_ref()?.heartbeat.saturating_mul(PEER_PATIENCE).max(LEAST_PEER_PATIENCE);
        tunnel.silent = if tunnel.flows.is_empty() { 0 } else { tunnel.silent.saturating_add(1) };
        if SWEEP.saturating_mul(tunnel.silent.into()) >= patience {
            self.reset_flows(index, Reason::Unanswered);
        }
        self.tables.stir_memo(index);
        Some(())
    }
}
