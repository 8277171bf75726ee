//! `pacer shaper calibrate`: measures this host under load, and derives the margins and the batch limit.

mod derive;
mod file;
mod measure;
mod neighbour;
mod pair;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use pacer_abi::{MILLIS, Nanos};
use pacer_control::config::{Accel, Config, DEFAULT_PATH};
use pacer_hosted::Settings;
use tracing::info;

use self::derive::{Summary, Tuned};
use self::measure::Trial;

/// The first round's batches. Each later round tries the limit that the one before gave.
const INITIAL_BATCH: usize = 32;
const MAX_ROUNDS: usize = 3;
/// Fewer samples than this beyond a percentile say nothing about it.
const MIN_TAIL_SAMPLES: f64 = 3.0;
/// With a shorter epoch, and a vCPU to itself, the VM's transmitter never halts.
const HALTING_EPOCH: Nanos = MILLIS;
/// The engine's own limit on a batch.
const MAX_BATCH: u64 = 4096;
/// The VM refuses to start with a batch that its NIC's ring cannot hold. This fits the smallest, virtio-net's.
const MAX_VM_BATCH: u64 = 248;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The shaper and its tenants, in TOML
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Put the results in that file's `[shaper]` table
    #[arg(long)]
    write: bool,
    /// The share of batches that the results must cover, in per cent
    #[arg(long, value_name = "P", default_value_t = 99.9, value_parser = percentile)]
    percentile: f64,
    /// Batches to measure in each round
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    batches: u32,
    /// Measure on this processor, and not on the one that the file gives the transmitter
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..1024))]
    core: Option<u16>,
}

fn percentile(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (50.0..=99.999).contains(number));
    number.ok_or("give a number from 50 to 99.999")
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (percentile, least) =
        (args.percentile, (MIN_TAIL_SAMPLES * 100.0 / (100.0 - args.percentile)).round());
    ensure!(f64::from(args.batches) >= least, "percentile {percentile} needs --batches {least} or more");
    let trial = trial(&Config::load(&args.config)?, args)?;
    let epoch = trial.settings.engine.epoch;

    let neighbours = neighbour::start()?;
    let (mut size, mut round) = (INITIAL_BATCH, 1);
    let (tuned, summary, placement) = loop {
        info!("measuring {} batches of {size} cells", args.batches);
        let (samples, placement) = trial.measure(size)?;
        let summary = Summary::new(&samples, size, percentile);
        let tuned = summary.tune(epoch, trial.max_batch)?;
        if round == MAX_ROUNDS || tuned.batch_limit.abs_diff(size) <= size / 4 {
            break (tuned, summary, placement);
        }
        (size, round) = (tuned.batch_limit, round + 1);
    };
    drop(neighbours);

    let Summary { wake, worst_wake, prepare, busy, .. } = summary;
    let [epoch, wake, worst, prepare, busy] =
        [epoch, wake, worst_wake, prepare, busy].map(Duration::from_nanos);
    crate::output::print(&format!(
        "# For an epoch of {epoch:?}, {placement}, at percentile {percentile} of {} batches:\n\
         # the transmitter wakes {wake:.1?} late ({worst:.1?} at worst), and {size} cells take {prepare:.1?} to \
         prepare and {busy:.1?} in all.\n{}",
        args.batches,
        table(tuned)
    ))?;
    if args.write {
        file::write(&args.config, tuned)?;
        info!("wrote {}; restart the shaper to use it", args.config.display());
    }
    Ok(())
}

/// How the configured transmitter runs. For the VM, a host thread on its vCPU's processor stands in.
fn trial(config: &Config, args: &Args) -> Result<Trial> {
    let (mut settings, mut spins) = (config.shaper.settings.clone(), false);
    let mut core = settings.core;
    if let Some(vm) = &config.vm {
        if vm.accel == Some(Accel::Tcg) {
            bail!("an emulated VM keeps no time that could be calibrated; set accel = \"kvm\" in [vm]");
        }
        core = vm.libvirt.as_ref().and_then(|libvirt| libvirt.cores.last()).map(|&core| core.into());
        ensure!(
            core.is_some() || args.core.is_some(),
            "the VM is not pinned; set `cores` in [vm.libvirt], or give its last vCPU's processor with --core"
        );
        (settings.realtime, spins) = (false, vm.cpus > 1 && settings.engine.epoch < HALTING_EPOCH);
    }
    let settings = Settings { core: args.core.map(usize::from).or(core), ..settings };
    let max_batch = if config.vm.is_some() { MAX_VM_BATCH } else { MAX_BATCH };
    Ok(Trial { settings, spins, max_batch, batches: args.batches as usize })
}

fn table(tuned: Tuned) -> String {
    let lines = file::settings(tuned).map(|(name, value)| format!("{name} = {value}\n"));
    format!("[shaper]\n{}", lines.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_vm_is_held_to_the_size_of_its_ring() {
        let args =
            Args { config: "shaper.toml".into(), write: false, percentile: 50.0, batches: 7, core: Some(0) };
        let max_batch = |text| trial(&Config::parse(text, &args.config).unwrap(), &args).unwrap().max_batch;
        assert_eq!(["", "[vm]\nimage = '.'"].map(max_batch), [4096, 248]);
    }
}
