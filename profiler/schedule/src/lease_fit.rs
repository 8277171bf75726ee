//! The search for the cheapest lease that holds some page loads.
//!
//! A lease has a quick phase that carries the pages, perhaps a slower one for what a busy machine is late with, and a tail.
//! The tail costs little, and makes the lease long enough for the last small requests of a slow browser.

use std::cmp::Reverse;

use pacer_abi::{MICROS, MILLIS, Nanos, Phase, Phases, Steady};

use crate::{Machine, Replay, SteadyClass};

/// The most quick spacings that are tried in each direction.
const SPACINGS: usize = 24;
/// How many pairs of quick spacings are tried with every shape. The others are tried with [`Shape::USUAL`] alone.
const FINALISTS: usize = 3;
/// The search looks at so many of the slowest loads, and at as many others for the mean. Its result is checked on all.
const SEARCHED_LOADS: usize = 64;
/// The quick phase's length is a multiple of the lease's, divided by this.
const STEPS: u64 = 256;

/// What a lease is fitted for.
#[derive(Clone, Copy, Debug)]
pub struct LeaseGoal {
    /// No quicker spacing is tried. The result has this class's cell size and poll.
    pub fastest: SteadyClass,
    /// How many times as long as in that class the mean load may take.
    pub slowdown: f64,
    /// How many of the loads may need a second lease.
    pub renewals: usize,
}

/// How a lease slows down after its quick phase.
#[derive(Clone, Copy)]
struct Shape {
    /// The middle phase's spacing, as a multiple of the quick one.
    middle_spacing: u64,
    /// Its length, in halves of the quick phase's.
    middle_halves: u64,
    /// The lease's length, divided by the tail's spacing.
    tail_slots: u64,
}

impl Shape {
    const USUAL: Self = Self { middle_spacing: 4, middle_halves: 1, tail_slots: 48 };

    fn all() -> impl Iterator<Item = Self> {
        let middles = [(1, 0), (2, 1), (3, 1), (3, 2), (5, 1), (5, 2), (8, 1), (8, 2), (8, 4)];
        middles.into_iter().flat_map(|(middle_spacing, middle_halves)| {
            [48, 96, 192].map(|tail_slots| Self { middle_spacing, middle_halves, tail_slots })
        })
    }

    /// `flat`, slowed down once its quick phases are over. Their lengths are in [`STEPS`], down and then up.
    fn apply(self, flat: &SteadyClass, lease: Nanos, [down, up]: [u64; 2]) -> Option<SteadyClass> {
        let direction = |spacing: Nanos, steps: u64| {
            let quick = lease * steps / STEPS;
            let tail = (lease / self.tail_slots).next_multiple_of(MICROS).max(spacing);
            let runs = [(quick, spacing), (quick * self.middle_halves / 2, spacing * self.middle_spacing)];
            let phases = runs.into_iter().filter(|&(length, spacing)| length > 0 && spacing < tail).map(
                |(length, spacing)| Phase {
                    cells: length.div_ceil(spacing).try_into().unwrap_or(u32::MAX),
                    spacing,
                },
            );
            Some((Phases::new(phases).ok()?, tail))
        };
        let mut class = *flat;
        (class.options.phases, class.schedule.spacing) = direction(flat.schedule.spacing, down)?;
        (class.options.up_phases, class.schedule.up_spacing) = direction(flat.schedule.up_spacing, up)?;
        Some(class)
    }
}

impl LeaseGoal {
    /// The class with the fewest cells in a lease that holds the loads on a [busy](Machine::Busy) machine, and keeps to the
    /// slowdown on a usual one. `None` if there are no loads, or they are too long for any lease.
    pub fn fit<L: Replay>(&self, loads: &[&L]) -> Option<SteadyClass> {
        let first = self.fit_without_slowest(loads, self.fastest.quickest())?;
        // Which loads are the slowest depends on the rate: those with many requests, or those with many bytes.
        let second = (self.renewals > 0).then(|| self.fit_without_slowest(loads, first.quickest())).flatten();
        second.into_iter().chain([first]).min_by_key(SteadyClass::cells)
    }

