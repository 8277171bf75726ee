//! The emulated Linux host, and the shaper and the tenant that run on it.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_build::image;
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::tools::{IP, VDPA};
use pacer_rig::emulated::{self, Timing};
use pacer_rig::http::{self, Page};
use pacer_rig::initramfs::Initramfs;
use pacer_rig::machine::{Machine, MachineSpec, qemu_args};
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::provider::{self, Config, PORT};
use pacer_rig::qmp;
use pacer_rig::relay::UdpRelay;
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::Server;
use serde_json::{Value, json};

/// The NIC on the wire.
pub(super) const CARD: &str = "0000:01:00.0";
pub(super) const DEVICES: &str = "/sys/bus/pci/devices";
pub(super) const TENANT: &str = "10.0.2.15";
/// This machine's loopback, as the second NIC sees it.
const OUTSIDE: &str = "10.0.3.2";
const CONFIG: &str = "/srv/shaper.toml";

/// Enough frames to make the descriptor rings wrap around.
pub(super) const LARGE: Page = Page::new("/large", 1_300_000, 0);
const BULK_CLASS: &str = "[class.bulk]\nsteady = true\nspacing = \"4ms\"\n";

/// The kind of the NIC on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wire {
    /// An 82576.
    Igb,
    /// virtio-net, which Linux can also drive as a vDPA device.
    Virtio,
}

/// What is built before a host boots.
pub(super) struct Software {
    image: PathBuf,
    qemu: Qemu,
    kernel: Kernel,
}

impl Software {
    pub(super) fn build() -> Result<Self> {
        Ok(Self { image: image::build()?, qemu: Qemu::unpack()?, kernel: Kernel::build()? })
    }

    /// What a provider installs on a host.
    fn root(&self, pacer: &Pacer) -> Result<Initramfs> {
        let mut root = Initramfs::new()?;
        root.program("/usr/bin/pacer", pacer.path())?;
        // The `ip` of busybox cannot configure a VF or make a tap.
        root.program("/usr/bin/ip", &IP.path()?)?;
        root.program("/usr/bin/vdpa", &VDPA.path()?)?;
        root.program("/usr/bin/qemu-system-x86_64", &self.qemu.program())?;
        for name in ["bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"] {
            let file = self.qemu.firmware().map(|dir| dir.join(name)).into_iter().find(|file| file.is_file());
            root.copy(
                format!("/usr/share/qemu/{name}"),
                &file.with_context(|| format!("QEMU lacks {name}"))?,
            )?;
        }
        for name in ["pacer-loader", "pacer-shaper"] {
            root.copy(format!("/image/{name}"), &self.image.join(name))?;
        }
        Ok(root)
    }

    /// Builds Linux's vDPA driver for virtio PCI devices, which the test kernel leaves out.
    fn vp_vdpa(&self, scratch: &Scratch) -> Result<PathBuf> {
        let dir = scratch.path("vp_vdpa");
        fs::create_dir(&dir)?;
        let source = self.kernel.build_dir().join("source/drivers/vdpa/virtio_pci/vp_vdpa.c");
        fs::copy(&source, dir.join("vp_vdpa.c"))
            .with_context(|| format!("cannot read {}", source.display()))?;
        fs::write(dir.join("Kbuild"), "obj-m := vp_vdpa.o\n")?;
        self.kernel.make().arg(format!("M={}", dir.display())).arg("modules").read()?;
        Ok(dir.join("vp_vdpa.ko"))
    }
}

pub(super) struct Host<'a> {
    pub(super) linux: Machine,
    /// Where clients on this machine reach the tenant.
    pub(super) address: SocketAddr,
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    monitor: PathBuf,
    key: PathBuf,
    site: Server,
    /// The running shaper's configuration, and the processes of `pacer serve` and of the supervisor.
    running: Option<(String, Vec<u32>)>,
    /// Where that shaper's output starts on the console.
    log_start: usize,
}

