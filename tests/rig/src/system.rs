//! The whole design under emulation, as three machines.
//!
//! ```text
//! curl ─ pacer connect ~~~ shaping VM ═ region ═ pacer.ko ─ pacer serve ─ nginx
//! └── this machine ──┘     (the only NIC)        └── a Linux guest, no NIC ───┘
//! ```
//!
//! A *stock* guest has Debian's kernel in place of the one with `pacer.ko`, and `pacer serve` maps the region itself.

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::linux::stock::StockKernel;
use pacer_build::tools::{self, BUSYBOX, CURL, LDD, NGINX, QEMU};
use pacer_build::{image, module};
use serde_json::Value;

use crate::curl;
use crate::http::Page;
use crate::initramfs::Initramfs;
use crate::machine::{Machine, MachineSpec, qemu_args};
use crate::pacer::{Endpoint, Pacer, key_digits};
use crate::process::{CommandExt, wait_until};
use crate::provider::{Config, Provider};
use crate::scratch::Scratch;

/// The name of the guest's tenant.
pub const TENANT: &str = "site";
/// The PCI address of the guest's region.
pub const PCI_ADDRESS: &str = "0000:01:00.0";
/// Debian's modules for the console that takes commands, and for VFIO, each after those that it needs.
const STOCK_MODULES: &str = "virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_console \
                             irqbypass vfio vfio_iommu_type1 vfio_virqfd vfio-pci-core vfio-pci";
/// The module's parameters. An emulated processor cannot afford the default rate of polls. The window is small
/// so that it fills.
const PARAMETERS: &str = "poll_us=4000 idle_poll_us=10000 window_kb=128";

/// The arguments of `pacer serve` in the guest, for [`System::command`].
pub const SERVE: &str = "serve --to 127.0.0.1:80 --classes /srv/classes.toml";

/// Fails unless the tools that [`System`] runs are installed.
pub fn require() -> Result<()> {
    tools::require(&[BUSYBOX, CURL, LDD, NGINX, QEMU])
}

/// What the guest is started with.
pub struct SystemSpec<'a> {
    /// What nginx serves.
    pub pages: &'a [Page],
    /// The text of the guest's `classes.toml`.
    pub classes: &'a str,
    /// More of the guest kernel's command line.
    pub kernel_args: &'static str,
    /// More programs for the guest's `/usr/bin`.
    pub programs: &'a [PathBuf],
}

/// A Linux guest behind a shaping VM, both running.
pub struct System<'a> {
    /// The Linux guest.
    pub guest: Machine,
    /// The shaping VM and its supervisor.
    pub provider: Provider<'a>,
    /// Where clients reach the tenant.
    pub address: SocketAddr,
    /// The key file of the tenant's clients.
    pub key: PathBuf,
    /// The binary under test, on this machine and in the guest.
    pub pacer: &'a Pacer,
    /// For the scenario's files and logs.
    pub scratch: &'a Scratch,
    /// What `--device` is given in the guest.
    pub device: &'static str,
    /// The user that [`Self::command`] runs `pacer` as.
    user: &'static str,
    /// The process id of `pacer serve` in the guest.
    server: Option<u32>,
}

impl<'a> System<'a> {
    /// Returns once the driver is loaded and nginx runs.
    pub fn start(pacer: &'a Pacer, scratch: &'a Scratch, spec: &SystemSpec<'_>) -> Result<Self> {
        Self::start_with_module(pacer, scratch, spec, &module::build(Kernel::build()?.build_dir(), None)?)
    }

    /// Like [`Self::start`], with this `pacer.ko` in place of the checkout's.
    pub fn start_with_module(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        spec: &SystemSpec<'_>,
        module: &Path,
    ) -> Result<Self> {
        let mut root = Initramfs::new()?;
        root.copy("/pacer.ko", module)?;
        let mut system = Self::boot(pacer, scratch, spec, &Kernel::build()?.image(), root, &[])?;
        system.guest.run(&format!("insmod /pacer.ko {PARAMETERS}; test -c /dev/pacer0"))?;
        Ok(system)
    }

    /// Like [`Self::start`], with Debian's kernel and no `pacer.ko`. `pacer` runs as `nobody`, who is given the
    /// region's file in sysfs. The machine has an IOMMU, which only VFIO needs.
    pub fn start_stock(pacer: &'a Pacer, scratch: &'a Scratch, spec: &SystemSpec<'_>) -> Result<Self> {
        let (kernel, mut root) = (StockKernel::unpack()?, Initramfs::new()?);
        root.early_modules(&kernel.modules(&STOCK_MODULES.split(' ').collect::<Vec<_>>())?)?;
        let iommu = ["-device intel-iommu,intremap=on"];
        let mut system = Self::boot(pacer, scratch, spec, &kernel.image(), root, &iommu)?;
        ensure!(system.guest.run("uname -r")? == kernel.release(), "the guest has another kernel");
        system
            .guest
            .run(&format!("chown nobody /srv/client.key /sys/bus/pci/devices/{PCI_ADDRESS}/resource2"))?;
        Ok(Self { device: PCI_ADDRESS, user: "nobody", ..system })
    }

