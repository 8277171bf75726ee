//! The driver as a piece of the kernel.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use pacer_abi::layout::MAGIC;
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::module;
use pacer_rig::http::{self, Page};
use pacer_rig::initramfs::Initramfs;
use pacer_rig::machine::{Machine, MachineSpec, qemu_args};
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::TIMEOUT;
use pacer_rig::scratch::Scratch;
use pacer_rig::system::{PCI_ADDRESS, SERVE, System};
use pacer_rig::tcp::{ANY_PORT, Server};

const SUITES: [&str; 4] = ["pci_memory_bar", "pacer_node", "pacer_device", "pacer_descriptor"];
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

/// Of three ivshmem devices, two are another program's: one still empty, and one in use. The third is a region, which
/// the firmware puts below 4 GiB since no bridge reserves a large 64-bit window.
pub(super) fn binding(scratch: &Scratch, kernel: &Kernel) -> Result<()> {
    let memory = |first_word: u64| [&first_word.to_le_bytes()[..], &vec![0; (1 << 20) - 8]].concat();
    let (mut options, mut files) = (Vec::new(), Vec::new());
    for (slot, first_word) in [(5, 0), (6, MAGIC ^ 1 << 63), (7, MAGIC)] {
        let file = scratch.write("memory", memory(first_word))?;
        options.push(format!(
            "-object memory-backend-file,id=m{slot},share=on,size=1M,mem-path={}",
            file.display()
        ));
        options.push(format!("-device ivshmem-plain,memdev=m{slot},addr={slot}"));
        files.push((file, first_word));
    }
    let mut root = Initramfs::new()?;
    root.copy("/pacer.ko", &module::build(kernel.build_dir(), None)?)?;
    let qemu_args = qemu_args(&options.iter().map(String::as_str).collect::<Vec<_>>());
    let spec =
        MachineSpec { cpus: 1, memory_mib: 256, kernel_args: "lockdep.prove_locking=0", qemu_args, root };
    let mut guest = Machine::boot(scratch, &Qemu::unpack()?, kernel, &spec)?;
    guest
        .run("insmod /pacer.ko; dmesg | grep '07.0: .*cannot be mapped write-back'; test ! -e /dev/pacer0")?;
    guest.run("rmmod pacer; insmod /pacer.ko allow_uncached=1; test -c /dev/pacer0")?;
    let bound = guest.run("cd /sys/bus/pci/drivers/pacer; echo 0000:*")?;
    ensure!(bound == "0000:00:07.0", "the driver has bound {bound}");
    let enabled = guest.run("cat /sys/bus/pci/devices/0000:00:0[567].0/enable | xargs")?;
    ensure!(enabled == "0 0 1", "the devices are enabled {enabled} times");
    for (file, first_word) in files {
        ensure!(
            fs::read(file)? == memory(first_word),
            "the driver wrote to memory that no shaper has formatted"
        );
    }
    Ok(())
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
    let classes = "[class.default]\nsteady = true\nspacing = \"5ms\"\ncell_size = 999\n[shaper]\nack_delay = \"40ms\"\n";
    system.pacer.serve_locally(system.scratch, origin, &system.key, classes)
}

/// Fetches a page from this machine through `pacer connect --device`, and so through `Client::device`.
pub(super) fn fetch_outward(system: &mut System<'_>) -> Result<()> {
    const PAGE: Page = Page::new("/outside", 3000, 0);
    let origin = http::serve_locally(&[PAGE])?;
    let server = serve_outside(system, origin.address)?;
    let arguments = format!("connect 10.0.2.2:{} --listen 127.0.0.1:9000", server.address.port());
    let connect = system.guest.spawn(&format!("(exec {} 2>/connect.log)", system.command(&arguments)))?;
    system
        .guest
        .run(&format!("until netstat -ltn | grep -q :9000; do kill -0 {connect}; sleep 0.1; done"))?;
    let body = system.guest.run(&format!("wget -qO- http://127.0.0.1:9000{}; echo", PAGE.path))?;
    PAGE.check(body.lines().last().unwrap_or_default().as_bytes())?;
    // Only the class's options give the exact size of its cells.
    system.guest.run(
        "until grep 'data use' /connect.log; do sleep 0.1; done; grep '1.44 GB per hour' /connect.log",
    )?;
    system.kill(connect)
}

