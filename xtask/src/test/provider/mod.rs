//! A provider's commands with the hosted shaper, where they need root or outside tools.

mod access;
mod install;
mod libvirt;
mod libvirtd;
mod metrics;

use anyhow::Result;

pub(super) use self::install::install_from_git;
use super::{Company, Tally};
use crate::support::pacer::Pacer;
use crate::support::scratch::Scratch;
use crate::support::tools::{
    self, CURL, GIT, LIBVIRTD, PROMETHEUS, PROMTOOL, QEMU, SETPRIV, SYSTEMD_ANALYZE, VIRSH,
    VIRT_XML_VALIDATE, XMLLINT,
};

type Check = fn(&Pacer, &Scratch) -> Result<()>;

const CHECKS: &[(&str, Company, Check)] = &[
    ("access: each socket serves its own user or group and no other", Company::Shared, access::sockets),
    ("install: from git by cargo, pacer carries a request", Company::Shared, install::from_git),
    (
        "install: the package's units are valid, and their commands carry a request",
        Company::Shared,
        install::package,
    ),
    ("libvirt: the XML is valid, and hostile paths stay text", Company::Shared, libvirt::valid),
    ("libvirt: it runs the packaged image, which ends with its supervisor", Company::Shared, libvirtd::runs),
    ("metrics: promtool accepts the alert rules, and their cases pass", Company::Shared, metrics::rules),
    ("metrics: Prometheus scrapes them, and reads hostile names exactly", Company::Shared, metrics::scraped),
    ("soak: three bad tenants and many kills cost no other byte", Company::Shared, crate::soak::check),
];

pub(super) fn require() -> Result<()> {
    crate::dist::require()?;
    tools::require(&[CURL, GIT, PROMETHEUS, PROMTOOL, SETPRIV, SYSTEMD_ANALYZE])?;
    tools::require(&[LIBVIRTD, QEMU, VIRSH, VIRT_XML_VALIDATE, XMLLINT])?;
    tools::require_root("test provider")
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) {
    let checks = CHECKS.iter().map(|&(name, company, check)| {
        (name.into(), company, move || Scratch::with(|scratch| check(pacer, scratch)))
    });
    tally.check_all("provider", pacer, checks);
}
