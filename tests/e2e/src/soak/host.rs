//! The provider's host: `pacer shaper run`, its tenants, and the `pacer serve` of each.

use std::fmt::Write;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal;
use pacer_rig::admin::Admin;
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::{self, CommandExt, Process, is_running, wait_until};
use pacer_rig::scratch::Scratch;
use serde_json::Value;

use super::Plan;
use super::client::Target;
use super::origin::Origin;

/// A long epoch, so that the soak needs little of the machine.
pub(super) const EPOCH: Duration = Duration::from_millis(20);
/// Time for a guest or a key agreement on a busy machine.
pub(super) const SLACK: Duration = Duration::from_millis(100);
/// The size of a tenant's region in the VM, in mebibytes.
const VM_REGION: usize = 2;

/// One address and key, and the tenant that has them at present.
struct Tenant {
    name: String,
    address: SocketAddr,
    key: [u8; 32],
    /// Whether its tenant is in the file. Otherwise `pacer tenant add` brought it.
    in_file: bool,
    serve: Option<Process>,
}

pub(super) struct Host<'a> {
    pub(super) admin: Admin<'a>,
    scratch: &'a Scratch,
    plan: &'a Plan,
    tenants: Vec<Tenant>,
    replacements: usize,
    supervisor: Option<Process>,
    origin: Origin,
}

impl<'a> Host<'a> {
    /// Starts the shaper with every tenant, and none of their guests.
    pub(super) fn start(pacer: &'a Pacer, scratch: &'a Scratch, plan: &'a Plan) -> Result<Self> {
        // At an address of this run's own, no other program takes a port while the shaper is down.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let bind = |_| UdpSocket::bind((Ipv4Addr::new(127, 128 | a, b, c), 0));
        let sockets: Vec<_> = (0..plan.tenants).map(bind).collect::<Result<_, _>>()?;
        let (mut rng, mut tenants) = (Rng::with_seed(plan.seed), Vec::new());
        for (index, socket) in sockets.into_iter().enumerate() {
            let (address, key) = (socket.local_addr()?, [(); 32].map(|()| rng.u8(..)));
            tenants.push(Tenant { name: format!("t{index}"), address, key, in_file: true, serve: None });
        }
        let dir = scratch.path("provider");
        fs::create_dir(&dir)?;
        let (admin, origin) = (Admin { pacer, file: dir.join("shaper.toml") }, Origin::start()?);
        let mut host = Self { admin, scratch, plan, tenants, replacements: 0, supervisor: None, origin };
        host.write_file()?;
        host.start_supervisor()?;
        Ok(host)
    }

    pub(super) fn target(&self, tenant: usize, class: &str) -> Target {
        let Tenant { address, key, .. } = self.tenants[tenant];
        Target { number: None, server: address, key, class: class.into() }
    }

    pub(super) fn socket(&self, tenant: usize) -> PathBuf {
        self.admin.file.with_file_name(format!("run/{}.sock", self.tenants[tenant].name))
    }

    /// Starts these tenants' `pacer serve`, and waits for them all.
    pub(super) fn serve(
        &mut self,
        tenants: impl Iterator<Item = usize> + Clone,
        classes: &str,
    ) -> Result<()> {
        let classes = self.scratch.write("classes.toml", classes)?;
        for tenant in tenants.clone() {
            let digits: String = self.tenants[tenant].key.iter().map(|byte| format!("{byte:02x}")).collect();
            let key = self.scratch.write("client.key", format!("pacer-key-v1 {digits}\n"))?;
            fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            let mut command = self.admin.pacer.command();
            command.args(["serve", "--to", &self.origin.address.to_string(), "--key"]).arg(key);
            command.arg("--shaper").arg(self.socket(tenant)).arg("--classes").arg(&classes);
            command.arg("--status").arg(self.scratch.path("status.sock"));
            let entry = &mut self.tenants[tenant];
            entry.serve = Some(Process::spawn(self.scratch, &format!("serve-{}", entry.name), &mut command)?);
        }
        for tenant in tenants {
            self.tenants[tenant].serve.as_mut().context("no guest")?.wait_for_line("listening on ")?;
        }
        Ok(())
    }

    pub(super) fn kill_serve(&mut self, tenant: usize) -> Result<()> {
        self.tenants[tenant].serve.take().context("no guest")?.kill()
    }

