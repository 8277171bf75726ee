//! `cargo xtask test`: the suites, and the tally of their checks.

mod ahead;
mod c;
mod cargo;
mod crowd;
mod emulated;
mod net;
mod promises;
mod provider;
mod system;
mod vf;
mod vm;

use std::cell::LazyCell;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;

use self::ahead::Ahead;
use crate::services::{self, Length};
use crate::support::pacer::{self, Pacer};
use crate::support::tools;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run this suite [default: lint and unit]
    #[arg(value_enum)]
    suite: Option<Suite>,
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
    /// Only compile what the suites need, for that runner
    #[arg(long, hide = true)]
    ahead: bool,
    #[command(flatten)]
    pacer: pacer::Choice,
}

/// In the order of `--all`, where those that mostly wait come before those that [`ahead`] compiles for.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// `cargo test`
    Unit,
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
    /// The C interface of fixed-time sections
    C,
    /// Formatting and lints
    Lint,
}

impl Suite {
    fn require(self) -> Result<()> {
        match self {
            Self::Unit | Self::Lint => Ok(()),
            Self::C => c::require(),
            Self::Net => net::require(),
            Self::Services => services::require(),
            Self::Provider => provider::require(),
            Self::Vm => vm::require(),
            Self::Vf => vf::require(),
            Self::System => system::require(),
        }
    }

    fn run<'a>(self, pacer: impl Fn() -> Result<&'a Pacer>, tally: &mut Tally) -> Result<()> {
        match self {
            Self::Unit => cargo::test(tally),
            Self::Net => net::run(pacer()?, tally),
            Self::Services => run_services(pacer()?, tally),
            Self::Provider => provider::run(pacer()?, tally),
            Self::Vm => vm::run(pacer()?, tally)?,
            Self::Vf => vf::run(pacer()?, tally)?,
            Self::System => system::run(pacer()?, tally)?,
            Self::C => c::run(tally),
            Self::Lint => cargo::lint(tally),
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
    if options.ahead {
        return ahead::build();
    }
    let suites = match &options.suite {
        Some(suite) => std::slice::from_ref(suite),
        None if options.all => Suite::value_variants(),
        None => &[Suite::Lint, Suite::Unit],
    };
    suites.iter().try_for_each(|suite| suite.require())?;
    let binary = LazyCell::new(|| options.pacer.resolve_for_tests());
    let pacer = || binary.as_ref().map_err(|error| anyhow!("{error:#}"));
    let mut ahead = None;
    if options.all && options.only.is_none() {
        tools::require(&[tools::CHRT])?;
        // The tests' own build comes first, with every processor.
        pacer()?;
        ahead = Some(Ahead::start()?);
    }

    let (only, member) = (options.only.clone().unwrap_or_default(), options.member.clone());
    let mut tally = Tally { only, member, jobs: options.jobs, passed: 0, failed: Vec::new() };
    for &suite in suites {
        // From here on, the checks leave no processor idle.
        ahead.take_if(|_| suite == Suite::Vf).map_or(Ok(()), Ahead::finish)?;
        if let Err(error) = suite.run(pacer, &mut tally) {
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
