//! The masked release, on a clock whose every cost is scripted.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use pacer_timing::{Clock, Departure, Grid, Margin, Nanos, Noise, ReleaseBarrier, Wait};

const US: Nanos = 1000;
const EPOCH: Nanos = 250 * US;
const MARGIN: Nanos = 40 * US;
const BOUNDARY: Nanos = 4 * EPOCH;
/// The cost of reading the clock, and so the period of the spin loop.
const READ: Nanos = 24;

#[derive(Default)]
struct FakeClock {
    time: Cell<Nanos>,
    /// How late each sleep ends.
    oversleep: Nanos,
    /// Preemptions: when each starts, and how long it lasts.
    stalls: RefCell<VecDeque<(Nanos, Nanos)>>,
    /// Time spent reading the clock.
    busy: Cell<Nanos>,
}

impl FakeClock {
    fn at(time: Nanos) -> Self {
        Self { time: time.into(), ..Self::default() }
    }

    fn stalling(self, stalls: &[(Nanos, Nanos)]) -> Self {
        self.stalls.borrow_mut().extend(stalls);
        self
    }

    fn advance(&self, by: Nanos) {
        self.time.update(|time| time + by);
        if let Some((_, length)) = self.stalls.borrow_mut().pop_front_if(|(at, _)| *at <= self.time.get()) {
            self.time.update(|time| time + length);
        }
    }
}

impl Clock for FakeClock {
    fn now(&self) -> Nanos {
        self.advance(READ);
        self.busy.update(|busy| busy + READ);
        self.time.get()
    }

    fn sleep_until(&self, deadline: Nanos) {
        self.advance(deadline.saturating_sub(self.time.get()) + self.oversleep);
    }

    fn dither(&self, noise: Noise) {
        self.advance(noise.0.into_iter().map(Nanos::from).sum());
    }
}

fn tolerance(wait: Wait) -> Nanos {
    match wait {
        Wait::Spin => 5 * US,
        Wait::Timer => 100 * US,
    }
}

fn barrier(wait: Wait) -> ReleaseBarrier {
    ReleaseBarrier::new(
        Grid::new(EPOCH, 0).unwrap(),
        Margin::new(MARGIN, 3 * MARGIN).unwrap(),
        wait,
        tolerance(wait),
    )
}

/// Releases a batch meant for `BOUNDARY`. Also returns how long after its boundary it really left.
fn release(barrier: &mut ReleaseBarrier, clock: &FakeClock, noise: u64) -> (Departure, Nanos) {
    let mut opened = None;
    let departure = barrier.release(clock, BOUNDARY, noise.into(), || opened = Some(clock.time.get()));
    (departure, opened.unwrap().checked_sub(departure.boundary).expect("the batch left early"))
}

/// SplitMix64.
fn seeded(mut state: u64) -> impl FnMut() -> u64 {
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
}

#[test]
fn a_punctual_batch_leaves_on_its_boundary_and_spins_only_for_the_margin() {
    let (mut barrier, clock) = (barrier(Wait::Spin), FakeClock::at(0));
    let (departure, offset) = release(&mut barrier, &clock, 7);
    assert_eq!(departure, Departure { boundary: BOUNDARY, epochs_late: 0 });
    assert!(offset < READ);
    assert!(clock.busy.get() <= MARGIN + 2 * READ);
    assert_eq!(barrier.margin(), MARGIN);
}

#[test]
fn a_late_batch_waits_for_a_later_boundary_and_widens_the_margin() {
    for wait in [Wait::Spin, Wait::Timer] {
        for (ready, epochs_late) in [(BOUNDARY - 500, 1), (BOUNDARY + 1, 1), (BOUNDARY + 2 * EPOCH + US, 3)] {
            let mut barrier = barrier(wait);
            let (departure, offset) = release(&mut barrier, &FakeClock::at(ready), 0);
            assert_eq!(departure, Departure { boundary: BOUNDARY + epochs_late * EPOCH, epochs_late });
            assert!(offset <= READ);
            assert_eq!(barrier.margin(), MARGIN * 3 / 2);
        }
    }
}

#[test]
fn the_margin_grows_until_it_covers_a_slow_wake_up() {
    let mut barrier = barrier(Wait::Spin);
    let late = [(); 4].map(|()| {
        let clock = FakeClock { oversleep: 70 * US, ..FakeClock::at(0) };
        release(&mut barrier, &clock, 0).0.epochs_late
    });
    assert_eq!(late, [1, 1, 0, 0]);
}

#[test]
fn a_spin_preempted_past_the_boundary_tries_again() {
    let stalls = [(BOUNDARY - US, 30 * US), (BOUNDARY + EPOCH - US, EPOCH + 30 * US)];
    let mut barrier = barrier(Wait::Spin);
    let (departure, offset) = release(&mut barrier, &FakeClock::at(0).stalling(&stalls), 0);
    assert_eq!(departure.epochs_late, 3);
    assert!(offset < READ);
    assert_eq!(barrier.margin(), MARGIN);
}

