//! A provider's commands with the hosted shaper, where they need root or outside tools.

use anyhow::Result;

use super::{Company, Tally};
use crate::support::pacer::Pacer;
use crate::support::scratch::Scratch;
use crate::support::tools;

type Check = fn(&Pacer, &Scratch) -> Result<()>;

const CHECKS: &[(&str, Company, Check)] = &[];

pub(super) fn require() -> Result<()> {
    tools::require_root("test provider")
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) {
    let checks = CHECKS.iter().map(|&(name, company, check)| {
        (name.into(), company, move || Scratch::with(|scratch| check(pacer, scratch)))
    });
    tally.check_all("provider", pacer, checks);
}
