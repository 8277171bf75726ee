//! `cargo xtask test`: the list of suites. They live under `tests/`, and [`pacer_rig::runner`] runs them.

use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};
use pacer_build::tools::{self, CHRT};
use pacer_e2e::build_ahead::{self, BackgroundBuild};
use pacer_e2e::{
    c, domains, fleet, leaks, lint, load, net, paths, portable, provider, reach, services, system, tun, unit,
    vf, vm,
};
use pacer_rig::runner::{self, Suite};

/// In the order of `--all`, where those that mostly wait come before those that [`build_ahead`] compiles for.
const SUITES: &[&Suite] = &[
    &unit::SUITE,
    &net::SUITE,
    &paths::SUITE,
    &tun::SUITE,
    &load::SUITE,
    &leaks::SUITE,
    &services::SUITE,
    &provider::SUITE,
    &fleet::SUITE,
    &vm::SUITE,
    &vf::SUITE,
    &system::SUITE,
    &domains::SUITE,
    &portable::SUITE,
    &pacer_compat::SUITE,
    &c::SUITE,
    &lint::SUITE,
];

/// Too slow for `--all`.
const ON_REQUEST: &[&Suite] = &[&reach::SUITE];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run this suite [default: lint and unit]
    #[arg(value_parser = suite_names())]
    suite: Option<String>,
    /// Run every suite but reach (needs root)
    #[arg(long, conflicts_with = "suite")]
    all: bool,
    /// Only compile what the suites need, for the run that started this process
    #[arg(long, hide = true)]
    ahead: bool,
    #[command(flatten)]
    runner: runner::Options,
}

fn suite_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        SUITES.iter().chain(ON_REQUEST).map(|suite| PossibleValue::new(suite.name).help(suite.about)),
    )
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if options.ahead {
        return build_ahead::build().and_then(|()| pacer_compat::build_releases()).and(Ok(ExitCode::SUCCESS));
    }
    let suites = match &options.suite {
        Some(name) => SUITES.iter().chain(ON_REQUEST).copied().filter(|suite| suite.name == name).collect(),
        None if options.all => SUITES.to_vec(),
        None => vec![&lint::SUITE, &unit::SUITE],
    };
    let mut background = None;
    runner::run(&options.runner, &suites, |suite| {
        if suite.name == SUITES[0].name && options.all && options.runner.runs_everything() {
            tools::require(&[CHRT])?;
            background = Some(BackgroundBuild::start()?);
        }
        // From this suite on, the tests leave no processor idle.
        background.take_if(|_| suite.name == vf::SUITE.name).map_or(Ok(()), BackgroundBuild::finish)
    })
}
