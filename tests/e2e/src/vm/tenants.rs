//! Tenants that share a VM, and what each must not do to another or show to the provider.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pacer_rig::pacer::key_digits;
use pacer_rig::process::{self, wait_for, wait_until};
use pacer_rig::provider::{Provider, free_udp_port};
use pacer_rig::tcp::ANY_PORT;

use super::{BulkTenant, Host, Timing, WebTenant};
use crate::leaks::free_pages;

/// The header, the rings' indices and the first commands.
const FRONT: usize = 64 << 10;

pub(super) fn corruption(host: &Host) -> Result<()> {
    let mut config = host.config();
    let addresses = [config.forwarded_tenant("alice")?, config.forwarded_tenant("mallory")?];
    let provider = host.start(&config)?;
    let alice = WebTenant::start(host, &provider, "alice", addresses[0])?;
    // Once a guest has had the region, it cannot be opened by name.
    let region = File::options().write(true).open(provider.region("mallory"))?;
    let mallory = BulkTenant::start(host, &provider, "mallory", addresses[1])?;
    let transfer = mallory.transfer(BulkTenant::ENDLESS)?;
    alice.one_shape(&provider).context("beside a busy tenant")?;
    transfer.reach(BulkTenant::MANY_WINDOWS)?;
    ensure!(provider.admin.tenant("mallory")?["fault"].is_null(), "mallory was cut off for nothing");

    // A running guest would attach again at once, and so clear the fault.
    process::signal(mallory.server.process.id(), Signal::SIGSTOP)?;
    let outcome = while_corrupting(region, || {
        let fault = || Ok(provider.admin.tenant("mallory")?["fault"].as_str().map(str::to_owned));
        println!("   mallory: {}", wait_for("mallory to be cut off", fault)?);
        let sent = provider.admin.traffic("mallory", "cells_sent")?;
        alice.one_shape(&provider).context("beside a corrupt tenant")?;
        let dummies = provider.admin.traffic("mallory", "cells_sent")? - sent;
        ensure!(dummies >= 100, "mallory's schedule should go on with dummies, but only {dummies} left");
        Ok(())
    });
    process::signal(mallory.server.process.id(), Signal::SIGCONT)?;
    outcome?;
    undisturbed(&provider, "alice")
}

/// Fills a region with random bytes, and its front again and again while `action` runs.
fn while_corrupting(file: File, action: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut garbage = vec![0; file.metadata()?.len().try_into()?];
    let (running, stopped) = mpsc::channel::<()>();
    let writer = thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        while stopped.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            random.fill(&mut garbage);
            file.write_all_at(&garbage, 0)?;
            garbage.truncate(FRONT);
        }
        anyhow::Ok(())
    });
    let outcome = action();
    drop(running);
    writer.join().expect("the writer does not panic").and(outcome)
}

/// Fails unless the VM is the first one, and the tenant still has its first tunnel.
fn undisturbed(provider: &Provider, name: &str) -> Result<()> {
    let (status, tenant) = (provider.admin.status()?, provider.admin.tenant(name)?);
    ensure!(
        status["restarts"] == 0 && tenant["fault"].is_null() && tenant["traffic"]["tunnels"] == 1,
        "{name} was disturbed: {status}"
    );
    Ok(())
}

pub(super) fn added_live(host: &Host) -> Result<()> {
    let mut config = host.config();
    let address = config.set("spare_regions", 1).forwarded_tenant("alice")?;
    let provider = host.start(&config)?;
    let (alice, qemu) = (BulkTenant::start(host, &provider, "alice", address)?, provider.admin.shaper_pid()?);
    let transfer = alice.transfer(6 * BulkTenant::MANY_WINDOWS)?;
    transfer.reach(1)?;

    let address = config.forwarded_tenant("bob")?;
    provider.reload(&config)?;
    wait_until("bob to be added", || Ok(!provider.admin.tenant("bob")?.is_null()))?;
    BulkTenant::start(host, &provider, "bob", address)?
        .transfer(BulkTenant::MANY_WINDOWS)?
        .finish()
        .context("bob")?;
    transfer.finish().context("alice")?;
    ensure!(provider.admin.shaper_pid()? == qemu, "the VM was restarted");
    undisturbed(&provider, "alice")
}

