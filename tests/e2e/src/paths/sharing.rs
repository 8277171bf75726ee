//! What a class that asks for more than the path has does to other traffic.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pacer_build::workspace;
use pacer_rig::pacer::Pacer;
use pacer_rig::path::{Bottleneck, Path};
use pacer_rig::stats::median;

use super::traffic::{ask, back_end, connect, download, fetch, plain, steady_class};
use super::{over, side_by_side};
use crate::parts::Length;

/// What a flow gets of a link's rate when it has it all, since headers take the rest.
const PACER_GOODPUT: f64 = 1160.0 / 1274.0;
const TCP_GOODPUT: f64 = 1448.0 / 1514.0;

/// The percentages of the link that our flow and a TCP flow take. Ours is the kernel's BBR unless it `is_shaped`.
fn shares(pacer: &Pacer, (path, other): (Path, &str), is_shaped: bool, seconds: f64) -> Result<[f64; 2]> {
    let megabits = path.bottleneck.map_or(0, |bottleneck| bottleneck.megabits);
    over(path, pacer, |rig| {
        let (origin, bbr, other) = (back_end(rig)?, plain(rig, "bbr")?, plain(rig, other)?);
        let tunnel = || {
            anyhow::Ok((rig.serve(origin.address, &steady_class(3 * megabits / 2))?, rig.connect("default")?))
        };
        let ends = is_shaped.then(tunnel).transpose()?;
        let ours =
            ends.as_ref().map_or((bbr.address, TCP_GOODPUT), |(_, client)| (client.address, PACER_GOODPUT));
        let share = |&(address, goodput): &(_, f64)| {
            Ok(100.0 * download(rig, address, seconds / 6.0..seconds)? / goodput / f64::from(megabits))
        };
        let shares =
            side_by_side(&[ours, (other.address, TCP_GOODPUT)], 2, share).collect::<Result<Vec<_>>>()?;
        Ok([shares[0], shares[1]])
    })
}

pub(super) fn fairness(pacer: &Pacer, length: Length) -> Result<()> {
    let path = |megabits, millis| Path {
        bottleneck: Some(Bottleneck::new(megabits, 50)),
        ..Path::clean(Duration::from_millis(millis))
    };
    let beside_each =
        |megabits| [20, 100].map(|millis| ["cubic", "bbr"].map(|other| (path(megabits, millis), other)));
    let cases = match length {
        Length::Full => [5, 20, 100].map(beside_each).as_flattened().concat(),
        Length::Short => vec![(path(5, 20), "cubic")],
    };
    println!(
        "   percent of the link: Pacer and the other flow, then the same with the kernel's BBR in Pacer's place"
    );
    let mut unfair = Vec::new();
    let runs: Vec<_> = cases.iter().flat_map(|&case| [(case, true), (case, false)]).collect();
    let results = side_by_side(&runs, 8, |&(case, is_shaped)| shares(pacer, case, is_shaped, 36.0));
    let results = results.collect::<Result<Vec<_>>>()?;
    for ((path, other), &[[ours, theirs], [bbr, beside_bbr]]) in cases.iter().zip(results.as_chunks().0) {
        println!("   | {path:<20} | {other:<5} | {ours:2.0}, {theirs:2.0} | {bbr:2.0}, {beside_bbr:2.0} |");
        let is_fair = ours.min(theirs) >= bbr.min(beside_bbr).min(100.0 / 3.0);
        unfair.extend((!is_fair).then(|| format!("{other} at {path}")));
    }
    ensure!(unfair.is_empty(), "unfair beside: {}", unfair.join("; "));
    Ok(())
}

/// One small fetch in the `web` preset's class `long`, which asks for seven times the link.
pub(super) fn bufferbloat(pacer: &Pacer, _: Length) -> Result<()> {
    const LEASE: Duration = Duration::from_secs(4);
    let preset = std::fs::read_to_string(workspace::root().join("cli/src/init/presets/web.toml"))?;
    let bottleneck = Some(Bottleneck { megabits: 3, queue: 1000, varies: false });
    over(Path { bottleneck, ..Path::clean(Duration::from_millis(40)) }, pacer, |rig| {
        let (origin, other) = (back_end(rig)?, plain(rig, "cubic")?);
        let ends = (rig.serve(origin.address, &preset)?, rig.connect("long")?);
        let probe = connect(rig, other.address)?;
        let idle = median((0..5).map(|_| ask(&probe, 1)).collect::<Result<Vec<_>>>()?);

        let (start, mut round_trips, mut busy_until) = (Instant::now(), Vec::new(), Duration::ZERO);
        let took = fetch(rig, ends.1.address, 13_000)?;
        while start.elapsed() < 2 * LEASE {
            let before = rig.link.bytes()?;
            round_trips.push(ask(&probe, 1)?.saturating_sub(idle));
            thread::sleep(Duration::from_millis(20));
            // Heartbeats and probes are far smaller than a cell.
            if rig.link.bytes()? - before > 2000 {
                busy_until = start.elapsed();
            } else {
                round_trips.pop();
            }
        }
        ensure!(busy_until > LEASE / 2, "the lease did not keep the link busy");
        let (added, worst) =
            (median(round_trips.iter().copied()), round_trips.into_iter().max().unwrap_or_default());
        println!(
            "   the fetch took {took:.2?}, and cells crossed for {busy_until:.2?} of a lease of {LEASE:?}"
        );
        println!(
            "   they added a median of {added:.0?} to another flow's round trip, and at most {worst:.0?}"
        );
        ensure!(added < Duration::from_millis(100), "the queue was long");
        ensure!(busy_until < LEASE + LEASE / 8, "the lease ran long");
        Ok(())
    })
}