pub(super) fn outward(system: &mut System<'_>) -> Result<()> {
    let serving = system.serve()?;
    fetch_outward(system)?;
    system.guest.run(&format!("kill -0 {serving}")).map(drop).context("pacer serve did not last")
}

pub(super) fn doctor(system: &mut System<'_>) -> Result<()> {
    let doctor = system.command(&format!("doctor {SERVE}")).replace(system.device, PCI_ADDRESS);
    let report = system.guest.run(&doctor)?;
    ensure!(
        report.contains("through the kernel driver's /dev/pacer0") && report.contains("a shaper serves"),
        "{report}"
    );
    let as_nobody = doctor.replace("su root", "su nobody");
    let report = system.guest.run(&format!("chmod 666 /dev/pacer0; ! {as_nobody}; chmod 600 /dev/pacer0"))?;
    ensure!(report.contains("needs CAP_NET_ADMIN"), "{report}");
    Ok(())
}

/// Only a signal cuts a stream short. The kernel also uses one to end the other threads of a process that exits.
pub(super) fn exits(system: &mut System<'_>) -> Result<()> {
    const EXPECTED: [&str; 5] =
        ["abort: reset", "exec: ended", "failure: ended", "kill: reset", "success: ended"];
    let (sender, outcomes) = mpsc::channel();
    let origin = Server::start(TcpListener::bind(ANY_PORT)?, move |mut stream| {
        let mut name = [0; 16];
        let len = stream.read(&mut name)?;
        stream.write_all(b".")?;
        let outcome = match stream.read(&mut [0]) {
            Ok(0) => "ended".into(),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => "reset".into(),
            other => format!("{other:?}"),
        };
        let _ = sender.send(format!("{}: {outcome}", name[..len].escape_ascii()));
        Ok(())
    })?;
    let server = serve_outside(system, origin.address)?;
    system.guest.run(&format!("probe exits {} </srv/key.bin", server.address.port()))?;
    let mut seen = EXPECTED.iter().map(|_| outcomes.recv_timeout(TIMEOUT)).collect::<Result<Vec<_>, _>>()?;
    seen.sort();
    ensure!(seen == EXPECTED, "the server saw {seen:?}");
    Ok(())
}

pub(super) fn calls(system: &mut System<'_>) -> Result<()> {
    probe(system, "calls", "")
}

pub(super) fn unbind(system: &mut System<'_>) -> Result<()> {
    probe(system, "unbind", SLOT)
}

/// Two guest cores on one region would corrupt each other's rings.
pub(super) fn mapped(system: &mut System<'_>) -> Result<()> {
    let tell_driver = |verb: &str| format!("echo {PCI_ADDRESS} >/sys/bus/pci/drivers/pacer/{verb}");
    system.kill_server()?;
    system.guest.run(&tell_driver("unbind"))?;
    let node = std::mem::replace(&mut system.device, PCI_ADDRESS);
    let bound = system.serve().and_then(|server| {
        let bound = system.guest.run(&tell_driver("bind")).is_ok();
        // It polls its region every few milliseconds, and would die of SIGBUS if that had been unmapped.
        system.guest.run(&format!("sleep 1; grep '^State:.[^Z]' /proc/{server}/status"))?;
        Ok(bound)
    });
    system.device = node;
    system.kill_server()?;
    ensure!(!bound?, "the driver bound a region that pacer serve had mapped");
    system.guest.run(&tell_driver("bind")).map(drop)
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
