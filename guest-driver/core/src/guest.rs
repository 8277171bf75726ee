//! The guest: the owner of all the parts, and the poll that runs them in turn.

use core::net::SocketAddr;
use core::ops::Deref;

use pacer_abi::word::Word;
use pacer_abi::{
    Baseline, Class, ClassOptions, ClientKey, Denial, DialError, Ending, Geometry, Holder, Incoming, Key,
    Ledger, MAX_DIALS, MILLIS, Name, Nanos, Policy, Received, Refusals, SECONDS, Traffic, Trouble,
};

use crate::buffer::Fifo;
use crate::clients::Clients;
use crate::config::{Config, Configuration};
use crate::dial::Dials;
use crate::events::EventHandler;
use crate::flow::Flows;
use crate::lane::Lanes;
use crate::memo::Memos;
use crate::monitor::{MAX_NOTICES, Monitor};
use crate::receive::PayloadHandler;
use crate::shaper::Session;
use crate::trace::Trace;
use crate::transmit::Transmitter;
use crate::tunnel::Tunnels;
use crate::{
    ALL, Clock, Context, Counters, DialId, Error, Instant, LaneIndex, Limits, MAX_TRACE, Notice, Outcome,
    Reason, Record, ShaperLink, Skip, Storage, TunnelIndex, TunnelInfo, requests,
};

/// The period of housekeeping, and so of an idle guest's polls.
const SWEEP_INTERVAL: Nanos = 250 * MILLIS;
/// A tunnel that has no flow renews its pulse in one sweep of this many, well within its peer's timeout.
const IDLE_SWEEPS: u32 = 8;
/// Records read in one poll, so that it ends even if the ring never empties.
const RECEIVE_BUDGET: usize = 8192;

/// The longest period of a [lease grid](Guest::set_lease_grid).
pub const MAX_LEASE_GRID: Nanos = 3600 * SECONDS;

/// The guest's side of one region.
pub struct Guest<M, S: Storage> {
    pub(crate) shaper: ShaperLink<M>,
    pub(crate) dials: Dials<S>,
    pub(crate) flows: Flows<S>,
    pub(crate) cx: Context<S>,
    /// Room for one payload, as it is parsed or built.
    scratch: S::Table<u8>,
    next_sweep: Instant,
}

impl<W: Word, M: Deref<Target = [W]>, S: Storage> Guest<M, S> {
    /// Makes a guest, which attaches when it is polled. `None` means that the storage ran out.
    // All that can fail comes first, and the large parts are built in place. Otherwise the kernel's small stack would hold
    // several copies of them.
    #[inline(always)]
    pub fn new(region: M, storage: S, limits: Limits) -> Option<Self> {
        let empty = Geometry { tunnels: 0, lanes: 0, cells: 0, ..Geometry::hosted(0) };
        let dials = Dials::new(&storage, limits.dials.min(MAX_DIALS.try_into().ok()?))?;
        let (notices, clients) = (Fifo::new(&storage, MAX_NOTICES)?, Clients::new(&storage)?);
        let (tunnels, lanes) = (Tunnels::new(&storage, &empty, 0)?, Lanes::new(&storage, &empty)?);
        let (memos, scratch) = (Memos::new(&storage, 0, 0)?, storage.table(0)?);
        let refusals = storage.table(1)?;
        let flows = Flows::new(storage, limits)?;
        let (clock, config) = (Clock::default(), Config::EMPTY);
        let cx = Context {
            monitor: Monitor::new(notices, refusals),
            clients,
            tunnels,
            lanes,
            memos,
            clock,
            config,
        };
        Some(Self { shaper: ShaperLink::new(region), dials, flows, cx, scratch, next_sweep: Instant(0) })
    }

    /// Moves to the region of a shaper that has restarted. Flows fail; dials and the configuration carry over.
    pub fn replace_region(&mut self, region: M) {
        self.detach(Trouble::Restarted);
        self.shaper.replace_region(region);
    }

