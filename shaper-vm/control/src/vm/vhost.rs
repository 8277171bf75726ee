//! The host kernel's backends for virtio-net: vhost-net behind a tap, and vhost-vdpa.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use rustix::process::{Resource, getrlimit};
use tracing::warn;

use crate::Failure;
use crate::config::{Backend, Vm};

const VHOST_NET: &str = "/dev/vhost-net";
const IOTLB_LIMIT: &str = "/sys/module/vhost_vdpa/parameters/max_iotlb_entries";
const PAGE_SIZE: u64 = 4096;
/// The firmware's memory, which is pinned along with the VM's.
const FIRMWARE: u64 = 1 << 20;

/// Finds what QEMU is to open for the VM's NIC, if anything. It fails if the NIC could not work, and warns if a tap
/// must do without vhost-net. libvirt opens the device itself, as root, and sets its own limits.
pub(super) fn prepare(vm: &Vm, regions: usize) -> Result<Option<PathBuf>> {
    let check = |node: &Path| match vm.libvirt {
        Some(_) => fs::metadata(node).map(drop),
        None => open(node),
    };
    match vm.network.backend() {
        Backend::Tap(name) => {
            check_tap(name);
            Ok(check(VHOST_NET.as_ref())
            .inspect_err(|error| {
                warn!(
                    "cannot use {VHOST_NET}: {error}. Each batch will wait for QEMU's main thread, whose delay \
                     shows on the wire; run `modprobe vhost_net`, and let this user open the device"
                );
            })
            .ok()
            .map(|()| VHOST_NET.into()))
        }
        Backend::Vdpa(device) => {
            let node = vdpa_node(device)?;
            check(&node).with_context(|| {
                format!("cannot open {}; it must be free, and open to this user", node.display())
            })?;
            // vhost-vdpa pins the VM's memory and its regions. If it cannot, QEMU complains and carries on.
            let pinned = (vm.memory + regions * vm.region_size) as u64 + FIRMWARE;
            if vm.libvirt.is_none() {
                check_memory_lock(pinned)?;
            }
            check_iotlb(pinned);
            Ok(Some(node))
        }
        Backend::User | Backend::Vfio(_) | Backend::None => Ok(None),
    }
}

/// Adds the fix to a failure to start. Linux lets only a tap that was made for several queues have them, and then never
/// just one. QEMU and libvirt pass on its bare `EINVAL`.
pub(super) fn explain(vm: &Vm, failure: Failure) -> Failure {
    let (text, with) = (failure.to_string(), if vm.transmitters() > 1 { "with" } else { "without" });
    match vm.network.backend() {
        Backend::Tap(name) if text.contains(name) && text.contains("Invalid argument") => {
            Failure::Refused(format!(
                "{text}; with cpus = {}, {name} must be a tap that `ip tuntap add` made {with} `multi_queue`",
                vm.cpus
            ))
        }
        _ => failure,
    }
}

/// The node of a vDPA device. Its number depends on the order in which devices were made.
pub(super) fn vdpa_node(device: &Path) -> Result<PathBuf> {
    if device.starts_with("/dev") {
        return Ok(device.into());
    }
    let name = device.file_name().unwrap_or_default().display();
    let entries = fs::read_dir(device).map_err(|_| {
        anyhow!("there is no vDPA device {name}; make it with `vdpa dev add name {name} ...`")
    })?;
    let mut names = entries.flatten().map(|entry| entry.file_name());
    let node =
        names.find(|entry| entry.as_encoded_bytes().starts_with(b"vhost-vdpa-")).with_context(|| {
            format!(
                "{name} is not bound to vhost_vdpa; run `driverctl -b vdpa set-override {name} vhost_vdpa`"
            )
        })?;
    Ok(Path::new("/dev").join(node))
}

/// As root, QEMU makes a tap that is missing. The VM then has a link that leads nowhere.
fn check_tap(name: &str) {
    let Ok(mut interfaces) = getifaddrs() else { return };
    if !interfaces.any(|it| it.interface_name == name && it.flags.contains(InterfaceFlags::IFF_UP)) {
        warn!(
            "the tap {name} is missing or down, so no client can reach the VM; `pacer doctor --provider` has the fix"
        );
    }
}

fn open(node: &Path) -> io::Result<()> {
    File::options().read(true).write(true).open(node).map(drop)
}

/// Newer kernels limit the physically contiguous pieces that a device can have, and at worst each page is one.
fn check_iotlb(pinned: u64) {
    let pages = pinned / PAGE_SIZE;
    let limit = fs::read_to_string(IOTLB_LIMIT).ok().and_then(|text| text.trim().parse::<u64>().ok());
    if let Some(limit) = limit.filter(|&limit| limit < pages) {
        warn!(
            "vhost_vdpa maps at most {limit} pieces of memory, and the VM may have {pages}, so its NIC may not \
             work; load the module with max_iotlb_entries={pages} or more"
        );
    }
}

/// vhost-vdpa holds even root to the limit.
fn check_memory_lock(needed: u64) -> Result<()> {
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    ensure!(
        limit >= needed,
        "a vDPA device pins {}M, but this process may lock only {}M; raise `ulimit -l`, or LimitMEMLOCK",
        needed >> 20,
        limit >> 20
    );
    Ok(())
}
