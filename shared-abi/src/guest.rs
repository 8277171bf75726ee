//! The guest's end of a region.
//!
//! The guest trusts the shaper with its secrets, but not with its own memory safety: whatever the region
//! holds, no call here goes out of bounds or takes unbounded time.

use core::fmt;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{BASELINE, CLOCK, Header, Lane, Layout, MAGIC, MEMO_BYTES, NO_CELL, at};
use crate::message::{BODY_WORDS, Body, NO_INDEX, PAYLOAD};
use crate::ring::{Consumer, Corrupt, Producer};
use crate::word::{Word, copy_in, join, split};
use crate::{
    AnyCommand, Baseline, Command, Event, Fault, Geometry, Handle, Ledger, NEWEST_VERSION, Nanos, Report,
    Traffic, VERSION,
};

/// Why a guest is not attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// No shaper has formatted the region, or its heartbeat has stopped.
    NoShaper,
    /// The shaper serves only these versions.
    Version {
        /// The oldest.
        oldest: u32,
        /// The newest.
        newest: u32,
    },
    /// The shaper restarted.
    Restarted,
    /// The region holds something impossible.
    Corrupt,
    /// The guest has no memory for tables of the region's size.
    NoMemory,
    /// The shaper cut the guest off.
    CutOff(Fault),
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoShaper => f.write_str("no shaper is running"),
            Self::Version { oldest, newest } => {
                write!(f, "the shaper serves interface versions {oldest} to {newest}, not {VERSION}")
            }
            Self::Restarted => f.write_str("the shaper restarted"),
            Self::Corrupt => f.write_str("the shared memory is corrupt"),
            Self::NoMemory => f.write_str("the guest has no memory for a region of this size"),
            Self::CutOff(fault) => write!(f, "the shaper cut this guest off: {fault}"),
        }
    }
}

impl From<Corrupt> for Trouble {
    fn from(Corrupt: Corrupt) -> Self {
        Self::Corrupt
    }
}

/// The state of a request to attach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// The shaper has not answered yet. It may still read the last session's cells: write none.
    Pending,
    /// The session is established, with this incarnation.
    Attached(u32),
}

/// A record from the ring of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "there is no allocator to box an event in")]
pub enum Incoming {
    /// An event.
    Event(Event),
    /// A payload or a memo from a peer, now in the caller's buffer.
    Payload {
        /// Its tunnel.
        tunnel: u32,
        /// Its exchange, if it was a cell's payload.
        lane: Option<u32>,
        /// Its length.
        len: usize,
    },
}

/// A record from the ring of events, in any version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "there is no allocator to box an event in")]
pub enum Received {
    /// One that version 1 has.
    Incoming(Incoming),
    /// One that only version 2 has.
    Report(Report),
}

/// How far the shaper has come with a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Cells taken, each with a receipt that gives its slot. The count wraps.
    pub taken: u32,
    /// Every slot below this one has been acknowledged by the peer's shaper.
    pub settled: u64,
}

#[derive(Debug)]
struct Session {
    layout: Layout,
    version: u32,
    generation: u64,
    number: u64,
    events: Consumer,
    commands: Producer,
}

/// The guest's end of its region. Until [`greet`](Self::greet) succeeds, writes do nothing and reads find
/// nothing.
#[derive(Debug)]
pub struct GuestEnd<M> {
    region: M,
    session: Option<Session>,
}

impl<W: Word, M: Deref<Target = [W]>> GuestEnd<M> {
    /// Wraps a region, without touching it.
    pub fn new(region: M) -> Self {
        Self { region, session: None }
    }

    /// Ends any session and asks for a new one, in version 1.
    pub fn greet(&mut self) -> Result<Geometry, Trouble> {
        self.greet_up_to(VERSION)
    }

    /// Like [`greet`](Self::greet), in the newest version that the shaper serves. Read the session with
    /// [`receive_any`](Self::receive_any).
    pub fn greet_newest(&mut self) -> Result<Geometry, Trouble> {
        self.greet_up_to(NEWEST_VERSION)
    }

    /// The session's version, or 0 if there is none.
    pub fn version(&self) -> u32 {
        self.session.as_ref().map_or(0, |session| session.version)
    }

