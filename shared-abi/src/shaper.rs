//! The shaper's end of a region. It trusts no word, and each call does a bounded amount of work.

use core::cmp::Ordering;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{BASELINE, CLOCK, Header, Lane, Layout, MAGIC, MEMO_BYTES, Memo, NO_CELL, at};
use crate::message::{BODY_WORDS, Body, NO_INDEX, PAYLOAD};
use crate::ring::{Consumer, Corrupt, Producer, PushError};
use crate::word::{Word, copy_out, join, split};
use crate::{
    AnyCommand, Baseline, Command, Event, Geometry, GeometryError, Handle, Ledger, NEWEST_VERSION, Nanos,
    OLDEST_VERSION, Report, Traffic, VERSION, domain,
};

crate::coded! {
    /// Why the shaper stopped listening to a guest. Its exchanges run on, with dummies, and it may attach
    /// again.
    Fault {
        Version = 1 => "the guest speaks a version of the interface that the shaper does not",
        Index = 2 => "the guest published an impossible index",
        Command = 3 => "the guest sent a malformed command",
        Cell = 4 => "the guest named a cell that does not exist",
        Overflow = 5 => "the guest stopped reading its events",
    }
}

/// A payload did not reach the guest, which must get it again from its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Undelivered;

/// A lane's words at one moment, for a shaper that acts on them later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The count of cells queued.
    pub queued: Option<u32>,
    /// The count of losses answered.
    pub repairs: Option<u32>,
    /// The number of the class named.
    pub indicator: Option<u32>,
    /// Whether the guest says that data waits.
    pub more: bool,
}

/// The shaper's end of one guest's region.
#[derive(Debug)]
pub struct ShaperEnd<M> {
    region: M,
    layout: Layout,
    /// The newest version that it serves.
    newest: u32,
    /// The version of the last session that it served.
    version: u32,
    generation: u64,
    heartbeat: u64,
    session: u64,
    incarnation: u32,
    fault: Option<Fault>,
    events: Producer,
    commands: Consumer,
}

impl<W: Word, M: Deref<Target = [W]>> ShaperEnd<M> {
    /// Takes over a region, whatever it holds, to serve version 1. `generation` is random.
    pub fn format(region: M, geometry: Geometry, generation: u64) -> Result<Self, GeometryError> {
        Self::format_up_to(VERSION, region, geometry, generation)
    }

    /// Like [`format`](Self::format), to serve every version.
    pub fn format_newest(region: M, geometry: Geometry, generation: u64) -> Result<Self, GeometryError> {
        Self::format_up_to(NEWEST_VERSION, region, geometry, generation)
    }

    fn format_up_to(
        newest: u32,
        region: M,
        geometry: Geometry,
        generation: u64,
    ) -> Result<Self, GeometryError> {
        let layout = Layout::new(geometry)?;
        if region.len() < layout.end {
            return Err(GeometryError("the region is too small for its geometry"));
        }
        let mut end = Self {
            region,
            layout,
            newest,
            version: OLDEST_VERSION,
            generation: generation.max(1),
            heartbeat: 0,
            session: 0,
            incarnation: 0,
            fault: None,
            events: Producer::default(),
            commands: Consumer::default(),
        };
        end.store(at!(Header, identity.generation), &[0]);
        end.store(domain::INTERVAL, &[0, 0]);
        W::fence(Release);
        end.set_baseline(Baseline::default());
        end.beat(Traffic::default(), &Ledger::default());
        Ok(end)
    }

    /// The sizes of the region's parts.
    pub fn geometry(&self) -> Geometry {
        self.layout.geometry
    }

    /// The number of the current session, or `None` if no guest is attached or it was cut off.
    #[inline]
    pub fn incarnation(&self) -> Option<u32> {
        (self.incarnation != 0 && self.fault.is_none()).then_some(self.incarnation)
    }

