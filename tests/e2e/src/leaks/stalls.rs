//! A tenant uses the descriptors that it was given against the shaper, while a neighbour's schedule is watched.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use pacer_hosted::Mapping;
use pacer_rig::audit::shuffled;
use pacer_rig::rig::Rig;
use pacer_rig::stats::median;
use pacer_rig::tcp::Server;
use pacer_rig::wire::Direction;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FallocateFlags, fallocate, fstat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::host::{Host, RawGuest, on_core};

const SPACING: Duration = Duration::from_millis(1);
const CLASS: &str = "[class.default]\nsteady = true\nspacing = \"1ms\"\nup_spacing = \"50ms\"\n";
const BLOCK: Duration = Duration::from_millis(100);
/// How many times the tenant's wake-up is watched.
const WATCHERS: usize = 400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Act {
    Nothing,
    /// The same as `Nothing`.
    Control,
    FreePages,
    CrowdWakeUp,
}

const ACTS: [Act; 4] = [Act::Nothing, Act::Control, Act::FreePages, Act::CrowdWakeUp];

pub(super) fn descriptors(rig: &mut Rig) -> Result<()> {
    let table = |name, port| format!("[tenant.{name}]\naddress = \"{}\"\nport = {port}\n", rig.address.ip());
    let tenants = table("victim", rig.address.port()) + &table("pages", 1001) + &table("wake", 1002);
    let host = Host::start(rig.pacer, rig.scratch, &tenants, |command| rig.link.server.enter(&command))?;
    let (origin, mut serve) = (Server::echo(rig.origin()?)?, rig.link.server.enter(&rig.pacer.command()));
    serve.args(["serve", "--to", &origin.address.to_string(), "--shaper"]).arg(host.socket("victim"));
    serve.arg("--key").arg(&rig.key).arg("--classes").arg(rig.scratch.write("classes.toml", CLASS)?);
    let _ends = (rig.pacer.start(rig.scratch, "serve", &mut serve)?, rig.connect("default")?);

    let (pages, mut wake, mut blocks) = (host.attach("pages")?, host.attach("wake")?, Vec::new());
    ensure!(free_pages(&pages.attachment.region).is_err(), "a tenant may free its region's pages");
    // A tenant's stalls stay in the median of all blocks so far, and those of a noisy host even out.
    for _ in 0..5 {
        blocks.extend(stalled_shares(rig, &pages, &mut wake)?);
        let shares =
            ACTS.map(|act| median(blocks.iter().filter(|block| block.0 == act).map(|block| block.1)));
        println!("   share of the time in gaps: {:.3?}", ACTS.iter().zip(shares).collect::<Vec<_>>());
        let usual = shares[0].max(shares[1]);
        if shares.iter().all(|&share| share <= usual + 0.05) {
            return Ok(());
        }
    }
    bail!("a tenant stalled its neighbour's schedule")
}

/// Performs each act in nine blocks, and returns for each block how much of it the neighbour was stalled.
fn stalled_shares(rig: &Rig, pages: &RawGuest, wake: &mut RawGuest) -> Result<Vec<(Act, f64)>> {
    let capture = rig.capture()?;
    let blocks = on_core(false, || {
        let block = |&act: &Act| Ok((act, perform(act, pages, wake)?));
        shuffled(&ACTS, 9).into_iter().map(block).collect::<Result<Vec<_>>>()
    })?;
    let cells = capture
        .finish()?
        .into_iter()
        .filter(|packet| packet.direction == Direction::Down && !packet.is_note());
    let times: Vec<_> = cells.map(|packet| SystemTime::UNIX_EPOCH + packet.at).collect();

    // The share of a block that falls in gaps of two slots or more.
    let stalled = |block: &Range<SystemTime>| {
        let gaps = times
            .windows(2)
            .filter(|pair| block.contains(&pair[1]))
            .filter_map(|pair| pair[1].duration_since(pair[0]).ok());
        let length = block.end.duration_since(block.start).unwrap_or(BLOCK);
        gaps.filter(|&gap| gap >= 2 * SPACING).sum::<Duration>().div_duration_f64(length)
    };
    Ok(blocks.iter().map(|(act, block)| (*act, stalled(block))).collect())
}

/// Acts for a block, and returns when that was.
fn perform(act: Act, pages: &RawGuest, wake: &mut RawGuest) -> Result<Range<SystemTime>> {
    let repeat = |step: &mut dyn FnMut() -> Result<()>| {
        let (start, clock) = (SystemTime::now(), Instant::now());
        while clock.elapsed() < BLOCK {
            step()?;
            thread::sleep(SPACING);
        }
        Ok(start..SystemTime::now())
    };
    match act {
        Act::Nothing | Act::Control => repeat(&mut || Ok(())),
        Act::FreePages => repeat(&mut || {
            // Mapping it brings the pages back, for the next time.
            Ok(free_pages(&pages.attachment.region)
                .map_or(Ok(()), |()| Mapping::new(&pages.attachment.region).map(drop))?)
        }),
        Act::CrowdWakeUp => {
            let descriptor =
                wake.attachment.wake.as_ref().context("a hosted tenant has a wake-up")?.try_clone()?;
            with_watchers(&descriptor, || repeat(&mut || wake.drain(drop).and_then(|_| wake.provoke())))?
        }
    }
}

pub(crate) fn free_pages(region: &OwnedFd) -> rustix::io::Result<()> {
    fallocate(
        region,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        0,
        fstat(region)?.st_size.cast_unsigned(),
    )
}

/// Runs `work` while threads wait on `descriptor` many times over, for an event that never comes.
fn with_watchers<T>(descriptor: &OwnedFd, work: impl FnOnce() -> T) -> Result<T> {
    // `poll` takes no more entries than the process may have files.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let (each, done) =
        (files.maximum.map_or(Ok(WATCHERS), usize::try_from)?.min(WATCHERS), AtomicBool::new(false));
    let patience = Timespec::try_from(2 * BLOCK)?;
    Ok(thread::scope(|scope| {
        for _ in 0..WATCHERS / each {
            scope.spawn(|| {
                let mut entries = vec![PollFd::new(descriptor, PollFlags::PRI); each];
                while poll(&mut entries, Some(&patience)).is_ok_and(|_| !done.load(Relaxed)) {}
            });
        }
        thread::sleep(BLOCK / 2);
        let result = work();
        done.store(true, Relaxed);
        result
    }))
}
