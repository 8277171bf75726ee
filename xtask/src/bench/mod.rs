//! `cargo xtask bench`: each figure beside its peer, from one run.

mod plot;

use std::fs;
use std::thread::available_parallelism;

use anyhow::{Context, Result};
use clap::ValueEnum;
use pacer_build::tools::{self, CURL, ETHTOOL, IP, IPERF3, NGINX, NSENTER, OPENSSL, TC, TCPDUMP, WG, WRK};
use pacer_build::workspace;
use pacer_e2e::bench::{audit, bottleneck, goodput, handshake, hold, idle, latency, profile, tune};
use pacer_e2e::fleet::replicas;
use pacer_e2e::leaks::{deadlines, neighbour};
use pacer_e2e::services::Mode;
use pacer_e2e::{domains, fleet, load, paths, portable, services, tun};
use pacer_rig::figure::Figure;
use pacer_rig::pacer;
use pacer_rig::process::CommandExt;

const PLOT: &str = "docs/evaluation/performance.svg";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run this benchmark [default: engine, goodput, latency and idle, which redraws the docs' plot]
    #[arg(value_enum)]
    benchmark: Option<Benchmark>,
    /// Run only the services whose names contain this, or this part of `masking`, `load`, `paths` or `tune`
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// How many times to repeat each measurement of real processes
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// How many epochs `masking` measures in all
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(20_000..=100_000_000))]
    epochs: u32,
    #[command(flatten)]
    pacer: pacer::BinaryOption,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// The engine's cost per cell, the masked transmitter's rate on one core and two, and memory per tunnel
    Engine,
    /// Whether release times, missed deadlines, stores into a region or a fixed-time section show a secret
    Masking,
    /// iperf3 through a steady class beside GotaTun (needs root)
    Goodput,
    /// What a request takes beyond the round trip and its schedule (needs root)
    Latency,
    /// The processor time and traffic of an idle tunnel (needs root)
    Idle,
    /// A server's memory under 100,000 credentials, and a client's wait during a flood of hellos (needs root)
    Handshake,
    /// What a client learns by timing its own requests, with and without `serve --hold`
    Hold,
    /// Schedules fitted to a recorded nginx beside the paper's recipe (needs root)
    Profile,
    /// `pacer tune` on Python's documentation, under Chromium, beside the last release's fitted lease (needs root)
    Tune,
    /// What `pacer audit` learns unshaped, through Pacer, and from a planted leak (needs root)
    Audit,
    /// Whether a neighbour that shares only a link can name a video: the paper's appendix A (needs root)
    Bottleneck,
    /// Throughput and failures under load, and beside greedy clients (needs root)
    Load,
    /// Loss, reordering and shared bottlenecks, beside the kernel's TCP (needs root)
    Paths,
    /// A rolling restart and a lost replica under 200 clients, beside a restart with no drain (needs root)
    Replicas,
    /// What a guest in a mitigation domain can time and signal, and what the domain costs
    Domains,
    /// The timing and the cost of the portable shaper, beside Linux's own (needs root)
    Portable,
    /// Ping and TCP through a TUN device, over several paths (needs root)
    Tun,
    /// The recipes over a mobile network, plain and through Pacer (needs root)
    Mobile,
    /// The recipes on real programs, plain and through Pacer (needs root)
    Services,
    /// What the Kubernetes controller and an agent cost with 1,000 nodes (needs root)
    Fleet,
}

impl Benchmark {
    fn require(self) -> Result<()> {
        match self {
            Self::Engine | Self::Masking | Self::Hold => return Ok(()),
            Self::Services | Self::Mobile => return services::require(),
            Self::Replicas => return replicas::require(),
            Self::Fleet => return pacer_rig::kubernetes::require(),
            Self::Domains => return domains::require(),
            Self::Paths => return paths::require(),
            Self::Portable => tools::require(&[ETHTOOL, IP, NSENTER, TCPDUMP])?,
            Self::Tun => return tun::require(),
            Self::Tune => tune::require()?,
            Self::Goodput => tools::require(&[ETHTOOL, IP, IPERF3, NSENTER, WG])?,
            Self::Idle | Self::Latency | Self::Handshake => tools::require(&[IP, NSENTER])?,
            Self::Bottleneck => {
                tools::require(&[ETHTOOL, IP, NSENTER, TC]).and(bottleneck::require_classifier())?
            }
            Self::Load => tools::require(&[IP, NGINX, NSENTER, OPENSSL, WRK])?,
            Self::Profile => tools::require(&[IP, NGINX, NSENTER, OPENSSL])?,
            Self::Audit => tools::require(&[CURL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP])?,
        }
        pacer_rig::require_root()
    }

