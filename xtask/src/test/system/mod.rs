//! The kernel driver in the whole system. One guest boots, with lockdep and kmemleak on, and takes every check.

mod driver;
mod traffic;

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::emulated::Pace;
use super::{Tally, c};
use crate::linux::kernel::Kernel;
use crate::module;
use crate::support::pacer::Pacer;
use crate::support::process::CommandExt;
use crate::support::scratch::Scratch;
use crate::support::system::{self, Plan, System};
use crate::support::tools::{self, CLIPPY_DRIVER, CPPCHECK, GCC};

const INCLUDE: &str = "guest-driver/include";
const PROGRAMS: [&str; 2] = ["guest-driver/examples/indicate.c", "guest-driver/tests/probe.c"];

type Check = fn(&mut System<'_>) -> Result<()>;

const CHECKS: [(&str, Check); 15] = [
    ("KUnit passes", driver::kunit),
    ("the region is write-back", driver::write_back),
    ("an idle driver does not spin", driver::idle),
    ("100 flows at once", traffic::many_flows),
    ("nginx's pages have one shape, also while the guest is paused", traffic::one_shape),
    ("the module repairs 5% loss while the application is stopped", traffic::loss),
    ("the guest is paused in mid-transfer", traffic::guest_paused),
    ("the application is killed in mid-transfer", traffic::application_killed),
    ("the shaping VM restarts in mid-transfer", traffic::shaper_restarted),
    ("the region fills with garbage", traffic::garbage),
    ("a C program chooses a class by ioctl", traffic::indicator),
    ("pacer connect shares the device with pacer serve", driver::outward),
    ("calls behave as a socket's, and bad ones fail", driver::calls),
    ("the device is unbound with descriptors open", driver::unbind),
    ("no oops, warning or leak", driver::clean),
];

pub(super) fn require() -> Result<()> {
    system::require()?;
    tools::require(&[CLIPPY_DRIVER, CPPCHECK, GCC])
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) -> Result<()> {
    tally.check("system: the kernel's rustfmt and clippy", || module::lint(&Kernel::build()?));
    tally.check("system: cppcheck", || c::cppcheck(INCLUDE, &PROGRAMS));
    tally.check("system: an uncached region is refused", || {
        Scratch::with(|scratch| driver::uncached(scratch, &Kernel::build()?))
    });
    if !CHECKS.iter().any(|(name, _)| tally.wants(&format!("system: {name}"))) {
        return Ok(());
    }
    Scratch::with(|scratch| {
        let programs = PROGRAMS.iter().map(|source| compile(scratch, source)).collect::<Result<Vec<_>>>()?;
        let plan = Plan {
            pages: &[&Pace::GUEST.pages()[..], &traffic::PAGES].concat(),
            classes: &(Pace::GUEST.class() + traffic::BULK_CLASS),
            kernel_args: "kmemleak=on",
            programs: &programs,
        };
        let mut system = System::start(pacer, scratch, &plan)?;
        let failures = tally.failed.len();
        for (name, check) in CHECKS {
            tally.check(&format!("system: {name}"), || check(&mut system));
        }
        anyhow::ensure!(tally.failed.len() == failures, "see the failures above");
        Ok(())
    })
}

fn compile(scratch: &Scratch, source: &str) -> Result<PathBuf> {
    let dir = scratch.path("bin");
    std::fs::create_dir(&dir)?;
    let program = dir.join(Path::new(source).file_stem().unwrap_or_default());
    c::gcc(INCLUDE, source, &program).run()?;
    Ok(program)
}