    /// The version of the last session that it served.
    #[inline]
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Why the guest was cut off, if it was.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// Advances the heartbeat. It writes the whole header again, so that a guest can attach to a region that an
    /// earlier guest has corrupted.
    pub fn beat(&mut self, traffic: Traffic, ledger: &Ledger) {
        self.heartbeat = self.heartbeat.wrapping_add(1);
        self.store(at!(Header, identity.magic), &[MAGIC, join(self.newest, OLDEST_VERSION)]);
        self.store(at!(Header, identity.geometry), &self.layout.geometry.encode());
        self.store(at!(Header, status.heartbeat), &[self.heartbeat]);
        self.store(at!(Header, traffic), &traffic.encode());
        self.store(at!(Header, ledger), &ledger.encode());
        self.store_status();
        W::fence(Release);
        self.store(at!(Header, identity.generation), &[self.generation]);
    }

    /// Publishes what the ledger is to be read against.
    pub fn set_baseline(&mut self, baseline: Baseline) {
        self.store(BASELINE, &baseline.encode());
    }

    /// Publishes the shaper's time, by which a guest can tell the age of a [`Report`].
    pub fn set_clock(&mut self, now: Nanos) {
        self.store(CLOCK, &[now]);
    }

    /// Brings the guest's words of the header into the cache. Loading them takes longer if the guest has just
    /// written their cache line, so a shaper that hides its timing does that here.
    #[inline]
    pub fn touch_header(&self) {
        core::hint::black_box(
            [at!(Header, greeting.session), at!(Header, guest.commands)].map(|at| self.load(at)),
        );
    }

    /// Answers a guest that asks to attach, and returns whether one did. Every lane and mailbox of the
    /// previous session is then invalid: the caller must announce them anew before it reads them.
    pub fn poll_attach(&mut self) -> bool {
        let session = self.load(at!(Header, greeting.session));
        if session == self.session || self.load(at!(Header, greeting.proof)) != session ^ self.generation {
            return false;
        }
        let version = u32::try_from(self.load(at!(Header, greeting.version)) & !domain::GATED).ok();
        let served = version.filter(|version| (OLDEST_VERSION..=self.newest).contains(version));
        (self.session, self.version) = (session, served.unwrap_or(self.version));
        self.incarnation = self.incarnation.wrapping_add(1).max(1);
        self.fault = served.is_none().then_some(Fault::Version);
        self.events = Producer::default();
        self.commands = Consumer::default();
        self.store(at!(Header, shaper.events), &[0, 0]);
        self.store_status();
        true
    }

    /// Stops listening to the guest until it attaches again.
    #[cold]
    pub fn cut_off(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.store_status();
    }

    /// The guest's next command, in a session of version 1.
    pub fn poll_command(&mut self) -> Option<Command> {
        let AnyCommand::V1(command) = self.poll_any()? else {
            self.cut_off(Fault::Command);
            return None;
        };
        Some(command)
    }

    /// Like [`poll_command`](Self::poll_command), for a session of any version.
    pub fn poll_any(&mut self) -> Option<AnyCommand> {
        self.incarnation()?;
        let ring = self.layout.commands(&self.region)?;
        let command = match self.commands.pop(&ring) {
            Ok(None) => return None,
            Ok(Some(mut record)) => {
                AnyCommand::decode(self.version, record.kind, &mut record).ok_or(Fault::Command)
            }
            Err(Corrupt) => Err(Fault::Index),
        };
        if let Ok(command) = &command {
            if command.holds_key() {
                self.commands.wipe(&ring, BODY_WORDS);
            }
            self.commands.release(&ring);
        }
        command.inspect_err(|&fault| self.cut_off(fault)).ok()
    }

    /// Queues an event. An event must not be lost, so if there is no room it is cut off.
    pub fn send(&mut self, event: &Event) {
        let mut body = Body::default();
        let kind = event.encode(&mut body);
        self.push_or_cut_off(kind, &body);
    }

    /// Like [`send`](Self::send), unless the guest speaks version 1.
    pub fn report(&mut self, report: &Report) {
        if self.version >= 2 {
            let mut body = Body::default();
            let kind = report.encode(&mut body);
            self.push_or_cut_off(kind, &body);
        }
    }

    fn push_or_cut_off(&mut self, kind: u32, body: &Body) {
        if self.push(kind, body.words(), &[], 0).is_err() && self.incarnation().is_some() {
            self.cut_off(Fault::Overflow);
        }
    }

