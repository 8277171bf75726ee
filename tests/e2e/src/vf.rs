//! The shaping VM on a virtual function, without the hardware.
//!
//! ```text
//! pacer connect ─ observer ─ emulated 82576 ─ VF ═ VFIO ═ shaping VM ═ region ═ pacer serve ─ site
//! └──── this machine ────┘   └──────────────── a Linux VM with an IOMMU ──────────────────┘
//! ```
//!
//! The site runs on this machine too, and `pacer serve` reaches it through a second NIC.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_build::image;
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::tools::{self, BUSYBOX, IP, LDD};
use pacer_rig::emulated::{self, Timing};
use pacer_rig::http::{self, Page};
use pacer_rig::initramfs::Initramfs;
use pacer_rig::machine::{Machine, MachineSpec, qemu_args};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::wait_until;
use pacer_rig::provider::{self, Config, PORT};
use pacer_rig::relay::UdpRelay;
use pacer_rig::runner::{Group, Suite};
use pacer_rig::scratch::Scratch;
use serde_json::Value;

/// `cargo xtask test vf`.
pub const SUITE: Suite = Suite {
    name: "vf",
    about: "The shaping VM on an emulated virtual function (the first run builds a Linux kernel)",
    require,
    groups,
};

const PF: &str = "0000:01:00.0";
const VF: &str = "0000:01:10.0";
const VF_MAC: &str = "02:00:00:00:00:15";
const TENANT: &str = "10.0.2.15";
/// This machine's loopback, as the second NIC sees it.
const OUTSIDE: &str = "10.0.3.2";

/// Enough frames to make both of the VF's descriptor rings wrap around.
const LARGE: Page = Page::new("/large", 1_300_000, 0);
const BULK_CLASS: &str = "[class.bulk]\nsteady = true\nspacing = \"4ms\"\n";

fn require() -> Result<()> {
    tools::require(&[BUSYBOX, IP, LDD])
}

fn groups() -> Vec<Group> {
    vec![Group::with_fixture(
        ["VF: pages cross a virtual function intact, in one shape"],
        |pacer, session| {
            let (image, qemu, kernel) = (image::build()?, Qemu::unpack()?, Kernel::build()?);
            session
                .serve(|_| Scratch::with(|scratch| through_a_vf(pacer, scratch, &image, &qemu, &kernel)))
                .map(drop)
        },
    )]
}

fn through_a_vf(pacer: &Pacer, scratch: &Scratch, image: &Path, qemu: &Qemu, kernel: &Kernel) -> Result<()> {
    let site = http::serve_locally(&[&Timing::NESTED.pages()[..], &[LARGE]].concat())?;
    let (key, address) = (pacer.keygen(scratch)?, provider::free_udp_port()?);
    let mut config = Config::new(Path::new("/image"));
    config.epoch = Duration::from_millis(40);
    config.set("network", format!("vfio:{VF}")).set("spare_regions", 0);
    config.tenant("alice", &format!("address = \"{TENANT}/24\""));

    let mut root = software(pacer, image, qemu)?;
    root.write("/srv/shaper.toml", 0o644, config.text());
    root.write("/srv/classes.toml", 0o644, Timing::NESTED.class() + BULK_CLASS);
    root.copy("/srv/alice.key", &key)?;
    let spec = MachineSpec {
        cpus: 2,
        memory_mib: 768,
        kernel_args: "intel_iommu=on lockdep.prove_locking=0 tsc=reliable",
        qemu_args: hardware(address),
        root,
    };
    let mut host = Machine::boot(scratch, qemu, kernel, &spec)?;
    make_vf(&mut host)?;
    host.spawn("pacer shaper run --config /srv/shaper.toml")?;
    host.process.wait_for("the shaping VM", |linux| {
        let console = linux.log()?;
        ensure!(!console.contains("\nerror: "), "the supervisor gave up");
        Ok(console.contains("\nready: ").then_some(()))
    })?;
    host.spawn(&format!(
        "pacer serve --shaper /srv/run/alice.sock --to {OUTSIDE}:{} --key /srv/alice.key \
         --classes /srv/classes.toml",
        site.address.port()
    ))?;
    host.process.wait_for_line("listening on ")?;

    let settings = scratch.write("client.toml", config.tolerant_shaper_table())?;
    let connect = |server, class| {
        pacer.dial(scratch, pacer.connect(server, &key).args(["--class", class, "--config"]).arg(&settings))
    };
    // The first time that code runs here it can stall for so long that the guest gives up on its shaper.
    let bulk = connect(address, "bulk")?;
    let [.., full] = Timing::NESTED.pages();
    wait_until("a first page", || Ok(full.fetch(TcpStream::connect(bulk.address)?).is_ok()))?;
    LARGE.fetch(TcpStream::connect(bulk.address)?)?;
    drop(bulk);
    let wire = UdpRelay::start(address, 0.0)?;
    let client = connect(wire.address, "default")?;
    // An exchange runs other code than a steady class does.
    for page in Timing::NESTED.pages() {
        wait_until("a first exchange", || Ok(page.fetch(TcpStream::connect(client.address)?).is_ok()))?;
    }
    emulated::one_shape(Timing::NESTED, &wire, || Ok(TcpStream::connect(client.address)?))?;

    let status: Value =
        serde_json::from_str(&host.run("pacer shaper status --json --config /srv/shaper.toml")?)?;
    ensure!(
        status["restarts"] == 0 && status["tenants"][0]["fault"].is_null(),
        "the VM restarted or cut its tenant off: {status}"
    );
    if let Some(line) =
        host.process.log()?.lines().find(|line| line.contains("DMAR") && line.contains("fault"))
    {
        bail!("the VF touched memory that is not the shaping VM's: {line}");
    }
    Ok(())
}