    /// Starts the shaping VM, and then the guest and its nginx. `hardware` is more of QEMU's options.
    fn boot(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        spec: &SystemSpec<'_>,
        kernel: &Path,
        mut root: Initramfs,
        hardware: &[&str],
    ) -> Result<Self> {
        let qemu = Qemu::unpack()?;
        let mut config = Config::new(&image::build()?);
        let (address, key) = (config.forwarded_tenant(TENANT)?, pacer.keygen(scratch)?);
        config.allow_outward();

        add_site(&mut root, spec.pages)?;
        root.program("/usr/bin/pacer", pacer.path())?;
        for program in spec.programs {
            root.program(Path::new("/usr/bin").join(program.file_name().context("a file")?), program)?;
        }
        root.copy("/srv/client.key", &key)?;
        root.write("/srv/key.bin", 0o600, raw_key(&key)?);
        root.write("/srv/classes.toml", 0o644, spec.classes);

        let provider = Provider::start(pacer, scratch, &config)?;
        let region = format!(
            "memory-backend-file,id=region,share=on,size=16M,mem-path={}",
            provider.region(TENANT).display()
        );
        let region = qemu_args(&[
            &format!("-object {region}"),
            "-device pcie-root-port,id=pacer,chassis=9,pref64-reserve=2G",
            "-device ivshmem-plain,memdev=region,bus=pacer",
        ]);
        let qemu_args = [qemu_args(hardware), region].concat();
        let machine =
            MachineSpec { cpus: 1, memory_mib: 512, kernel_args: spec.kernel_args, qemu_args, root };
        let mut guest = Machine::boot_image(scratch, &qemu, kernel, &machine)?;
        ensure!(guest.run("ls /sys/class/net")? == "lo", "the guest has a NIC");
        guest.run("httpd -p 127.0.0.1:81 -h /srv/slow; nginx -e /dev/console -c /srv/nginx.conf")?;
        Ok(Self {
            guest,
            provider,
            address,
            key,
            pacer,
            scratch,
            device: "/dev/pacer0",
            user: "root",
            server: None,
        })
    }

    /// A line of shell that becomes `pacer` in the guest, with these arguments and its device and key.
    pub fn command(&self, arguments: &str) -> String {
        let (user, device) = (self.user, self.device);
        format!("su {user} -c 'exec /usr/bin/pacer {arguments} --device {device} --key /srv/client.key'")
    }

    /// Starts `pacer serve --device` unless it runs, and returns its process id in the guest.
    pub fn serve(&mut self) -> Result<u32> {
        if let Some(pid) = self.server {
            return Ok(pid);
        }
        let listening = format!("listening on {}", self.device);
        let started =
            |guest: &Machine| Ok::<_, anyhow::Error>(guest.process.log()?.matches(&listening).count());
        let before = started(&self.guest)?;
        let serve = self.command(&format!("{SERVE} --status /tmp/status"));
        let pid = self.guest.spawn(&format!("rm -f /tmp/status; {serve}"))?;
        wait_until("pacer serve", || Ok(started(&self.guest)? > before))?;
        Ok(*self.server.insert(pid))
    }

    /// Kills `pacer serve` without warning, if it runs.
    pub fn kill_server(&mut self) -> Result<()> {
        self.server.take().map_or(Ok(()), |pid| self.kill(pid))
    }

    /// Kills a process in the guest, and waits until its descriptors are closed.
    pub fn kill(&mut self, pid: u32) -> Result<()> {
        self.guest
            .run(&format!("kill -9 {pid}; while [ -e /proc/{pid}/fd/1 ]; do sleep 0.1; done; sleep 0.2"))
            .map(drop)
    }

    /// One of the driver's counters, as `pacer status` gives it.
    pub fn counter(&mut self, name: &str) -> Result<u64> {
        let status: Value =
            serde_json::from_str(&self.guest.run("pacer status --json --socket /tmp/status")?)?;
        status["processes"][0]["counters"][name].as_u64().with_context(|| format!("no {name} in {status}"))
    }

    /// Starts `pacer connect` toward `server`, and waits for its tunnel.
    pub fn connect(&self, server: SocketAddr, class: &str) -> Result<Endpoint> {
        self.pacer.dial(self.scratch, self.provider.client(server, &self.key).args(["--class", class]))
    }
}

/// Fetches a page with curl, and checks its bytes.
pub fn curl(address: SocketAddr, page: &Page) -> Result<()> {
    page.check(curl::command().arg(format!("http://{address}{}", page.path)).read()?.as_bytes())
}

/// The 32 bytes of a key file.
fn raw_key(file: &Path) -> Result<Vec<u8>> {
    let digits = key_digits(file)?;
    ensure!(digits.len() == 64, "the key has {} digits, not 64", digits.len());
    (0..32).map(|at| Ok(u8::from_str_radix(&digits[2 * at..][..2], 16)?)).collect()
}

/// Debian's nginx. Pages that take no work are files, and the others come from a script behind it.
pub(crate) fn add_site(root: &mut Initramfs, pages: &[Page]) -> Result<()> {
    root.program("/usr/bin/nginx", &NGINX.path()?)?;
    root.write("/srv/slow/index.html", 0o644, "");
    let mut locations = String::new();
    for (number, page) in pages.iter().enumerate() {
        let Page { path, size, work } = page;
        root.write(format!("/srv/www{path}"), 0o644, page.body());
        if !work.is_zero() {
            let (seconds, head) = (work.as_secs_f64(), format!("Content-Length: {size}\\r\\n\\r\\n"));
            let script = format!("#!/bin/sh\nsleep {seconds}\nprintf '{head}'\nexec cat /srv/www{path}\n");
            root.write(format!("/srv/slow/cgi-bin/{number}"), 0o755, script);
            write!(locations, "location = {path} {{ proxy_pass http://127.0.0.1:81/cgi-bin/{number}; }}")?;
        }
    }
    let temporary =
        ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"].map(|use_| format!("{use_}_temp_path /tmp;"));
    let http = format!(
        "access_log off; {} server {{ listen 127.0.0.1:80; root /srv/www; {locations} }}",
        temporary.concat()
    );
    root.write(
        "/srv/nginx.conf",
        0o644,
        format!("user root; pid /tmp/nginx.pid; events {{}} http {{ {http} }}\n"),
    );
    Ok(())
}
