//! The driver as a piece of the kernel.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::module;
use pacer_rig::http::{self, Page};
use pacer_rig::initramfs::Initramfs;
use pacer_rig::machine::{Machine, MachineSpec, qemu_args};
use pacer_rig::pacer::Endpoint;
use pacer_rig::scratch::Scratch;
use pacer_rig::system::System;
use pacer_rig::tcp::{ANY_PORT, Server};

const SUITES: [&str; 3] = ["pacer_glue", "pacer_storage", "pacer_descriptor"];
const SLOT: &str = "$(basename /sys/bus/pci/drivers/pacer/0000:*)";

pub(super) fn kunit(system: &mut System<'_>) -> Result<()> {
    for suite in SUITES {
        let results = system.guest.run(&format!("cat /sys/kernel/debug/kunit/{suite}/results"))?;
        let passed = results.ends_with(&format!("ok 1 {suite}")) && results.contains("    ok 2 ");
        ensure!(passed && !results.contains("not ok"), "{results}");
    }
    Ok(())
}

/// Whether the driver finds its region write-back, and how often it has polled.
fn info(system: &mut System<'_>) -> Result<(bool, u64)> {
    let line = system.guest.run("probe info")?;
    let (write_back, polls) = line.split_once(' ').context("two numbers")?;
    Ok((write_back == "1", polls.parse()?))
}

pub(super) fn write_back(system: &mut System<'_>) -> Result<()> {
    let bar = format!("$(sed -n 3p /sys/bus/pci/devices/{SLOT}/resource | cut -d' ' -f1)");
    let entry = system.guest.run(&format!("grep {bar}- /sys/kernel/debug/x86/pat_memtype_list"))?;
    ensure!(entry.lines().all(|line| line.ends_with("write-back")), "the kernel says: {entry}");
    ensure!(info(system)?.0, "the driver does not report its region as write-back");
    Ok(())
}

/// Without a bridge that reserves a large 64-bit window, the firmware puts the region below 4 GiB.
pub(super) fn uncached(scratch: &Scratch, kernel: &Kernel) -> Result<()> {
    let mut root = Initramfs::new()?;
    root.copy("/pacer.ko", &module::build(kernel.build_dir(), None)?)?;
    let spec = MachineSpec {
        cpus: 1,
        memory_mib: 256,
        kernel_args: "lockdep.prove_locking=0",
        qemu_args: qemu_args(&[
            "-object memory-backend-ram,id=low,size=1M",
            "-device ivshmem-plain,memdev=low",
        ]),
        root,
    };
    let mut guest = Machine::boot(scratch, &Qemu::unpack()?, kernel, &spec)?;
    guest.run("insmod /pacer.ko; dmesg | grep 'cannot be mapped write-back'; test ! -e /dev/pacer0")?;
    guest.run("rmmod pacer; insmod /pacer.ko allow_uncached=1; test -c /dev/pacer0").map(drop)
}

/// It counts polls against the guest's own clock, so a slow machine can only lower the rate.
pub(super) fn idle(system: &mut System<'_>) -> Result<()> {
    let rate = |system: &mut System<'_>| -> Result<f64> {
        let uptime = |system: &mut System<'_>| {
            Ok::<f64, anyhow::Error>(system.guest.run("cut -d' ' -f1 /proc/uptime")?.parse()?)
        };
        let (start, before) = (uptime(system)?, info(system)?.1);
        system.guest.run("sleep 1")?;
        let polls = info(system)?.1 - before;
        Ok(polls as f64 / (uptime(system)? - start))
    };
    let unused = rate(system)?;
    system.serve()?;
    let listening = rate(system)?;
    println!("   {unused:.0} polls a second when unused, {listening:.0} when listening");
    ensure!(
        unused > 0.0 && unused < 30.0 && listening < 120.0,
        "it polls more often than its parameters say"
    );
    Ok(())
}

/// Runs `probe` in the guest against an echo server on this machine.
fn probe(system: &mut System<'_>, mode: &str, rest: &str) -> Result<()> {
    system.kill_server()?;
    let echo = Server::echo(TcpListener::bind(ANY_PORT)?)?;
    let server = serve_outside(system, echo.address)?;
    system.guest.run(&format!("probe {mode} {} {rest} </srv/key.bin", server.address.port())).map(drop)
}

/// Starts a server on this machine, for the guest to dial.
fn serve_outside(system: &System<'_>, origin: SocketAddr) -> Result<Endpoint> {
    let classes = "[class.default]\nsteady = true\nspacing = \"5ms\"\n[shaper]\nack_delay = \"40ms\"\n";
    system.pacer.serve_locally(system.scratch, origin, &system.key, classes)
}

pub(super) fn outward(system: &mut System<'_>) -> Result<()> {
    const PAGE: Page = Page::new("/outside", 3000, 0);
    let origin = http::serve_locally(&[PAGE])?;
    let (server, serving) = (serve_outside(system, origin.address)?, system.serve()?);
    let connect = system.guest.spawn(&format!(
        "pacer connect 10.0.2.2:{} --device /dev/pacer0 --listen 127.0.0.1:9000 --key /srv/client.key",
        server.address.port()
    ))?;
    system.guest.run("until netstat -ltn | grep -q :9000; do sleep 0.1; done")?;
    let body = system.guest.run(&format!("wget -qO- http://127.0.0.1:9000{}; echo", PAGE.path))?;
    PAGE.check(body.lines().last().unwrap_or_default().as_bytes())?;
    system.kill(connect)?;
    system.guest.run(&format!("kill -0 {serving}")).map(drop).context("pacer serve did not last")
}

pub(super) fn calls(system: &mut System<'_>) -> Result<()> {
    probe(system, "calls", "")
}

pub(super) fn unbind(system: &mut System<'_>) -> Result<()> {
    probe(system, "unbind", SLOT)
}

/// Unloads the driver, and asks the kernel's own checkers about all that came before.
pub(super) fn clean(system: &mut System<'_>) -> Result<()> {
    system.kill_server()?;
    let guest = &mut system.guest;
    guest.run("rmmod pacer; grep 'debug_locks: *1' /proc/lockdep_stats").context("lockdep is off")?;
    // kmemleak reports only objects that are five seconds old and unchanged between two scans.
    let file = "/sys/kernel/debug/kmemleak";
    let leaks = guest.run(&format!("echo scan >{file}; sleep 5; echo scan >{file}; cat {file}"))?;
    ensure!(leaks.is_empty(), "{leaks}");
    let log = guest.run("dmesg")?;
    let alarms = ["BUG:", "WARNING:", "Oops", "Call Trace:", "panicked", "objtool"];
    let alarm = log.lines().find(|line| alarms.iter().any(|alarm| line.contains(alarm)));
    ensure!(log.contains("registered as /dev/pacer0") && alarm.is_none(), "the kernel's log has {alarm:?}");
    Ok(())
}
