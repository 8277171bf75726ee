//! Scenarios that have a short version for the tests, and a full one for the benchmarks.

use anyhow::{Result, ensure};
use pacer_rig::pacer::Pacer;
use pacer_rig::runner::Test;

/// How much of a scenario to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    Full,
}

/// A scenario's name and claim, and its body.
pub(crate) type Part = (&'static str, fn(&Pacer, Length) -> Result<()>);

pub(crate) fn test((name, part): Part) -> Test {
    Test::with_pacer(name, move |pacer| part(pacer, Length::Short))
}

/// Runs in full the parts whose names start with `only`.
pub(crate) fn bench(parts: &[Part], pacer: &Pacer, only: &str) -> Result<()> {
    let chosen: Vec<_> = parts.iter().filter(|(name, _)| name.starts_with(only)).collect();
    ensure!(!chosen.is_empty(), "no part's name starts with {only:?}");
    let mut failed = Vec::new();
    for (name, part) in chosen {
        println!("== {name}");
        if let Err(error) = part(pacer, Length::Full) {
            println!("   FAILED: {error:#}");
            failed.push(*name);
        }
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join("; "));
    Ok(())
}
