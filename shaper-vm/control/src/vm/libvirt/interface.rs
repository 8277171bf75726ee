//! The domain's NIC.

use std::fmt::Display;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::pass;
use super::xml::{Attributes, Element, utf8};
use crate::config::{Backend, Network, Vm};
use crate::vm::mac::Mac;
use crate::vm::qemu::RX_QUEUE_SIZE;
use crate::vm::vhost;

/// On the root bus, below the regions and above any port that libvirt adds.
const NIC_SLOT: usize = 3;

/// Adds a NIC that libvirt has an element for to `<devices>`.
pub(super) fn add_device(devices: &mut Element, vm: &Vm, mac: Mac) -> Result<()> {
    let place: Attributes<'_> = &[("type", &"pci"), ("bus", &0), ("slot", &NIC_SLOT), ("function", &0)];
    match vm.network.backend() {
        Backend::Vfio(address) => {
            let parts: Vec<_> = address.split([':', '.']).map(|part| format!("0x{part}")).collect();
            let [domain, bus, slot, function] = parts.as_array().context("a PCI address has four parts")?;
            let kind: Attributes<'_> = &[("mode", &"subsystem"), ("type", &"pci"), ("managed", &"yes")];
            let hostdev = devices.add("hostdev", kind);
            hostdev
                .add("source", &[])
                .add("address", &[("domain", domain), ("bus", bus), ("slot", slot), ("function", function)]);
            hostdev.add("rom", &[("bar", &"off")]);
            hostdev.add("address", place);
        }
        Backend::Tap(name) => {
            ensure!(
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)),
                "libvirt takes only letters, digits, `_`, `.` and `-` in a tap's name; rename {name:?}"
            );
            let interface = add_interface(devices, "ethernet", mac, place);
            interface.add("model", &[("type", &"virtio-non-transitional")]);
            interface.add("target", &[("dev", &name), ("managed", &"no")]);
            // With no driver named, libvirt uses vhost-net under KVM if it can open it.
            add_driver(interface, vm, ("rx_queue_size", &RX_QUEUE_SIZE));
        }
        Backend::Vdpa(device) => {
            let interface = add_interface(devices, "vdpa", mac, place);
            // libvirt refuses any other model for vDPA.
            interface.add("model", &[("type", &"virtio")]);
            interface.add("source", &[("dev", &utf8(&vhost::vdpa_node(device)?)?)]);
            add_driver(interface, vm, ("page_per_vq", &"on"));
        }
        Backend::User | Backend::None => {}
    }
    Ok(())
}

fn add_interface<'a>(
    devices: &'a mut Element,
    kind: &str,
    mac: Mac,
    place: Attributes<'_>,
) -> &'a mut Element {
    let interface = devices.add("interface", &[("type", &kind)]);
    interface.add("mac", &[("address", &mac)]);
    interface.add("rom", &[("enabled", &"no")]);
    interface.add("address", place);
    interface
}

fn add_driver(interface: &mut Element, vm: &Vm, option: (&'static str, &dyn Display)) {
    match vm.transmitters() {
        1 => interface.add("driver", &[option]),
        queues => interface.add("driver", &[option, ("queues", &queues)]),
    };
}

/// Adds any other to `<qemu:commandline>`.
pub(super) fn add_arguments(line: &mut Element, vm: &Vm) {
    if vm.network == Network::User {
        pass(line, "-netdev", "user,id=net");
        let nic = json!({
            "driver": "virtio-net-pci", "netdev": "net", "disable-legacy": "on", "romfile": "",
            "rx_queue_size": RX_QUEUE_SIZE, "bus": "pcie.0", "addr": format!("{NIC_SLOT:x}"),
        });
        pass(line, "-device", nic);
    }
}
