//! The VM's virtio driver on the host kernel's backends: vhost-vdpa and vhost-net.

use anyhow::{Context, Result, ensure};
use pacer_rig::process::wait_until;

use super::host::{CARD, DEVICES, Host, TENANT};

const NODE: &str = "ls /dev/vhost-vdpa-*";

/// The simulator returns each broadcast to its sender, and counts what its queues have carried.
pub(super) fn simulated_vdpa(host: &mut Host<'_>) -> Result<()> {
    let config = Host::config("vdpa:sim0");
    let command = host.shaper_command(&config)?;
    host.refused(&command, "there is no vDPA device sim0")?;
    host.linux.run("vdpa dev add name sim0 mgmtdev vdpasim_net")?;
    host.refused(&format!("ulimit -l 8192; {command}"), "a vDPA device pins 81M")?;

    host.start(&config)?;
    let ((_, mac), device) = (host.nic()?, host.linux.run("vdpa dev config show sim0")?);
    ensure!(device.contains(&mac), "the VM is at {mac}, but its device takes frames for {device}");
    // An announcement of the tenant's address, and two requests for the gateway's.
    wait_until("three frames each way", || Ok(packets(host, 1)? >= 3 && packets(host, 0)? >= 3))?;
    ensure!(host.status()?["link"] == true && !host.log()?.contains("reset the NIC"), "the device stalled");
    Ok(())
}

/// The frames that have passed through one of the simulator's queues.
fn packets(host: &mut Host<'_>, queue: u8) -> Result<u64> {
    let counters = host.linux.run(&format!("vdpa dev vstats show sim0 qidx {queue}"))?;
    let (_, rest) = counters.split_once("packets ").with_context(|| format!("no packets in {counters}"))?;
    Ok(rest.split(' ').next().unwrap_or_default().parse()?)
}

/// The card does its own DMA through the IOMMU, as a virtual function behind vDPA does.
pub(super) fn pci_vdpa(host: &mut Host<'_>) -> Result<()> {
    let node = card_as_vdpa(host)?;
    host.serve(&Host::config(&format!("vdpa:{node}")))?;
    host.carry_pages()
}

/// Returns the device's node.
pub(super) fn card_as_vdpa(host: &mut Host<'_>) -> Result<String> {
    host.stop()?;
    if let Ok(node) = host.linux.run(NODE) {
        return Ok(node);
    }
    for line in [
        format!("insmod /vp_vdpa.ko; echo vp-vdpa > {DEVICES}/{CARD}/driver_override"),
        format!("echo {CARD} > {DEVICES}/{CARD}/driver/unbind; echo {CARD} > /sys/bus/pci/drivers_probe"),
        format!("vdpa dev add name card0 mgmtdev pci/{CARD}"),
    ] {
        host.linux.run(&line)?;
    }
    host.linux.run(NODE)
}

pub(super) fn tap(host: &mut Host<'_>) -> Result<()> {
    host.linux.run("/usr/bin/ip tuntap add dev tap0 mode tap; ip address add 10.0.2.2/24 dev tap0")?;
    host.linux.run("ip link set tap0 up")?;
    // The control comes first: without the device, QEMU's own threads carry the frames.
    for has_vhost in [false, true] {
        host.stop()?;
        host.linux.run(if has_vhost {
            "mv /dev/hidden /dev/vhost-net"
        } else {
            "mv /dev/vhost-net /dev/hidden"
        })?;
        host.start(&Host::config("tap:tap0"))?;
        let qemu = host.status()?["pid"].clone();
        let ping = format!("ping -c 3 -w 30 {TENANT} > /dev/null");
        host.linux.run(&ping)?;
        let wakeups = format!(
            "for task in /proc/{qemu}/task/*; do if grep -q ^vhost $task/comm; then \
             awk '/^voluntary/ {{ print $2 }}' $task/status; fi; done"
        );
        let (before, after) = (host.linux.run(&wakeups)?, host.linux.run(&format!("{ping}; {wakeups}"))?);
        ensure!(
            (before != after) == has_vhost,
            "vhost's thread had woken {before:?} times, and then {after:?}"
        );
        ensure!(host.log()?.contains("cannot use /dev/vhost-net") != has_vhost, "the warning is wrong");
    }
    Ok(())
}
