//! The shaping VM under libvirt and AppArmor, on a virtual function.

use anyhow::Result;

use super::guide;
use super::host::{Host, Version};

const SETTINGS: &str = r#"margin = "20ms"
max_margin = "30ms"
[vm]
image = "/usr/lib/pacer/image"
accel = "tcg"
network = "vfio:0000:01:10.0"
regions = "files"
spare_regions = 9
[vm.libvirt]
cores = "2,3"
"#;
const JOURNAL: &str = "journalctl --unit pacer-shaper";

pub(super) fn install(host: &mut Host) -> Result<()> {
    prepare(host, Version::Today)?;
    host.doctor()?;
    host.start_shaper()?;
    host.add_tenant()?;
    check_confined(host)?;
    guest_gets_only_its_region(host)?;
    region_outlasts_a_restart(host)?;
    tap_carries_a_request(host)?;
    sealed_regions_need_no_rule(host)
}

pub(super) fn upgrade(host: &mut Host) -> Result<()> {
    const SWITCH: &str = "/etc/libvirt/qemu.conf && systemctl restart libvirtd";
    prepare(host, Version::Released)?;
    // The control: this host refuses the release's VM, whose users had to turn confinement off.
    host.run("systemctl start pacer-shaper || true; systemctl stop pacer-shaper; systemctl reset-failed")?;
    host.expect(JOURNAL, "cannot load AppArmor profile")?;
    host.run(&format!("echo 'security_driver = \"none\"' >> {SWITCH}"))?;
    host.start_shaper()?;
    host.add_tenant()?;

    host.upgrade(&format!("systemctl stop pacer-shaper && sed -i '$d' {SWITCH}"))?;
    check_confined(host)
}

/// Steps 1 and 2. The client uses the second NIC, so its packets reach the function from outside.
fn prepare(host: &mut Host, version: Version) -> Result<()> {
    host.install(version, SETTINGS)?;
    let nic = host.run("ls /sys/bus/pci/devices/0000:01:00.0/net")?;
    let lan = host.run("ls /sys/bus/virtio/drivers/virtio_net/virtio*/net")?;
    host.run(&format!("ip link set {nic} up; ip link set {lan} up; ip address add 192.0.2.1/24 dev {lan}"))?;
    host.run(&guide::block("sriov_numvfs", &[("eth0", &nic)])?).map(drop)
}

fn check_confined(host: &mut Host) -> Result<()> {
    host.expect("cat /proc/$(cat /run/libvirt/qemu/pacer-shaper.pid)/attr/current", "(enforce)")?;
    host.refute("dmesg | grep DENIED || true", "/run/pacer")
}

/// `docs/operate/libvirt.md` has these steps. A domain that stays paused has opened its region.
fn guest_gets_only_its_region(host: &mut Host) -> Result<()> {
    const UUID: &str = "00000000-0000-4000-8000-000000000001";
    let define = |tenant| {
        format!(
            "echo \"<domain type='qemu'><name>guest</name><uuid>{UUID}</uuid><memory>65536</memory>\
             <os><type machine='q35'>hvm</type></os>$(pacer shaper libvirt --tenant {tenant})</domain>\" > guest.xml; \
             virsh define guest.xml"
        )
    };
    for (tenant, address) in [("bob", "192.0.2.8/24"), ("carol", "192.0.2.9/24")] {
        host.run(&format!("pacer tenant add {tenant} --address {address} --user libvirt-qemu"))?;
    }
    let refused = |host: &mut Host| host.expect("! virsh start --paused guest", "Permission denied");
    host.run(&define("bob"))?;
    refused(host)?;
    host.run(&format!(
        "sed -i 's|^}}|  /run/pacer/bob.region rw,\\n}}|' /etc/apparmor.d/libvirt/libvirt-{UUID}"
    ))?;
    host.run("virsh start --paused guest; virsh destroy guest")?;
    host.run(&define("carol"))?;
    refused(host)?;
    host.expect("dmesg --read-clear | grep DENIED", "/run/pacer/carol.region")
}

fn region_outlasts_a_restart(host: &mut Host) -> Result<()> {
    const INODE: &str = "stat --format 'inode %i.' /run/pacer/alice.region";
    let inode = host.run(INODE)?;
    host.run("systemctl restart pacer-shaper")?;
    host.expect(INODE, &inode)?;
    host.fetch()
}

fn tap_carries_a_request(host: &mut Host) -> Result<()> {
    host.run("systemctl stop pacer-connect@alice; ip address flush to 192.0.2.1")?;
    host.run("ip tuntap add dev pacer0 mode tap user pacer; ip address add 192.0.2.1/24 dev pacer0")?;
    host.run("ip link set pacer0 up; sed -i 's/vfio:[0-9:.]*/tap:pacer0/' /etc/pacer/shaper.toml")?;
    host.run("systemctl restart pacer-shaper; systemctl start pacer-connect@alice")?;
    host.fetch()?;
    check_confined(host)
}

/// With another name the domain has only the profile that libvirt makes. User networking needs the monitor too.
fn sealed_regions_need_no_rule(host: &mut Host) -> Result<()> {
    host.run(
        "systemctl stop pacer-connect@alice; for name in alice bob carol; do pacer tenant remove $name; done",
    )?;
    host.run("sed -i '/^regions/d; /^network/d; $aname = \"second\"' /etc/pacer/shaper.toml")?;
    host.run(
        "sed -i s/192.0.2.7/127.0.0.1/ /etc/pacer/connect/alice/options; systemctl restart pacer-shaper",
    )?;
    host.run("pacer tenant add alice --address 10.0.2.15/24 --forward 127.0.0.1:7443 --user pacer-alice")?;
    host.run("systemctl start pacer-connect@alice")?;
    host.fetch()?;
    host.expect("cat /proc/$(cat /run/libvirt/qemu/second.pid)/attr/current", "(enforce)")
}
