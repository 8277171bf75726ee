//! Missed deadlines: each is counted, and a default shaper has few that are its own.

use std::io::Write;
use std::net::TcpListener;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use pacer_hosted::{Rehearsal, Settings};
use pacer_rig::audit::shuffled;
use pacer_rig::pacer::Pacer;
use pacer_rig::process;
use pacer_rig::rig::Rig;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::{Spread, median};
use pacer_rig::tcp::{ANY_PORT, Server};

use super::host::{on_core, pin_thread};

const PAUSE: Duration = Duration::from_millis(18);
/// Long enough for a guest to see its shaper's ledger.
const REFRESH: Duration = Duration::from_millis(70);
const TRIALS: usize = 15;

/// The shaper is idle when it is stopped, so no batch was due. The request that arrives meanwhile makes one due.
pub(super) fn paused(rig: &mut Rig) -> Result<()> {
    // A virtual processor that halts often wakes late, and then every request would miss a deadline.
    let (busy, done) = mpsc::channel::<()>();
    thread::spawn(move || pin_thread(true).map(|()| while done.try_recv() == Err(TryRecvError::Empty) {}));
    let class = "[class.default]\nrequest_cells = 1\nrequest_delay = \"2ms\"\ndelay = \"8ms\"\nspacing = \"1ms\"\ncells = 1\n";
    let origin = Server::echo(rig.origin()?)?;
    let (server, client) = (rig.serve(origin.address, class)?, rig.connect("default")?);
    let (shaper, mut unnoticed, mut streams) = (server.shaper_pid()?, [0; 2], Vec::new());
    let missed = || server.count("/ledger/missed_deadline/count");
    for &is_paused in shuffled(&[false, true], TRIALS) {
        let (before, mut stream) = (missed()?, rig.open(&client)?);
        if is_paused {
            process::signal(shaper, Signal::SIGSTOP)?;
        }
        stream.write_all(b"?")?;
        thread::sleep(PAUSE);
        process::signal(shaper, Signal::SIGCONT)?;
        thread::sleep(REFRESH);
        unnoticed[usize::from(is_paused)] += usize::from(missed()? == before);
        // The stream stays open, so that its close adds no batch to the next trial.
        streams.push(stream);
    }
    drop(busy);
    let [control, paused] = unnoticed;
    println!(
        "   of {TRIALS} requests, no deadline was missed in {control} without a pause, and {paused} with one"
    );
    ensure!(paused == 0, "{paused} late responses are not in the ledger");
    ensure!(control > 0, "this machine misses a deadline in every request, so the count shows nothing");
    Ok(())
}

/// Shares of epochs that were missed in one round.
struct Round {
    /// By a default `pacer serve`, and those of them that it puts down to its host.
    shaper: f64,
    floor: f64,
    /// By an empty loop that sleeps as a shaper does, and by one that only spins.
    sleeping: f64,
    spinning: f64,
}

fn measure(pacer: &Pacer, scratch: &Scratch, rounds: usize) -> Result<Vec<Round>> {
    const BLOCK: Duration = Duration::from_secs(1);
    let class = "[class.default]\nsteady = true\nspacing = \"25us\"\nup_spacing = \"1ms\"\n";
    let (origin, key) = (Server::echo(TcpListener::bind(ANY_PORT)?)?, pacer.keygen(scratch)?);
    let server = pacer.serve_locally(scratch, origin.address, &key, class)?;
    let _client = on_core(false, || pacer.dial(scratch, &mut pacer.connect(server.address, &key)))?;
    let shaper = server.shaper_pid()?;
    let counts = || -> Result<[f64; 3]> {
        let baseline = server.status("/baseline")?;
        Ok(serde_json::from_value(
            ["batches", "misses", "host_misses"].map(|field| baseline[field].clone()).into(),
        )?)
    };
    let round = |_| {
        // It catches up after a stop.
        thread::sleep(BLOCK / 4);
        let before = counts()?;
        thread::sleep(BLOCK);
        let after = counts()?;
        process::signal(shaper, Signal::SIGSTOP)?;
        let empty = on_core(true, || Ok([empty_loop(BLOCK / 4, true)?, empty_loop(BLOCK / 4, false)?]));
        process::signal(shaper, Signal::SIGCONT)?;
        let ([sleeping, spinning], share) =
            (empty?, |field: usize| (after[field] - before[field]) / (after[0] - before[0]));
        Ok(Round { shaper: share(1), floor: share(2), sleeping, spinning })
    };
    (0..rounds).map(round).collect()
}

/// Has the shaper's core and priority, may sleep until its widest margin, and spins. Returns the share of boundaries that it
/// reached over 10 µs late.
fn empty_loop(length: Duration, sleeps: bool) -> Result<f64> {
    let settings = Settings { core: None, spin: false, ..Settings::server() };
    let (_tuned, epoch, start) = (Rehearsal::new(&settings, 1)?, settings.engine.epoch, Instant::now());
    let (mut epochs, mut missed) = (0, 0);
    while start.elapsed() < length {
        // Off the kernel's tick, as the shaper's are.
        let boundary = (Rehearsal::now() + epoch / 2 + 1).next_multiple_of(epoch) - epoch / 2;
        Rehearsal::wait((boundary - settings.max_margin).saturating_sub(Rehearsal::now()), !sleeps);
        Rehearsal::wait(boundary.saturating_sub(Rehearsal::now()), true);
        (epochs, missed) = (epochs + 1, missed + u32::from(Rehearsal::now() > boundary + 10_000));
    }
    Ok(f64::from(missed) / f64::from(epochs))
}

fn print(rounds: &[Round]) {
    let percents =
        |share: fn(&Round) -> f64| rounds.iter().map(|round| 100.0 * share(round)).collect::<Spread>();
    println!("\nPercent of epochs missed with default settings, in {} rounds", rounds.len());
    println!("pacer serve                 {}", percents(|round| round.shaper));
    println!("  beyond its own floor      {}", percents(|round| round.shaper - round.floor));
    println!("an empty loop that sleeps   {}", percents(|round| round.sleeping));
    println!("an empty loop that spins    {}", percents(|round| round.spinning));
}

/// A shared host's stalls come and go from one second to the next, so only the shaper's own floor is from the same epochs.
pub(super) fn check_floor(rig: &mut Rig) -> Result<()> {
    let rounds = measure(rig.pacer, rig.scratch, 5)?;
    print(&rounds);
    let excess = median(rounds.iter().map(|round| round.shaper - round.floor));
    ensure!(excess <= 0.01, "the shaper's own work makes {:.1}% of its batches late", 100.0 * excess);
    Ok(())
}

/// Measures, and prints the figures.
pub fn bench(pacer: &Pacer) -> Result<()> {
    Scratch::with(|scratch| measure(pacer, scratch, 25)).map(|rounds| print(&rounds))
}
