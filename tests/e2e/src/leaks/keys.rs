//! Looks for keys in the memory of a server and its shaper, shared region included.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use memchr::memmem;
use nix::sys::signal::Signal;
use pacer_rig::http::{self, Page};
use pacer_rig::pacer::key_digits;
use pacer_rig::process::{self, wait_until};
use pacer_rig::rig::Rig;
use procfs::process::{MMPermissions, Process};

const PAGE: Page = Page::new("/", 1000, 0);
const CLASS: &str = "[class.default]\ndelay = \"200ms\"\nspacing = \"1ms\"\ncells = 4\n";

pub(super) fn revoked(rig: &mut Rig) -> Result<()> {
    let (dir, site) = (rig.scratch.path("keys"), http::serve(rig.origin()?, &[PAGE])?);
    fs::create_dir(&dir)?;
    // The rig's own key stays in force, and is the control.
    let (kept, revoked) = (rig.key.clone(), rig.pacer.keygen(rig.scratch)?);
    fs::copy(&revoked, dir.join("revoked.key"))?;
    let mut server = rig.pacer.start(
        rig.scratch,
        "serve",
        rig.server_command(site.address, CLASS)?.arg("--key").arg(&dir),
    )?;
    rig.key.clone_from(&revoked);
    let client = rig.connect("default")?;
    PAGE.fetch(rig.open(&client)?)?;
    // Both a start and a reload read it.
    for reloads in 1..=2 {
        if reloads == 2 {
            fs::remove_file(dir.join("revoked.key"))?;
        }
        process::signal(server.process.id(), Signal::SIGHUP)?;
        server.process.wait_for("the reload", |process| {
            Ok((process.log()?.matches("reloaded").count() == reloads).then_some(()))
        })?;
    }
    wait_until("the tunnel to end", || Ok(client.status("/tunnel/state")? != "up"))?;
    drop(client);

    let pids = [server.process.id(), server.shaper_pid()?];
    for pid in pids {
        ensure!(!places(pid, &kept)?.is_empty(), "the search does not find a key that process {pid} needs");
    }
    // The shaper wipes its stack in its next idle moment.
    let mut left = Vec::new();
    for _ in 0..5 {
        left = [places(pids[0], &revoked)?, places(pids[1], &revoked)?].concat();
        if left.is_empty() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    anyhow::bail!("the revoked key is still at {left:#?}")
}

/// Where a process has either half of a key, as bytes or as digits.
fn places(pid: u32, file: &Path) -> Result<Vec<String>> {
    let (digits, process) = (key_digits(file)?, Process::new(pid.try_into()?)?);
    let (bytes, memory, mut places) = (hex::decode(&digits)?, process.mem()?, Vec::new());
    for map in process
        .maps()?
        .into_iter()
        .filter(|map| map.perms.contains(MMPermissions::READ | MMPermissions::WRITE))
    {
        let mut contents = vec![0; (map.address.1 - map.address.0).try_into()?];
        // A thread may have ended meanwhile.
        if memory.read_exact_at(&mut contents, map.address.0).is_ok() {
            let found = bytes
                .chunks(16)
                .chain(digits.as_bytes().chunks(32))
                .flat_map(|half| memmem::find_iter(&contents, half));
            places.extend(found.map(|at| {
                format!("{pid}: {:?}, {} bytes before its end", map.pathname, contents.len() - at)
            }));
        }
    }
    Ok(places)
}
