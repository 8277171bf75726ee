//! Classes and keys: what a tenant configures.

use core::fmt;

use crate::word::{join, split};
use crate::{MILLIS, Nanos, SECONDS, text};

/// A pre-shared key. It never prints.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// Overwrites this copy with zeros, even if it is never read again.
    pub fn wipe(&mut self) {
        *self = Self::default();
        core::hint::black_box(self);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// A class's name: 1 to 32 ASCII letters, digits, dots, dashes and underscores.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name([u8; 32]);

impl Name {
    /// The class of a client that names none.
    pub const DEFAULT: Self = Self(*b"default\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");

    /// Checks a name.
    pub fn new(name: &str) -> Option<Self> {
        Self::from_bytes(text::pad(name)?)
    }

    /// Checks a name that is padded with zeros.
    pub fn from_bytes(bytes: [u8; 32]) -> Option<Self> {
        text::is_name(&bytes, b"._-").then_some(Self(bytes))
    }

    /// The name, padded with zeros.
    pub fn to_bytes(self) -> [u8; 32] {
        self.0
    }

    /// The name as words.
    pub fn encode(self) -> [u64; 4] {
        pack(self.0)
    }

    /// Checks a name that came as words.
    pub fn decode(words: [u64; 4]) -> Option<Self> {
        Self::from_bytes(unpack(words))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        text::unpad(&self.0)
    }
}

impl Default for Name {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// A named, public schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    /// What clients and indicators call it.
    pub name: Name,
    /// When its cells are sent.
    pub schedule: Schedule,
}

/// When a class's cells leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// A fixed request and a fixed response, each time that the client writes.
    Exchange(Exchange),
    /// A constant rate that carries all of a tunnel's flows.
    Steady(Steady),
}

/// The schedule of one request and its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// From the arrival of the whole request (the anchor) to the first response slot.
    pub delay: Nanos,
    /// Between response slots.
    pub spacing: Nanos,
    /// Response slots.
    pub cells: u32,
    /// From the client's write to the first request slot.
    pub request_delay: Nanos,
    /// Between request slots.
    pub request_spacing: Nanos,
    /// Request slots.
    pub request_cells: u32,
    /// How long a new flow waits for a write before it starts an exchange without one.
    pub greeting_delay: Nanos,
    /// When the client's application sees the response.
    pub release: Release,
    /// If set, the guest may name another class for the response, until this long after the anchor.
    pub indicator_at: Option<Nanos>,
    /// Whether the guest may name this class.
    pub nameable: bool,
    /// If set, a response that would overrun gets more slots, which shows on the wire. It is a budget in bits
    /// for each client, which refills in an hour. While a client's extensions would cost more, its responses overrun.
    pub extend: Option<u32>,
    /// If set, exchanges start when the client, itself a server, receives a request, and not when it writes.
    pub anchored: Option<Calls>,
}

/// The exchanges that a tunnel to a back end runs for each request that its guest serves, used or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Calls {
    /// How many there are. The first one's request leaves `request_delay` after the anchor of the request served.
    pub count: u32,
    /// From the start of one to the start of the next.
    pub spacing: Nanos,
}

impl Exchange {
    /// The [`extend`](Self::extend) of generated classes: enough for about a dozen late responses in an hour.
    pub const SMALL_LEAK_BUDGET: u32 = 256;

    /// A schedule with the default request: four cells at the same spacing.
    pub const fn new(delay: Nanos, spacing: Nanos, cells: u32) -> Self {
        Self {
            delay,
            spacing,
            cells,
            request_delay: const { 5 * MILLIS },
            request_spacing: spacing,
            request_cells: 4,
            greeting_delay: const { 100 * MILLIS },
            release: Release::End,
            indicator_at: None,
            nameable: false,
            extend: None,
            anchored: None,
        }
    }

    /// Whether the guest may answer an exchange of this class on the schedule `named`.
    pub fn may_name(&self, named: &Self) -> bool {
        named.nameable && self.indicator_at.is_some_and(|at| at <= named.delay)
    }
}

/// When a client's application sees a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// When the exchange ends, so that its next request cannot show when the real bytes arrived.
    End,
    /// As it arrives. This opts out of the rule, and goes in the ledger.
    Immediate,
}

/// A constant rate in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steady {
    /// Between the server's slots.
    pub spacing: Nanos,
    /// Between the client's slots.
    pub up_spacing: Nanos,
    /// If set, the slots run only for whole leases of this length.
    pub lease: Option<Nanos>,
    /// A lease also renews if data was sent within this time before its end, so that a short pause does not end it.
    pub linger: Nanos,
}

impl Steady {
    /// A schedule that runs for as long as its tunnel.
    pub const fn new(spacing: Nanos, up_spacing: Nanos) -> Self {
        Self { spacing, up_spacing, lease: None, linger: 0 }
    }
}

/// A class outside its limits; it holds the rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassError(pub &'static str);

impl fmt::Display for ClassError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl core::error::Error for ClassError {}

const STEADY: u64 = 1;
const IMMEDIATE: u64 = 1 << 1;
const INDICATED: u64 = 1 << 2;
const NAMEABLE: u64 = 1 << 3;
const LEASED: u64 = 1 << 4;
const EXTEND: u64 = 1 << 5;
const ANCHORED: u64 = 1 << 6;

const MAX_DURATION: Nanos = 3600 * SECONDS;
pub(crate) const MAX_CELLS: u32 = 1 << 24;

pub(crate) fn is_spacing(spacing: Nanos) -> bool {
    (100..=const { 60 * SECONDS }).contains(&spacing)
}

impl Class {
    /// The length of an encoded class.
    pub const WORDS: usize = 16;