    fn greet_up_to(&mut self, highest: u32) -> Result<Geometry, Trouble> {
        self.session = None;
        let generation = self.load(at!(Header, identity.generation));
        if generation == 0 || self.load(at!(Header, identity.magic)) != MAGIC {
            return Err(Trouble::NoShaper);
        }
        let (newest, oldest) = split(self.load(at!(Header, identity.versions)));
        let version = highest.min(newest);
        if version < oldest.max(VERSION) {
            return Err(Trouble::Version { oldest, newest });
        }
        let geometry = Geometry::decode(self.load_all(at!(Header, identity.geometry)));
        let layout = Layout::new(geometry).ok().filter(|layout| layout.end <= self.region.len());
        let layout = layout.ok_or(Trouble::Corrupt)?;

        for lane in 0..geometry.lanes {
            for at in at!(Lane, queued)..=at!(Lane, standby_cell) {
                layout.lane_word(&self.region, lane, at).ok_or(Trouble::Corrupt)?.store(0, Relaxed);
            }
        }
        for tunnel in 0..geometry.tunnels {
            layout.mailbox(&self.region, tunnel).ok_or(Trouble::Corrupt)?.0.clear();
            layout.tunnel_more(&self.region, tunnel).ok_or(Trouble::Corrupt)?.store(0, Relaxed);
        }
        // The last session's shaper may have left keys unread.
        layout
            .commands(&self.region)
            .ok_or(Trouble::Corrupt)?
            .data
            .iter()
            .for_each(|word| word.store(0, Relaxed));
        // The new number must differ from the last one requested and from the last one answered.
        let answered = self.load(at!(Header, status.session));
        let mut number = self.load(at!(Header, greeting.session)).max(answered).wrapping_add(1);
        while number == 0 || number == answered {
            number = number.wrapping_add(1);
        }
        self.store(at!(Header, guest.events), 0);
        self.store(at!(Header, guest.commands), 0);
        self.store(at!(Header, greeting.version), version.into());
        self.store(at!(Header, greeting.proof), number ^ generation);
        self.store(at!(Header, greeting.session), number);
        let (events, commands) = Default::default();
        self.session = Some(Session { layout, version, generation, number, events, commands });
        Ok(geometry)
    }

    /// The state of the session. After an error the guest must greet again.
    pub fn attachment(&self) -> Result<Attachment, Trouble> {
        let session = self.session.as_ref().ok_or(Trouble::NoShaper)?;
        if self.load(at!(Header, identity.generation)) != session.generation {
            return Err(Trouble::Restarted);
        }
        if self.load(at!(Header, status.session)) != session.number {
            return Ok(Attachment::Pending);
        }
        match self.load(at!(Header, status.fault)) {
            0 => Ok(Attachment::Attached(split(self.load(at!(Header, status.incarnation))).1)),
            code => Err(Fault::from_code(code).map_or(Trouble::Corrupt, Trouble::CutOff)),
        }
    }

    /// A counter that advances while the shaper is alive.
    pub fn heartbeat(&self) -> u64 {
        self.load(at!(Header, status.heartbeat))
    }

    /// A number that is new each time the shaper starts, and 0 while it formats the region.
    pub fn generation(&self) -> u64 {
        self.load(at!(Header, identity.generation))
    }

    /// The tenant's public counters, as of the last heartbeat.
    pub fn traffic(&self) -> Traffic {
        Traffic::decode(self.load_all(at!(Header, traffic)))
    }

    /// The shaper's part of the ledger, as of the last heartbeat.
    pub fn ledger(&self) -> Ledger {
        Ledger::decode(self.load_all(at!(Header, ledger)))
    }

    /// What the shaper's part of the ledger is to be read against, as of the last heartbeat.
    pub fn baseline(&self) -> Baseline {
        Baseline::decode(self.load_all(BASELINE))
    }

    /// The shaper's time at its last epoch, at most a heartbeat ago, from version 2. It is only good for the age of a [`Report`].
    pub fn clock(&self) -> Nanos {
        self.load(CLOCK)
    }

    /// Whether the tenant has an interval, from version 2. The shaper then never sends a standby cell.
    pub fn has_interval(&self) -> bool {
        self.load(crate::domain::INTERVAL) != 0
    }

