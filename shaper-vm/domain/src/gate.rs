//! The gate, which stands between a tenant's real region and the *shadow* of it that the guest has.
//!
//! It runs only while the guest is stopped. It trusts the shaper, and reads from the shadow only what is the guest's to write.

use std::fmt;
use std::mem::offset_of;
use std::ops::{Deref, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pacer_abi::domain::{ANSWERED, CROSSED, EVENTS, GATED, INTERVAL, SENT};
use pacer_abi::layout::{CLOCK, Header, Layout, Memo};
use pacer_abi::{Geometry, Ledger, Nanos};

use crate::lane::Lane;

/// The word index of a field.
macro_rules! at {
    ($type:ty, $($field:tt)+) => { offset_of!($type, $($field)+) / 8 };
}

const GEOMETRY: usize = at!(Header, identity.geometry);
const HEARTBEAT: usize = at!(Header, status.heartbeat);
const SESSION: usize = at!(Header, status.session);
const VERSION: usize = at!(Header, greeting.version);
const REQUEST: usize = at!(Header, greeting.session);
const EVENTS_WRITTEN: usize = at!(Header, shaper.events);
const EVENTS_READ: usize = at!(Header, guest.events);
const COMMANDS_WRITTEN: usize = at!(Header, guest.commands);
const COMMANDS_READ: usize = at!(Header, shaper.commands);
const LEDGER: usize = at!(Header, ledger);

/// The parts of the header that the guest is shown as they are. The shaper changes them only at a crossing.
const SHOWN: [Range<usize>; 4] = [
    0..HEARTBEAT,
    SESSION..CLOCK,
    COMMANDS_READ..COMMANDS_READ + 1,
    at!(Header, traffic)..size_of::<Header>() / 8,
];

/// Why a region cannot have a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateError {
    /// The tenant has no interval, or its shaper is too old.
    NoInterval,
    /// The region does not fit in the shadow.
    TooLarge,
}

impl fmt::Display for GateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoInterval => {
                "the shaper reports no `interval` for the tenant; give it one, such as \"10ms\""
            }
            Self::TooLarge => "the tenant's region has outgrown the guest's; start the domain again",
        })
    }
}

impl std::error::Error for GateError {}

/// The guest has done what the interface forbids.
pub(crate) struct Broken;

#[derive(Clone, Copy)]
pub(crate) struct Regions<'a> {
    pub(crate) real: &'a [AtomicU64],
    pub(crate) shadow: &'a [AtomicU64],
}

/// The gate of one region. Call [`collect`](Self::collect), wait until [`show`](Self::show) succeeds, and run the guest.
pub struct Gate<M> {
    real: M,
    shadow: M,
    layout: Layout,
    geometry: Geometry,
    interval: Nanos,
    lanes: Vec<Lane>,
    /// By buffer: whether the shaper may still read it.
    is_held: Vec<bool>,
    /// The boundary of the last crossing that the guest was shown.
    crossed: u64,
    /// The session that the guest has asked for, and the last that the shaper has answered.
    request: u64,
    session: u64,
    /// The words of each ring that have been moved.
    commands: u64,
    events: u64,
    is_broken: bool,
}

impl<M: Deref<Target = [AtomicU64]>> Gate<M> {
    /// Takes over a region that its shaper has served for an epoch.
    pub fn new(real: M, shadow: M) -> Result<Self, GateError> {
        let word = |at: usize| real.get(at).map_or(0, |word| word.load(Acquire));
        let (crossed, interval) = (word(CROSSED), word(INTERVAL));
        let geometry = Geometry::decode(std::array::from_fn(|offset| word(GEOMETRY + offset)));
        let layout = Layout::new(geometry).ok().filter(|_| crossed > 0).ok_or(GateError::NoInterval)?;
        if !geometry.words().is_ok_and(|words| words <= real.len().min(shadow.len())) {
            return Err(GateError::TooLarge);
        }
        let (session, events) = (word(SESSION), word(EVENTS_WRITTEN));
        let gate = Self {
            lanes: (0..geometry.lanes).map(|_| Lane::default()).collect(),
            is_held: vec![false; geometry.cells as usize],
            real,
            shadow,
            layout,
            geometry,
            interval,
            crossed,
            request: 0,
            session,
            commands: 0,
            events,
            is_broken: false,
        };
        gate.show_header();
        Ok(gate)
    }

    /// The tenant's interval.
    pub fn interval(&self) -> Nanos {
        self.interval
    }

    /// Whether the guest has ever asked to attach.
    pub fn is_greeted(&self) -> bool {
        self.shadow[REQUEST].load(Relaxed) != 0
    }

    /// The shaper's part of the tenant's ledger.
    pub fn ledger(&self) -> Ledger {
        Ledger::decode(std::array::from_fn(|offset| self.real[LEDGER + offset].load(Relaxed)))
    }