    /// Does all that is due, and returns when to call again at the latest. Call it also when the shaper wakes
    /// the guest, and after the calls that write, read, open or close. Its work is bounded.
    pub fn poll(&mut self, now: Nanos) -> Nanos {
        self.cx.clock.advance(Instant(now));
        if self.cx.clock.now >= self.next_sweep {
            self.next_sweep = self.cx.clock.now.plus(SWEEP_INTERVAL);
            self.run(Self::sweep);
        }
        self.cx.clock.next_poll = self.next_sweep;
        if let Err(trouble) = self.attach().and_then(|()| self.serve()) {
            self.detach(trouble);
        }
        if !self.is_attached() {
            self.cx.clock.retry_soon();
        }
        self.cx.clock.next_poll.0
    }

    /// Whether the shaper has something to read since this was last called. A client wakes its own shaper
    /// then, because the start of an exchange is public. A server never wakes its shaper.
    pub fn take_doorbell(&mut self) -> bool {
        core::mem::take(&mut self.shaper.doorbell)
    }

    /// Whether the shaper has accepted the guest.
    pub fn is_attached(&self) -> bool {
        self.shaper.is_attached()
    }

    /// Whether no tunnel has a flow or a running lane, so that a guest without wake-ups may poll slowly.
    pub fn is_idle(&self) -> bool {
        self.cx.monitor.counters.open_flows == 0 && self.cx.lanes.busy.first(ALL).is_none()
    }

    /// Whether nothing can happen until it is configured or dials, so that it may poll even more slowly.
    pub fn is_dormant(&self) -> bool {
        self.is_idle() && self.cx.config.is_empty() && self.dials.is_empty()
    }

    /// In a mitigation domain, its interval. The region changes only once in each.
    pub fn domain_interval(&self) -> Option<Nanos> {
        self.shaper.end.domain_interval()
    }

    /// The size of the region's cell buffers.
    pub fn payload_size(&self) -> Option<usize> {
        self.is_attached().then_some(self.scratch.len())
    }

    /// Replaces the classes and the keys. Tunnels keep the class that they started with, and end if their key
    /// is gone.
    pub fn configure(&mut self, classes: &[Class], keys: &[Key]) -> Result<(), Error> {
        self.configure_with(&Configuration { classes, keys, ..Configuration::default() })
    }

    /// Like [`configure`](Self::configure), with all that version 2 adds. A shaper of version 1 gets the classes
    /// [without their options](ClassOptions::flatten), and admits no credential.
    pub fn configure_with(&mut self, configuration: &Configuration<'_>) -> Result<(), Error> {
        self.cx.config.replace(configuration, &self.flows.memory.budget.storage)
    }

    /// Whether it is attached to a shaper of version 1, which has no use for options, a policy or credentials.
    pub fn has_old_shaper(&self) -> bool {
        self.is_attached() && !self.shaper.is_version_2()
    }

    /// Sets the policy for the next call of [`configure`](Self::configure) and all later ones. A shaper of version 1 has
    /// no queue, and no shares of lanes and tunnels.
    pub fn set_policy(&mut self, policy: Policy) -> Result<(), Error> {
        self.cx.config.next_policy = Some(policy).filter(Policy::is_valid).ok_or(Error::Invalid)?;
        Ok(())
    }

    /// How often each limit has been met, here or in the shaper.
    pub fn refusals(&self) -> &Refusals {
        self.cx.monitor.refusals()
    }

    /// Whether the shaper has the last configuration.
    pub fn is_configured(&self) -> bool {
        self.cx.config.is_sent() && self.is_attached() && self.shaper.end.is_drained()
    }

    /// Keeps a tunnel up to a server, dialling again whenever it ends.
    pub fn dial(
        &mut self,
        server: SocketAddr,
        key: impl Into<ClientKey>,
        class: Name,
    ) -> Result<DialId, Error> {
        self.dials.add(server, key.into(), class)
    }

    /// Says whether the caller will answer [`DialError::CellSize`] by [moving](Self::replace_region) to a shaper with larger
    /// cells. If so, flows that wait for their tunnel outlast that error.
    pub fn expect_larger_cells(&mut self, expect: bool) {
        self.dials.expects_larger_cells = expect;
    }

