//! Braun's test: the caller reads the cycle counter around a loop whose length is the secret.

use std::hint::black_box;
use std::num::NonZeroU64;

use anyhow::{Context, Result};
use fastrand::Rng;
use pacer_abi::MICROS;
use pacer_fixed_time::{Budget, fixed_time, profile};
use pacer_timing::{Clock, CycleClock, Nanos, Preemptible, Section};

use super::epochs::BLOCK;
use super::row;
use pacer_rig::compare::Block;

/// The iterations of each arm. The second is the control.
const SECRETS: [u32; 3] = [1, 1, 11];
const KAPPA: f64 = 1e-3;

/// The cycle counter, with no kernel to ask about preemptions.
struct Bare(CycleClock);

impl Clock for Bare {
    fn now(&self) -> Nanos {
        self.0.now()
    }
}

impl Preemptible for Bare {
    fn preemptions(&self) -> u64 {
        0
    }
}

#[inline(never)]
fn work(iterations: u32) {
    for iteration in 0..iterations {
        black_box(iteration);
    }
}

/// Makes about `calls` calls with each kind of padding.
pub(super) fn run(clock: &CycleClock, calls: usize, rng: &mut Rng) -> Result<()> {
    let rounds = calls.div_ceil(SECRETS.len() * BLOCK);
    let worst_case = profile(KAPPA, 100_000, |run| work(SECRETS[run % SECRETS.len()]))?;
    let overtime = NonZeroU64::new(100 * MICROS).context("a step")?;
    let budget = Budget { worst_case, preemption: 300 * MICROS, overtime };

    let [one, _, eleven] = measure(clock, rounds, rng, |secret| {
        work(secret);
        Ok(())
    })?;
    row("unprotected", "1 / 11", &one, &eleven, rng);

    for (treatment, length) in
        [("naive padding", worst_case), ("naive, as long", worst_case + Budget::RESERVE)]
    {
        let [one, _, eleven] = measure(clock, rounds, rng, |secret| {
            let start = clock.now();
            work(secret);
            clock.spin_until(start + length);
            Ok(())
        })?;
        row(treatment, "1 / 11", &one, &eleven, rng);
    }

    // The system calls of `fixed_time` blur its duration. Without them, the random delay alone must do the hiding.
    let (bare, mut noise) = (Bare(*clock), rng.fork());
    let [one, control, eleven] = measure(clock, rounds, rng, |secret| {
        let section = Section::begin(&bare, budget, noise.u64(..).into());
        work(secret);
        let _ = section.end(&bare);
        Ok(())
    })?;
    row("safe padding", "1 / 11", &one, &eleven, rng);
    row("safe padding", "1 / 1", &one, &control, rng);

    let mut overtimes = 0;
    let [one, control, eleven] = measure(clock, rounds, rng, |secret| {
        overtimes += u32::from(fixed_time(budget, || work(secret))?.1.overtimes > 0);
        Ok(())
    })?;
    row("fixed_time", "1 / 11", &one, &eleven, rng);
    row("fixed_time", "1 / 1", &one, &control, rng);
    let share = f64::from(overtimes) / (rounds * SECRETS.len() * BLOCK) as f64;
    println!("Worst case at kappa = {KAPPA}: {worst_case} ns. Share of calls in overtime: {share:.5}");
    Ok(())
}

fn measure(
    clock: &CycleClock,
    rounds: usize,
    rng: &mut Rng,
    mut call: impl FnMut(u32) -> Result<()>,
) -> Result<[Vec<Block>; 3]> {
    let (mut arms, mut order) = (<[Vec<Block>; 3]>::default(), [0, 1, 2]);
    for _ in 0..rounds {
        rng.shuffle(&mut order);
        for arm in order {
            arms[arm].push(time_block(clock, SECRETS[arm], &mut call)?.into());
        }
    }
    Ok(arms)
}

/// Every arm runs this same code on this same stack, so that only the secret differs.
#[inline(never)]
fn time_block(
    clock: &CycleClock,
    secret: u32,
    call: &mut impl FnMut(u32) -> Result<()>,
) -> Result<[i64; BLOCK]> {
    let mut times = [0; BLOCK];
    for time in &mut times {
        let start = clock.now();
        call(black_box(secret))?;
        *time = (clock.now() - start).cast_signed();
    }
    Ok(times)
}
