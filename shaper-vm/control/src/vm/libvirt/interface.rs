//! The domain's NIC.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::pass;
use super::xml::{Attributes, Element};
use crate::config::{Network, Vm};

/// QEMU's default. libvirt would draw another at each start, which neighbours take a while to learn.
const MAC: &str = "52:54:00:12:34:56";
/// On the root bus, below the regions and above any port that libvirt adds.
const NIC_SLOT: usize = 3;

/// Adds a NIC that libvirt has an element for to `<devices>`.
pub(super) fn add_device(devices: &mut Element, vm: &Vm) -> Result<()> {
    let place: Attributes<'_> = &[("type", &"pci"), ("bus", &0), ("slot", &NIC_SLOT), ("function", &0)];
    match &vm.network {
        Network::Vfio(address) => {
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
        Network::Tap(name) => {
            ensure!(
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)),
                "libvirt takes only letters, digits, `_`, `.` and `-` in a tap's name; rename {name:?}"
            );
            let interface = devices.add("interface", &[("type", &"ethernet")]);
            interface.add("mac", &[("address", &MAC)]);
            interface.add("target", &[("dev", name), ("managed", &"no")]);
            interface.add("model", &[("type", &"virtio-non-transitional")]);
            interface.add("driver", &[("name", &"qemu")]);
            interface.add("rom", &[("enabled", &"no")]);
            interface.add("address", place);
        }
        Network::User | Network::None => {}
    }
    Ok(())
}

/// Adds any other to `<qemu:commandline>`.
pub(super) fn add_arguments(line: &mut Element, vm: &Vm) {
    if vm.network == Network::User {
        pass(line, "-netdev", "user,id=net");
        let nic = json!({
            "driver": "virtio-net-pci", "netdev": "net", "disable-legacy": "on", "romfile": "",
            "bus": "pcie.0", "addr": format!("{NIC_SLOT:x}"),
        });
        pass(line, "-device", nic);
    }
}
