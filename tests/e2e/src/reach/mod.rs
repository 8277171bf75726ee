//! The provider's guide, followed on a stock Debian host under emulation: real systemd, Debian's own kernel with its
//! default sysctls, and AppArmor. The slow tests of NICs and stock guests run here too.

mod guide;
mod host;
mod hosted;
mod vm;

use anyhow::Result;
use pacer_build::linux::debian_host::DebianHost;
use pacer_build::package;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;

use self::host::Host;
use crate::{system, vf};

/// `cargo xtask test reach`.
pub const SUITE: Suite = Suite {
    name: "reach",
    about: "The provider's guide on an emulated Debian host, NICs and stock guests (needs root; slow, so not in --all)",
    require,
    groups,
};

type Check = fn(&mut Host) -> Result<()>;

const CHECKS: [(&str, Check); 4] = [
    ("hosted: the guide leads to a request, within a stock kernel's limits", hosted::install),
    ("hosted: an upgrade keeps the tenant, and lifts the release's limits", hosted::upgrade),
    ("libvirt: the guide leads to a request through a confined VM", vm::install),
    ("libvirt: an upgrade keeps the tenant, and confines the VM", vm::upgrade),
];

fn require() -> Result<()> {
    package::require()?;
    DebianHost::require()?;
    pacer_rig::system::require()?;
    vf::require()?;
    crate::vm::require()
}

fn groups() -> Vec<Group> {
    let guide = Group::serial(CHECKS.map(|(name, check)| {
        Test::with_pacer(name, move |pacer| {
            Scratch::with(|scratch| {
                let mut host = Host::boot(pacer, scratch)?;
                check(&mut host).inspect_err(|_| host.print_journal())
            })
        })
        .time_limit(BUILD_TIME_LIMIT)
    }));
    [vec![guide], vf::slow_groups(), crate::vm::slow_groups(), system::slow_groups()]
        .into_iter()
        .flatten()
        .collect()
}
