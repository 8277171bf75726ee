//! The shaping VM on a virtual function, a vDPA device and vhost-net, without the hardware.
//!
//! ```text
//! pacer connect ─ observer ─ emulated 82576 ─ VF ═ VFIO ═ shaping VM ═ region ═ pacer serve ─ site
//! └──── this machine ────┘   └──────────────── a Linux VM with an IOMMU ──────────────────┘
//! ```
//!
//! The site runs on this machine too, and `pacer serve` reaches it through a second NIC.

mod function;
mod host;
mod libvirt;
mod recovery;
mod vhost;

use anyhow::{Result, ensure};
use pacer_build::tools::{self, BUSYBOX, IP, LDD, VDPA};
use pacer_rig::runner::{Group, Suite};
use pacer_rig::scratch::Scratch;

use self::host::{Host, Software, Wire};

/// `cargo xtask test vf`.
pub const SUITE: Suite = Suite {
    name: "vf",
    about: "The shaping VM on an emulated virtual function (the first run builds a Linux kernel)",
    require,
    groups,
};

type Check = (&'static str, fn(&mut Host<'_>) -> Result<()>);

/// Fails unless this machine has the tools for the suite, and for [`slow_groups`].
pub fn require() -> Result<()> {
    tools::require(&[BUSYBOX, IP, LDD, VDPA])
}

fn groups() -> Vec<Group> {
    vec![on_one_host(
        Wire::Igb,
        &[
            ("VF: pages cross a virtual function intact, in one shape", function::one_shape),
            ("VF: a link flap and a reset of the PF lose no byte and send no stale frame", recovery::outages),
        ],
    )]
}

/// The tests that are too slow for `--all`.
pub fn slow_groups() -> Vec<Group> {
    vec![
        on_one_host(
            Wire::Igb,
            &[
                ("VF: a hung transmit ring is reset, and its frames are dropped", recovery::hang),
                ("VF: a function with the I350's ID serves, and keeps its MAC", function::i350_and_mac),
                ("VF: two transmitters serve through an 82576, and an I350 is refused", function::two_queues),
                (
                    "vDPA: the VM boots on a simulated device, and frames pass both ways",
                    vhost::simulated_vdpa,
                ),
            ],
        ),
        on_one_host(
            Wire::Virtio,
            &[
                ("tap: vhost-net carries the frames where the host has it", vhost::tap),
                ("vDPA: pages cross a PCI device intact, in one shape", vhost::pci_vdpa),
                ("vDPA: they do so under libvirt too", libvirt::vdpa),
            ],
        ),
    ]
}

fn on_one_host(wire: Wire, checks: &'static [Check]) -> Group {
    Group::with_fixture(checks.iter().map(|(name, _)| *name), move |pacer, session| {
        let software = Software::build()?;
        Scratch::with(|scratch| {
            let mut host = Host::boot(pacer, scratch, &software, wire)?;
            let failures =
                session.serve(|index| checks[index].1(&mut host).and_then(|()| host.check_dma()))?;
            // This error keeps the scratch directory, and quotes its logs.
            ensure!(failures == 0, "{failures} of the tests on this host failed");
            Ok(())
        })
    })
}
