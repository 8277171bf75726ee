//! The provider's side under emulation: `pacer shaper run` with a shaping VM, and its tenants.

use std::fmt::Write;
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::admin::Admin;
use crate::pacer::{Endpoint, Pacer};
use crate::process::{self, Process};
use crate::scratch::Scratch;
use crate::tcp::ANY_PORT;

/// Every tenant's UDP port.
pub const PORT: u16 = 7443;

/// A `shaper.toml`.
#[derive(Clone)]
pub struct Config {
    /// The shaper's epoch. Its margins and delays are derived from it.
    pub epoch: Duration,
    /// The `[vm]` table: names, and values in TOML.
    vm: Vec<(&'static str, Value)>,
    /// The `[tenant.NAME]` tables.
    tenants: String,
    forwards: u8,
}

impl Config {
    /// A VM with user networking and no tenant. It has the 64 MiB that the image is said to need.
    pub fn new(image: &Path) -> Self {
        let mut config =
            Self { epoch: Duration::from_millis(20), vm: Vec::new(), tenants: String::new(), forwards: 0 };
        config.set("image", image.to_string_lossy()).set("accel", "tcg").set("cpu", "max").set("cpus", 2);
        config.set("memory", "64M").set("network", "user").set("gateway", "10.0.2.2");
        config
    }

    /// Sets a line of `[vm]`. JSON's strings, numbers and arrays are TOML's too.
    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) -> &mut Self {
        self.vm.retain(|(other, _)| *other != name);
        self.vm.push((name, value.into()));
        self
    }

    /// Adds a tenant on [`PORT`], with these further lines in its table.
    pub fn tenant(&mut self, name: &str, lines: &str) {
        let _ = write!(self.tenants, "\n[tenant.{name}]\nport = {PORT}\n{lines}\n");
    }

    /// Lets the last tenant's guest open tunnels.
    pub fn allow_outward(&mut self) {
        self.tenants += "outward = true\n";
    }

    /// Adds a tenant on the user network, and returns where its clients reach it.
    pub fn forwarded_tenant(&mut self, name: &str) -> Result<SocketAddr> {
        let (host, forward) = (15 + self.forwards, free_udp_port()?);
        self.forwards += 1;
        self.tenant(name, &format!("address = \"10.0.2.{host}/24\"\nforward = \"{forward}\""));
        Ok(forward)
    }

    /// The text of the file.
    pub fn text(&self) -> String {
        let epoch = self.epoch.as_micros();
        let vm: String = self.vm.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
        format!(
            "run_dir = \"run\"\n\n{}epoch = \"{epoch}us\"\nmargin = \"{}us\"\nmax_margin = \"{}us\"\n\
             handshake_delay = \"{}us\"\n\n[vm]\n{vm}{}",
            self.tolerant_shaper_table(),
            epoch / 2,
            epoch * 3 / 4,
            epoch * 4,
            self.tenants
        )
    }

    /// The start of a `[shaper]` table for either end. An emulated processor stalls for tens of milliseconds,
    /// and these delays keep that from looking like a lost cell or a late guest.
    pub fn tolerant_shaper_table(&self) -> String {
        let delay = (self.epoch * 4).as_micros();
        format!("[shaper]\nack_delay = \"{delay}us\"\nguest_delay = \"{delay}us\"\n")
    }
}

/// A loopback address for a program that cannot pick a port and say which.
pub fn free_udp_port() -> Result<SocketAddr> {
    Ok(UdpSocket::bind(ANY_PORT)?.local_addr()?)
}

/// A running `pacer shaper run`.
pub struct Provider<'a> {
    /// The supervisor.
    pub process: Process,
    /// For commands to the supervisor.
    pub admin: Admin<'a>,
    scratch: &'a Scratch,
    client_settings: PathBuf,
}

impl<'a> Provider<'a> {
    /// Returns once the VM serves.
    pub fn start(pacer: &'a Pacer, scratch: &'a Scratch, config: &Config) -> Result<Self> {
        let mut provider = Self::spawn(pacer, scratch, config, |command| command)?;
        provider.wait_until_ready(1)?;
        Ok(provider)
    }

    /// Starts the command that `wrap` makes of the supervisor's, and does not wait.
    pub fn spawn(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        config: &Config,
        wrap: impl FnOnce(Command) -> Command,
    ) -> Result<Self> {
        let dir = scratch.path("provider");
        fs::create_dir(&dir)?;
        let admin = Admin { pacer, file: dir.join("shaper.toml") };
        fs::write(&admin.file, config.text())?;
        let process = Process::spawn(scratch, "shaper", &mut wrap(admin.command("shaper run")))?;
        let client_settings = scratch.write("client.toml", config.tolerant_shaper_table())?;
        Ok(Self { process, admin, scratch, client_settings })
    }

    /// Waits until the VM has come up that many times.
    pub fn wait_until_ready(&mut self, times: usize) -> Result<()> {
        self.process.wait_for("the shaping VM", |process| {
            Ok((process.log()?.lines().filter(|line| line.starts_with("ready")).count() >= times)
                .then_some(()))
        })
    }

    /// Rewrites the supervisor's file, and signals it to read that.
    pub fn reload(&self, config: &Config) -> Result<()> {
        fs::write(&self.admin.file, config.text())?;
        process::signal(self.process.id(), Signal::SIGHUP)
    }

    /// Waits for the supervisor to end well, and starts another with the same file.
    pub fn restart_after_exit(&mut self) -> Result<()> {
        let exit = self.process.wait()?;
        ensure!(exit.success(), "the supervisor ended with {exit}");
        self.process = Process::spawn(self.scratch, "shaper", &mut self.admin.command("shaper run"))?;
        self.wait_until_ready(1)
    }

    /// The file of a tenant's region.
    pub fn region(&self, name: &str) -> PathBuf {
        self.admin.file.with_file_name(format!("run/{name}.region"))
    }

    /// Starts a tenant's `pacer serve` in front of `origin`, with these `[class.NAME]` tables.
    pub fn serve(&self, name: &str, origin: SocketAddr, key: &Path, classes: &str) -> Result<Endpoint> {
        let mut command = self.server(name, origin, key, classes)?;
        self.admin.pacer.start(self.scratch, &format!("serve-{name}"), &mut command)
    }

    /// That command, for [`Pacer::start`].
    pub fn server(&self, name: &str, origin: SocketAddr, key: &Path, classes: &str) -> Result<Command> {
        let mut command = self.admin.pacer.command();
        command.args(["serve", "--shaper"]).arg(self.region(name).with_extension("sock"));
        command.args(["--to", &origin.to_string(), "--key"]).arg(key);
        command.arg("--classes").arg(self.scratch.write("classes.toml", classes)?);
        Ok(command)
    }

    /// `pacer connect`, for [`Pacer::start`].
    pub fn client(&self, server: SocketAddr, key: &Path) -> Command {
        let mut command = self.admin.pacer.connect(server, key);
        command.arg("--config").arg(&self.client_settings);
        command
    }

    /// Starts `pacer connect`, and waits for its tunnel.
    pub fn connect(&self, server: SocketAddr, key: &Path) -> Result<Endpoint> {
        self.admin.pacer.dial(self.scratch, &mut self.client(server, key))
    }
}
