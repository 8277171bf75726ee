//! How fast Pacer is on a poor path, beside the kernel's BBR on the same one.

use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_rig::pacer::Pacer;
use pacer_rig::path::{Bottleneck, Path};
use pacer_rig::stats::median;

use super::traffic::{back_end, download, fetch, plain, steady_class};
use super::{over, side_by_side};
use crate::parts::Length;

/// The README's class. The short version lets a busy machine be late, and does not count that time.
fn class(delay: Duration) -> String {
    format!("[class.default]\ndelay = '{}ms'\nspacing = '200us'\ncells = 400\n", delay.as_millis())
}

const DELAY: Duration = Duration::from_millis(20);
/// From a request's first byte to its class's last slot: `request_delay`, `delay`, and the cells.
const SCHEDULE: Duration = Duration::from_millis(5 + 20 + 80);
const PADDED: usize = 464_000;
/// The steady class's cells, in Mbit/s.
const STEADY: u32 = 20;
/// The share of that which is a stream's bytes.
const GOODPUT: f64 = 0.928;

fn paths(length: Length) -> Vec<Path> {
    let path = |round_trip, loss, reordering| Path {
        loss: f64::from(loss) / 100.0,
        reordering: Duration::from_millis(reordering),
        bottleneck: Some(Bottleneck::new(60, 50)),
        ..Path::clean(Duration::from_millis(round_trip))
    };
    if length == Length::Short {
        return vec![path(100, 2u8, 5)];
    }
    let bursty = |round_trip, loss| Path { is_bursty: true, ..path(round_trip, loss, 0) };
    let bottleneck = Some(Bottleneck { varies: true, ..Bottleneck::new(STEADY, 50) });
    let varying = |round_trip| Path { bottleneck, ..path(round_trip, 0, 0) };
    let mut paths = vec![path(50, 0, 1), path(100, 1, 0), bursty(100, 1), Path::MOBILE];
    for round_trip in [20, 100, 300] {
        paths.extend(
            [(0, 0), (5, 0), (0, 10), (5, 10)].map(|(loss, reordering)| path(round_trip, loss, reordering)),
        );
        paths.extend([bursty(round_trip, 5), varying(round_trip)]);
    }
    paths.sort_by_key(|path| path.round_trip);
    paths
}

pub(super) fn responses(pacer: &Pacer, length: Length) -> Result<()> {
    let (rounds, slack) =
        if length == Length::Full { (9, Duration::ZERO) } else { (5, Duration::from_millis(200)) };
    let (paths, mut missed) = (paths(length), Vec::new());
    println!(
        "   seconds for 100 kB: Pacer's first and its median of {rounds}, BBR's for that and for the padded size, the limit"
    );
    let results = side_by_side(&paths, 8, |&path| {
        over(path, pacer, |rig| {
            let (origin, bbr) = (back_end(rig)?, plain(rig, "bbr")?);
            let ends = (rig.serve(origin.address, &class(DELAY + slack))?, rig.connect("default")?);
            let times =
                |address, size| (0..rounds).map(|_| fetch(rig, address, size)).collect::<Result<Vec<_>>>();
            let ours = times(ends.1.address, 100_000)?;
            let [first, ours] = [ours[0], median(ours)].map(|time| time.saturating_sub(slack));
            Ok([first, ours, median(times(bbr.address, 100_000)?), median(times(bbr.address, PADDED)?)])
        })
    });
    for (path, times) in paths.iter().zip(results) {
        let [first, ours, bbr, padded] = times?.map(|time| time.as_secs_f64());
        let limit = 1.5 * SCHEDULE.as_secs_f64() + padded;
        println!("   | {path:<48} | {first:.2} | {ours:.2} | {bbr:.2} | {padded:.2} | {limit:.2} |");
        missed.extend((ours > limit).then(|| path.to_string()));
    }
    ensure!(missed.is_empty(), "too slow over: {}", missed.join("; "));
    Ok(())
}

pub(super) fn steady(pacer: &Pacer, length: Length) -> Result<()> {
    let (paths, mut missed) = (paths(length), Vec::new());
    let seconds = if length == Length::Full { 4.0..16.0 } else { 3.0..8.0 };
    let rate = if length == Length::Full { STEADY } else { STEADY / 4 };
    println!(
        "   Mbit/s: Pacer, BBR, and Pacer's share of BBR's up to its own {:.1}",
        GOODPUT * f64::from(rate)
    );
    let results = side_by_side(&paths, 6, |&path| {
        over(path, pacer, |rig| {
            let (origin, bbr) = (back_end(rig)?, plain(rig, "bbr")?);
            let ends = (rig.serve(origin.address, &steady_class(rate))?, rig.connect("default")?);
            let ours = download(rig, ends.1.address, seconds.clone())?;
            drop(ends);
            Ok((ours, download(rig, bbr.address, seconds.clone())?))
        })
    });
    for (path, rates) in paths.iter().zip(results) {
        let (ours, bbr) = rates?;
        let percent = 100.0 * ours / bbr.min(GOODPUT * f64::from(rate));
        println!("   | {path:<48} | {ours:4.1} | {bbr:4.1} | {percent:3.0}% |");
        missed.extend((percent < 80.0).then(|| path.to_string()));
    }
    ensure!(missed.is_empty(), "under 80% over: {}", missed.join("; "));
    Ok(())
}