impl<'a> Host<'a> {
    pub(super) fn boot(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        software: &Software,
        wire: Wire,
    ) -> Result<Self> {
        let site = http::serve_locally(&[&Timing::NESTED.pages()[..], &[LARGE]].concat())?;
        let (key, address, monitor) =
            (pacer.keygen(scratch)?, provider::free_udp_port()?, scratch.path("monitor.sock"));
        let mut root = software.root(pacer)?;
        root.write("/srv/classes.toml", 0o644, Timing::NESTED.class() + BULK_CLASS);
        root.copy("/srv/alice.key", &key)?;
        if wire == Wire::Virtio {
            root.copy("/vp_vdpa.ko", &software.vp_vdpa(scratch)?)?;
            super::libvirt::install(&mut root)?;
        }
        let spec = MachineSpec {
            cpus: 2,
            memory_mib: 1024,
            // The vDPA simulator is to use pinned pages, as a card does.
            kernel_args: "intel_iommu=on lockdep.prove_locking=0 tsc=reliable vdpa_sim.use_va=0 \
                          vdpa_sim.max_iotlb_entries=65536 vhost_vdpa.max_iotlb_entries=65536",
            qemu_args: hardware(wire, address, &monitor),
            root,
        };
        let mut linux = Machine::boot(scratch, &software.qemu, &software.kernel, &spec)?;
        let back = linux.run(&format!("ls {DEVICES}/0000:00:05.0/virtio*/net"))?;
        linux.run(&format!("ip address add 10.0.3.15/24 dev {back}; ip link set {back} up"))?;
        Ok(Self { linux, address, pacer, scratch, monitor, key, site, running: None, log_start: 0 })
    }

    /// A VM on this network, with one tenant.
    pub(super) fn config(network: &str) -> Config {
        let mut config = Config::new(Path::new("/image"));
        config.epoch = Duration::from_millis(40);
        config.set("network", network).set("spare_regions", 0);
        config.tenant("alice", &format!("address = \"{TENANT}/24\""));
        config
    }

    /// Stops any shaper, and returns a line of shell that runs one with this configuration.
    pub(super) fn shaper_command(&mut self, config: &Config) -> Result<String> {
        self.stop()?;
        self.linux.run(&format!("printf '{}' > {CONFIG}", config.text().replace('\n', "\\n")))?;
        Ok(format!("pacer shaper run --config {CONFIG}"))
    }

    /// Fails unless the supervisor that `command` runs gives up, with these words.
    pub(super) fn refused(&mut self, command: &str, words: &str) -> Result<()> {
        let error = self.linux.run(command).err().context("the supervisor ended well")?;
        ensure!(format!("{error:#}").contains(words), "no {words:?} in {error:#}");
        Ok(())
    }

    /// Starts a shaper in place of any other.
    pub(super) fn start(&mut self, config: &Config) -> Result<()> {
        let command = self.shaper_command(config)?;
        self.log_start = self.linux.process.log()?.len();
        let supervisor = self.linux.spawn(&format!("ulimit -l unlimited; {command}"))?;
        self.running = Some((String::new(), vec![supervisor]));
        self.wait_for_log("\nready: ")
    }

    /// Starts a shaper and the tenant's `pacer serve`, and fetches a first page, unless an earlier test has.
    pub(super) fn serve(&mut self, config: &Config) -> Result<()> {
        if self.running.as_ref().is_some_and(|(text, _)| *text == config.text()) {
            return Ok(());
        }
        self.start(config)?;
        let server = self.linux.spawn(&format!(
            "pacer serve --shaper /srv/run/alice.sock --to {OUTSIDE}:{} --key /srv/alice.key \
             --classes /srv/classes.toml",
            self.site.address.port()
        ))?;
        if let Some((text, processes)) = &mut self.running {
            processes.insert(0, server);
            *text = config.text();
        }
        self.wait_for_log("listening on ")?;
        // The first time that code runs here it can stall for so long that the guest gives up on its shaper.
        let (bulk, [.., full]) = (self.connect(self.address, "bulk")?, Timing::NESTED.pages());
        wait_until("a first page", || Ok(full.fetch(TcpStream::connect(bulk.address)?).is_ok()))
    }

    pub(super) fn stop(&mut self) -> Result<()> {
        for process in self.running.take().into_iter().flat_map(|(_, processes)| processes) {
            let is_alive = format!("grep -qs '^State:.[^Z]' /proc/{process}/status");
            self.linux.run(&format!("kill {process} || true; while {is_alive}; do sleep 0.1; done"))?;
        }
        Ok(())
    }

    /// What the console has shown since the shaper was started.
    pub(super) fn log(&self) -> Result<String> {
        Ok(self.linux.process.log()?.split_off(self.log_start))
    }

    pub(super) fn wait_for_log(&self, words: &str) -> Result<()> {
        wait_until(&format!("{words:?} on the console"), || {
            let log = format!("\n{}", self.log()?);
            ensure!(!log.contains("\nerror: "), "the supervisor gave up");
            Ok(log.contains(words))
        })
    }

    /// The kind and the address of the NIC that the VM found.
    pub(super) fn nic(&self) -> Result<(String, String)> {
        let log = self.log()?;
        let line =
            log.lines().find(|line| line.contains("the VM booted")).context("the VM has not booted")?;
        let [mac, _, kind, ..] = line.split_whitespace().rev().collect::<Vec<_>>()[..] else {
            bail!("{line}")
        };
        Ok((kind.into(), mac.into()))
    }