    /// Adds the results that have a target to `figures`.
    fn run(self, options: &Options, figures: &mut Vec<Figure>) -> Result<()> {
        match self {
            Self::Engine => {
                for name in ["cost", "transmitter"] {
                    let file = workspace::target_dir()?.join(format!("{name}.json"));
                    direct(&[name, file.to_str().context("the target directory's path is not UTF-8")?])?;
                    figures.extend(Figure::load(&file)?);
                }
                direct(&["memory"])
            }
            Self::Masking => {
                let (pacer, only) = (options.pacer.resolve()?, options.only.as_str());
                match only {
                    "neighbour" | "deadlines" => {}
                    "" => direct(&["masking", &options.epochs.to_string()])?,
                    part => direct(&["masking", &options.epochs.to_string(), part])?,
                }
                if matches!(only, "" | "neighbour") {
                    neighbour::bench(&pacer, options.epochs as usize / 8)?;
                }
                if matches!(only, "" | "deadlines") { deadlines::bench(&pacer) } else { Ok(()) }
            }
            Self::Bottleneck => bottleneck::run(&options.pacer.resolve()?, 8 * options.rounds as usize),
            Self::Goodput => {
                let ratios = goodput::run(&options.pacer.resolve()?, options.rounds)?;
                figures.extend([
                    Figure::at_least("Goodput against GotaTun", ratios.with_offloads.median(), 5.0),
                    Figure::at_least("The same without offloads", ratios.without_offloads.median(), 2.0),
                ]);
                Ok(())
            }
            Self::Latency => latency::run(&options.pacer.resolve()?, options.rounds),
            Self::Idle => idle::run(&options.pacer.resolve()?, options.rounds),
            Self::Handshake => handshake::run(&options.pacer.resolve()?),
            Self::Hold => hold::run(&options.pacer.resolve()?),
            Self::Profile => profile::run(&options.pacer.resolve()?),
            Self::Tune => tune::run(&options.pacer.resolve()?, &options.only),
            Self::Audit => audit::run(&options.pacer.resolve()?),
            Self::Load => load::bench(&options.pacer.resolve()?, &options.only),
            Self::Replicas => replicas::bench(&options.pacer.resolve()?),
            Self::Domains => domains::bench(&options.pacer.resolve()?, &options.only),
            Self::Paths => paths::bench(&options.pacer.resolve()?, &options.only),
            Self::Portable => portable::bench(&options.pacer.resolve()?, options.rounds),
            Self::Fleet => fleet::bench(&options.pacer.resolve_with_controller()?),
            Self::Tun => tun::bench(&options.pacer.resolve()?),
            Self::Mobile => services::bench(&options.pacer.resolve()?, Mode::Mobile, &options.only),
            Self::Services => services::bench(&options.pacer.resolve()?, Mode::Full, &options.only),
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    const SPEED: &[Benchmark] = &[Benchmark::Engine, Benchmark::Goodput, Benchmark::Latency, Benchmark::Idle];
    let benchmarks = if options.benchmark.is_some() { options.benchmark.as_slice() } else { SPEED };
    benchmarks.iter().try_for_each(|benchmark| benchmark.require())?;
    println!("{}", machine()?);
    let mut figures = Vec::new();
    for benchmark in benchmarks {
        println!();
        benchmark.run(options, &mut figures)?;
    }
    if !figures.is_empty() {
        print!("\n{}", plot::table(&figures));
    }
    if options.benchmark.is_none() {
        fs::write(workspace::root().join(PLOT), plot::svg(&figures))?;
        println!("Drew {PLOT}");
    }
    Ok(())
}

/// Runs one of the benchmarks that drive the engine directly.
fn direct(arguments: &[&str]) -> Result<()> {
    workspace::cargo().args(["run", "--quiet", "--release", "-p", "pacer-bench", "--"]).args(arguments).run()
}

fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let load = load.split(' ').next().unwrap_or_default();
    Ok(format!("{model}, {} cores, Linux {}, load average {load}", available_parallelism()?, kernel.trim()))
}
