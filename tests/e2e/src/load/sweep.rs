//! Throughput and failures as the connections grow, on a quiet machine and beside busy loops.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::Process;
use pacer_rig::scratch::Scratch;

use super::traffic::{Load, Tally};
use super::{Server, default_class, resident_mb};
use crate::parts::Length;

const CONNECTIONS: [usize; 7] = [1, 8, 24, 64, 192, 600, 2000];
const SIZES: [usize; 2] = [10_000, 460_000];

pub(super) fn run(pacer: &Pacer, length: Length) -> Result<()> {
    if length == Length::Short {
        let Tally { answered, failed, .. } = measure(pacer, length, 300, 460_000)?;
        ensure!(answered >= 300 && failed == 0, "{answered} requests were answered, and {failed} failed");
        return Ok(());
    }
    Scratch::with(|scratch| {
        let server = Server::start(pacer, scratch, default_class(length), 1)?;
        let client = server.connect(0, "default")?;
        println!("   an idle `connect` holds {:.1} MB", resident_mb(client.process.id())?);
        Ok(())
    })?;
    println!("   responses a second (failed) with {CONNECTIONS:?} connections");
    let mut misses = Vec::new();
    for loops in [0, 4] {
        for size in SIZES {
            let row = format!("{} kB, {loops} busy loops", size / 1000);
            let tallies = Scratch::with(|scratch| {
                let spin = |_| {
                    Process::spawn(scratch, "loop", Command::new("sh").args(["-c", "while :; do :; done"]))
                };
                let _loops = (0..loops).map(spin).collect::<Result<Vec<_>>>()?;
                CONNECTIONS
                    .iter()
                    .map(|&count| measure(pacer, length, count, size))
                    .collect::<Result<Vec<_>>>()
            })?;
            if !report(&row, &tallies) {
                misses.push(row);
            }
        }
    }
    ensure!(
        misses.is_empty(),
        "0.1% failed, or throughput fell below 90% of its peak, with {}",
        misses.join("; ")
    );
    Ok(())
}

/// One load, through new processes.
fn measure(pacer: &Pacer, length: Length, connections: usize, size: usize) -> Result<Tally> {
    Scratch::with(|scratch| {
        let server = Server::start(pacer, scratch, default_class(length), 1)?;
        let client = server.connect(0, "default")?;
        let until = Duration::from_secs(if length == Length::Full { 6 } else { 2 });
        let tally = Load { connections, size, warm_up: until / 4, until }.run(client.address)?;
        if tally.failed > 0 {
            let log = server.serve.process.log()? + &client.process.log()?;
            log.lines()
                .filter(|line| line.contains("WARN"))
                .take(2)
                .for_each(|line| println!("     {connections}: {line}"));
        }
        Ok(tally)
    })
}

/// Prints a row, and returns whether it meets the targets.
fn report(row: &str, tallies: &[Tally]) -> bool {
    let steps: Vec<_> =
        tallies.iter().map(|tally| format!("{:.0} ({})", tally.per_second, tally.failed)).collect();
    let (failed, all) =
        tallies.iter().fold((0, 0), |(failed, all), t| (failed + t.failed, all + t.failed + t.answered));
    let (mut peak, mut kept) = (0f64, 1f64);
    for tally in tallies {
        peak = peak.max(tally.per_second);
        kept = kept.min(tally.per_second / peak);
    }
    println!(
        "     {row:<22} {}; {failed} of {all} failed; past the peak, {:.0}% of it",
        steps.join(", "),
        100.0 * kept
    );
    1000 * failed < all && kept >= 0.9
}