    /// Starts an interval of the guest's own time. The region's clock and its heartbeat count those, and nothing else.
    pub fn tick(&self, intervals: u64) {
        self.shadow[HEARTBEAT].store(intervals, Relaxed);
        self.shadow[CLOCK].store(intervals.wrapping_mul(self.interval), Relaxed);
    }

    /// Passes on all that the guest has written, and lets the shaper cross. None of it takes effect before that.
    pub fn collect(&mut self) {
        let request = self.shadow[REQUEST].load(Relaxed);
        if std::mem::replace(&mut self.request, request) != request {
            (self.commands, self.is_broken) = (0, false);
        }
        self.is_broken = self.is_broken || self.is_attached() && self.collect_session().is_err();
        let Regions { real, shadow } = self.regions();
        real[VERSION].store(shadow[VERSION].load(Relaxed) | GATED, Relaxed);
        copy(&shadow[REQUEST..ANSWERED], &real[REQUEST..]);
        // An impossible index has the shaper cut the guest off, at the crossing.
        if self.is_broken || self.request != self.session && self.request != 0 {
            real[COMMANDS_WRITTEN].store(if self.is_broken { u64::MAX } else { 0 }, Relaxed);
        }
        real[ANSWERED].store(self.crossed, Release);
    }

    /// If the shaper has crossed, shows the guest the region as it was then, and returns for how many boundaries the guest was late.
    pub fn show(&mut self) -> Option<u64> {
        let crossed = Some(self.real[CROSSED].load(Acquire)).filter(|&crossed| crossed != self.crossed)?;
        let late = crossed.saturating_sub(std::mem::replace(&mut self.crossed, crossed) + 1);
        let session = self.real[SESSION].load(Relaxed);
        if std::mem::replace(&mut self.session, session) != session {
            self.events = 0;
        }
        self.show_header();
        if self.is_attached() {
            self.show_session().expect("both regions are as large as the geometry");
        }
        Some(late)
    }

    fn regions(&self) -> Regions<'_> {
        Regions { real: &self.real, shadow: &self.shadow }
    }

    fn is_attached(&self) -> bool {
        self.request == self.session && self.request != 0
    }

    fn show_header(&self) {
        SHOWN.into_iter().for_each(|part| copy(&self.real[part.clone()], &self.shadow[part]));
    }

    fn collect_session(&mut self) -> Result<(), Broken> {
        let (layout, regions @ Regions { real, shadow }) =
            (&self.layout, Regions { real: &self.real, shadow: &self.shadow });
        let (from, to) = layout.commands(shadow).zip(layout.commands(real)).ok_or(Broken)?;
        let (written, read) = (from.produced.load(Relaxed), to.consumed.load(Relaxed));
        if written < self.commands || written.saturating_sub(read) > to.data.len() as u64 {
            return Err(Broken);
        }
        take_words(from.data, to.data, std::mem::replace(&mut self.commands, written)..written);
        to.produced.store(written, Relaxed);

        for (index, lane) in (0..).zip(&mut self.lanes) {
            lane.collect((layout, index), regions, &mut self.is_held)?;
        }
        for tunnel in 0..self.geometry.tunnels {
            let (from, to) = layout.memo(shadow, tunnel).zip(layout.memo(real, tunnel)).ok_or(Broken)?;
            if from[at!(Memo, edition)].load(Relaxed) != to[at!(Memo, edition)].load(Relaxed) {
                copy(&from[..at!(Memo, more)], to);
            }
        }
        Ok(())
    }

    fn show_session(&mut self) -> Option<()> {
        let (layout, regions @ Regions { real, shadow }) =
            (&self.layout, Regions { real: &self.real, shadow: &self.shadow });
        let (from, to, written) = (layout.events(real)?, layout.events(shadow)?, real[EVENTS].load(Relaxed));
        // The shaper reads this whenever its ring is short of room, so it is stored now, and not when the guest finishes.
        real[EVENTS_READ].store(shadow[EVENTS_READ].load(Relaxed).min(self.events), Release);
        take_words(from.data, to.data, std::mem::replace(&mut self.events, written)..written);
        to.produced.store(written, Release);

        for (index, lane) in (0..).zip(&mut self.lanes) {
            lane.show((layout, index), regions, &mut self.is_held)?;
        }
        for tunnel in 0..self.geometry.tunnels {
            let sent = layout.memo(real, tunnel)?[SENT].load(Relaxed);
            layout.memo(shadow, tunnel)?[at!(Memo, sent)].store(sent, Relaxed);
        }
        Some(())
    }
}

pub(crate) fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

/// Moves words from one ring to another of its size. It leaves zeros, since a record may hold a key.
fn take_words(from: &[AtomicU64], to: &[AtomicU64], positions: Range<u64>) {
    for position in positions {
        #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
        let at = position as usize % from.len();
        to[at].store(from[at].load(Relaxed), Relaxed);
        from[at].store(0, Relaxed);
    }
}