    /// Has a dial's leases start only when the time is a multiple of `period`, or at any time with 0.
    ///
    /// A program that acts a fixed time after an answer shows when the answer came. On a grid it shows only in which
    /// period, and waits up to one period for each lease.
    pub fn set_lease_grid(&mut self, id: DialId, period: Nanos) -> Result<(), Error> {
        let dial = self.dials.get_mut(id).ok_or(Error::BadHandle)?;
        dial.lease_grid = Some(period).filter(|&period| period <= MAX_LEASE_GRID).ok_or(Error::Invalid)?;
        if let Some(tunnel) = dial.tunnel.and_then(|tunnel| self.cx.tunnels.get_mut(tunnel)) {
            tunnel.lease_grid = period;
        }
        Ok(())
    }

    /// Closes an outward tunnel. Its flows fail.
    pub fn hang_up(&mut self, id: DialId) {
        let Some(dial) = self.dials.hang_up(id) else { return };
        let error = Error::TunnelEnded(Ending::Closed);
        self.run(|Self { flows, cx, .. }| {
            flows.fail_waiting(Some(id.index), error, cx)?;
            dial.tunnel.map_or(Ok(()), |tunnel| flows.fail_all(tunnel, error, cx))
        });
    }

    /// Hangs up gracefully: the tunnel closes once its flows have ended, so that none of their bytes is lost. It also
    /// closes if it stays silent while another dial works.
    pub fn retire(&mut self, id: DialId) {
        if let Some(dial) = self.dials.get_mut(id) {
            dial.retired = true;
        }
    }

    /// Gives the flows that wait for one dial's tunnel to another dial.
    pub fn hand_over(&mut self, from: DialId, to: DialId) -> Result<(), Error> {
        let tunnel = self.dials.get(from).and(self.dials.get(to)).ok_or(Error::BadHandle)?.working_tunnel();
        self.run(|Self { flows, cx, .. }| {
            flows.edit_waiting(Some(from.index), cx, |flow| flow.connect(to.index, tunnel).map(drop))
        });
        Ok(())
    }

    /// Why a dial's last attempt failed, unless its tunnel has come up since. While a tunnel is kept through an outage, this
    /// is [`DialError::Silence`].
    pub fn dial_error(&self, id: DialId) -> Option<DialError> {
        self.dials.get(id)?.error
    }

    /// Why a dial's credential was refused, if that is its [`dial_error`](Self::dial_error).
    pub fn denial(&self, id: DialId) -> Option<Denial> {
        self.dials.get(id).filter(|dial| dial.error == Some(DialError::Forbidden))?.denial
    }

    /// The inward tunnels that are up, oldest first, each with its client.
    pub fn clients(&self) -> impl Iterator<Item = (TunnelInfo, Holder)> {
        let (tunnels, keys) = (&self.cx.tunnels, self.cx.config.keys());
        let indices = core::iter::successors(tunnels.up.first(ALL), |&index| tunnels.up.after(index));
        indices
            .filter_map(|index| tunnels.get(index))
            .filter_map(|tunnel| Some((tunnel.info(keys), tunnel.holder(keys)?)))
    }

    /// How many tunnels are up, in both directions.
    pub fn tunnel_count(&self) -> usize {
        let up = &self.cx.tunnels.up;
        core::iter::successors(up.first(ALL), |&index| up.after(index)).count()
    }

    /// A dial's tunnel, while it is up.
    pub fn tunnel(&self, id: DialId) -> Option<TunnelInfo> {
        Some(self.cx.tunnels.get(self.dials.get(id)?.tunnel?)?.info(&[]))
    }

    /// The options of that tunnel's class.
    pub fn class_options(&self, id: DialId) -> Option<ClassOptions> {
        Some(self.cx.tunnels.get(self.dials.get(id)?.tunnel?)?.options)
    }