    /// Removes a tenant in the way that it was added, and adds another at its address: by the file, or by a command.
    pub(super) fn replace(&mut self, tenant: usize, by_file: bool) -> Result<()> {
        let old = self.tenants[tenant].name.clone();
        self.tenants[tenant].serve = None;
        if std::mem::take(&mut self.tenants[tenant].in_file) {
            self.reload()?;
        } else {
            self.admin.run(&format!("tenant remove {old}"))?;
        }
        wait_until("a tenant to leave", || Ok(self.admin.tenant(&old)?.is_null()))?;

        self.replacements += 1;
        let name = format!("t{tenant}-{}", self.replacements);
        (self.tenants[tenant].name, self.tenants[tenant].in_file) = (name.clone(), by_file);
        if by_file {
            self.reload()?;
        } else {
            let flags = self.settings(tenant).into_iter().map(|(setting, value)| {
                format!("--{setting}={}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            });
            self.admin.command(&format!("tenant add {name}")).args(flags).read()?;
        }
        wait_until("a tenant to arrive", || Ok(!self.admin.tenant(&name)?.is_null()))
    }

    /// Kills the shaper, and waits for the supervisor to start the next.
    pub(super) fn kill_shaper(&mut self) -> Result<()> {
        let old = self.admin.shaper_pid()?;
        process::signal(old, Signal::SIGKILL)?;
        wait_until("the next shaper", || {
            Ok(self.admin.status()?["pid"].as_u64().is_some_and(|pid| pid != u64::from(old)))
        })
    }

    /// Kills the supervisor, and starts another, which must remember every tenant.
    pub(super) fn kill_supervisor(&mut self) -> Result<()> {
        let shaper = self.admin.shaper_pid()?;
        self.supervisor.take().context("no supervisor")?.kill()?;
        wait_until("the shaper to end with its supervisor", || Ok(!is_running(shaper)))?;
        self.start_supervisor()?;
        let count = self.admin.tenants()?.len();
        ensure!(count == self.tenants.len(), "{count} of {} tenants are back", self.tenants.len());
        Ok(())
    }

    /// Fails if a process has ended by itself, or a request was damaged.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(is_running(self.supervisor_pid()?), "the supervisor has ended");
        for Tenant { name, serve, .. } in &self.tenants {
            ensure!(
                serve.as_ref().is_none_or(|serve| is_running(serve.id())),
                "the guest of {name} has ended"
            );
        }
        self.origin.check()
    }

    pub(super) fn supervisor_pid(&self) -> Result<u32> {
        Ok(self.supervisor.as_ref().context("no supervisor")?.id())
    }

    pub(super) fn serve_pid(&self, tenant: usize) -> Result<u32> {
        Ok(self.tenants[tenant].serve.as_ref().context("no guest")?.id())
    }

    pub(super) fn name(&self, tenant: usize) -> &str {
        &self.tenants[tenant].name
    }

    fn start_supervisor(&mut self) -> Result<()> {
        let process = Process::spawn(self.scratch, "shaper", &mut self.admin.command("shaper run"))?;
        self.supervisor.insert(process).wait_for_line("ready: ").map(drop)
    }

    fn reload(&self) -> Result<()> {
        self.write_file()?;
        process::signal(self.supervisor_pid()?, Signal::SIGHUP)
    }

    /// A tenant's settings, which are also the flags of `pacer tenant add`.
    fn settings(&self, tenant: usize) -> Vec<(&'static str, Value)> {
        let (address, (room, memory)) = (self.tenants[tenant].address, self.quota());
        let mut settings =
            vec![("tunnels", room.into()), ("exchanges", (room / 2 + 8).into()), ("classes", 2.into())];
        settings.push(("memory", format!("{memory}M").into()));
        settings.extend(if self.plan.image.is_some() {
            [
                ("address", format!("10.0.2.{}/24", 15 + tenant).into()),
                ("forward", address.to_string().into()),
            ]
        } else {
            [("address", address.ip().to_string().into()), ("port", address.port().into())]
        });
        settings
    }

    /// A tenant's limit of tunnels, with room for those that a killed client leaves behind, and its memory in MiB.
    fn quota(&self) -> (usize, usize) {
        let room = 2 * self.plan.tunnels.div_ceil(self.plan.tenants) + 16;
        (room, 7 + room / 20 + if self.plan.image.is_some() { VM_REGION } else { 0 })
    }

    fn write_file(&self) -> Result<()> {
        let Plan { tenants, heartbeat, batch_limit, image, .. } = self.plan;
        let mut text = format!(
            "[shaper]\nepoch = '{EPOCH:?}'\nbatch_limit = {batch_limit}\nheartbeat = '{}ms'\n\
             ack_delay = '{EPOCH:?}'\nguest_delay = '{SLACK:?}'\nhandshake_delay = '{SLACK:?}'\n",
            heartbeat.as_millis()
        );
        if let Some(image) = image {
            let heaps = tenants * (self.quota().1 - VM_REGION);
            let (image, memory) = (Value::from(image.to_string_lossy()), (32 + heaps * 4 / 3).min(2048));
            writeln!(text, "[vm]\nimage = {image}\naccel = 'tcg'\nmemory = '{memory}M'")?;
            writeln!(text, "region_size = '{VM_REGION}M'\nreuse_regions = true")?;
        } else {
            writeln!(text, "{NO_REALTIME}depth = 64")?;
        }
        for (tenant, entry) in self.tenants.iter().enumerate().filter(|(_, entry)| entry.in_file) {
            writeln!(text, "[tenant.{}]", entry.name)?;
            self.settings(tenant).iter().try_for_each(|(name, value)| writeln!(text, "{name} = {value}"))?;
        }
        Ok(fs::write(&self.admin.file, text)?)
    }
}