    /// That interval, if the guest is in a [mitigation domain](crate::domain), where its time can fall behind the shaper's.
    pub fn domain_interval(&self) -> Option<Nanos> {
        (self.load(crate::domain::IS_COPY) != 0).then(|| self.load(crate::domain::INTERVAL))
    }

    /// Sends a command, and returns whether there was room for it.
    pub fn send(&mut self, command: &Command) -> bool {
        self.send_any(&AnyCommand::V1(*command))
    }

    /// Like [`send`](Self::send), for any command of the session's [`version`](Self::version).
    pub fn send_any(&mut self, command: &AnyCommand) -> bool {
        let mut body = Body::default();
        let kind = command.encode(&mut body);
        self.push(kind, body.words())
    }

    fn push(&mut self, kind: u32, words: &[u64]) -> bool {
        let Some(session) = &mut self.session else { return false };
        let Some(ring) = session.layout.commands(&self.region) else { return false };
        let sent = session.commands.push(&ring, kind, words, &[], 0).is_ok();
        session.commands.publish(&ring);
        sent
    }

    /// Whether the shaper has read every command.
    pub fn is_drained(&self) -> bool {
        self.session.as_ref().is_some_and(|session| {
            session.layout.commands(&self.region).is_some_and(|ring| session.commands.is_drained(&ring))
        })
    }

