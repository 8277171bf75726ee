//! A tenant times the stores into its own region, while its neighbours' constant-rate tunnel is idle or busy.
//!
//! Both ends of that tunnel are on the watcher's shaper, one before it and one after, so each payload is both copied
//! out of a region and copied into one. One thread is all three guests, so that they never compete for a processor.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pacer_abi::layout::Header;
use pacer_abi::{Class, Command, Event, Handle, Key, MICROS, Name, Nanos, Schedule, Steady};
use pacer_engine::{Config, payload_size};
use pacer_hosted::Mapping;
use pacer_rig::compare::{self, Block, Comparison};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{TIMEOUT, wait_until};
use pacer_rig::provider::free_udp_port;
use pacer_rig::rig::Rig;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use super::host::{Host, RawGuest, on_core};

const KEY: Key = Key([7; 32]);
const SPACING: Nanos = 50 * MICROS;
/// Cells that a busy neighbour keeps queued: two epochs' worth.
const BACKLOG: u32 = 10;
/// Epochs measured in a block, and those before them in which a queue fills or drains.
const BLOCK: usize = 64;
const SETTLING: usize = 8;
/// Payloads that were not masked would move a store by several times this, in nanoseconds.
const VISIBLE_SHIFT: i64 = 200;

/// What the neighbours do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Secret {
    Idle,
    /// The same as `Idle`.
    Control,
    Download,
    Upload,
}

const PAIRS: [(&str, Secret); 3] = [
    ("idle / idle", Secret::Control),
    ("idle / download", Secret::Download),
    ("idle / upload", Secret::Upload),
];

/// For each secret: the time from the shaper's taking a command to its answer, and when in the epoch the answer came.
#[derive(Default)]
struct Times([[Vec<Block>; 2]; 4]);

/// One end of the neighbours' tunnel.
struct Neighbour {
    guest: RawGuest,
    lane: Option<Handle>,
    queued: u32,
    received: u64,
}

impl Neighbour {
    fn new(guest: RawGuest) -> Self {
        Self { guest, lane: None, queued: 0, received: 0 }
    }

    fn poll(&mut self, is_busy: bool) -> Result<()> {
        self.received += self.guest.drain(|event| {
            if let Event::Opened { lane, .. } = event {
                self.lane = Some(lane);
            }
        })?;
        let Some(lane) = self.lane.filter(|_| is_busy) else { return Ok(()) };
        let taken = self.guest.end.progress(lane).map_or(0, |progress| progress.taken);
        let payload = &[1; 2048][..payload_size(Config::default().cell_size)];
        (self.queued..taken + BACKLOG)
            .for_each(|position| self.guest.end.queue(lane, position, position % 1024, payload));
        self.queued = taken + BACKLOG;
        Ok(())
    }
}

fn measure(pacer: &Pacer, scratch: &Scratch, rounds: usize) -> Result<Times> {
    let table = |name, rest| {
        free_udp_port()
            .map(|at| format!("[tenant.{name}]\naddress = \"{}\"\nport = {}\n{rest}\n", at.ip(), at.port()))
    };
    let tenants = [table("a", "")?, table("b", "")?, table("c", "outward = true")?].concat();
    let host = Host::start(pacer, scratch, &tenants, |command| command)?;
    let (mut server, mut watcher, mut client) =
        (Neighbour::new(host.attach("a")?), host.attach("b")?, Neighbour::new(host.attach("c")?));
    let class = Class { name: Name::DEFAULT, schedule: Schedule::Steady(Steady::new(SPACING, SPACING)) };
    [Command::Class(class), Command::Key(KEY), Command::Commit]
        .iter()
        .try_for_each(|command| server.guest.send(command))?;
    client.guest.send(&Command::Dial {
        dial: 0,
        server: server.guest.attachment.address,
        key: KEY,
        class: class.name,
    })?;
    wait_until("the neighbours' tunnel", || {
        server.poll(false).and(client.poll(false)).map(|()| server.lane.and(client.lane).is_some())
    })?;

    let (region, epoch) = (Mapping::new(&watcher.attachment.region)?, Config::default().epoch.cast_signed());
    let words =
        [offset_of!(Header, shaper.commands), offset_of!(Header, shaper.events)].map(|at| &region[at / 8]);
    on_core(false, || {
        let (mut times, mut rng, mut origin) = (Times::default(), Rng::with_seed(1), None);
        let mut order = [Secret::Idle, Secret::Control, Secret::Download, Secret::Upload];
        for _ in 0..rounds {
            rng.shuffle(&mut order);
            for secret in order {
                let (mut answers, mut phases) = (Vec::new(), Vec::new());
                for _ in 0..SETTLING + BLOCK {
                    server.poll(secret == Secret::Download)?;
                    client.poll(secret == Secret::Upload)?;
                    watcher.drain(drop)?;
                    let (before, asked) = (words.map(|word| word.load(Acquire)), Instant::now());
                    watcher.provoke()?;
                    let [taken, answered] = [0, 1].map(|word| {
                        while words[word].load(Acquire) == before[word] && asked.elapsed() < TIMEOUT {}
                        Instant::now()
                    });
                    ensure!(answered - asked < TIMEOUT, "the shaper does not answer");
                    answers.push(i64::try_from((answered - taken).as_nanos())?);
                    let since = i64::try_from((answered - *origin.get_or_insert(answered)).as_nanos())?;
                    phases.push((since + epoch / 2) % epoch);
                }
                for (blocks, mut block) in times.0[secret as usize].iter_mut().zip([answers, phases]) {
                    blocks.push(block.split_off(SETTLING));
                }
            }
        }
        // Without this, the secrets would be one.
        let busy = (rounds * BLOCK) as u64 * epoch.cast_unsigned() / SPACING;
        let (down, up) = (client.received, server.received);
        ensure!(down.min(up) > busy / 2, "only {down} and {up} of {busy} cells had payloads");
        Ok(times)
    })
}

impl Times {
    /// Prints the table. Returns each comparison, with the median of its rounds' differences in median.
    fn compare(&self) -> Result<Vec<(Comparison, i64)>> {
        let (mut rng, mut found) = (Rng::with_seed(2), Vec::new());
        compare::heading("Stores into a neighbour's region, on a default hosted shaper");
        for (index, treatment) in ["command to event", "event in epoch"].into_iter().enumerate() {
            for (secrets, secret) in PAIRS {
                let [idle, other] = [Secret::Idle, secret].map(|secret| &self.0[secret as usize][index]);
                let shifts =
                    idle.iter().zip(other).map(|(idle, other)| median(other.clone()) - median(idle.clone()));
                found.push((
                    compare::row(treatment, secrets, idle, other, &mut rng).context("no samples")?,
                    median(shifts),
                ));
            }
        }
        Ok(found)
    }
}

pub(super) fn check(rig: &mut Rig) -> Result<()> {
    for (found, shift) in measure(rig.pacer, rig.scratch, 80)?.compare()? {
        ensure!(
            !found.differs() || shift.abs() < VISIBLE_SHIFT,
            "a neighbour's payloads move a store by {shift} ns"
        );
    }
    Ok(())
}

/// Measures about this many epochs, and prints the figures.
pub fn bench(pacer: &Pacer, epochs: usize) -> Result<()> {
    Scratch::with(|scratch| measure(pacer, scratch, epochs.div_ceil(4 * BLOCK))?.compare().map(drop))
}