#[test]
fn the_timer_does_not_spin() {
    let clock = FakeClock { oversleep: 60 * US, ..FakeClock::at(0) }.stalling(&[(BOUNDARY, 90 * US)]);
    let (departure, offset) = release(&mut barrier(Wait::Timer), &clock, 0);
    assert_eq!((departure.epochs_late, offset), (1, 60 * US + READ));
    assert_eq!(clock.busy.get(), 3 * READ);
}

#[test]
fn a_timer_that_is_always_too_slow_cannot_hold_a_batch_for_ever() {
    let clock = FakeClock { oversleep: 150 * US, ..FakeClock::at(0) };
    let (departure, offset) = release(&mut barrier(Wait::Timer), &clock, 0);
    assert_eq!(departure.epochs_late, 3);
    assert!(offset < READ);
}

#[test]
fn whatever_the_machine_does_a_batch_leaves_on_a_boundary_and_lateness_is_reported() {
    let mut random = seeded(1);
    for wait in [Wait::Spin, Wait::Timer] {
        let mut barrier = barrier(wait);
        for _ in 0..2000 {
            let stalls =
                [0, 1, 2].map(|n| (BOUNDARY + n * EPOCH - random() % MARGIN, random() % (2 * EPOCH)));
            let clock = FakeClock { oversleep: random() % EPOCH, ..FakeClock::at(random() % (2 * BOUNDARY)) };
            let (departure, offset) = release(&mut barrier, &clock.stalling(&stalls), random());
            assert_eq!(departure.boundary, BOUNDARY + departure.epochs_late * EPOCH);
            assert!(offset <= tolerance(wait));
        }
    }
}

#[test]
fn the_random_delay_hides_when_the_spin_began() {
    const SAMPLES: u32 = 10_000;
    // The statistical distance between the release times of two batches ready 7 ns apart.
    fn distance(mut noise: impl FnMut() -> u64) -> f64 {
        let mut difference = [0_i32; 24];
        for (ready, sign) in [(BOUNDARY - 5 * US, 1), (BOUNDARY - 5 * US + 7, -1)] {
            for _ in 0..SAMPLES {
                let (_, offset) = release(&mut barrier(Wait::Spin), &FakeClock::at(ready), noise());
                difference[usize::try_from(offset).unwrap()] += sign;
            }
        }
        f64::from(difference.iter().map(|count| count.abs()).sum::<i32>()) / f64::from(2 * SAMPLES)
    }
    assert!(distance(|| 0) > 0.99, "without noise the spin must leak, or this test shows nothing");
    assert!(distance(seeded(2)) < 0.05);
}

#[test]
fn after_levelling_the_sleep_does_not_show_how_long_the_work_took() {
    let started = BOUNDARY - EPOCH;
    let slept = |work: Nanos, bytes| {
        let (clock, grid) = (FakeClock::at(started + work), Grid::new(EPOCH, 0).unwrap());
        let mut barrier = ReleaseBarrier::new(grid, Margin::new(MARGIN, MARGIN).unwrap(), Wait::Spin, US);
        barrier.level(&clock, started, bytes, BOUNDARY);
        assert_eq!(barrier.release(&clock, BOUNDARY, 0.into(), || {}).epochs_late, 0);
        (EPOCH - work).saturating_sub(clock.busy.get()) / US
    };
    let long = [10 * US, 20 * US, 60 * US].map(|work| slept(work, 50_000));
    assert!(long == [long[0]; 3] && long[0] > 100, "{long:?}");
    assert_eq!(slept(10 * US, 1_000_000), 0);
}

#[test]
fn a_warm_up_starts_at_a_public_time_and_no_sleep_follows_it() {
    for (pause, allowance) in [(EPOCH, EPOCH / 16), (8 * EPOCH, EPOCH / 2), (1000 * EPOCH, 200 * US)] {
        for (work, warming) in [(US, US), (10 * US, US), (US, allowance + 30 * US)] {
            let (mut barrier, boundary) = (barrier(Wait::Spin), BOUNDARY + pause);
            assert_eq!(release(&mut barrier, &FakeClock::at(0), 0).0.epochs_late, 0);
            let started = boundary - pause.min(2 * EPOCH);
            let (clock, mut began) = (FakeClock::at(started + work), (0, 0));
            barrier.warm_up(&clock, started, 1000, boundary, || {
                began = (clock.time.get(), clock.busy.get());
                clock.advance(warming);
            });
            assert_eq!(barrier.release(&clock, boundary, 0.into(), || {}).epochs_late, 0);
            assert_eq!(began.0, boundary - MARGIN - allowance);
            assert_eq!(clock.time.get() - began.0 - warming, clock.busy.get() - began.1);
        }
    }
    barrier(Wait::Timer).warm_up(&FakeClock::at(0), 0, 0, BOUNDARY, || panic!("a sleep would undo it"));
}

#[test]
fn a_shaper_has_paused_once_two_epochs_have_had_no_batch() {
    let mut barrier = barrier(Wait::Spin);
    assert_eq!(release(&mut barrier, &FakeClock::at(0), 0).0.epochs_late, 0);
    assert_eq!([1, 2, 3].map(|epochs| barrier.has_paused(BOUNDARY + epochs * EPOCH)), [false, false, true]);
}