    /// The next event or payload. `buffer` holds the geometry's payload.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<Option<Incoming>, Trouble> {
        match self.receive_any(buffer)? {
            None => Ok(None),
            Some(Received::Incoming(incoming)) => Ok(Some(incoming)),
            Some(Received::Report(_)) => Err(Trouble::Corrupt),
        }
    }

    /// Like [`receive`](Self::receive), for a session of any version.
    #[inline]
    pub fn receive_any(&mut self, buffer: &mut [u8]) -> Result<Option<Received>, Trouble> {
        let session = self.session.as_mut().ok_or(Trouble::NoShaper)?;
        let ring = session.layout.events(&self.region).ok_or(Corrupt)?;
        let Some(mut record) = session.events.pop(&ring)? else { return Ok(None) };
        if Report::has_kind(record.kind) {
            return Ok(Some(Received::Report(Report::decode(record.kind, &mut record).ok_or(Corrupt)?)));
        }
        if record.kind != PAYLOAD {
            let event = Event::decode(record.kind, &mut record).ok_or(Corrupt)?;
            if matches!(event, Event::TunnelUp(_)) {
                session.events.wipe(&ring, BODY_WORDS);
            }
            return Ok(Some(Received::Incoming(Incoming::Event(event))));
        }
        let (tunnel, lane) = split(record.next().ok_or(Corrupt)?);
        let len = record.rest(buffer).ok_or(Corrupt)?;
        let lane = (lane != NO_INDEX).then_some(lane);
        Ok(Some(Received::Incoming(Incoming::Payload { tunnel, lane, len })))
    }

    /// Gives the space of everything received so far back to the shaper.
    pub fn release(&mut self) {
        if let Some(session) = &mut self.session
            && let Some(ring) = session.layout.events(&self.region)
        {
            session.events.release(&ring);
        }
    }

    /// Writes `payload` into the buffer `cell`, and queues that at `position` of a lane. The buffer must stay
    /// unchanged until its slot is below [`Progress::settled`] or the exchange has ended.
    pub fn queue(&mut self, lane: Handle, position: u32, cell: u32, payload: &[u8]) {
        if let Some(layout) = self.layout()
            && let Some(words) = layout.cell(&self.region, cell.into())
            && let Some(queue) = layout.queued(&self.region, lane.index)
        {
            copy_in(words, payload.as_chunks().0);
            queue.put(lane.serial, position, cell.into());
        }
    }

    /// The words of the buffer `cell`, for a caller that prefetches them.
    pub fn cell(&self, cell: u32) -> Option<&[W]> {
        self.layout()?.cell(&self.region, cell.into())
    }

    /// Writes or replaces a lane's *standby cell*, from version 2. It leaves in the last slot if the shaper has by then
    /// taken exactly `position` cells, and no other is queued.
    ///
    /// `cell` is the same buffer throughout the exchange, and `edition` differs each time.
    pub fn set_standby(&mut self, lane: Handle, position: u32, cell: u32, edition: u16, payload: &[u8]) {
        self.store_tagged(lane, at!(Lane, standby_cell), cell);
        if let Some(standby) = self.layout().and_then(|layout| layout.standby(&self.region, lane.index, cell))
        {
            standby.post(lane.serial, position << 16 | u32::from(edition), payload.as_chunks().0);
        }
    }

    /// The buffer that was queued at `position` of a lane.
    pub fn queued(&self, lane: u32, position: u32) -> Option<u32> {
        self.layout()?.queued(&self.region, lane)?.read(position)?.try_into().ok()
    }

    /// Answers a loss with the buffer to send again, or with `None` if the lost cell was a dummy.
    pub fn repair(&mut self, lane: Handle, repair: u32, cell: Option<u32>) {
        if let Some(queue) = self.layout().and_then(|layout| layout.repairs(&self.region, lane.index)) {
            queue.put(lane.serial, repair, cell.map_or(NO_CELL, u64::from));
        }
    }

    /// How far the shaper has come with a lane, unless the lane has been reused for another exchange.
    pub fn progress(&self, lane: Handle) -> Option<Progress> {
        let layout = self.layout()?;
        let taken = layout.receipts(&self.region, lane.index)?.count(lane.serial)?;
        let settled = layout.lane_word(&self.region, lane.index, at!(Lane, settled))?.load(Acquire);
        Some(Progress { taken, settled })
    }

    /// The slot in which the cell at `position` left. [`progress`](Self::progress) must have counted it.
    pub fn receipt(&self, lane: u32, position: u32) -> Option<u64> {
        self.layout()?.receipts(&self.region, lane)?.read(position)
    }

    /// Names the class, by number, of a lane's response.
    pub fn indicate(&mut self, lane: Handle, class: u32) {
        self.store_tagged(lane, at!(Lane, indicator), class);
    }

    /// Says whether data waits for a lane's next lease or extension.
    pub fn set_more(&mut self, lane: Handle, more: bool) {
        self.store_tagged(lane, at!(Lane, more), more.into());
    }

    /// Says whether data waits for the next lease of a tunnel that has no lane, from version 2.
    pub fn set_tunnel_more(&mut self, tunnel: Handle, more: bool) {
        if let Some(word) = self.layout().and_then(|layout| layout.tunnel_more(&self.region, tunnel.index)) {
            word.store(join(tunnel.serial, more.into()), Relaxed);
        }
    }

    /// Replaces a tunnel's memo.
    pub fn post(&mut self, tunnel: Handle, edition: u32, text: &[u8; MEMO_BYTES]) {
        if let Some((mailbox, _)) =
            self.layout().and_then(|layout| layout.mailbox(&self.region, tunnel.index))
        {
            mailbox.post(tunnel.serial, edition, text.as_chunks().0);
        }
    }

    /// Whether this edition of a tunnel's memo has left at least once.
    pub fn memo_sent(&self, tunnel: Handle, edition: u32) -> bool {
        let mailbox = self.layout().and_then(|layout| layout.mailbox(&self.region, tunnel.index));
        mailbox.is_some_and(|(_, sent)| sent.load(Relaxed) == join(tunnel.serial, edition))
    }

    fn store_tagged(&self, lane: Handle, at: usize, value: u32) {
        if let Some(word) = self.layout().and_then(|layout| layout.lane_word(&self.region, lane.index, at)) {
            word.store(join(lane.serial, value), Relaxed);
        }
    }

    fn layout(&self) -> Option<&Layout> {
        self.session.as_ref().map(|session| &session.layout)
    }

    fn load(&self, at: usize) -> u64 {
        self.region.get(at).map_or(0, |word| word.load(Acquire))
    }

    fn load_all<const N: usize>(&self, at: usize) -> [u64; N] {
        core::array::from_fn(|offset| self.load(at.wrapping_add(offset)))
    }

    fn store(&self, at: usize, value: u64) {
        if let Some(word) = self.region.get(at) {
            word.store(value, Release);
        }
    }
}
