//! The command line of `pacer audit`.

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_profiler::{Output, Page, refuse_overwrite, refuse_same_file};

use crate::dataset::Dataset;
use crate::packet::Wire;
use crate::{Audit, export, fetch, urls};

/// The arguments of `pacer audit`.
#[derive(Debug, clap::Args)]
#[command(after_help = "Exit status: 0 for a pass, 3 for a leak, 4 if inconclusive, 1 or 2 for an error.")]
pub struct Args {
    /// Labelled captures, one for each fetch, as DIR/LABEL/*.pcap or *.pcapng
    #[arg(value_name = "DIR", required_unless_present = "urls", conflicts_with = "urls")]
    captures: Option<PathBuf>,
    #[command(flatten)]
    wire: Wire,
    /// A fetch is over when no data has passed for this many milliseconds
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=30_000))]
    gap: u64,
    /// The share of audits without a leak that may report one
    #[arg(long, value_name = "RATE", default_value_t = 0.005, value_parser = rate)]
    false_alarms: f64,
    /// Decides the order of fetches, the folds and the forests
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Also write the captures for other classifiers, as a new NumPy archive in WFlib's layout
    #[arg(long, value_name = "FILE.npz", conflicts_with = "dry_run")]
    export: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    fetch: fetch::Options,
}

/// Runs the command. Its exit status is the verdict's.
pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(list) = args.fetch.urls.as_ref().filter(|_| args.fetch.dry_run) {
        let targets = urls::load(list)?;
        let text = || targets.iter().map(|target| format!("{}\t{}\n", target.label, target.url)).collect();
        args.output.emit(&targets, text, || Page::new(""))?;
        return Ok(ExitCode::SUCCESS);
    }
    let audit = audit(&args)?;
    args.output.emit(&audit, || audit.text(), || audit.page())?;
    Ok(audit.verdict.into())
}

/// Makes or reads the captures, and judges them.
pub fn audit(args: &Args) -> Result<Audit> {
    let gap = Duration::from_millis(args.gap);
    // Capturing takes minutes, so these come first.
    refuse_same_file([&args.export, &args.output.report])?;
    if let Some(path) = &args.export {
        ensure!(!path.is_file(), "{} exists; remove it, or give --export a new file", path.display());
    }
    for file in [&args.export, &args.output.report].into_iter().flatten() {
        let has_folder = path::absolute(file)?.parent().is_some_and(Path::is_dir);
        ensure!(has_folder, "cannot write {}, because its directory does not exist", file.display());
    }
    let dataset = if let Some(list) = &args.fetch.urls {
        refuse_overwrite(list, [&args.output.report, &args.export])?;
        let (targets, scratch) = (urls::load(list)?, tempfile::tempdir()?);
        let dir = args.fetch.keep.as_deref().unwrap_or(scratch.path());
        let warning = args.fetch.capture(&targets, dir, args.wire, gap, args.seed)?;
        let mut dataset = Dataset::load(dir, args.wire, gap)?;
        dataset.warnings.extend(warning);
        dataset
    } else {
        Dataset::load(args.captures.as_ref().context("give a directory or --urls")?, args.wire, gap)?
    };
    if let Some(path) = &args.export {
        export::write(path, &dataset)?;
    }
    Audit::of(dataset, args.false_alarms, args.seed)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1e-8..=0.1).contains(rate)).ok_or("expected a share from 1e-8 to 0.1")
}
