//! The IOMMU, and the NIC that the VM is to have: a virtual function, a vDPA device or a tap.

use std::path::Path;

use pacer_control::config::Vm;

use super::host::Host;
use crate::doctor::report::Finding;

/// The vendor and device numbers that the VM has drivers for, and the most transmit queues that each can have: the
/// 82576's VF, the I350's, and virtio-net.
const SUPPORTED: [(&str, usize); 4] =
    [("8086:10ca", 2), ("8086:1520", 1), ("1af4:1000", usize::MAX), ("1af4:1041", usize::MAX)];
/// Drivers of bridges, which VFIO lets share a group.
const BRIDGES: [&str; 2] = ["pcieport", "shpchp"];

pub(super) fn iommu(host: &Host) -> Finding {
    let groups = host.list("sys/kernel/iommu_groups").len();
    if host.has_value("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y") {
        Finding::failure(
            "VFIO may run without an IOMMU, and the VM could then read all of this host's memory",
            "remove vfio.enable_unsafe_noiommu_mode from the kernel's command line and /etc/modprobe.d",
        )
    } else if groups == 0 {
        Finding::failure(
            "no IOMMU is on",
            "turn on VT-d or AMD-Vi in the firmware, and boot an Intel host with intel_iommu=on",
        )
    } else if host.has_value("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "Y") {
        Finding::warning(
            "VFIO may run without interrupt remapping, and the VM could then forge interrupts",
            "remove vfio_iommu_type1.allow_unsafe_interrupts, and turn on remapping in the firmware",
        )
    } else {
        Finding::ok(format!("it is on, with {groups} groups"))
    }
}

pub(super) fn virtual_function(host: &Host, address: &str, vm: &Vm) -> Vec<Finding> {
    let number = |name| Some(host.read(&path(address, name))?.trim_start_matches("0x").to_owned());
    let Some((vendor, device)) = number("vendor").zip(number("device")) else {
        return vec![Finding::failure(
            format!("there is no PCI device {address}"),
            "run `echo 1 > /sys/class/net/NIC/device/sriov_numvfs`, and take the address from `lspci -D`",
        )];
    };
    vec![
        kind(host, address, &format!("{vendor}:{device}"), vm.transmitters()),
        driver(host, address, vm.libvirt.is_some()),
        group(host, address),
    ]
}

/// `device` is a directory of the vDPA bus, or a node in `/dev`.
pub(super) fn vdpa(host: &Host, device: &Path) -> Finding {
    const BUS: &str = "sys/bus/vdpa/devices";
    let wanted = device.file_name().unwrap_or_default().to_string_lossy();
    let node_of = |name: &str| {
        host.list(&format!("{BUS}/{name}")).into_iter().find(|entry| entry.starts_with("vhost-vdpa-"))
    };
    let is_wanted = |name: &String| {
        if device.starts_with("/dev") {
            node_of(name).is_some_and(|node| node == wanted)
        } else {
            *name == wanted
        }
    };
    let Some(name) = host.list(BUS).into_iter().find(is_wanted) else {
        return Finding::failure(
            format!("there is no vDPA device {wanted}"),
            "run `vdpa dev add name NAME mgmtdev pci/ADDRESS mac MAC`, with a function from `vdpa mgmtdev show`",
        );
    };
    match node_of(&name) {
        Some(node) => Finding::ok(format!("{name} is /dev/{node}")),
        None => Finding::failure(
            format!("{name} is not bound to vhost_vdpa"),
            format!("run `modprobe vhost_vdpa` and `driverctl -b vdpa set-override {name} vhost_vdpa`"),
        ),
    }
}

pub(super) fn tap(host: &Host, name: &str, transmitters: usize) -> Finding {
    const IFF_UP: u32 = 0x1;
    const IFF_TAP: u32 = 0x2;
    const IFF_MULTI_QUEUE: u32 = 0x100;
    let flags = |file| {
        u32::from_str_radix(host.read(&format!("sys/class/net/{name}/{file}"))?.strip_prefix("0x")?, 16).ok()
    };
    let (wanted, queues, option) = match transmitters {
        1 => (IFF_TAP, "a single queue", ""),
        _ => (IFF_TAP | IFF_MULTI_QUEUE, "a queue for each transmitter", " multi_queue"),
    };
    if flags("tun_flags").is_none_or(|kind| kind & (IFF_TAP | IFF_MULTI_QUEUE) != wanted) {
        Finding::failure(
            format!("there is no tap {name} with {queues}"),
            format!("run `ip tuntap add dev {name} mode tap{option} user pacer`, and put it on a bridge"),
        )
    } else if flags("flags").is_some_and(|flags| flags & IFF_UP == 0) {
        Finding::warning(format!("{name} is down"), format!("run `ip link set {name} up`"))
    } else if host.read("sys/class/misc/vhost-net/dev").is_none() {
        Finding::warning(
            "vhost-net is not loaded, and without it each batch waits for QEMU's main thread",
            "run `modprobe vhost_net`, and add it to /etc/modules",
        )
    } else {
        Finding::ok(format!("{name} is a tap, and vhost-net is loaded"))
    }
}

fn path(address: &str, name: &str) -> String {
    format!("sys/bus/pci/devices/{address}/{name}")
}

fn kind(host: &Host, address: &str, id: &str, transmitters: usize) -> Finding {
    let Some(&(_, queues)) = SUPPORTED.iter().find(|(supported, _)| *supported == id) else {
        return Finding::failure(
            format!("{address} is a {id}, for which the VM has no driver"),
            r#"use a virtual function of an Intel 82576 or I350, or network = "vdpa:DEVICE" or "tap:NAME""#,
        );
    };
    match host.link(&path(address, "physfn")) {
        _ if queues < transmitters => Finding::failure(
            format!("the VM has {transmitters} transmitters, and {address} has queues for {queues}"),
            format!("set cpus = {} in [vm]", queues + 1),
        ),
        Some(parent) => Finding::ok(format!("{address} is a virtual function of {parent}")),
        None => Finding::warning(
            format!("{address} is a whole device, which this host will lose to the VM"),
            "name one of its virtual functions, unless that is meant",
        ),
    }
}

fn driver(host: &Host, address: &str, has_libvirt: bool) -> Finding {
    match host.link(&path(address, "driver")).as_deref() {
        Some("vfio-pci") => Finding::ok(format!("{address} is bound to vfio-pci")),
        _ if has_libvirt => Finding::ok(format!("libvirt binds {address} to vfio-pci when the VM starts")),
        other => Finding::failure(
            format!("{address} is bound to {}", other.unwrap_or("no driver")),
            format!("run `driverctl set-override {address} vfio-pci`"),
        ),
    }
}

fn group(host: &Host, address: &str) -> Finding {
    let Some(group) = host.link(&path(address, "iommu_group")) else {
        return Finding::failure(format!("{address} is in no IOMMU group"), "turn on the IOMMU");
    };
    let is_bridge = |other: &str| host.link(&path(other, "driver")).is_some_and(|it| BRIDGES.contains(&&*it));
    let mut others = host.list(&format!("sys/kernel/iommu_groups/{group}/devices"));
    others.retain(|other| other != address && !is_bridge(other));
    if others.is_empty() {
        return Finding::ok(format!("{address} is alone in IOMMU group {group}"));
    }
    Finding::failure(
        format!("{address} shares IOMMU group {group} with {}", others.join(", ")),
        "turn on ACS in the firmware, or move the card to a slot that has it",
    )
}
