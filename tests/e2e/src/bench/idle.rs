//! What a tunnel costs while it is up and carries nothing.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::cpu_time;
use pacer_rig::rig::Rig;
use pacer_rig::stats::Spread;

const CLASS: &str = "[class.default]\ndelay = \"10ms\"\nspacing = \"200us\"\ncells = 400\n";
const WINDOW: Duration = Duration::from_secs(4);

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer, rounds: u32) -> Result<()> {
    println!("An idle tunnel with default settings: median (range) of {rounds} windows of {WINDOW:?}");
    println!("  {:10}{:26}UDP payload sent, bytes/s", "", "% of a core");
    Rig::with(pacer, |rig| {
        let origin = rig.origin()?;
        let server = rig.serve(origin.local_addr()?, CLASS)?;
        let client = rig.connect("default")?;
        for (name, end) in [("serve", &server), ("connect", &client)] {
            let (shares, rates): (Vec<_>, Vec<_>) =
                (0..rounds).map(|_| window(end)).collect::<Result<_>>()?;
            println!("  {name:10}{:26}{:.0}", Spread(shares), Spread(rates));
        }
        Ok(())
    })
}

/// The share of a core that an end and its shaper use, in percent, and the bytes it sends a second.
fn window(end: &Endpoint) -> Result<(f64, f64)> {
    let processes = BTreeSet::from([end.process.id(), end.shaper_pid()?]);
    let used = || processes.iter().map(|&pid| cpu_time(pid)).sum::<Result<Duration>>();
    let (sent_before, start, used_before) = (end.count("/traffic/bytes_sent")?, Instant::now(), used()?);
    thread::sleep(WINDOW);
    let (used, elapsed) = (used()?.saturating_sub(used_before), start.elapsed());
    let sent = end.count("/traffic/bytes_sent")? - sent_before;
    Ok((100.0 * used.div_duration_f64(elapsed), sent as f64 / elapsed.as_secs_f64()))
}
