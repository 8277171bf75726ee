//! Boots and controls the shaping VM.

mod channel;
mod frequency;
pub mod libvirt;
mod mac;
mod monitor;
mod pool;
mod process;
mod qemu;
mod vhost;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use pacer_admin::{Ready, Reply, Request, Settings, Status};
use tokio::time::timeout;
use tracing::{info, warn};

use self::channel::Channel;
use self::mac::Mac;
use self::monitor::Monitor;
pub(crate) use self::pool::Pool;
use self::process::Qemu;
use crate::Failure;
use crate::config::{Accel, Config, Tenant, Vm};

/// Enough for an emulator inside an emulator.
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);
/// Where KVM works, the VM is ready many times sooner.
const KVM_BOOT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a VM that is being stopped has to close its tunnels, for every ten tenants.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// A running VM. It is killed when this is dropped.
pub(crate) struct Machine {
    pub(crate) accel: Accel,
    qemu: Qemu,
    channel: Channel,
    monitor: Monitor,
    /// Each tenant's region, and the host's address that is forwarded to it.
    tenants: BTreeMap<usize, Option<SocketAddrV4>>,
}

impl Machine {
    /// Boots and configures a VM that has these regions, and a share of `cache` bytes under libvirt.
    pub(crate) async fn boot(
        config: &Config,
        vm: &Vm,
        cache: Option<u64>,
        regions: &[PathBuf],
    ) -> Result<Self, Failure> {
        for file in [qemu::LOADER, qemu::SHAPER].map(|name| vm.image.join(name)) {
            let fix = "set `image` to the directory that `cargo xtask image` prints";
            File::open(&file).with_context(|| format!("cannot read {}; {fix}", file.display()))?;
        }
        let (megahertz, run_dir) = (frequency::megahertz().await?, &config.run_dir);
        let start = async |accel, time_limit| {
            let machine = Self::start(vm, cache, accel, megahertz, regions, run_dir, time_limit).await;
            machine.map_err(|failure| vhost::explain(vm, failure))
        };
        let mut machine = match vm.accel {
            Some(accel) => start(accel, BOOT_TIMEOUT).await?,
            // A /dev/kvm that opens may still be unable to run this VM, so the test is to boot it.
            None => match async { open_kvm().and(Ok(start(Accel::Kvm, KVM_BOOT_TIMEOUT)))?.await }.await {
                Err(Failure::Lost(error)) => {
                    warn!("the VM does not run under KVM: {error:#}");
                    start(Accel::Tcg, BOOT_TIMEOUT).await?
                }
                outcome => outcome?,
            },
        };
        let emulated = machine.accel == Accel::Tcg;
        let shaper = if emulated { &config.emulated.settings } else { &config.shaper.settings };
        if emulated {
            machine.channel.allow_for_emulation();
            let epoch = Duration::from_nanos(shaper.engine.epoch);
            warn!("the VM is emulated, with an epoch of {epoch:?}: fit for trials, not for hiding timing");
        }
        let (engine, margin, max_margin) = (shaper.engine, shaper.margin, shaper.max_margin);
        let settings = Settings { engine, margin, max_margin, gateway: vm.gateway, gateway6: vm.gateway6 };
        match machine.channel.ask(&Request::Configure(settings)).await {
            Ok(_) => Ok(machine),
            Err(failure) => Err(machine.qemu.explain(failure).await),
        }
    }

    async fn start(
        vm: &Vm,
        cache: Option<u64>,
        accel: Accel,
        megahertz: u64,
        regions: &[PathBuf],
        run_dir: &Path,
        time_limit: Duration,
    ) -> Result<Self, Failure> {
        let started = Instant::now();
        let vhost = vhost::prepare(vm, regions.len())?;
        let (qemu, control, monitor) = match &vm.libvirt {
            Some(settings) => {
                libvirt::spawn((vm, settings), cache, accel, megahertz, regions, run_dir).await?
            }
            None => Qemu::spawn(&vm.qemu, |control, monitor| {
                let (mac, vhost) = (Mac::of_vm(run_dir, &vm.network), vhost.as_deref());
                qemu::Launch { vm, accel, megahertz, regions, mac, vhost, control, monitor }.arguments()
            })
            .map(|(qemu, control, monitor)| (qemu, control, Monitor::new(monitor)))?,
        };
        let mut channel = Channel::new(control);
        let late = |_| Err(anyhow!("the VM was not ready within {time_limit:?}").into());
        let Ready { version, cpus, nic, mac, regions: sizes, warnings } =
            match timeout(time_limit, channel.greet()).await.unwrap_or_else(late) {
                Ok(ready) => ready,
                Err(failure) => return Err(qemu.explain(failure).await),
            };
        let (mac, took) = (Mac(mac), started.elapsed().as_millis());
        info!("the VM booted in {took} ms: Pacer {version}, {cpus} vCPUs, {nic} at {mac}");
        warnings.iter().for_each(|warning| warn!("the VM warns: {warning}"));
        // Regions are known by their order, so a stray one would give a tenant another's.
        if sizes != vec![vm.region_size as u64; regions.len()] {
            let counts = format!("the VM sees {} regions and was given {}", sizes.len(), regions.len());
            let fix = "lower `region_size` or `spare_regions`, and add no ivshmem device in `qemu_args`";
            return Err(Failure::Refused(format!("{counts}, or their sizes differ; {fix}")));
        }
        Ok(Self { accel, qemu, channel, monitor, tenants: BTreeMap::new() })
    }

    pub(crate) async fn add(&mut self, region: usize, tenant: &Tenant) -> Result<(), Failure> {
        let (addresses, port, limits) = (tenant.addresses().collect(), tenant.port, tenant.limits);
        self.channel
            .ask(&Request::AddTenant(pacer_admin::Tenant { region, addresses, port, limits }))
            .await?;
        if let Some(host) = tenant.forward
            && let Err(failure) =
                self.monitor.forward(host, SocketAddr::new(tenant.address.address(), port)).await
        {
            self.remove(region).await?;
            return Err(failure);
        }
        self.tenants.insert(region, tenant.forward);
        Ok(())
    }

    pub(crate) async fn remove(&mut self, region: usize) -> Result<(), Failure> {
        self.channel.ask(&Request::RemoveTenant { region }).await?;
        match self.tenants.remove(&region).flatten() {
            Some(host) => self.monitor.unforward(host).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn status(&mut self) -> Result<Status, Failure> {
        match self.channel.ask(&Request::Status).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(anyhow!("the VM sent no status").into()),
        }
    }

    pub(crate) async fn drain(&mut self) -> Result<usize, Failure> {
        match self.channel.ask(&Request::Drain).await? {
            Reply::Draining(tunnels) => Ok(tunnels),
            _ => Err(anyhow!("the VM does not drain").into()),
        }
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        self.qemu.child.id()
    }

    pub(crate) async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.qemu.child.wait().await
    }

    pub(crate) async fn stop(mut self) -> io::Result<()> {
        let time_limit = STOP_TIMEOUT * u32::try_from(self.tenants.len() / 10 + 1).unwrap_or(1);
        let remove_all = async {
            for &region in self.tenants.keys() {
                self.channel.ask(&Request::RemoveTenant { region }).await?;
            }
            Ok::<_, Failure>(())
        };
        // Peers that are not told find out by the heartbeat.
        let _ = timeout(time_limit, remove_all).await;
        self.qemu.kill().await.map(drop)
    }
}

fn open_kvm() -> Result<(), Failure> {
    File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
    Ok(())
}