    /// Queues a received payload or memo, unless that would take the last quarter of the ring, which is kept
    /// for events.
    #[inline]
    pub fn deliver(&mut self, tunnel: u32, lane: Option<u32>, payload: &[u8]) -> Result<(), Undelivered> {
        let reserve = self.layout.geometry.event_words >> 2;
        self.push(PAYLOAD, &[join(tunnel, lane.unwrap_or(NO_INDEX))], payload.as_chunks().0, reserve.into())
    }

    /// Lets the guest see what was queued.
    pub fn publish(&mut self) {
        if let Some(ring) = self.layout.events(&self.region) {
            self.events.publish(&ring);
        }
    }

    /// Clears the shaper's words of a lane, before the guest is told of its next use.
    pub fn reset(&mut self, lane: Handle) {
        self.settle(lane.index, 0);
        if let Some(taken) = self.layout.lane_word(&self.region, lane.index, at!(Lane, taken)) {
            taken.store(join(lane.serial, 0), Release);
        }
    }

    /// Copies the cell at `position` of a lane into `payload`, if the guest has queued it, and writes its
    /// receipt: that it left in `slot`.
    #[inline]
    pub fn take(&mut self, lane: Handle, position: u32, slot: u64, payload: &mut [u8]) -> bool {
        let taken = self.copy_cell(Self::queued_cell, lane, position, payload);
        if taken {
            self.write_receipt(lane, position, slot);
        }
        taken
    }

    /// The cell at `position` of a lane, if the guest has queued it. The caller cuts the guest off for a fault.
    ///
    /// This and the other methods that take `&self` let several cores serve one region, each with its own lanes.
    #[inline]
    pub fn queued_cell(&self, lane: Handle, position: u32) -> Result<Option<&[W]>, Fault> {
        let Some(queue) = self.layout.queued(&self.region, lane.index) else { return Ok(None) };
        self.cell(queue.get(lane.serial, position).map_err(|Corrupt| Fault::Index)?)
    }

    /// Tells the guest that the cell at `position` leaves in `slot`. The buffer stays the shaper's until that is settled.
    #[inline]
    pub fn write_receipt(&self, lane: Handle, position: u32, slot: u64) {
        if let Some(receipts) = self.layout.receipts(&self.region, lane.index) {
            receipts.put(lane.serial, position, slot);
        }
    }

    /// Copies a lane's standby cell into `payload` and returns its edition, if there is one for `position`. On `None`,
    /// `payload` is garbage.
    pub fn take_standby(&self, lane: Handle, position: u32, payload: &mut [u8]) -> Option<u16> {
        let cell = self.load_tagged(lane, at!(Lane, standby_cell)).filter(|_| self.version >= 2)?;
        let standby = self.layout.standby(&self.region, lane.index, cell)?;
        let word = standby.read(lane.serial, None, payload.as_chunks_mut().0)?;
        (word ^ position << 16).try_into().ok()
    }

    /// The words that [`take`](Self::take) reads besides the cell, and those that it writes, for a caller that
    /// prefetches.
    #[inline]
    pub fn words_ahead(&self, lane: u32, position: u32) -> Option<[[&W; 2]; 2]> {
        let (queue, receipts) =
            (self.layout.queued(&self.region, lane)?, self.layout.receipts(&self.region, lane)?);
        Some([[queue.head, queue.entry(position)?], [receipts.head, receipts.entry(position)?]])
    }

    /// The cell that [`take`](Self::take) would copy, for prefetching. `take` loads and checks the queue's words
    /// again, so a wrong answer here only wastes the prefetch.
    #[inline]
    pub fn cell_ahead(&self, lane: Handle, position: u32) -> Option<&[W]> {
        self.queued_cell(lane, position).ok()?
    }

    /// Copies the cell with which the guest answered a loss into `payload`, if it did and was in time.
    pub fn take_repair(&mut self, lane: Handle, repair: u32, payload: &mut [u8]) -> bool {
        self.copy_cell(Self::repair_cell, lane, repair, payload)
    }

