//! Times full batches on a thread that runs as the transmitter would.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use pacer_abi::{MILLIS, Nanos};
use pacer_hosted::{Rehearsal, Settings};

use super::derive::Sample;
use super::pair::{Pair, TUNNELS};

/// A longer sleep would only make the calibration slower.
const MAX_SLEEP: Nanos = MILLIS;
/// Batches that may come out short in a row, while the tunnels start and their windows open.
const MAX_SHORT_BATCHES: usize = 5000;

pub(super) struct Trial {
    pub(super) settings: Settings,
    /// Whether the transmitter spins between epochs, where another would sleep.
    pub(super) spins: bool,
    /// The largest batch limit that this shaper accepts.
    pub(super) max_batch: u64,
    pub(super) batches: usize,
}

impl Trial {
    /// Returns the samples, and where they were taken.
    pub(super) fn measure(&self, size: usize) -> Result<(Vec<Sample>, String)> {
        // A thread of its own, so that the caller's affinity and priority do not change.
        thread::scope(|scope| scope.spawn(|| self.transmit(size)).join())
            .map_err(|_| anyhow!("the measuring thread panicked"))?
    }

    fn transmit(&self, size: usize) -> Result<(Vec<Sample>, String)> {
        let mut settings = self.settings.clone();
        settings.engine.batch_limit = size;
        let mut pair = Pair::new(settings.engine.cell_size, size)?;
        let mut rehearsal = Rehearsal::new(&settings, TUNNELS)?;
        let placement = placement(&settings, &rehearsal)?;

        let (mut samples, mut short) = (Vec::with_capacity(self.batches), 0);
        let mut last_sleep = Rehearsal::now();
        while samples.len() < self.batches {
            pair.run_guests()?;
            // The guests' work is not timed. Without a sleep after it, Linux would throttle this real-time thread.
            thread::sleep(Duration::from_nanos((Rehearsal::now() - last_sleep) / 4));
            last_sleep = Rehearsal::now();

            let wake = Rehearsal::wait((settings.engine.epoch / 2).min(MAX_SLEEP), self.spins);
            let start = Rehearsal::now();
            let batch = pair.prepare();
            let (full, staged) = (batch.packets().len() == size, rehearsal.send(batch)?);
            pair.receive();
            let sample = Sample { wake, prepare: staged - start, finish: Rehearsal::now() - staged };

            if pair.carried_payload() && full {
                samples.push(sample);
                short = 0;
            }
            short += 1;
            ensure!(short < MAX_SHORT_BATCHES, "the trial's tunnels cannot fill a batch of {size} cells");
        }
        Ok((samples, placement))
    }
}

fn placement(settings: &Settings, rehearsal: &Rehearsal) -> Result<String> {
    let priority = if rehearsal.is_realtime() { "real-time" } else { "normal" };
    let Some(core) = settings.core else { return Ok(format!("on any processor at {priority} priority")) };
    ensure!(
        rehearsal.is_pinned(),
        "cannot run on processor {core}; is it online, and in this process's cpuset?"
    );
    Ok(format!("on processor {core} at {priority} priority"))
}
