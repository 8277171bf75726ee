//! The emulated host, and the steps of the guide that both shapers share. Its own nginx is the tenant's site, and the
//! client runs on it too.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use pacer_build::{image, package};
use pacer_rig::debian;
use pacer_rig::machine::{Machine, qemu_args};
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;
use serde_json::Value;

use super::guide;

/// An emulated processor stalls for longer than the default delays.
const SLOW_GUEST: &str = "ack_delay = \"160ms\"\nguest_delay = \"160ms\"\n";
const SLOW_EPOCH: &str = "epoch = \"40ms\"\nhandshake_delay = \"160ms\"\n";

/// Which packages to install.
#[derive(Clone, Copy)]
pub(super) enum Version {
    Released,
    Today,
}

pub(super) struct Host(Machine);

impl Host {
    /// It has an 82576 and a second NIC on one switch, and has been booted as the guide says.
    pub(super) fn boot(pacer: &Pacer, scratch: &Scratch) -> Result<Self> {
        let files = scratch.path("files");
        let dist = files.join("target/dist");
        fs::create_dir_all(&dist)?;
        package::command_package(pacer.path(), &dist)?;
        package::image_package(&image::build()?, &dist)?;
        symlink(pacer_compat::released_packages()?, files.join("released"))?;
        let hardware = qemu_args(&[
            "-smp 4",
            "-m 2G",
            "-device intel-iommu,intremap=on,caching-mode=on",
            "-device pcie-root-port,id=bridge,chassis=1",
            "-netdev hubport,id=wire,hubid=0",
            "-device igb,bus=bridge,netdev=wire,romfile=",
            "-netdev hubport,id=lan,hubid=0",
            "-device virtio-net-pci,netdev=lan,romfile=",
        ]);
        let mut host = Self(debian::boot(scratch, &files, &guide::block("isolcpus", &[])?, &hardware)?);
        host.expect("cat /sys/module/apparmor/parameters/enabled", "Y")?;
        host.expect("sysctl -n kernel.sched_rt_runtime_us net.core.rmem_max", "950000\n212992")?;
        host.run("head -c 100000 /dev/urandom > /var/www/html/page")?;
        Ok(host)
    }

    pub(super) fn run(&mut self, line: &str) -> Result<String> {
        self.0.run(line)
    }

    /// Fails unless the command prints this text, among other things.
    pub(super) fn expect(&mut self, line: &str, text: &str) -> Result<()> {
        let output = self.run(line)?;
        ensure!(output.contains(text), "`{line}` did not print {text:?}, but: {output}");
        Ok(())
    }

    pub(super) fn refute(&mut self, line: &str, text: &str) -> Result<()> {
        let output = self.run(line)?;
        ensure!(!output.contains(text), "`{line}` printed {text:?}: {output}");
        Ok(())
    }

    pub(super) fn wait_until(&mut self, condition: &str) -> Result<()> {
        self.run(&format!("for _ in $(seq 120); do if {condition}; then exit; fi; sleep 1; done; false"))
            .map(drop)
    }

    pub(super) fn append(&mut self, file: &str, text: &str) -> Result<()> {
        self.run(&format!("printf '{}' >> {file}", text.replace('\n', "\\n"))).map(drop)
    }

    pub(super) fn print_journal(&mut self) {
        let journal = self.run("journalctl --no-pager --lines 120").unwrap_or_else(|error| error.to_string());
        println!("{journal}");
    }

    /// Step 1, and a `[shaper]` table for emulation that ends in `settings`.
    pub(super) fn install(&mut self, version: Version, settings: &str) -> Result<()> {
        let source = match version {
            Version::Released => "./released",
            Version::Today => "./target/dist",
        };
        self.run(&guide::block(
            "apt install",
            &[("cargo xtask dist", ""), ("./target/dist", &format!("--yes {source}"))],
        )?)?;
        self.append("/etc/pacer/shaper.toml", &format!("[shaper]\n{SLOW_GUEST}{SLOW_EPOCH}{settings}"))
    }

    /// Runs `pacer doctor --provider`. Only the emulated processor's cycle counter may fail.
    pub(super) fn doctor(&mut self) -> Result<()> {
        let report = self.run("pacer doctor --provider || true")?;
        let mut complaints =
            report.lines().filter(|line| line.starts_with("FAIL") || line.starts_with("warn"));
        ensure!(complaints.all(|line| line.contains("cycle counter")), "the doctor complains: {report}");
        Ok(())
    }

    /// The end of step 2. An emulated host cannot be calibrated.
    pub(super) fn start_shaper(&mut self) -> Result<()> {
        self.run(&guide::block("--now pacer-shaper", &[("doctor", ""), ("calibrate", "")])?).map(drop)
    }

    /// Step 3.
    pub(super) fn add_tenant(&mut self) -> Result<()> {
        let slow = ("delay = \"20ms\"", "delay = \"3s\"\\ngreeting_delay = \"10s\"\\nrequest_delay = \"1s\"");
        self.run(&guide::block("pacer tenant add", &[slow, ("200us", "5ms"), (":8080", ":80")])?)?;
        self.append("/etc/pacer/client.toml", &format!("[shaper]\n{SLOW_GUEST}"))?;
        self.run(&guide::block(
            "pacer-connect@alice",
            &[
                ("useradd", ""),
                ("first.key", "/etc/pacer/serve/alice/keys/first.key"),
                ("--listen", "--config /etc/pacer/client.toml --listen"),
                ("curl", ""),
            ],
        )?)?;
        self.fetch()
    }

    /// The first time that code runs under emulation it can stall for longer than a class allows, so this tries again.
    pub(super) fn fetch(&mut self) -> Result<()> {
        self.run("curl -sS --max-time 30 --retry 9 --retry-delay 5 --retry-all-errors -o got http://127.0.0.1:9000/page")?;
        self.run("cmp got /var/www/html/page").map(drop)
    }

    /// The section on upgrading, with `between` run once the packages are installed.
    pub(super) fn upgrade(&mut self, between: &str) -> Result<()> {
        let (settings, usage) = ("sha256sum /etc/pacer/shaper.toml", "cat /var/lib/pacer/usage/*");
        self.wait_until(&format!("{usage} | grep -q alice"))?;
        let (old_settings, old_usage) = (self.run(settings)?, self.run(usage)?);
        let install = format!("--yes ./target/dist/*.deb && {between}");
        self.run(&guide::block("try-restart", &[("./target/dist/*.deb", &install)])?)?;

        self.expect("pacer --version", env!("CARGO_PKG_VERSION"))?;
        self.expect(settings, &old_settings)?;
        self.expect(usage, &old_usage)?;
        self.fetch()?;
        let status: Value = serde_json::from_str(&self.run("pacer shaper status --json")?)?;
        ensure!(status["tenants"][0]["name"] == "alice", "the tenant is gone: {status}");
        Ok(())
    }
}
