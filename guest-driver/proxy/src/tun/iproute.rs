//! Changes to the host's addresses, routes and rules, as commands of iproute2's `ip`. A user can read and repeat them.

use std::io::Write;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::device::Device;
use super::link::lock;
use super::wire::MTU;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Those that the kernel has.
    pub(super) fn all() -> &'static [Self] {
        if Path::new("/proc/sys/net/ipv6").exists() { &[Self::V4, Self::V6] } else { &[Self::V4] }
    }

    fn option(self) -> &'static str {
        match self {
            Self::V4 => "-4",
            Self::V6 => "-6",
        }
    }
}

/// Commands to run in order.
#[derive(Debug, Default)]
pub(super) struct Script(Vec<(Family, String)>);

impl Script {
    pub(super) fn push(&mut self, family: Family, command: String) {
        self.0.push((family, command));
    }

    /// Leaves the device up, with these addresses and prefix lengths, and with no other address or route.
    pub(super) fn set_addresses(&mut self, device: &Device, addresses: impl Iterator<Item = (IpAddr, u8)>) {
        let name = &device.name;
        self.push(Family::V4, format!("link set dev {name} down mtu {MTU}"));
        self.push(Family::V4, format!("address flush dev {name}"));
        if device.has_ipv6() {
            // With a link-local address, it would send router solicitations.
            self.push(Family::V4, format!("link set dev {name} addrgenmode none"));
        }
        self.push(Family::V4, format!("link set dev {name} up"));
        for (address, prefix) in addresses {
            self.push(Family::of(address), format!("address add {address}/{prefix} dev {name}"));
        }
    }

    /// Stops at the first command that fails.
    pub(super) fn run(&self) -> Result<()> {
        // A clean-up must not overtake a change that is still being made.
        static RUNNING: Mutex<()> = Mutex::new(());
        let _running = lock(&RUNNING);
        for batch in self.0.chunk_by(|(a, _), (b, _)| a == b) {
            let (family, commands) =
                (batch[0].0.option(), batch.iter().map(|(_, command)| command).join("\n"));
            let mut ip = Command::new("ip");
            ip.args([family, "-batch", "-"])
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::piped());
            // A second Ctrl-C must not leave a clean-up half done.
            ip.process_group(0);
            let mut child =
                ip.spawn().context("--tun cannot run `ip`; install iproute2, and have it on PATH")?;
            // If it has stopped reading, it says why below.
            let _ = child.stdin.take().map(|mut input| writeln!(input, "{commands}"));
            let output = child.wait_with_output()?;
            ensure!(
                output.status.success(),
                "`ip {family} -batch -` failed ({}) with \"{}\", given: {}",
                output.status,
                String::from_utf8_lossy(&output.stderr).lines().join(" "),
                commands.lines().join("; ")
            );
        }
        Ok(())
    }

    /// Like [`run`](Self::run), on another thread: this one may have cells to prepare.
    pub(super) async fn spawn(self) -> Result<()> {
        tokio::task::spawn_blocking(move || self.run()).await?
    }
}
