//! `cargo xtask test`: the suites, and the tally of their checks.

mod c;
mod crowd;
mod emulated;
mod net;
mod promises;
mod provider;
mod quick;
mod system;
mod vf;
mod vm;

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::services::{self, Length};
use crate::support::pacer::{self, Pacer};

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
    /// How many checks may run side by side, of those that mostly wait
    #[arg(long, value_name = "N", default_value = "8")]
    jobs: NonZeroUsize,
    /// Run just the check with this whole name, for the runner that started this process
    #[arg(long, hide = true, conflicts_with = "only")]
    member: Option<String>,
    #[command(flatten)]
    pacer: pacer::Choice,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// Formatting, lints and `cargo test`
    Quick,
    /// The C interface of fixed-time sections
    C,
    /// Real processes in network namespaces (needs root)
    Net,
    /// The recipes: a browser, a token stream, video, two tiers, SSH and more (needs root)
    Services,
    /// A provider's commands, packages and monitoring (needs root)
    Provider,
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
            Self::C => c::require(),
            Self::Net => net::require(),
            Self::Services => services::require(),
            Self::Provider => provider::require(),
            Self::Vm => vm::require(),
            Self::Vf => vf::require(),
            Self::System => system::require(),
        }
    }

    fn run(self, options: &Options, tally: &mut Tally) -> Result<()> {
        match self {
            Self::Quick => quick::run(tally),
            Self::C => c::run(tally),
            Self::Net => net::run(&options.pacer.resolve_for_tests()?, tally),
            Self::Services => run_services(&options.pacer.resolve_for_tests()?, tally),
            Self::Provider => provider::run(&options.pacer.resolve_for_tests()?, tally),
            Self::Vm => vm::run(&options.pacer.resolve_for_tests()?, tally)?,
            Self::Vf => vf::run(&options.pacer.resolve_for_tests()?, tally)?,
            Self::System => system::run(&options.pacer.resolve_for_tests()?, tally)?,
        }
        Ok(())
    }
}

fn run_services(pacer: &Pacer, tally: &mut Tally) {
    /// These keep a processor busy, or have deadlines that a busy one would miss.
    const HEAVY: [&str; 3] = ["browsing", "tiers", "video"];
    let checks = services::ALL.iter().map(|service| {
        let company = if HEAVY.contains(&service.name) { Company::Alone } else { Company::Shared };
        (format!("{}: {}", service.name, service.claim), company, || {
            (service.run)(pacer, Length::Short).map(drop)
        })
    });
    tally.check_all("services", pacer, checks);
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let suites = if options.all { Suite::value_variants() } else { &[options.suite] };
    suites.iter().try_for_each(|suite| suite.require())?;
    let (only, member) = (options.only.clone().unwrap_or_default(), options.member.clone());
    let mut tally = Tally { only, member, jobs: options.jobs, passed: 0, failed: Vec::new() };
    for suite in suites {
        if let Err(error) = suite.run(options, &mut tally) {
            println!("FAILED: {error:#}");
            tally.failed.push("setting up a suite".into());
        }
    }
    ensure!(tally.passed + tally.failed.len() > 0, "no check's name contains {:?}", tally.only);

    if tally.member.is_none() {
        println!();
        for name in &tally.failed {
            println!("failed: {name}");
        }
        println!("{} passed, {} failed", tally.passed, tally.failed.len());
    }
    if !tally.failed.is_empty() {
        std::process::exit(1);
    }
    Ok(())
}

/// Whether a check may run beside others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Company {
    /// It mostly waits, and has namespaces and files of its own.
    Shared,
    /// It loads the processors, which would disturb the others' timing.
    Alone,
}

struct Tally {
    only: String,
    member: Option<String>,
    jobs: NonZeroUsize,
    passed: usize,
    failed: Vec<String>,
}

impl Tally {
    fn wants(&self, name: &str) -> bool {
        self.member.as_ref().map_or(name.contains(&self.only), |member| name == member)
    }

    /// Runs the checks of `suite`: first side by side those that allow it, and then the others in turn.
    fn check_all<F: FnOnce() -> Result<()>>(
        &mut self,
        suite: &str,
        pacer: &Pacer,
        checks: impl Iterator<Item = (String, Company, F)>,
    ) {
        let (shared, alone): (Vec<_>, Vec<_>) = (checks.filter(|(name, ..)| self.wants(name)))
            .partition(|(_, company, _)| *company == Company::Shared && self.member.is_none());
        let names: Vec<_> = shared.into_iter().map(|(name, ..)| name).collect();
        for (name, passed) in crowd::run(&names, self.jobs, |name| crowd::member(suite, pacer, name)) {
            if passed {
                self.passed += 1;
            } else {
                self.failed.push(name.into());
            }
        }
        for (name, _, check) in alone {
            self.check(&name, check);
        }
    }

    /// Runs one check. A failure does not stop the others.
    fn check(&mut self, name: &str, check: impl FnOnce() -> Result<()>) {
        if !self.wants(name) {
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
