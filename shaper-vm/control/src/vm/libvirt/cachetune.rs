//! The transmitters' share of the last-level cache. `docs/operate/cache.md` is the manual.

use std::collections::BTreeSet;
use std::io;

use anyhow::{Context, Result};
use pacer_resctrl::Resctrl;

use super::xml::Element;
use crate::config::Libvirt;

/// A `<cachetune>` element, for which libvirt makes a resctrl group while the domain runs.
pub(super) struct CacheTune {
    vcpus: Vec<usize>,
    /// The ids of the L3 caches of their processors.
    caches: BTreeSet<u32>,
    /// libvirt refuses `both` on a host that has separate masks for code and data, and the others on any other host.
    types: &'static [&'static str],
    /// In each cache.
    bytes: u64,
}

impl CacheTune {
    /// The element for a share of `bytes`, if one is wanted.
    pub(super) fn on_this_host(libvirt: &Libvirt, bytes: Option<u64>) -> Result<Option<Self>> {
        let tune = bytes.map(|bytes| Self::new(&Resctrl::system(), libvirt, bytes)).transpose();
        tune.context("this host cannot give the share that `cache` in [vm.libvirt] asks for")
    }

    fn new(resctrl: &Resctrl, libvirt: &Libvirt, bytes: u64) -> io::Result<Self> {
        resctrl.require_allocation()?;
        Ok(Self {
            vcpus: libvirt.transmitters().map(|(vcpu, _)| vcpu).collect(),
            caches: libvirt
                .transmitters()
                .map(|(_, core)| resctrl.cache_of(core))
                .collect::<io::Result<_>>()?,
            types: if resctrl.splits_code_and_data() { &["code", "data"] } else { &["both"] },
            bytes,
        })
    }

    pub(super) fn add_to(&self, cputune: &mut Element) {
        let vcpus: Vec<_> = self.vcpus.iter().map(usize::to_string).collect();
        let (tune, size) = (cputune.add("cachetune", &[("vcpus", &vcpus.join(","))]), self.bytes >> 10);
        for id in &self.caches {
            for kind in self.types {
                tune.add(
                    "cache",
                    &[("id", id), ("level", &3), ("type", kind), ("size", &size), ("unit", &"KiB")],
                );
            }
        }
    }
}