    pub(super) fn connect(&self, server: SocketAddr, class: &str) -> Result<Endpoint> {
        let settings = self.scratch.write("client.toml", Self::config("none").tolerant_shaper_table())?;
        let mut command = self.pacer.connect(server, &self.key);
        self.pacer.dial(self.scratch, command.args(["--class", class, "--config"]).arg(settings))
    }

    /// Fails if the VM has restarted, or has cut its tenant off.
    pub(super) fn status(&mut self) -> Result<Value> {
        let status: Value =
            serde_json::from_str(&self.linux.run(&format!("pacer shaper status --json --config {CONFIG}"))?)?;
        ensure!(
            status["restarts"] == 0 && status["tenants"][0]["fault"].is_null(),
            "the VM restarted or cut its tenant off: {status}"
        );
        Ok(status)
    }

    /// Some of the tenant's public counters, such as `cells_sent`.
    pub(super) fn traffic<const N: usize>(&mut self, counters: [&str; N]) -> Result<[u64; N]> {
        let traffic = &self.status()?["tenants"][0]["traffic"];
        ensure!(counters.iter().all(|name| traffic[name].is_u64()), "{traffic} lacks one of {counters:?}");
        Ok(counters.map(|name| traffic[name].as_u64().unwrap_or_default()))
    }

    /// Fetches a large page, and checks the shape of the small ones.
    pub(super) fn carry_pages(&mut self) -> Result<()> {
        let bulk = self.connect(self.address, "bulk")?;
        let stalls = || anyhow::Ok(self.log()?.matches("lost the shaper").count());
        let before = stalls()?;
        if let Err(error) = LARGE.fetch(TcpStream::connect(bulk.address)?) {
            // Only a guest that gave up on a stalled emulator, and so reset its flows, earns a second try.
            let is_reset = format!("{error:#}").contains("Connection reset");
            ensure!(is_reset && stalls()? > before, error);
            println!("   the emulator stalled until the guest reset its flows, so the page is fetched again");
            wait_until("a new flow", || {
                Ok(Timing::NESTED.pages()[0].fetch(TcpStream::connect(bulk.address)?).is_ok())
            })?;
            LARGE.fetch(TcpStream::connect(bulk.address)?)?;
        }
        drop(bulk);
        let wire = UdpRelay::start(self.address, 0.0)?;
        let client = self.connect(wire.address, "default")?;
        // An exchange runs other code than a steady class does.
        for page in Timing::NESTED.pages() {
            wait_until("a first exchange", || Ok(page.fetch(TcpStream::connect(client.address)?).is_ok()))?;
        }
        let lost = || Ok([client.count("/traffic/cells_lost")?, self.traffic(["cells_lost"])?[0]]);
        emulated::one_shape(Timing::NESTED, &wire, lost, || Ok(TcpStream::connect(client.address)?))?;
        self.status().map(drop)
    }

    /// Plugs the wire in, or pulls it out.
    pub(super) fn set_link(&self, up: bool) -> Result<()> {
        qmp::execute(&self.monitor, "set_link", &json!({ "name": "card", "up": up })).map(drop)
    }

    pub(super) fn check_dma(&self) -> Result<()> {
        let is_fault = |line: &&str| {
            line.contains("DMAR") && line.contains("fault") || line.contains("DMA mapping failed")
        };
        match self.linux.process.log()?.lines().find(is_fault) {
            Some(line) => bail!(
                "the NIC touched memory that is not the shaping VM's, or was denied some that is: {line}"
            ),
            None => Ok(()),
        }
    }
}

/// An IOMMU, a NIC whose wire leads to `address`, the second NIC, and a monitor.
fn hardware(wire: Wire, address: SocketAddr, monitor: &Path) -> Vec<String> {
    let card = match wire {
        Wire::Igb => "igb",
        Wire::Virtio => "virtio-net-pci,iommu_platform=on,page-per-vq=on",
    };
    qemu_args(&[
        "-device intel-iommu,intremap=on,caching-mode=on",
        "-device pcie-root-port,id=bridge,chassis=1",
        &format!("-netdev user,id=wire,ipv6=off,hostfwd=udp:{address}-{TENANT}:{PORT}"),
        &format!("-device {card},id=card,bus=bridge,netdev=wire,romfile="),
        "-netdev user,id=back,ipv6=off,net=10.0.3.0/24",
        "-device virtio-net-pci,netdev=back,addr=5,romfile=",
        &format!("-qmp {}", qmp::server(monitor)),
    ])
}
