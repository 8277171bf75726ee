//! A provider's commands with the hosted shaper, where they need root or outside tools.

mod access;
mod install;
mod libvirt;
mod libvirtd;
mod metrics;

use anyhow::Result;

pub(super) use self::install::install_from_git;
use pacer_build::tools::{
    self, CURL, GIT, LIBVIRTD, PROMETHEUS, PROMTOOL, QEMU, SETPRIV, SYSTEMD_ANALYZE, UNSHARE, VIRSH,
    VIRT_XML_VALIDATE, XMLLINT,
};
use pacer_rig::pacer::Pacer;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;

/// `cargo xtask test provider`.
pub const SUITE: Suite = Suite {
    name: "provider",
    about: "A provider's commands, packages and monitoring (needs root)",
    require,
    groups,
};

type Check = fn(&Pacer, &Scratch) -> Result<()>;

fn require() -> Result<()> {
    pacer_build::package::require()?;
    tools::require(&[CURL, GIT, PROMETHEUS, PROMTOOL, SETPRIV, SYSTEMD_ANALYZE])?;
    tools::require(&[LIBVIRTD, QEMU, UNSHARE, VIRSH, VIRT_XML_VALIDATE, XMLLINT])?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    let test = |name, check: Check| {
        Test::with_pacer(name, move |pacer| Scratch::with(|scratch| check(pacer, scratch)))
    };
    vec![Group::parallel([
        test("access: each socket serves its own user or group and no other", access::sockets),
        test("install: from git by cargo, pacer carries a request", install::from_git)
            .time_limit(BUILD_TIME_LIMIT),
        test("install: the package's units are valid, and their commands carry a request", install::package),
        test("libvirt: the XML is valid, and hostile paths stay text", libvirt::valid),
        test("libvirt: the transmitters get a share of each of their caches", libvirt::cachetune),
        test("libvirt: it runs the packaged image, which ends with its supervisor", libvirtd::runs)
            .time_limit(BUILD_TIME_LIMIT),
        test("metrics: promtool accepts the alert rules, and their cases pass", metrics::rules),
        test("metrics: Prometheus scrapes them, and reads hostile names exactly", metrics::scraped),
        test("soak: three bad tenants and many kills cost no other byte", crate::soak::check),
    ])]
}