pub(super) fn administered(host: &Host) -> Result<()> {
    let mut provider = host.start(&host.config())?;
    let add = |name: &str, rest: &str| {
        provider.admin.run(&format!("tenant add {name} --address 10.0.2.15/24 {rest}"))
    };
    let taken = UdpSocket::bind(ANY_PORT)?;
    for (rest, words) in [("--memory 200M", "would not fit"), ("--port 1", "cannot serve tenant")] {
        let refusal =
            add("x", &format!("--forward {} {rest}", taken.local_addr()?)).err().context("x was added")?;
        ensure!(format!("{refusal:#}").contains(words), "{refusal:#}");
    }
    ensure!(provider.admin.status()?["spare_regions"] == 2, "a refused tenant used up a region");

    let address = free_udp_port()?;
    add("alice", &format!("--forward {address}"))?;
    add("bob", &format!("--forward {} --port 1", free_udp_port()?))?;
    let alice = WebTenant::start(host, &provider, "alice", address)?;
    provider.admin.run("tenant remove bob")?;
    undisturbed(&provider, "alice")?;

    let (page, stream) = (&Timing::EMULATED.pages()[2], alice.open()?);
    let said = thread::scope(|scope| {
        let fetch = scope.spawn(|| page.fetch(stream));
        wait_until("the exchange", || Ok(provider.admin.traffic("alice", "exchanges")? > 0))?;
        let said = provider.admin.run("shaper drain");
        fetch.join().expect("a fetch does not panic").context("during the drain").and(said)
    })?;
    ensure!(said.contains("every exchange finished"), "{said}");
    provider.restart_after_exit()?;
    ensure!(provider.admin.tenant("bob")?.is_null(), "bob is back");
    alice.client.wait_for_tunnel(2)?;
    page.fetch(alice.open()?).context("after the restart").map(drop)
}

pub(super) fn pages_stay(host: &Host) -> Result<()> {
    let mut config = host.config();
    let address = config.forwarded_tenant("alice")?;
    let mut provider = host.start(&config)?;
    let region = File::options().write(true).open(provider.region("alice"))?.into();
    ensure!(free_pages(&region).is_ok(), "the control: a region that no guest has had is not protected");
    let alice = WebTenant::start(host, &provider, "alice", address)?;
    ensure!(free_pages(&region).is_err(), "a guest may free its region's pages");
    process::signal(provider.admin.shaper_pid()?, Signal::SIGKILL)?;
    provider.wait_until_ready(2)?;
    ensure!(free_pages(&region).is_err(), "a guest may free its region's pages after the VM's restart");
    alice.client.wait_for_tunnel(2)
}

pub(super) fn keys_stay_private(host: &Host) -> Result<()> {
    let mut config = host.config();
    let address = config.forwarded_tenant("alice")?;
    let provider = host.start(&config)?;
    let alice = WebTenant::start(host, &provider, "alice", address)?;
    Timing::EMULATED.pages()[2].fetch(alice.open()?)?;

    let mut places =
        vec![("the provider's status".to_owned(), provider.admin.status()?.to_string().into_bytes())];
    let processes = [&provider.process, &alice.server.process, &alice.client.process];
    for process in processes {
        places.push((format!("the log of process {}", process.id()), process.log()?.into_bytes()));
    }
    for pid in processes.map(|process| process.id()).into_iter().chain([provider.admin.shaper_pid()?]) {
        let path = format!("/proc/{pid}/cmdline");
        places.push((path.clone(), fs::read(path)?));
    }
    let forms = forms_of(&key_digits(&alice.key)?)?;
    let holds_key = |text: &[u8]| forms.iter().any(|form| text.windows(form.len()).any(|part| part == form));
    ensure!(holds_key(&fs::read(&alice.key)?), "the search is blind: it misses the key in its own file");
    for (place, text) in places {
        ensure!(!text.is_empty(), "{place} is empty");
        ensure!(!holds_key(&text), "the key is in {place}");
    }
    Ok(())
}

/// The first eight bytes of a key, in the ways that a program is likely to print them.
fn forms_of(digits: &str) -> Result<Vec<Vec<u8>>> {
    let number = u64::from_str_radix(digits.get(..16).context("the key is short")?, 16)?;
    let (bytes, word) = (number.to_be_bytes(), number.swap_bytes());
    let list = bytes.map(|byte| byte.to_string());
    let texts = [
        format!("{number:016x}"),
        format!("{number:016X}"),
        format!("{word:x}"),
        word.to_string(),
        list.join(","),
        list.join(", "),
    ];
    Ok(texts.map(String::into_bytes).into_iter().chain([bytes.to_vec()]).collect())
}
