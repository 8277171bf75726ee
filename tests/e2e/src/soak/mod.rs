//! `cargo xtask soak`: one shaper with many tenants and tunnels, for a long time, while things break.

mod client;
mod client_pool;
mod endurance;
mod flow_check;
mod flow_data;
mod host;
mod malicious;
mod memory;
mod origin;
mod scaling;

pub(crate) use client::Heap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use nix::time::{ClockId, clock_gettime};
use pacer_build::image;
use pacer_rig::pacer::{self, Pacer};
use pacer_rig::scratch::Scratch;

/// The command line of the soak.
#[derive(clap::Args)]
pub struct Options {
    /// How long the endurance run lasts. In under three, memory is still filling, and may be judged not flat
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u64).range(1..=10_080))]
    minutes: u64,
    /// Tunnels whose bytes are checked. The scaling run also tries ten times as many
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(128..=10_000))]
    tunnels: u32,
    /// Tenants, of which three misbehave
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = value_parser!(u32).range(5..=120))]
    tenants: u32,
    /// Use the shaping VM, emulated, in place of the hosted shaper
    #[arg(long)]
    vm: bool,
    /// Chooses every key, every byte, and what breaks in which order
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Run just one of the two parts
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Be a client with the job in this file, for the soak that started this process
    #[arg(long, hide = true)]
    client: Option<PathBuf>,
    #[command(flatten)]
    pacer: pacer::BinaryOption,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// Tenants come and go, and processes are killed
    Endurance,
    /// The shaper's memory and processor time, at ten times the tunnels
    Scaling,
}

/// The size and the timing of one run.
#[derive(Clone)]
struct Plan {
    seed: u64,
    tenants: usize,
    tunnels: usize,
    /// The mean time between a tunnel's flows.
    flow_interval: Duration,
    heartbeat: Duration,
    batch_limit: usize,
    /// The VM's image, or `None` for the hosted shaper.
    image: Option<PathBuf>,
}

/// Runs the soak, and prints its figures.
pub fn run(options: &Options) -> Result<()> {
    if let Some(job) = &options.client {
        return client::run(job);
    }
    let (pacer, tunnels) = (options.pacer.resolve()?, options.tunnels as usize);
    let plan = Plan {
        seed: options.seed,
        tenants: options.tenants as usize,
        tunnels,
        flow_interval: Duration::from_secs(15),
        heartbeat: Duration::from_secs(2),
        batch_limit: (tunnels / 8).max(128),
        image: options.vm.then(image::build).transpose()?,
    };
    if options.only != Some(Part::Scaling) {
        let length = Duration::from_secs(60 * options.minutes);
        Scratch::with(|scratch| endurance::run(&pacer, scratch, &plan, length))?;
    }
    if options.only != Some(Part::Endurance) {
        scaling::run(&pacer, &plan)?;
    }
    Ok(())
}

/// The endurance run in a few seconds, with every tenant and a tenth of the tunnels.
pub(crate) fn check(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    let (flow_interval, heartbeat) = (Duration::from_secs(1), Duration::from_millis(500));
    let plan =
        Plan { seed: 1, tenants: 50, tunnels: 100, flow_interval, heartbeat, batch_limit: 128, image: None };
    endurance::run(pacer, scratch, &plan, Duration::from_secs(9))
}

/// The time on a clock that all processes share.
fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock").into()
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