    /// That cell itself, as with [`queued_cell`](Self::queued_cell).
    pub fn repair_cell(&self, lane: Handle, repair: u32) -> Result<Option<&[W]>, Fault> {
        // The count of a guest that is late is behind `repair`, which is not a fault.
        let queue = self.layout.repairs(&self.region, lane.index);
        let cell = queue.and_then(|queue| queue.get(lane.serial, repair).ok().flatten());
        self.cell(cell.filter(|&cell| cell != NO_CELL))
    }

    /// The cell that left in `slot`, if one of the `taken` so far did. It reads at most 17 receipts, which a guest could
    /// overwrite only to its own harm.
    pub fn sent_cell(&self, lane: Handle, taken: u32, slot: u64) -> Result<Option<&[W]>, Fault> {
        let find = || {
            let receipts = self.layout.receipts(&self.region, lane.index)?;
            let (mut low, mut high) = (taken.saturating_sub(self.layout.geometry.depth), taken);
            while low < high {
                let middle = low.midpoint(high);
                match receipts.read(middle)?.cmp(&slot) {
                    Ordering::Less => low = middle.wrapping_add(1),
                    Ordering::Greater => high = middle,
                    Ordering::Equal => {
                        return self
                            .layout
                            .queued(&self.region, lane.index)?
                            .get(lane.serial, middle)
                            .ok()?;
                    }
                }
            }
            None
        };
        self.cell(find())
    }

    /// Says that every slot of a lane below `slot` has arrived, so that the guest may reuse their cells.
    #[inline]
    pub fn settle(&mut self, lane: u32, slot: u64) {
        if let Some(word) = self.layout.lane_word(&self.region, lane, at!(Lane, settled)) {
            word.store(slot, Release);
        }
    }

    /// The number of the class that the guest names for a lane.
    pub fn indicator(&self, lane: Handle) -> Option<u32> {
        self.load_tagged(lane, at!(Lane, indicator))
    }

    /// Whether data waits for a lane's next lease or extension: a cell is queued at `position`, or the guest says
    /// so.
    pub fn more(&self, lane: Handle, position: u32) -> bool {
        let queued =
            self.layout.queued(&self.region, lane.index).map(|queue| queue.get(lane.serial, position));
        matches!(queued, Some(Ok(Some(_)))) || self.load_tagged(lane, at!(Lane, more)) == Some(1)
    }

    /// Whether data waits for the next lease of a tunnel that has no lane.
    pub fn tunnel_more(&self, tunnel: Handle) -> bool {
        let word = self.layout.tunnel_more(&self.region, tunnel.index);
        word.is_some_and(|word| word.load(Relaxed) == join(tunnel.serial, 1))
    }

    /// Copies a tunnel's memo into `text` and returns its edition, unless there is none or it is `except`.
    /// On `None`, `text` is garbage.
    #[inline]
    pub fn read_memo(&self, tunnel: Handle, except: Option<u32>, text: &mut [u8; MEMO_BYTES]) -> Option<u32> {
        self.layout.mailbox(&self.region, tunnel.index)?.0.read(tunnel.serial, except, text.as_chunks_mut().0)
    }

    /// Tells the guest that this edition of a tunnel's memo has left.
    #[inline]
    pub fn memo_left(&mut self, tunnel: Handle, edition: u32) {
        self.write_memo_receipt(tunnel, edition);
    }

    /// The same, from any core.
    #[inline]
    pub fn write_memo_receipt(&self, tunnel: Handle, edition: u32) {
        if let Some((_, sent)) = self.layout.mailbox(&self.region, tunnel.index) {
            sent.store(join(tunnel.serial, edition), Relaxed);
        }
    }

    /// A snapshot of the guest's words of a lane.
    pub fn offer(&self, lane: Handle) -> Offer {
        Offer {
            queued: self.layout.queued(&self.region, lane.index).and_then(|queue| queue.count(lane.serial)),
            repairs: self.layout.repairs(&self.region, lane.index).and_then(|queue| queue.count(lane.serial)),
            indicator: self.indicator(lane),
            more: self.load_tagged(lane, at!(Lane, more)) == Some(1),
        }
    }

