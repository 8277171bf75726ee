//! The site's peak throughput: unshaped, from padded files, and through Pacer.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::time::{ClockId, clock_gettime};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::cpu_time;
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::{ANY_PORT, Server};

use super::wrk::Load;
use super::{Hosts, Site, VARIANTS, Variant, pages};

const CONNECTIONS: [u32; 3] = [4, 16, 64];
/// The processor time of a page in the second experiment.
const WORK: Duration = Duration::from_millis(2);

/// A shaper that leaves the two cores their time, and buffers for responses whose indicator has yet to be read.
const SHAPER: &str = "[shaper]\ncells = 131072\nepoch = '1ms'\nbatch_limit = 512\nspin = false\n";

/// Measures both experiments, each with the pace that this machine keeps up with.
pub(crate) fn run(pacer: &Pacer) -> Result<()> {
    let sizes = pages::wikipedia()?;
    Scratch::with(|scratch| {
        let site = Site::build(pacer, scratch, &sizes)?;
        let classes = site.classes()?;
        println!(
            "   pages a second (failed) with {CONNECTIONS:?} connections; a peak counts if under 1% failed"
        );
        let mut misses = Vec::new();
        for (name, work, against, target) in [
            ("static files", Duration::ZERO, Variant::Padded, 0.4),
            ("2 ms for each page", WORK, Variant::Unshaped, 0.7),
        ] {
            println!("   {name}");
            site.set_classes(&classes)?;
            let peaks = with_hosts(&site, work, |hosts| {
                VARIANTS
                    .iter()
                    .map(|&(variant, name)| Ok((variant, sweep(hosts, variant, name)?)))
                    .collect::<Result<Vec<_>>>()
            })?;
            let peak_of =
                |wanted| peaks.iter().find(|(variant, _)| *variant == wanted).and_then(|(_, peak)| *peak);
            let plain = peak_of(against).map_or(f64::NAN, |peak| peak.per_second);
            let mut best = peak_of(Variant::Shaped).map_or(0.0, |peak| peak.per_second);
            // Paces from the target's rate downwards, until one is kept up with.
            for share in [1.1, 1.0, 0.9, 0.75, 0.6] {
                let micros = 1e6 / (plain * target * share) / 1.15;
                let cell = micros / 2.0 / f64::from(site.mean_cells());
                let queue = format!(
                    "[queue]\nper_response = '{:.0}us'\nper_cell = '{:.0}ns'\n",
                    micros / 2.0,
                    cell * 1e3
                );
                site.set_classes(&format!("{classes}\n{SHAPER}{queue}"))?;
                let name = format!("Pacer, {micros:.0} µs each");
                let peak = with_hosts(&site, work, |hosts| sweep(hosts, Variant::Shaped, &name))?;
                best = best.max(peak.map_or(0.0, |peak| peak.per_second));
                if peak.is_some_and(|peak| peak.connections >= 64) {
                    break;
                }
            }
            println!(
                "     Pacer's peak is {:.0}% of {plain:.0}; the target is {:.0}%",
                100.0 * best / plain,
                100.0 * target
            );
            if best < target * plain {
                misses.push(name);
            }
        }
        ensure!(misses.is_empty(), "the target was missed with {}", misses.join(" and "));
        Ok(())
    })
}

/// Starts the hosts. Unless `work` is zero, nginx asks an application about each page, which spins for that long.
fn with_hosts<T>(site: &Site, work: Duration, measure: impl FnOnce(&Hosts) -> Result<T>) -> Result<T> {
    let link = Link::new()?;
    let application = Server::start(link.server.open(|| TcpListener::bind(ANY_PORT))?, move |mut stream| {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        let used = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        let start = used()?;
        while used()? < start + work {}
        stream.write_all(b"HTTP/1.0 204 Done\r\n\r\n")
    })?;
    let ask =
        format!("auth_request /work; location = /work {{ proxy_pass http://{}; }}", application.address);
    measure(&site.host_with(link, if work.is_zero() { "" } else { &ask })?)
}

/// Raises the load, and returns the peak.
fn sweep(hosts: &Hosts, variant: Variant, name: &str) -> Result<Option<Load>> {
    hosts.load(variant, 4, 1)?;
    // Through Pacer each TLS handshake takes a whole exchange, and a run must outlast those.
    let seconds = |count| if variant == Variant::Shaped { 2 + count / 8 } else { 2 };
    let loads = CONNECTIONS
        .iter()
        .map(|&count| hosts.load(variant, count, seconds(count)))
        .collect::<Result<Vec<_>>>()?;
    let steps: Vec<_> =
        loads.iter().map(|load| format!("{:.0} ({})", load.per_second, load.failed)).collect();
    println!("     {name:<22} {}", steps.join(", "));
    let valid = loads.into_iter().filter(|load| 100 * load.failed < load.answered);
    let peak = valid.max_by(|a, b| a.per_second.total_cmp(&b.per_second));
    if let Some(peak) = peak.filter(|_| variant == Variant::Shaped) {
        print_cpu_use(hosts, peak.connections)?;
    }
    Ok(peak)
}

/// Says where the processors' time goes at Pacer's peak.
fn print_cpu_use(hosts: &Hosts, connections: u32) -> Result<()> {
    let pids = [hosts.server.shaper_pid()?, hosts.server.process.id(), hosts.client.process.id()];
    let used = || pids.iter().map(|&pid| cpu_time(pid)).collect::<Result<Vec<_>>>();
    let (slots, before, start) = (hosts.slots()?, used()?, Instant::now());
    hosts.load(Variant::Shaped, connections, 2)?;
    let (time, after) = (start.elapsed().as_secs_f64(), used()?);
    let [shaper, serve, connect] =
        [0, 1, 2].map(|i| 100.0 * after[i].saturating_sub(before[i]).as_secs_f64() / time);
    let cells = (hosts.slots()? - slots) as f64 / time;
    println!(
        "       {cells:.0} cells a second; of a core, the shaper takes {shaper:.0}%, serve {serve:.0}%, connect {connect:.0}%"
    );
    Ok(())
}
