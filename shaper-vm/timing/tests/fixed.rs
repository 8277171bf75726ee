//! Fixed-time sections, on a clock whose every cost is scripted.

use std::cell::Cell;
use std::num::NonZeroU64;

use pacer_timing::{Budget, Clock, Nanos, Noise, Padded, Preemptible, Section, worst_case};

const US: Nanos = 1000;
/// The cost of reading the clock, and so the period of the spin loop.
const READ: Nanos = 32;
const BUDGET: Budget =
    Budget { worst_case: 50 * US, preemption: 300 * US, overtime: NonZeroU64::new(1000 * US).unwrap() };
const QUIET: Noise = Noise([0; 5]);

#[derive(Default)]
struct FakeClock {
    time: Cell<Nanos>,
    /// When a preemption comes, and how long it lasts.
    stall: Cell<Option<(Nanos, Nanos)>>,
    /// Whether it comes again after as long.
    recurs: bool,
    preemptions: Cell<u64>,
}

impl FakeClock {
    fn advance(&self, by: Nanos) {
        self.time.update(|time| time + by);
        if let Some((at, length)) = self.stall.get().filter(|&(at, _)| at <= self.time.get()) {
            self.stall.set(self.recurs.then_some((at + 2 * length, length)));
            self.time.update(|time| time + length);
            self.preemptions.update(|count| count + 1);
        }
    }
}

impl Clock for FakeClock {
    fn now(&self) -> Nanos {
        self.advance(READ);
        self.time.get()
    }

    fn dither(&self, noise: Noise) {
        self.advance(noise.0.into_iter().map(Nanos::from).sum());
    }
}

impl Preemptible for FakeClock {
    fn preemptions(&self) -> u64 {
        self.preemptions.get()
    }
}

/// Returns how long a section around `work` lasted, less the reserve.
fn run(work: Nanos, noise: Noise, stall: Option<(Nanos, Nanos)>) -> (Nanos, Padded) {
    let clock = FakeClock { stall: stall.into(), ..FakeClock::default() };
    let section = Section::begin(&clock, BUDGET, noise);
    let start = clock.time.get();
    clock.advance(work);
    let padded = section.end(&clock);
    (clock.time.get() - start - Budget::RESERVE, padded)
}

#[track_caller]
fn assert_lasts(ran: (Nanos, Padded), time: Nanos, preemptions: u64, overtimes: u64) {
    assert!((time..time + READ).contains(&ran.0), "{ran:?}");
    assert_eq!(ran.1, Padded { preemptions, overtimes });
}

#[test]
fn any_work_within_the_budget_lasts_the_budget() {
    for work in (0..50 * US - READ).step_by(97).chain([50 * US - READ]) {
        assert_lasts(run(work, Noise([255; 5]), None), 50 * US, 0, 0);
    }
}

#[test]
fn work_a_little_slower_than_its_profile_is_still_hidden() {
    assert_lasts(run(51 * US - READ, Noise([255; 5]), None), 50 * US, 0, 0);
}

#[test]
fn the_random_delay_hides_what_a_bare_spin_shows() {
    let durations = |work| {
        let mut all: Vec<_> = (0..=255).map(|step| run(work, Noise([7, step, 0, 9, 200]), None).0).collect();
        all.sort_unstable();
        all
    };
    for work in 2..READ {
        assert_ne!(run(1, QUIET, None).0, run(work, QUIET, None).0);
        assert_eq!(durations(1), durations(work));
    }
}

#[test]
fn a_preemption_costs_the_same_in_the_work_and_in_the_padding() {
    for work in [US, 25 * US, 49 * US] {
        for at in (US..54 * US).step_by(499) {
            for length in [US, 290 * US] {
                assert_lasts(run(work, QUIET, Some((at, length))), 350 * US, 1, 0);
            }
        }
    }
}

#[test]
fn an_overtime_is_reported_and_shows_only_whole_steps() {
    for (work, steps) in [(51 * US, 1), (1050 * US, 1), (1052 * US, 2), (7000 * US, 7)] {
        assert_lasts(run(work, QUIET, None), (50 + 1000 * steps) * US, 0, steps);
    }
}

#[test]
fn a_preemption_beyond_its_allowance_is_an_overtime() {
    for at in [5 * US, 40 * US] {
        assert_lasts(run(10 * US, QUIET, Some((at, 600 * US))), 1350 * US, 1, 1);
    }
}

#[test]
fn a_later_preemption_does_not_excuse_an_overtime() {
    assert_lasts(run(60 * US, QUIET, Some((100 * US, US))), 1350 * US, 1, 1);
}

#[test]
fn a_section_ends_even_if_every_allowance_is_preempted() {
    let clock = FakeClock { stall: Some((5 * US, 100 * US)).into(), recurs: true, ..FakeClock::default() };
    let padded = Section::begin(&clock, BUDGET, QUIET).end(&clock);
    assert_eq!(padded, Padded { preemptions: Budget::MOST_PREEMPTIONS, overtimes: 0 });
    assert!((2450 * US..2560 * US).contains(&clock.time.get()));
}

#[test]
fn the_worst_case_leaves_out_the_share_kappa_and_needs_enough_samples() {
    let mut samples: Vec<Nanos> = (0..1000).map(|index| index * 7 % 1000 + 1).collect();
    assert_eq!(worst_case(&mut samples, 0.001), Some(999));
    assert_eq!(worst_case(&mut samples, 0.0259), Some(975));
    for kappa in [0.0009, 0.0, -0.5, 1.0, f64::NAN, f64::INFINITY] {
        assert_eq!(worst_case(&mut samples, kappa), None, "{kappa}");
    }
    assert_eq!(worst_case(&mut [], 0.5), None);
}
