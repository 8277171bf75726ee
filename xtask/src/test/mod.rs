//! `cargo xtask test`: the suites, and the tally of their checks.

mod emulated;
mod net;
mod quick;
mod system;
mod vf;
mod vm;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::services::{self, Length};
use crate::support::pacer;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(value_enum, default_value = "quick")]
    suite: Suite,
    /// Run every suite (needs root)
    #[arg(long, conflicts_with = "suite")]
    all: bool,
    /// Run only the checks whose names contain this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    #[command(flatten)]
    pacer: pacer::Choice,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// Formatting, lints and `cargo test`
    Quick,
    /// Real processes in network namespaces (needs root)
    Net,
    /// The recipes: a browser, a token stream, video, two tiers, SSH and more (needs root)
    Services,
    /// The shaping VM in QEMU (needs root)
    Vm,
    /// The shaping VM on an emulated virtual function (the first run builds a Linux kernel)
    Vf,
    /// The kernel driver in a Linux guest, behind the shaping VM (the first run builds that kernel)
    System,
}

impl Suite {
    fn require(self) -> Result<()> {
        match self {
            Self::Quick => Ok(()),
            Self::Net => net::require(),
            Self::Services => services::require(),
            Self::Vm => vm::require(),
            Self::Vf => vf::require(),
            Self::System => system::require(),
        }
    }

    fn run(self, options: &Options, tally: &mut Tally) -> Result<()> {
        match self {
            Self::Quick => quick::run(tally),
            Self::Net => net::run(&options.pacer.resolve()?, tally),
            Self::Services => {
                let pacer = options.pacer.resolve()?;
                for service in &services::ALL {
                    let name = format!("{}: {}", service.name, service.claim);
                    tally.check(&name, || (service.run)(&pacer, Length::Short).map(drop));
                }
            }
            Self::Vm => vm::run(&options.pacer.resolve()?, tally)?,
            Self::Vf => vf::run(&options.pacer.resolve()?, tally)?,
            Self::System => system::run(&options.pacer.resolve()?, tally)?,
        }
        Ok(())
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let suites = if options.all { Suite::value_variants() } else { &[options.suite] };
    suites.iter().try_for_each(|suite| suite.require())?;
    let mut tally = Tally { only: options.only.clone().unwrap_or_default(), passed: 0, failed: Vec::new() };
    for suite in suites {
        if let Err(error) = suite.run(options, &mut tally) {
            println!("FAILED: {error:#}");
            tally.failed.push("setting up a suite".into());
        }
    }
    ensure!(tally.passed + tally.failed.len() > 0, "no check's name contains {:?}", tally.only);

    println!();
    for name in &tally.failed {
        println!("failed: {name}");
    }
    println!("{} passed, {} failed", tally.passed, tally.failed.len());
    if !tally.failed.is_empty() {
        std::process::exit(1);
    }
    Ok(())
}

struct Tally {
    only: String,
    passed: usize,
    failed: Vec<String>,
}

impl Tally {
    /// Runs one check. A failure does not stop the others.
    fn check(&mut self, name: &str, check: impl FnOnce() -> Result<()>) {
        if !name.contains(&self.only) {
            return;
        }
        println!("== {name}");
        let start = Instant::now();
        match check() {
            Ok(()) => {
                println!("   ok ({:.1?})", start.elapsed());
                self.passed += 1;
            }
            Err(error) => {
                println!("   FAILED ({:.1?}): {error:#}", start.elapsed());
                self.failed.push(name.into());
            }
        }
    }
}
