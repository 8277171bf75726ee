//! The clients for Windows and macOS.
//!
//! Each check of their shaper runs twice against a Linux server: in the Linux command, and in `pacer.exe` under Wine. The
//! build for macOS is only type-checked.

mod bench;
mod commands;
mod endings;
mod laptop;
mod shapes;

use std::process::Command;

use anyhow::{Result, ensure};
use pacer_build::cross::{self, Target};
use pacer_build::tools::{
    self, CURL, ETHTOOL, IP, MINGW_GCC, NGINX, NSENTER, OPENSSL, TCPDUMP, WINE, WINESERVER,
};
use pacer_rig::netns::Namespace;
use pacer_rig::process::CommandExt;
use pacer_rig::rig::Rig;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;
use pacer_rig::wine::Wine;

pub use self::bench::bench;
use self::laptop::{Laptop, System};

/// `cargo xtask test portable`.
pub const SUITE: Suite = Suite {
    name: "portable",
    about: "The clients for Windows, under Wine, and macOS (needs root)",
    require,
    groups,
};

type Check = fn(&Laptop) -> Result<()>;

/// These run side by side, the longest first.
const CHECKS: &[(&str, System, Check)] = &[
    (
        "Windows: short, late and long requests have one shape, and a control has not",
        System::Wine,
        shapes::requests,
    ),
    (
        "Linux: short, late and long requests have one shape, and a control has not",
        System::Linux,
        shapes::requests,
    ),
    (
        "Windows: a client outlasts a closed port, a new address and a suspend",
        System::Wine,
        endings::laptop_life,
    ),
    (
        "Linux: a client outlasts a closed port, a new address and a suspend",
        System::Linux,
        endings::laptop_life,
    ),
    ("Windows: a credential is admitted, over TCP", System::Wine, commands::credential_over_tcp),
    ("Windows: only a whole stream ends cleanly", System::Wine, endings::resets),
    ("Linux: only a whole stream ends cleanly", System::Linux, endings::resets),
    (
        "Windows: nginx's page loads by a forward, SOCKS and --stdio, and status and doctor agree",
        System::Wine,
        commands::all,
    ),
];

fn require() -> Result<()> {
    tools::require(&[CURL, ETHTOOL, IP, MINGW_GCC, NGINX, NSENTER, OPENSSL, TCPDUMP, WINE, WINESERVER])?;
    pacer_rig::require_root()
}

/// Fills the caches that the suite uses.
pub(crate) fn build() -> Result<()> {
    build_for_wine()?;
    [Target::Windows, Target::MacOs].into_iter().try_for_each(cross::lint)
}

fn build_for_wine() -> Result<()> {
    cross::windows_command()?;
    cross::windows_unit_tests()?;
    Wine::install().map(drop)
}

fn groups() -> Vec<Group> {
    let builds = [
        Test::new("Windows: the client builds", build_for_wine),
        Test::new("Windows: clippy passes", || cross::lint(Target::Windows)),
        Test::new("macOS: the client type-checks, and clippy passes", || cross::lint(Target::MacOs)),
    ];
    let checks = CHECKS.iter().map(|&(name, system, check)| {
        Test::with_pacer(name, move |pacer| Rig::with(pacer, |rig| check(&Laptop::new(rig, system)?)))
            .time_limit(BUILD_TIME_LIMIT)
    });
    let units =
        Test::new("Windows: the portable shaper's unit tests pass", unit_tests).time_limit(BUILD_TIME_LIMIT);
    vec![
        Group::serial(builds.map(|test| test.time_limit(BUILD_TIME_LIMIT))),
        Group::parallel(checks.chain([units])),
    ]
}

fn unit_tests() -> Result<()> {
    Scratch::with(|scratch| {
        let (tests, host) = (cross::windows_unit_tests()?, Namespace::new()?);
        let wine = Wine::boot(scratch, &host)?;
        let output = host.enter(&Command::new(wine.wrap(&tests)?)).read()?;
        ensure!(
            output.contains("test portable::port::"),
            "the portable shaper's tests did not run:\n{output}"
        );
        Ok(())
    })
}