    /// Lets those loads renew that take longest at the spacings of `rate`.
    fn fit_without_slowest<L: Replay>(&self, loads: &[&L], rate: Steady) -> Option<SteadyClass> {
        let quickest = self.fastest.quickest();
        let [reference, rate] = [quickest, rate].map(|rate| self.constant(rate.spacing, rate.up_spacing));
        let mut held = loads.to_vec();
        held.sort_by_cached_key(|load| Reverse(rate.time(*load, Machine::Busy)));
        let held = held.get(self.renewals..).filter(|held| !held.is_empty())?;

        let typical: Vec<_> = held.iter().copied().step_by(held.len().div_ceil(SEARCHED_LOADS)).collect();
        let limit = mean_time(&reference, &typical) as f64 * self.slowdown;
        let all = Search { held, typical: &typical, limit };
        let search = Search { held: &held[..held.len().min(SEARCHED_LOADS)], ..all };

        let mut rates = Vec::new();
        for spacing in spacings(quickest.spacing, 8) {
            let classes =
                spacings(quickest.up_spacing, 3).map(|up_spacing| self.constant(spacing, up_spacing));
            let before = rates.len();
            rates.extend(classes.take_while(|class| search.is_quick_enough(class)));
            if rates.len() == before {
                break;
            }
        }
        rates.sort_by_cached_key(|rate| {
            search.cheapest(rate, Shape::USUAL).and_then(|it| it.cells()).unwrap_or(u64::MAX)
        });
        let finalists =
            rates.iter().take(FINALISTS).flat_map(|rate| Shape::all().map(move |shape| (rate, shape)));
        let costs =
            finalists.filter_map(|(rate, shape)| Some((search.cheapest(rate, shape)?.cells(), rate, shape)));
        let (_, rate, shape) = costs.min_by_key(|&(cells, ..)| cells)?;
        all.cheapest(rate, shape)
    }

    fn constant(&self, spacing: Nanos, up_spacing: Nanos) -> SteadyClass {
        let mut class = SteadyClass { schedule: Steady::new(spacing, up_spacing), ..self.fastest };
        (class.options.phases, class.options.up_phases) = (Phases::NONE, Phases::NONE);
        class
    }
}

/// From `least` on, each longer than the last by one part in `parts`.
fn spacings(least: Nanos, parts: u64) -> impl Iterator<Item = Nanos> {
    let longer = move |spacing: &Nanos| Some((spacing + spacing / parts).next_multiple_of(MICROS));
    std::iter::successors(Some(least), longer).take(SPACINGS)
}

struct Search<'a, L> {
    /// The loads that one lease must hold, slowest first.
    held: &'a [&'a L],
    /// Those whose mean time must be within the `limit`.
    typical: &'a [&'a L],
    limit: f64,
}

impl<L: Replay> Search<'_, L> {
    fn is_quick_enough(&self, class: &SteadyClass) -> bool {
        mean_time(class, self.typical) as f64 <= self.limit
    }

    /// The lease of this shape with the shortest quick phase, at the spacings of `rate`.
    fn cheapest(&self, rate: &SteadyClass, shape: Shape) -> Option<SteadyClass> {
        let (flat, lease) = self.leased(rate)?;
        let suits = |class: &SteadyClass| {
            class.is_valid()
                && self.held.iter().all(|load| class.leases(*load) == 1)
                && self.is_quick_enough(class)
        };
        let shaped = |steps| shape.apply(&flat, lease, steps).filter(suits);
        let Some((down, class)) = least(STEPS, |steps| shaped([steps; 2])) else { return Some(flat) };
        // The requests may be over long before their responses are.
        Some(least(down, |up| shaped([down, up])).map_or(class, |(_, class)| class))
    }

    /// `rate` with a lease, and its length. It is twice as long as the longest load, or a quarter longer than that takes on a
    /// busy machine. A longer one would cost little, but a load that begins during its tail waits for its end.
    ///
    /// A lease that lapses while the server works on a request holds the answer back, so it lingers for its last tenth.
    fn leased(&self, rate: &SteadyClass) -> Option<(SteadyClass, Nanos)> {
        let longest = |machine| self.held.iter().map(|load| rate.time(*load, machine)).max();
        let usable =
            longest(Machine::Usual)?.checked_mul(2)?.max(longest(Machine::Busy)?.checked_mul(5)? / 4);
        let linger = (usable / 9).next_multiple_of(MILLIS);
        let lease = linger.checked_mul(10)?;
        let mut class =
            SteadyClass { schedule: Steady { lease: Some(lease), linger, ..rate.schedule }, ..*rate };
        class.options.poll = class.options.poll.map(|poll| poll.min(lease));
        class.is_valid().then_some((class, lease))
    }
}

/// By bisection, the least number between 0 and `end` that gives a class, and that class.
fn least(end: u64, class: impl Fn(u64) -> Option<SteadyClass>) -> Option<(u64, SteadyClass)> {
    let (mut best, mut too_few, mut enough) = (None, 0, end);
    while enough - too_few > 1 {
        let middle = u64::midpoint(too_few, enough);
        match class(middle) {
            Some(class) => (best, enough) = (Some((middle, class)), middle),
            None => too_few = middle,
        }
    }
    best
}

/// The mean time of some loads on a usual machine. There is at least one.
pub(crate) fn mean_time(class: &SteadyClass, loads: &[&impl Replay]) -> Nanos {
    let times = loads.iter().map(|load| class.time(*load, Machine::Usual));
    times.fold(0, Nanos::saturating_add) / loads.len() as u64
}
