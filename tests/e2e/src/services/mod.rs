//! Real programs, plain and through Pacer, each as its page in `docs/guide/recipes` says.
//!
//! `cargo xtask test services` runs a short version of each and checks what does not depend on the machine's
//! speed. `cargo xtask bench services` runs them in full, and prints a [`Row`] for each. So does `cargo xtask bench mobile`,
//! over a mobile network.

mod browsing;
mod row;
mod ssh;
mod tiers;
mod tokens;
mod video;
pub(crate) mod web;

use anyhow::{Result, ensure};
use pacer_build::tools::{self, Tool};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::path::Path;
use pacer_rig::runner::{Group, Suite, Test};

use self::row::Row;

/// `cargo xtask test services`.
pub const SUITE: Suite = Suite {
    name: "services",
    about: "The recipes: a browser, a token stream, video, two tiers, SSH and more (needs root)",
    require,
    groups,
};

/// How to run a service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Briefly, on a LAN.
    Short,
    /// For its figures and audits, on a LAN.
    Full,
    /// For its figures, over [`Path::MOBILE`].
    Mobile,
}

impl Mode {
    /// A link that carries single packets.
    fn link(self) -> Result<Link> {
        let link = if self == Self::Mobile { Link::over(Path::MOBILE) } else { Link::new() }?;
        link.disable_offloads().and(Ok(link))
    }
}

pub(crate) struct Service {
    pub(crate) name: &'static str,
    /// What a short run shows.
    pub(crate) claim: &'static str,
    tools: &'static [Tool],
    pub(crate) run: fn(&Pacer, Mode) -> Result<Vec<Row>>,
}

pub(crate) const ALL: [Service; 6] =
    [browsing::SERVICE, tokens::SERVICE, video::SERVICE, tiers::SERVICE, ssh::SERVICE, web::SERVICE];

fn groups() -> Vec<Group> {
    /// These keep a processor busy, or have deadlines that a busy one would miss.
    const HEAVY: [&str; 3] = ["browsing", "tiers", "video"];
    let test = |Service { name, claim, run, .. }| {
        Test::with_pacer(format!("{name}: {claim}"), move |pacer| run(pacer, Mode::Short).map(drop))
    };
    let (heavy, light): (Vec<_>, Vec<_>) = ALL.into_iter().partition(|service| HEAVY.contains(&service.name));
    vec![Group::parallel(light.into_iter().map(test)), Group::serial(heavy.into_iter().map(test))]
}

/// Fails unless this is root, with the tools of every service.
pub fn require() -> Result<()> {
    ALL.iter().try_for_each(|service| tools::require(service.tools))?;
    pacer_rig::require_root()
}

/// Runs the services whose names contain `only`.
pub fn bench(pacer: &Pacer, mode: Mode, only: &str) -> Result<()> {
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for service in ALL.iter().filter(|service| service.name.contains(only)) {
        println!("== {}", service.name);
        match (service.run)(pacer, mode) {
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
