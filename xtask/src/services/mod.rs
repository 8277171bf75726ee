//! Real programs, plain and through Pacer, each as its page in `docs/guide/recipes` says.
//!
//! `cargo xtask test services` runs a short version of each and checks what does not depend on the machine's
//! speed. `cargo xtask bench services` runs them in full, and prints a [`Row`] for each.

mod browsing;
mod fairness;
mod row;
mod ssh;
mod tiers;
mod tokens;
mod video;
mod web;

use anyhow::{Result, ensure};

use self::row::Row;
use crate::support::pacer::Pacer;
use crate::support::tools::{self, Tool};

/// How much of a scenario to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    Full,
}

pub(crate) struct Service {
    pub(crate) name: &'static str,
    /// What a short run shows.
    pub(crate) claim: &'static str,
    tools: &'static [Tool],
    pub(crate) run: fn(&Pacer, Length) -> Result<Vec<Row>>,
}

pub(crate) const ALL: [Service; 7] = [
    browsing::SERVICE,
    tokens::SERVICE,
    video::SERVICE,
    tiers::SERVICE,
    ssh::SERVICE,
    web::SERVICE,
    fairness::SERVICE,
];

pub(crate) fn require() -> Result<()> {
    ALL.iter().try_for_each(|service| tools::require(service.tools))?;
    // Both `test` and `bench` come here.
    tools::require_root(&std::env::args().skip(1).collect::<Vec<_>>().join(" "))
}

/// Runs in full the services whose names contain `only`.
pub(crate) fn bench(pacer: &Pacer, only: &str) -> Result<()> {
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for service in ALL.iter().filter(|service| service.name.contains(only)) {
        println!("== {}", service.name);
        match (service.run)(pacer, Length::Full) {
            Ok(more) => rows.extend(more),
            Err(error) => {
                println!("   FAILED: {error:#}");
                failed.push(service.name);
            }
        }
    }
    ensure!(rows.len() + failed.len() > 0, "no service's name contains {only:?}");
    println!("\n{}", row::table(&rows));
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
