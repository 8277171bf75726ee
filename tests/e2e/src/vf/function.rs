//! The VM on a virtual function that works.

use std::net::TcpStream;

use anyhow::{Result, ensure};
use pacer_rig::emulated::Timing;
use pacer_rig::process::wait_until;
use pacer_rig::provider::Config;

use super::host::{CARD, DEVICES, Host};

const VF: &str = "0000:01:10.0";
const ASSIGNED_MAC: &str = "02:00:00:00:00:15";

/// Creates a VF and gives it to VFIO, unless that is done. Returns a VM's configuration, and the name of the physical
/// function's interface. That gets no address, so only the VF can answer.
pub(super) fn make(host: &mut Host<'_>) -> Result<(Config, String)> {
    let interface = host.linux.run(&format!("ls {DEVICES}/{CARD}/net"))?;
    host.linux.run(&format!(
        "if [ ! -e {DEVICES}/{VF} ]; then echo 1 > {DEVICES}/{CARD}/sriov_numvfs; \
         echo vfio-pci > {DEVICES}/{VF}/driver_override; echo {VF} > /sys/bus/pci/drivers_probe; fi; \
         ip link set {interface} up"
    ))?;
    Ok((Host::config(&format!("vfio:{VF}")), interface))
}

pub(super) fn one_shape(host: &mut Host<'_>) -> Result<()> {
    let (config, interface) = make(host)?;
    host.linux.run(&format!("/usr/bin/ip link set {interface} vf 0 mac {ASSIGNED_MAC}"))?;
    host.serve(&config)?;
    let nic = host.nic()?;
    ensure!(nic == ("82576-vf".into(), ASSIGNED_MAC.into()), "the VM's NIC is {nic:?}");
    host.carry_pages()
}

/// QEMU has no I350, so VFIO shows the 82576's function under the I350's ID. The host assigns it no address.
pub(super) fn i350_and_mac(host: &mut Host<'_>) -> Result<()> {
    let (mut config, interface) = make(host)?;
    host.serve(&config)?;
    let (_, first) = host.nic()?;
    host.serve(config.set("qemu_args", ["-global", "vfio-pci.x-pci-device-id=0x1520"]))?;
    let (kind, second) = host.nic()?;
    ensure!(kind == "i350-vf", "the VM's NIC is {kind}");
    ensure!(first == second, "the VM was at {first}, and at its next boot at {second}");
    let link = host.linux.run(&format!("/usr/bin/ip link show {interface}"))?;
    ensure!(link.contains(&second), "the host does not know the function as {second}: {link}");
    Ok(())
}

/// Tunnels take the transmitters in turn, so of two that are open at once, one uses the function's second queue.
pub(super) fn two_queues(host: &mut Host<'_>) -> Result<()> {
    let (mut config, _) = make(host)?;
    host.serve(config.set("cpus", 3))?;
    host.wait_for_log("each of 2 transmitters has its own queue")?;
    let [.., full] = Timing::NESTED.pages();
    for client in [host.connect(host.address, "bulk")?, host.connect(host.address, "bulk")?] {
        wait_until("a page", || Ok(full.fetch(TcpStream::connect(client.address)?).is_ok()))?;
    }
    ensure!(!host.log()?.contains("reset the NIC"), "a queue stalled");

    let command =
        host.shaper_command(config.set("qemu_args", ["-global", "vfio-pci.x-pci-device-id=0x1520"]))?;
    host.refused(&format!("ulimit -l unlimited; {command}"), "an I350's has one transmit queue")
}
