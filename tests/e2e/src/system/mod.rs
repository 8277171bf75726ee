//! Guests in the whole system. One boots with the kernel driver, lockdep and kmemleak, and takes every check of the
//! driver. Another boots Debian's kernel.

mod credentials;
mod driver;
mod launch;
mod stock;
mod traffic;

use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_build::linux::kernel::Kernel;
use pacer_build::module;
use pacer_build::tools::{self, CLIPPY_DRIVER, CPPCHECK, GCC, IP, TC, TCPDUMP};
use pacer_rig::emulated::Timing;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::CommandExt;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Session, Suite, Test};
use pacer_rig::scratch::Scratch;
use pacer_rig::system::{self, System, SystemSpec};

use crate::c;

/// `cargo xtask test system`.
pub const SUITE: Suite = Suite {
    name: "system",
    about: "Linux guests behind the shaping VM, with the driver and without (the first run builds a kernel)",
    require,
    groups,
};

const INCLUDE: &str = "guest-driver/include";
const PROGRAMS: [&str; 2] = ["guest-driver/examples/indicate.c", "guest-driver/tests/probe.c"];

type Check = fn(&mut System<'_>) -> Result<()>;

const CHECKS: [(&str, Check); 21] = [
    ("KUnit passes", driver::kunit),
    ("the region is write-back", driver::write_back),
    ("an idle driver does not spin", driver::idle),
    ("100 flows at once", traffic::many_flows),
    ("a class's phases and cell size reach its client", traffic::options),
    ("nginx's pages have one shape, also while the guest is paused", traffic::one_shape),
    ("the module repairs 5% loss while the application is stopped", traffic::loss),
    ("the guest is paused in mid-transfer", traffic::guest_paused),
    ("the application is killed in mid-transfer", traffic::application_killed),
    ("the shaping VM restarts in mid-transfer", traffic::shaper_restarted),
    ("the region fills with garbage", traffic::garbage),
    ("a C program chooses a class by ioctl", traffic::indicator),
    ("pacer connect shares the device with pacer serve", driver::outward),
    ("credentials are admitted, named and revoked", credentials::check),
    ("the doctor finds the node by its PCI address, and asks for the capability", driver::doctor),
    ("a threaded program's exit ends its flows, and only a signal resets them", driver::exits),
    ("calls behave as a socket's, bad ones fail, and released numbers work", driver::calls),
    ("the device is unbound with descriptors open", driver::unbind),
    ("a region that a program has mapped is not bound", driver::mapped),
    ("with launch time, etf holds packets until they are due, and its loss is logged", launch::check),
    ("no oops, warning or leak", driver::clean),
];

fn require() -> Result<()> {
    system::require()?;
    tools::require(&[CLIPPY_DRIVER, CPPCHECK, GCC, IP, TC, TCPDUMP])
}

fn groups() -> Vec<Group> {
    let lint = || module::lint(&Kernel::build()?);
    let binding = || Scratch::with(|scratch| driver::binding(scratch, &Kernel::build()?));
    vec![
        Group::serial([
            Test::new("system: the kernel's rustfmt and clippy", lint).time_limit(BUILD_TIME_LIMIT),
            Test::new("system: cppcheck", || c::cppcheck(INCLUDE, &PROGRAMS)),
            Test::new("system: foreign devices are left alone, and an uncached region is refused", binding)
                .time_limit(BUILD_TIME_LIMIT),
        ]),
        Group::with_fixture(CHECKS.map(|(name, _)| format!("system: {name}")), boot_and_serve),
        stock::group(&stock::CHECKS),
    ]
}

/// Tests that take too long for `--all`. They need the tools of [`SUITE`].
pub fn slow_groups() -> Vec<Group> {
    vec![stock::group(&stock::SLOW_CHECKS), launch::slow_group()]
}

fn boot_and_serve(pacer: &Pacer, session: &Session) -> Result<()> {
    Scratch::with(|scratch| {
        let programs = PROGRAMS.iter().map(|source| compile(scratch, source)).collect::<Result<Vec<_>>>()?;
        let plan = SystemSpec {
            pages: &[&Timing::GUEST.pages()[..], &traffic::PAGES].concat(),
            classes: &(Timing::GUEST.class() + traffic::BULK_CLASS + traffic::PHASED_CLASS),
            kernel_args: "kmemleak=on",
            programs: &[programs, launch::programs()?].concat(),
        };
        let mut system = System::start(pacer, scratch, &plan)?;
        let failures = session.serve(|index| CHECKS[index].1(&mut system))?;
        // This error keeps the scratch directory, and quotes its logs.
        anyhow::ensure!(failures == 0, "{failures} of the tests in this guest failed");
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