    /// The next thing to log. Only the last 64 are kept.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.poll_full_notice().map(|(notice, _)| notice)
    }

    /// Like [`poll_notice`](Self::poll_notice), with the client of an inward tunnel that has started or ended.
    pub fn poll_full_notice(&mut self) -> Option<(Notice, Option<Holder>)> {
        self.cx.monitor.notices.pop()
    }

    /// The counts that depend on secrets.
    pub fn counters(&self) -> Counters {
        Counters { memory: self.flows.memory.budget.used, ..self.cx.monitor.counters }
    }

    /// How often the guest has found its own state inconsistent, and skipped the work that depended on it. Anything
    /// but 0 is a bug in this crate: nothing that an application, a peer or a shaper does should raise it.
    pub fn broken_invariants(&self) -> u64 {
        self.cx.monitor.broken_invariants
    }

    /// The shaper's public counts, up to 50 ms old.
    pub fn traffic(&self) -> Traffic {
        self.shaper.end.traffic()
    }

    /// The guest's leaks, those that its clients have reported, and the shaper's since it started.
    pub fn ledger(&self) -> Ledger {
        let mut ledger = self.shaper.ledger();
        ledger.merge(&self.cx.monitor.ledger);
        ledger
    }

    /// What the [`ledger`](Self::ledger) is to be read against.
    pub fn baseline(&self) -> Baseline {
        let shaper = self.shaper.end.baseline();
        Baseline {
            absence_bits: shaper.absence_bits.saturating_add(self.cx.monitor.absence_bits()),
            ..shaper
        }
    }

    /// Starts a new trace with room for this many unread records, or stops tracing with 0.
    pub fn start_trace(&mut self, records: usize) -> Result<(), Error> {
        self.cx.monitor.trace = match records {
            0 => None,
            1..=MAX_TRACE => {
                Some(Trace::new(&self.flows.memory.budget.storage, records).ok_or(Error::OutOfMemory)?)
            }
            _ => return Err(Error::Invalid),
        };
        Ok(())
    }

    /// Takes the oldest record of the trace.
    pub fn poll_trace(&mut self) -> Option<Record> {
        self.cx.monitor.trace.as_mut()?.pop(self.cx.clock.now)
    }

    /// Does a piece of work, and counts it if it finds a broken invariant.
    fn run(&mut self, work: impl FnOnce(&mut Self) -> Outcome) {
        let outcome = work(self);
        self.cx.monitor.check(outcome);
    }

    fn attach(&mut self) -> Result<(), Trouble> {
        let Self { shaper, dials, flows, cx, scratch, .. } = self;
        let attached = shaper.attach(cx.clock.now, |geometry| {
            let storage = &flows.memory.budget.storage;
            *scratch = storage.table(geometry.payload as usize).ok_or(Trouble::NoMemory)?;
            cx.start_session(storage, geometry, flows.capacity)
        })?;
        if attached {
            cx.config.restart();
            dials.restart();
            cx.monitor.notify(Notice::Attached);
        }
        Ok(())
    }

    fn serve(&mut self) -> Result<(), Trouble> {
        if self.is_attached() {
            self.receive()?;
            self.run(|Self { flows, cx, .. }| flows.run_timers(cx));
            self.run(Self::send_commands);
            let Self { shaper, flows, cx, scratch, .. } = self;
            Transmitter { shaper, flows, cx }.serve(scratch);
            self.run(|Self { shaper, flows, cx, .. }| cx.memos.serve(shaper, flows, &cx.tunnels));
        }
        Ok(())
    }

    /// Reads the ring of events and payloads. A malformed event ends the session; a malformed payload is dropped.
    fn receive(&mut self) -> Result<(), Trouble> {
        let Self { shaper, dials, flows, cx, scratch, .. } = self;
        for _ in 0..RECEIVE_BUDGET {
            let received = shaper.end.receive_any(scratch)?;
            shaper.end.release();
            let from_shaper =
                |outcome| if outcome == Err(Skip::Malformed) { Err(Trouble::Corrupt) } else { Ok(outcome) };
            let outcome = match received {
                None => return Ok(()),
                Some(Received::Incoming(Incoming::Event(event))) => {
                    from_shaper(EventHandler { shaper, dials, flows, cx }.handle(&event))?
                }
                Some(Received::Report(report)) => {
                    from_shaper(EventHandler { shaper, dials, flows, cx }.handle_report(&report))?
                }
                Some(Received::Incoming(Incoming::Payload { tunnel, lane, len })) => {
                    PayloadHandler { tunnel: TunnelIndex(tunnel), lane: lane.map(LaneIndex), flows, cx }
                        .handle(scratch.get(..len).unwrap_or_default(), shaper.incarnation)
                }
            };
            cx.monitor.check(outcome);
        }
        cx.clock.poll_by(cx.clock.now);
        Ok(())
    }

    /// Sends the commands that wait, as far as the ring has room.
    fn send_commands(&mut self) -> Outcome {
        let Self { shaper, dials, flows, cx, .. } = self;
        requests::request_exchanges(shaper, flows, cx)?;
        cx.config.send(shaper, &mut cx.clock)?;
        while !shaper.is_version_2()
            && let Some(dial) = dials.take_unusable()
        {
            cx.monitor.notify(Notice::DialFailed { dial, reason: DialError::Forbidden });
            flows.fail_waiting(Some(dial.index), Error::Unreachable(DialError::Forbidden), cx)?;
        }
        dials.send(shaper, &mut cx.clock)?;
        // No event says that the shaper has read the configuration.
        if !cx.config.is_empty() && !shaper.end.is_drained() {
            cx.clock.retry_soon();
        }
        Ok(())
    }

    /// Fails every flow that had a tunnel, and schedules the next attempt to attach.
    fn detach(&mut self, trouble: Trouble) {
        // Each failed attempt comes here too, and has nothing to end.
        if !matches!(self.shaper.session, Session::Detached { .. }) {
            self.run(|Self { shaper, dials, flows, cx, .. }| {
                while let Some(index) = cx.tunnels.up.pop(ALL) {
                    EventHandler { shaper, dials, flows, cx }.drop_tunnel(index, Error::Detached(trouble))?;
                }
                // A flow that has already left its tunnel can still be waiting for its exchange to end.
                flows.release_holds(cx)
            });
        }
        if self.shaper.detach(trouble, self.cx.clock.now) {
            self.cx.monitor.notify(Notice::Detached(trouble));
        }
    }

    /// Housekeeping: shows peers that this guest is alive, and times out a shaper or a peer that is not.
    fn sweep(&mut self) -> Outcome {
        if let Err(trouble) = self.shaper.sweep() {
            self.detach(trouble);
            self.flows.fail_waiting(None, Error::Detached(trouble), &mut self.cx)?;
        }
        for index in self.dials.table.indices() {
            let Some((id, tunnel)) = self.dials.retired(index) else { continue };
            let has_flows = tunnel.is_some_and(|tunnel| self.cx.tunnels.flows.first(tunnel).is_some());
            if !has_flows && !self.flows.any_awaits(index) || self.dials.is_dead(id, self.cx.clock.now) {
                self.hang_up(id);
            }
        }
        let Self { shaper, dials, flows, cx, .. } = self;
        flows.memory.budget.drop_spares();
        dials.sweep(shaper.end.is_drained() || !shaper.is_attached());
        let mut next = cx.tunnels.up.first(ALL);
        while let Some(index) = next {
            next = cx.tunnels.up.after(index);
            let has_flows = cx.tunnels.flows.first(index).is_some();
            if !has_flows && !shaper.pulse.wrapping_add(index.0).is_multiple_of(IDLE_SWEEPS) {
                continue;
            }
            let Some(tunnel) = cx.tunnels.get_mut(index) else { continue };
            if tunnel.sweep(SWEEP_INTERVAL, has_flows) {
                flows.reset_all(index, Reason::Unanswered, cx)?;
            }
            cx.memos.mark_dirty(index);
        }
        Ok(())
    }
}