    /// Checks the limits, which keep every time that a schedule computes far from overflow.
    pub fn validate(&self) -> Result<(), ClassError> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(ClassError(rule)) };
        match self.schedule {
            Schedule::Exchange(e) => {
                require(e.delay <= MAX_DURATION, "delay must be at most 1 hour")?;
                require(is_spacing(e.spacing), "spacing must be from 100 ns to 60 s")?;
                require((1..=MAX_CELLS).contains(&e.cells), "cells must be from 1 to 16777216")?;
                require(e.request_delay <= MAX_DURATION, "request_delay must be at most 1 hour")?;
                require(is_spacing(e.request_spacing), "request_spacing must be from 100 ns to 60 s")?;
                require((1..=1 << 16).contains(&e.request_cells), "request_cells must be from 1 to 65536")?;
                require(e.greeting_delay <= MAX_DURATION, "greeting_delay must be at most 1 hour")?;
                if let Some(calls) = e.anchored {
                    require((1..=64).contains(&calls.count), "calls must be from 1 to 64")?;
                    require(calls.spacing <= const { 60 * SECONDS }, "call_spacing must be at most 60 s")?;
                }
                require(
                    e.indicator_at.is_none_or(|at| at <= e.delay),
                    "indicator_at must be at most delay: no slot may leave before the indicator is read",
                )
            }
            Schedule::Steady(s) => {
                require(is_spacing(s.spacing), "spacing must be from 100 ns to 60 s")?;
                require(is_spacing(s.up_spacing), "up_spacing must be from 100 ns to 60 s")?;
                require(s.linger == 0 || s.lease.is_some(), "linger needs a lease")?;
                require(s.linger <= MAX_DURATION, "linger must be at most 1 hour")?;
                let shortest = s.spacing.max(s.up_spacing).max(MILLIS);
                require(
                    s.lease.is_none_or(|lease| (shortest..=MAX_DURATION).contains(&lease)),
                    "lease must be from 1 ms to 1 hour, and no shorter than spacing and up_spacing",
                )
            }
        }
    }

    /// The shortest time between two slots, in either direction.
    pub fn least_spacing(&self) -> Nanos {
        match self.schedule {
            Schedule::Exchange(e) => e.spacing.min(e.request_spacing),
            Schedule::Steady(s) => s.spacing.min(s.up_spacing),
        }
    }

    /// The class as words, in the region and on the wire. The last is reserved.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let flag = |set: bool, bit: u64| if set { bit } else { 0 };
        let [a, b, c, d] = pack(self.name.0);
        let (flags, down, up, optional, [cells, delay, request_delay, greeting, budget]) = match self.schedule
        {
            Schedule::Exchange(e) => (
                flag(e.release == Release::Immediate, IMMEDIATE)
                    | flag(e.indicator_at.is_some(), INDICATED)
                    | flag(e.nameable, NAMEABLE)
                    | flag(e.extend.is_some(), EXTEND)
                    | flag(e.anchored.is_some(), ANCHORED),
                e.spacing,
                e.request_spacing,
                e.indicator_at,
                [
                    join(e.cells, e.request_cells),
                    e.delay,
                    e.request_delay,
                    e.greeting_delay,
                    e.extend.unwrap_or(0).into(),
                ],
            ),
            Schedule::Steady(s) => (
                STEADY | flag(s.lease.is_some(), LEASED),
                s.spacing,
                s.up_spacing,
                s.lease,
                [0, s.linger, 0, 0, 0],
            ),
        };
        let optional = optional.unwrap_or(0);
        let (calls, gap) = match self.schedule {
            Schedule::Exchange(Exchange { anchored: Some(calls), .. }) => (calls.count.into(), calls.spacing),
            _ => (0, 0),
        };
        [a, b, c, d, flags, down, up, optional, cells, delay, request_delay, greeting, budget, calls, gap, 0]
    }

    /// The valid class that encodes to exactly these words, if there is one.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let [
            a,
            b,
            c,
            d,
            flags,
            spacing,
            up,
            optional,
            cells,
            delay,
            request_delay,
            greeting_delay,
            budget,
            calls,
            call_spacing,
            _,
        ] = words;
        let has = |bit: u64| flags & bit != 0;
        let (cells, request_cells) = split(cells);
        let schedule = if has(STEADY) {
            Schedule::Steady(Steady {
                spacing,
                up_spacing: up,
                lease: has(LEASED).then_some(optional),
                linger: delay,
            })
        } else {
            Schedule::Exchange(Exchange {
                delay,
                spacing,
                cells,
                request_delay,
                request_spacing: up,
                request_cells,
                greeting_delay,
                release: if has(IMMEDIATE) { Release::Immediate } else { Release::End },
                indicator_at: has(INDICATED).then_some(optional),
                nameable: has(NAMEABLE),
                extend: has(EXTEND).then_some(split(budget).1),
                anchored: has(ANCHORED).then_some(Calls { count: split(calls).1, spacing: call_spacing }),
            })
        };
        let class = Self { name: Name::from_bytes(unpack([a, b, c, d]))?, schedule };
        (class.validate().is_ok() && class.encode() == words).then_some(class)
    }
}

impl Default for Class {
    /// A placeholder for tables: one cell each way.
    fn default() -> Self {
        Self { name: Name::DEFAULT, schedule: Schedule::Exchange(Exchange::new(0, MILLIS, 1)) }
    }
}

pub(crate) fn pack(bytes: [u8; 32]) -> [u64; 4] {
    let mut words = [0; 4];
    for (word, chunk) in words.iter_mut().zip(bytes.as_chunks().0) {
        *word = u64::from_le_bytes(*chunk);
    }
    words
}

pub(crate) fn unpack(words: [u64; 4]) -> [u8; 32] {
    let mut bytes = [0; 32];
    for (chunk, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *chunk = word.to_le_bytes();
    }
    bytes
}
