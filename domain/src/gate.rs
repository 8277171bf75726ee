//! The gate, which stands between a tenant's real region and the *shadow* of it that the guest has.
//!
//! It runs only while the guest is stopped, at real times that depend on the guest's work and on its host. So the shaper acts on
//! nothing that it writes before the next crossing, and it shows the guest nothing that the shaper changes between two. It trusts the
//! shaper, and reads from the shadow only what is the guest's to write.

use std::fmt;
use std::mem::{replace, take};
use std::ops::{Deref, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pacer_abi::domain::{ANSWERED, CROSSED, FAULT, GATED, INTERVAL, IS_COPY, READ};
use pacer_abi::layout::{CLOCK, Header, Layout};
use pacer_abi::{Entry, Geometry, Leak, Ledger, Nanos, Traffic, at};

use crate::meter::Meter;
use crate::regions::{Regions, copy, load, store};
use crate::session::Session;

const HEARTBEAT: usize = at!(Header, status.heartbeat);
const SESSION: usize = at!(Header, status.session);
const VERSION: usize = at!(Header, greeting.version);
const REQUEST: usize = at!(Header, greeting.session);
const COMMANDS_WRITTEN: usize = at!(Header, guest.commands);
const COMMANDS_READ: usize = at!(Header, shaper.commands);
const TRAFFIC: usize = at!(Header, traffic);
const LEDGER: usize = at!(Header, ledger);

/// The parts of the header that the guest is shown as they are. The shaper changes them only at a crossing.
const SHOWN: [Range<usize>; 5] = [
    0..HEARTBEAT,
    SESSION..at!(Header, status.fault),
    INTERVAL..INTERVAL + 1,
    COMMANDS_READ..COMMANDS_READ + 1,
    TRAFFIC..TRAFFIC + size_of::<Traffic>() / 8,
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

/// The gate of one region. Call [`collect`](Self::collect), wait until [`show`](Self::show) succeeds, and run the guest.
pub struct Gate<M> {
    real: M,
    shadow: M,
    layout: Layout,
    interval: Nanos,
    /// What the guest has been charged under the shaper of this generation, and under earlier ones.
    meter: Meter,
    generation: u64,
    earlier: Ledger,
    /// The boundary of the last crossing that the guest was shown.
    crossed: u64,
    /// The number of the session that the guest has asked for.
    request: u64,
    /// That of the last session that the shaper has answered.
    answer: u64,
    /// That session, unless it began before this gate did, or the guest has broken its rules.
    session: Option<Session>,
}

impl<M: Deref<Target = [AtomicU64]>> Gate<M> {
    /// Takes over a region that its shaper has served for an epoch.
    pub fn new(real: M, shadow: M) -> Result<Self, GateError> {
        let mut gate = Self::take_over(real, shadow)?;
        gate.shadow[IS_COPY].store(1, Relaxed);
        gate.show_header();
        Ok(gate)
    }

    fn take_over(real: M, shadow: M) -> Result<Self, GateError> {
        let crossed = real.get(CROSSED).map_or(0, |word| word.load(Acquire));
        let layout = Layout::new(Geometry::decode(load(&real, at!(Header, identity.geometry))));
        let layout = layout.ok().filter(|_| crossed > 0).ok_or(GateError::NoInterval)?;
        if layout.words() > real.len().min(shadow.len()) {
            return Err(GateError::TooLarge);
        }
        let (interval, answer) = (real[INTERVAL].load(Relaxed), real[SESSION].load(Relaxed));
        let (meter, generation, earlier, request, session) = Default::default();
        Ok(Self {
            real,
            shadow,
            layout,
            interval,
            meter,
            generation,
            earlier,
            crossed,
            request,
            answer,
            session,
        })
    }

    /// Moves to the region that the tenant has now.
    pub fn rejoin(&mut self, real: M) -> Result<(), GateError>
    where
        M: Clone,
    {
        let new = Self::take_over(real, self.shadow.clone())?;
        *self =
            Self { meter: take(&mut self.meter), generation: self.generation, earlier: self.earlier, ..new };
        self.show_header();
        Ok(())
    }

    /// The tenant's interval.
    pub fn interval(&self) -> Nanos {
        self.interval
    }

    /// Whether the guest asks to attach, or has.
    pub fn is_greeted(&self) -> bool {
        self.shadow[REQUEST].load(Relaxed) != 0
    }

    /// All that this gate has charged its guest.
    pub fn charged(&self) -> Ledger {
        let mut ledger = self.meter.ledger();
        ledger.merge(&self.earlier);
        ledger
    }

    /// The deadlines that the shaper itself has missed. They would tell the guest how busy its host is.
    pub fn withheld(&self) -> Entry {
        Ledger::decode(load(&self.real, LEDGER)).entry(Leak::MissedDeadline)
    }

    /// Starts an interval of the guest's own time. The region's clock and its heartbeat count those, and nothing else.
    pub fn tick(&self, intervals: u64) {
        self.shadow[HEARTBEAT].store(intervals, Relaxed);
        self.shadow[CLOCK].store(intervals.wrapping_mul(self.interval), Relaxed);
    }

    /// Passes on all that the guest has written, and lets the shaper cross.
    pub fn collect(&mut self) {
        let regions @ Regions { real, shadow, .. } =
            Regions { layout: &self.layout, real: &self.real, shadow: &self.shadow };
        self.request = shadow[REQUEST].load(Relaxed);
        if self.request != 0 && self.request != self.answer {
            [COMMANDS_WRITTEN, READ].into_iter().for_each(|at| real[at].store(0, Relaxed));
        } else if self.request != 0 {
            self.session.take_if(|session| session.collect(regions, &mut self.meter).is_err());
            if self.session.is_none() {
                // An impossible index has the shaper cut the guest off.
                real[COMMANDS_WRITTEN].store(u64::MAX, Relaxed);
            }
        }
        real[VERSION].store(shadow[VERSION].load(Relaxed) | GATED, Relaxed);
        copy(&shadow[REQUEST..ANSWERED], &real[REQUEST..]);
        real[ANSWERED].store(self.crossed, Release);
    }

    /// If the shaper has crossed, shows the guest the region as it was then, and returns for how many boundaries the guest was late.
    pub fn show(&mut self) -> Option<u64> {
        // A shaping VM keeps its regions when it restarts, and counts from 0 again.
        let crossed = Some(self.real[CROSSED].load(Acquire)).filter(|it| ![0, self.crossed].contains(it))?;
        let late = crossed.saturating_sub(replace(&mut self.crossed, crossed) + 1);
        self.meter.on_crossing(late, self.session.is_none());

        let regions = Regions { layout: &self.layout, real: &self.real, shadow: &self.shadow };
        let answer = self.real[SESSION].load(Relaxed);
        if replace(&mut self.answer, answer) != answer {
            self.session = (answer == self.request && answer != 0).then(|| Session::begin(regions));
        }
        if let Some(session) = self.session.as_mut().filter(|_| answer == self.request) {
            session.show(regions).expect("both regions are as large as the geometry");
        }
        self.show_header();
        Some(late)
    }

    fn show_header(&mut self) {
        SHOWN.into_iter().for_each(|part| copy(&self.real[part.clone()], &self.shadow[part]));
        store(&self.shadow, at!(Header, status.fault), load::<1>(&self.real, FAULT));

        // A region's ledger starts anew with each shaper, and the guest adds them up.
        let generation = self.real[at!(Header, identity.generation)].load(Relaxed);
        if replace(&mut self.generation, generation) != generation {
            self.earlier.merge(&take(&mut self.meter).ledger());
        }
        let (shaper_s, mut ledger) = (Ledger::decode(load(&self.real, LEDGER)), self.meter.ledger());
        let others =
            Leak::ALL.into_iter().filter(|leak| ![Leak::MissedDeadline, Leak::Interval].contains(leak));
        others.for_each(|leak| ledger.add(leak, shaper_s.entry(leak)));
        store(&self.shadow, LEDGER, ledger.encode());
    }
}