    /// `None` unless the guest is behind a [gate](crate::domain). Otherwise the last crossing that the gate has answered.
    pub fn answered(&self) -> Option<u64> {
        (self.load(at!(Header, greeting.version)) & domain::GATED != 0).then(|| self.load(domain::ANSWERED))
    }

    /// Takes note of how many events a gate's guest has read. Between crossings the ring then gains no room, whenever the gate runs.
    pub fn take_read_events(&mut self) {
        self.store(at!(Header, guest.events), &[self.load(domain::READ)]);
    }

    /// Keeps a lane's progress for the gate, until the next crossing.
    pub fn mark_lane(&mut self, lane: u32, is_in_use: bool) {
        let word = |at| self.layout.lane_word(&self.region, lane, at);
        for (live, marked) in [(at!(Lane, taken), domain::TAKEN), (at!(Lane, settled), domain::SETTLED)] {
            if let Some((live, marked)) = word(live).zip(word(marked)) {
                marked.store(if is_in_use { live.load(Relaxed) } else { 0 }, Relaxed);
            }
        }
    }

    /// The same for the edition of a tunnel's memo that has left.
    pub fn mark_memo(&mut self, tunnel: u32) {
        let word = |at| self.layout.memo(&self.region, tunnel)?.get(at);
        if let Some((live, marked)) = word(at!(Memo, sent)).zip(word(domain::SENT)) {
            marked.store(live.load(Relaxed), Relaxed);
        }
    }

    /// Ends the crossing at the boundary with this number.
    pub fn end_crossing(&mut self, interval: Nanos, boundary: u64) {
        self.store(domain::INTERVAL, &[interval]);
        self.store(domain::EVENTS, &[self.load(at!(Header, shaper.events))]);
        self.store(domain::FAULT, &[self.fault_code()]);
        W::fence(Release);
        self.store(domain::CROSSED, &[boundary]);
    }

    fn load_tagged(&self, lane: Handle, at: usize) -> Option<u32> {
        let (serial, value) = split(self.layout.lane_word(&self.region, lane.index, at)?.load(Relaxed));
        (serial == lane.serial).then_some(value)
    }

    #[inline]
    fn cell(&self, number: Option<u64>) -> Result<Option<&[W]>, Fault> {
        number.map(|number| self.layout.cell(&self.region, number).ok_or(Fault::Cell)).transpose()
    }

    #[inline]
    fn copy_cell(
        &mut self,
        find: impl FnOnce(&Self, Handle, u32) -> Result<Option<&[W]>, Fault>,
        lane: Handle,
        position: u32,
        payload: &mut [u8],
    ) -> bool {
        let copy =
            |cell: Option<&[W]>| cell.inspect(|cell| copy_out(cell, payload.as_chunks_mut().0)).is_some();
        find(self, lane, position).map(copy).inspect_err(|&fault| self.cut_off(fault)).unwrap_or(false)
    }

    #[inline]
    fn push(&mut self, kind: u32, head: &[u64], tail: &[[u8; 8]], reserve: u64) -> Result<(), Undelivered> {
        self.incarnation().ok_or(Undelivered)?;
        let ring = self.layout.events(&self.region).ok_or(Undelivered)?;
        let pushed = self.events.push(&ring, kind, head, tail, reserve);
        if pushed == Err(PushError::Corrupt) {
            self.cut_off(Fault::Index);
        }
        pushed.map_err(|_| Undelivered)
    }

    fn fault_code(&self) -> u64 {
        self.fault.map_or(0, |fault| fault as u64)
    }

    fn store_status(&self) {
        self.store(at!(Header, status.incarnation), &[self.incarnation.into(), self.fault_code()]);
        W::fence(Release);
        self.store(at!(Header, status.session), &[self.session]);
    }

    fn load(&self, at: usize) -> u64 {
        self.region.get(at).map_or(0, |word| word.load(Acquire))
    }

    fn store(&self, at: usize, values: &[u64]) {
        for (word, &value) in self.region.iter().skip(at).zip(values) {
            word.store(value, Relaxed);
        }
    }
}
