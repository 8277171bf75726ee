// SPDX-License-Identifier: MIT OR Apache-2.0

//! The guest's side of Pacer tunnels, over an ivshmem device that a shaper serves.
//!
//! The logic is the crate `pacer_core`, the same that runs in user space. This module gives it
//! memory, a clock and a thread, and offers its flows as descriptors of `/dev/pacerN`.
//!
//! # Locking
//!
//! [`Device`] has one mutex, which covers the core and every access to the region. It is never
//! held across a copy to or from user memory, so no application can hold up retransmission. A
//! descriptor's own mutex, which orders its readers, is taken before it. Nothing runs in interrupt
//! context.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod abstractions;
mod descriptor;
mod device;
mod errno;
mod ioctl;
mod node;
#[allow(unsafe_code)]
mod region;

use kernel::{
    device::Core,
    pci,
    prelude::*,
    sync::Arc, //
};

use crate::{
    abstractions::{kthread::PollThread, pci::Enabled},
    device::Device,
    node::Node,
    region::Region,
};

kernel::module_pci_driver! {
    type: Driver,
    name: "pacer",
    authors: ["The Pacer authors"],
    description: "Guest driver for Pacer's shaped tunnels",
    license: "Dual MIT/GPL",
    params: {
        poll_us: u32 {
            default: 200,
            description: "Microseconds between polls while there are flows",
        },
        idle_poll_us: u32 {
            default: 2000,
            description: "Microseconds between polls while there are none",
        },
        max_flows: u32 {
            default: 1024,
            description: "Flows on one device",
        },
        window_kb: u32 {
            default: 1024,
            description: "KiB that a flow buffers in each direction",
        },
        memory_mb: u32 {
            default: 128,
            description: "MiB that all flows of one device may buffer",
        },
        allow_uncached: u32 {
            default: 0,
            description: "Set to 1 to accept a region that cannot be mapped write-back",
        },
    },
}

/// ivshmem's PCI device ID.
const IVSHMEM: u32 = 0x1110;

struct Driver;

kernel::pci_device_table!(
    PCI_TABLE,
    <Driver as pci::Driver>::IdInfo,
    [(
        pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, IVSHMEM),
        ()
    )]
);

/// A bound device. The fields drop in order: no new descriptor, then no more polls.
struct BoundDevice<'bound> {
    _node: Node,
    _thread: PollThread<Device>,
    _unbind: UnbindGuard,
    _enabled: Enabled<'bound>,
}

/// Unmaps the region when it is dropped, even if open descriptors still refer to the device.
struct UnbindGuard(Arc<Device>);

impl Drop for UnbindGuard {
    fn drop(&mut self) {
        self.0.unbind();
    }
}

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = BoundDevice<'bound>;
    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        pdev: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<BoundDevice<'bound>, Error> + 'bound {
        let enabled = Enabled::new(pdev)?;
        if !region::is_marked(pdev)? {
            dev_dbg!(pdev, "not a Pacer region\n");
            return Err(ENODEV);
        }
        // SAFETY: Either this function drops the region, or `UnbindGuard` does, which is part of
        // the driver's data and so is dropped before the device is unbound.
        #[allow(unsafe_code)]
        let mut region = unsafe { Region::map(pdev) }?;
        if !region.is_write_back() && module_parameters::allow_uncached.value() == 0 {
            dev_err!(
                pdev,
                "the region cannot be mapped write-back; stop any program that has mapped it, \
                 place its BAR above 4 GiB, behind a PCIe root port with pref64-reserve=2G, or \
                 load with allow_uncached=1\n"
            );
            return Err(ENXIO);
        }
        region.claim()?;
        let guard = UnbindGuard(Device::new(region)?);
        let thread = PollThread::spawn(c"pacer", guard.0.clone())?;
        let node = Node::register(pdev.as_ref(), guard.0.clone())?;
        dev_info!(pdev, "registered as /dev/pacer{}\n", node.number());
        Ok(BoundDevice {
            _node: node,
            _thread: thread,
            _unbind: guard,
            _enabled: enabled,
        })
    }
}
