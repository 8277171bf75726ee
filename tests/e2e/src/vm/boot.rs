//! Starting, refusing to start, and starting again.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pacer_rig::netns::Namespace;
use pacer_rig::process::{self, wait_until};
use pacer_rig::provider::{Config, Provider};
use pacer_rig::transfer::Outcome;

use super::{BulkTenant, Host};

pub(super) fn no_entropy(host: &Host) -> Result<()> {
    refusal(host, host.config().set("cpu", "max,-rdseed,-rdrand"), &["entropy", "RDSEED"])
}

pub(super) fn no_nic(host: &Host) -> Result<()> {
    let mut config = host.config();
    config.set("network", "none").set("qemu_args", ["-device", "e1000,romfile="]);
    refusal(host, &config, &["no supported NIC", "found 8086:100e", "virtio-net", "82576"])
}

pub(super) fn too_few_queues(host: &Host) -> Result<()> {
    let mut config = host.config();
    config
        .set("cpus", 3)
        .set("network", "none")
        .set("qemu_args", ["-device", "virtio-net-pci,mq=on,romfile="]);
    refusal(host, &config, &["fewer pairs of queues", "lower `cpus`"])?;

    let lan = Namespace::new()?;
    lan.ip("tuntap add dev tap0 mode tap")?;
    config.set("network", "tap:tap0").set("qemu_args", [""; 0]);
    let provider = Provider::spawn(host.pacer, host.scratch, &config, |command| lan.enter(&command))?;
    gives_up(provider, &["tap0", "with `multi_queue`"])
}

fn refusal(host: &Host, config: &Config, words: &[&str]) -> Result<()> {
    gives_up(Provider::spawn(host.pacer, host.scratch, config, |command| command)?, words)
}

/// The supervisor must give up, with an error that has all of `words`.
fn gives_up(mut provider: Provider, words: &[&str]) -> Result<()> {
    let status = provider.process.wait()?;
    let log = provider.process.log()?;
    ensure!(status.code() == Some(1), "the supervisor ended with {status}");
    ensure!(!log.lines().any(|line| line.starts_with("ready")), "the supervisor said that it was ready");
    let error = log.lines().rfind(|line| line.starts_with("error: ")).context("it printed no error")?;
    println!("   {error}");
    ensure!(words.iter().all(|word| error.contains(word)), "the error should mention {words:?}");
    Ok(())
}

pub(super) fn one_cpu(host: &Host) -> Result<()> {
    let mut config = host.config();
    let address = config.set("cpus", 1).forwarded_tenant("alice")?;
    let provider = host.start(&config)?;
    let log = provider.process.log()?;
    ensure!(cpu_warnings(&log) == 1, "the log should warn of one vCPU once");
    BulkTenant::start(host, &provider, "alice", address)?.transfer(BulkTenant::MANY_WINDOWS)?.finish()
}

fn cpu_warnings(log: &str) -> usize {
    log.lines().filter(|line| line.to_lowercase().contains("warn") && line.contains("one vCPU")).count()
}

pub(super) fn killed(host: &Host) -> Result<()> {
    let mut config = host.config();
    let address = config.forwarded_tenant("alice")?;
    let mut provider = host.start(&config)?;
    ensure!(cpu_warnings(&provider.process.log()?) == 0, "two vCPUs drew the warning about one");
    let tenant = BulkTenant::start(host, &provider, "alice", address)?;
    let transfer = tenant.transfer(BulkTenant::ENDLESS)?;
    transfer.reach(BulkTenant::MANY_WINDOWS)?;

    let first = provider.admin.shaper_pid()?;
    process::signal(first, Signal::SIGKILL)?;
    provider.wait_until_ready(2)?;
    let outcomes = transfer.outcomes();
    ensure!(
        matches!(outcomes, (Outcome::Error(_), Outcome::Error(_))),
        "both applications should get an error, not {outcomes:?}"
    );
    tenant.client.wait_for_tunnel(2)?;
    tenant.transfer(BulkTenant::MANY_WINDOWS)?.finish().context("after the restart")?;
    let (status, second) = (provider.admin.status()?, provider.admin.shaper_pid()?);
    ensure!(status["restarts"] == 1 && second != first, "the status should show one restart: {status}");

    provider.process.kill()?;
    wait_until("QEMU to end with its supervisor", || Ok(!process::is_running(second)))
}
