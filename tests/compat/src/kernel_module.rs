//! The kernel module's two interfaces, in a Linux guest behind today's shaping VM: the region below it, and the
//! ioctls above it.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};
use pacer_build::linux::kernel::Kernel;
use pacer_build::tools::GCC;
use pacer_build::{module, workspace};
use pacer_rig::http::Page;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::scratch::Scratch;
use pacer_rig::system::{System, SystemSpec};

use crate::release::Release;

/// An emulated guest may stall for seconds. An exchange that it misses is extended, and so fails no test.
const CLASSES: &str = "[class.steady]\nsteady = true\nspacing = '4ms'\nup_spacing = '20ms'\n\
    [class.default]\ndelay = '3s'\nspacing = '20ms'\ncells = 20\nrequest_delay = '250ms'\ngreeting_delay = '1min'\n\
    overrun = 'extend'\nleak_budget = 100\n";
/// Each class, and a page to fetch in it. The first is larger than the driver's window.
const FETCHES: [(&str, Page); 2] =
    [("steady", Page::new("/large", 200_000, 0)), ("default", Page::new("/small", 18_000, 0))];

pub(crate) fn check(scratch: &Scratch, release: Release, today: &Pacer) -> Result<()> {
    let kernel = Kernel::build()?;
    let (source, output) = (release.source()?.join("guest-driver/module"), release.dir()?.join("module"));
    let released_module = module::build_from(&source, kernel.build_dir(), None, &output)?;

    let dir = scratch.path("guest");
    let extra_files = [dir.join("released-pacer"), dir.join("today.ko"), dir.join("indicate")];
    fs::create_dir(&dir)?;
    symlink(release.pacer()?.path(), &extra_files[0])?;
    symlink(module::build(kernel.build_dir(), None)?, &extra_files[1])?;
    let mut gcc = GCC.command();
    gcc.args(["-I", "guest-driver/include", "guest-driver/examples/indicate.c", "-o"]).arg(&extra_files[2]);
    gcc.current_dir(workspace::root()).run()?;
    let spec = SystemSpec {
        pages: &FETCHES.map(|(_, page)| page),
        classes: CLASSES,
        kernel_args: "lockdep.prove_locking=0",
        programs: &extra_files,
    };
    let mut system = System::start_with_module(today, scratch, &spec, &released_module)?;
    fetch(&mut system).context("the released module, between today's shaping VM and today's serve")?;

    system.kill_server()?;
    example(&mut system).context("today's C example on the released module")?;
    system.guest.run("mv /usr/bin/released-pacer /usr/bin/pacer; rmmod pacer")?;
    system.guest.run("insmod /usr/bin/today.ko poll_us=4000 idle_poll_us=10000 window_kb=128")?;
    fetch(&mut system).context("the released serve on today's module")
}

/// It has listened and configured once the shaper knows its class.
fn example(system: &mut System<'_>) -> Result<()> {
    let example = system.guest.spawn("indicate /dev/pacer0 </srv/key.bin")?;
    wait_until("the example's classes", || {
        system.guest.run(&format!("kill -0 {example}"))?;
        Ok(system.connect(system.address, "large").is_ok())
    })?;
    system.kill(example)
}

fn fetch(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    FETCHES.iter().try_for_each(|(class, page)| {
        let client = system.connect(system.address, class)?;
        page.fetch(TcpStream::connect(client.address)?)
    })
}
