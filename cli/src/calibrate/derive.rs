//! From samples to settings. Nothing here reads a clock.

use std::time::Duration;

use anyhow::{Result, bail};
use pacer_abi::{MICROS, MILLIS, Nanos};
use pacer_hosted::Rehearsal;

/// Less would not cover the random delay before a release.
const MIN_MARGIN: Nanos = 10 * MICROS;
const MAX_MARGIN: Nanos = 100 * MILLIS;

/// One epoch of the transmitter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    /// How late it woke.
    pub(super) wake: Nanos,
    /// Planning, filling, sealing and staging, which come before the boundary.
    pub(super) prepare: Nanos,
    /// Sending and receiving, which come after it.
    pub(super) finish: Nanos,
}

/// Batches of one size, at one percentile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    size: u64,
    pub(super) wake: Nanos,
    pub(super) worst_wake: Nanos,
    pub(super) prepare: Nanos,
    /// All the work of an epoch.
    pub(super) busy: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tuned {
    pub(super) margin: Nanos,
    pub(super) max_margin: Nanos,
    pub(super) batch_limit: usize,
}

impl Summary {
    pub(super) fn new(samples: &[Sample], size: usize, percentile: f64) -> Self {
        let at = |percentile: f64, time: fn(&Sample) -> Nanos| {
            let mut times: Vec<_> = samples.iter().map(time).collect();
            times.sort_unstable();
            // The nearest rank, less a little for the rounding error of a percentile such as 99.9.
            let rank = percentile / 100.0 * times.len() as f64 - 1e-6;
            (1..).zip(times).find(|&(count, _)| f64::from(count) >= rank).map_or(0, |(_, time)| time)
        };
        Self {
            size: size as u64,
            wake: at(percentile, |sample| sample.wake),
            worst_wake: at(100.0, |sample| sample.wake),
            prepare: at(percentile, |sample| sample.prepare),
            busy: at(percentile, |sample| sample.prepare + sample.finish).max(1),
        }
    }

    /// The largest batch that fits an epoch after a late start, and the least margin that has it ready in time.
    /// Each measured time gets 25% of headroom, and a batch's time is assumed proportional to its cells.
    pub(super) fn tune(&self, epoch: Nanos, max_batch: u64) -> Result<Tuned> {
        let [wake, worst_wake, prepare, busy] =
            [self.wake, self.worst_wake, self.prepare, self.busy].map(|time| time + time / 4);
        let least = wake.max(MIN_MARGIN).next_multiple_of(MICROS);
        // A longer margin would leave a busy shaper no time to sleep.
        let most = (epoch / 2).min(MAX_MARGIN) / MICROS * MICROS;
        let fit_epoch = epoch.saturating_sub(wake) * self.size / busy;
        let fit_lead = (most + Rehearsal::HEAD_START).saturating_sub(wake) * self.size / prepare.max(1);
        let cells = fit_epoch.min(fit_lead).min(max_batch);
        if least > most || cells == 0 {
            let needed = (2 * least).max(wake + busy.div_ceil(self.size)).next_multiple_of(MICROS);
            let [epoch, wake, needed] = [epoch, self.wake, needed].map(Duration::from_nanos);
            bail!(
                "this host cannot keep an epoch of {epoch:?}: the transmitter wakes {wake:.1?} late. Give it a \
                 quiet core (see `pacer doctor --provider`), or raise `epoch` to {needed:?} or more"
            );
        }
        let lead = wake + prepare * cells / self.size;
        let margin = least.max(lead.saturating_sub(Rehearsal::HEAD_START).next_multiple_of(MICROS));
        let max_margin = worst_wake.next_multiple_of(MICROS).max(2 * margin).min(most);
        Ok(Tuned { margin, max_margin, batch_limit: usize::try_from(cells)? })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// A host that is busy for about `cell` for each cell, and stalls for `stall` in one epoch of 200.
    fn host(rng: &mut Rng, size: u64, wake: Nanos, cell: Nanos, stall: Nanos) -> Vec<Sample> {
        let sample = |_| Sample {
            wake: rng.u64(wake / 2..=wake) + if rng.u8(..200) == 0 { stall } else { 0 },
            prepare: size * rng.u64(cell / 4..=cell / 2),
            finish: size * rng.u64(cell / 4..=cell / 2),
        };
        (0..5000).map(sample).collect()
    }

    #[test]
    fn a_percentile_is_the_nearest_rank() {
        let samples: Vec<_> =
            (1..=1000).rev().map(|n| Sample { wake: n, prepare: 2 * n, finish: n }).collect();
        let Summary { wake, worst_wake, prepare, busy, .. } = Summary::new(&samples, 1, 99.9);
        assert_eq!([wake, worst_wake, prepare, busy], [999, 1000, 1998, 2997]);
    }

    #[test]
    fn a_worked_example() {
        let summary = Summary { size: 100, wake: 16_000, worst_wake: 72_000, prepare: 60_000, busy: 160_000 };
        let short = Tuned { margin: 20_000, max_margin: 90_000, batch_limit: 115 };
        assert_eq!(summary.tune(250 * MICROS, 4096).unwrap(), short);
        let long = Tuned { margin: 563_000, max_margin: 1_000_000, batch_limit: 990 };
        assert_eq!(summary.tune(2 * MILLIS, 4096).unwrap(), long);
        let capped = Tuned { margin: 20_000, max_margin: 90_000, batch_limit: 248 };
        assert_eq!(summary.tune(2 * MILLIS, 248).unwrap(), capped);
    }

    #[test]
    fn stalls_widen_the_margin_only_if_the_percentile_takes_them_in() {
        let samples = host(&mut Rng::with_seed(1), 64, 20 * MICROS, 4000, 60 * MICROS);
        let [loose, strict] =
            [99.0, 99.9].map(|p| Summary::new(&samples, 64, p).tune(250 * MICROS, 4096).unwrap());
        assert!(loose.margin <= 25 * MICROS && loose.max_margin >= 80 * MICROS, "{loose:?}");
        assert!(strict.margin >= 80 * MICROS && strict.batch_limit < loose.batch_limit, "{strict:?}");
    }

    #[test]
    fn fresh_samples_of_the_same_host_meet_the_settings() {
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let epoch = (250 * MICROS) << rng.u32(..12);
            let (wake, cell) = (rng.u64(100..epoch.min(MAX_MARGIN) / 8), rng.u64(500..50_000));
            let samples = host(&mut rng, 32, wake, cell, wake);
            let tuned = Summary::new(&samples, 32, 99.9).tune(epoch, 4096).unwrap();
            assert!(tuned.margin <= tuned.max_margin && tuned.max_margin <= MAX_MARGIN, "{tuned:?}");
            for Sample { wake, prepare, finish } in host(&mut rng, tuned.batch_limit as u64, wake, cell, wake)
            {
                assert!(wake <= tuned.margin && wake + prepare <= tuned.margin + Rehearsal::HEAD_START);
                assert!(wake + prepare + finish <= epoch, "seed {seed}: {tuned:?}");
            }
        }
    }

    #[test]
    fn a_host_too_slow_for_its_epoch_is_told_one_that_works() {
        let summary = Summary { size: 32, wake: 400_000, worst_wake: 900_000, prepare: 30_000, busy: 90_000 };
        let error = summary.tune(250 * MICROS, 4096).unwrap_err().to_string();
        assert!(error.contains("raise `epoch` to 1ms"), "{error}");
        assert!(summary.tune(MILLIS, 4096).is_ok());
    }
}