/// An IOMMU, an 82576 whose wire leads to `address`, and the second NIC.
fn hardware(address: SocketAddr) -> Vec<String> {
    qemu_args(&[
        "-device intel-iommu,intremap=on,caching-mode=on",
        "-device pcie-root-port,id=bridge,chassis=1",
        &format!("-netdev user,id=wire,ipv6=off,hostfwd=udp:{address}-{TENANT}:{PORT}"),
        "-device igb,bus=bridge,netdev=wire,romfile=",
        "-netdev user,id=back,ipv6=off,net=10.0.3.0/24",
        "-device virtio-net-pci,netdev=back,romfile=",
    ])
}

/// What a provider installs on a host.
fn software(pacer: &Pacer, image: &Path, qemu: &Qemu) -> Result<Initramfs> {
    let mut root = Initramfs::new()?;
    root.program("/usr/bin/pacer", pacer.path())?;
    // The `ip` of busybox cannot configure a VF.
    root.program("/usr/bin/ip", &IP.path()?)?;
    root.program("/usr/bin/qemu-system-x86_64", &qemu.program())?;
    for name in ["bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"] {
        let file = qemu.firmware().map(|dir| dir.join(name)).into_iter().find(|file| file.is_file());
        root.copy(format!("/usr/share/qemu/{name}"), &file.with_context(|| format!("QEMU lacks {name}"))?)?;
    }
    for name in ["pacer-loader", "pacer-shaper"] {
        root.copy(format!("/image/{name}"), &image.join(name))?;
    }
    Ok(root)
}

/// Creates a VF and gives it to VFIO. The physical function gets no address, so only the VF can answer.
fn make_vf(host: &mut Machine) -> Result<()> {
    let devices = "/sys/bus/pci/devices";
    let wire = host.run(&format!("ls {devices}/{PF}/net"))?;
    let back = host.run("ls /sys/bus/virtio/drivers/virtio_net/virtio*/net")?;
    for line in [
        format!("ip address add 10.0.3.15/24 dev {back}; ip link set {back} up"),
        format!("echo 1 > {devices}/{PF}/sriov_numvfs; ip link set {wire} up"),
        format!("/usr/bin/ip link set {wire} vf 0 mac {VF_MAC}"),
        format!("echo vfio-pci > {devices}/{VF}/driver_override; echo {VF} > /sys/bus/pci/drivers_probe"),
    ] {
        host.run(&line)?;
    }
    Ok(())
}
