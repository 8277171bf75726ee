//! `cargo xtask bench portable`: how punctually each of a client's two shapers sends on Linux, and at what cost.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::cpu_time;
use pacer_rig::rig::Rig;
use pacer_rig::shape::Shape;
use pacer_rig::stats::Spread;

use super::laptop::Laptop;

const SPACING: Duration = Duration::from_millis(2);
const WINDOW: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 4] = ["median error, µs", "99th percentile, µs", "% of batches late", "% of a core"];

/// Measures, and prints the figures.
pub fn bench(pacer: &Pacer, rounds: u32) -> Result<()> {
    println!(
        "A cell every {SPACING:?} each way. The error is that of each gap between the client's cells on the wire."
    );
    println!("Median (range) of {rounds} windows of {WINDOW:?}");
    println!("  {:22}{}", "", COLUMNS.map(|column| format!("{column:26}")).concat().trim_end());
    Rig::with(pacer, |rig| {
        rig.set_shaper_settings(NO_REALTIME);
        let spacing = SPACING.as_micros();
        let class =
            format!("[class.default]\nsteady = true\nspacing = '{spacing}us'\nup_spacing = '{spacing}us'\n");
        let _server = rig.serve(rig.origin()?.local_addr()?, &class)?;
        let laptops =
            [("Linux's own", Laptop::linux(rig, "")), ("portable", Laptop::linux(rig, "portable = true"))];
        // They take turns, so that a busy spell falls on all alike.
        let mut windows = laptops.each_ref().map(|_| Vec::new());
        for _ in 0..rounds {
            for ((_, laptop), windows) in laptops.iter().zip(&mut windows) {
                windows.push(window(laptop)?);
            }
        }
        for ((name, _), windows) in laptops.iter().zip(windows) {
            let column = |index: usize| {
                format!("{:26.1}", Spread::from_iter(windows.iter().map(|figures| figures[index])))
            };
            println!("  {name:22}{}", (0..COLUMNS.len()).map(column).collect::<String>().trim_end());
        }
        Ok(())
    })
}

/// A figure for each of [`COLUMNS`].
fn window(laptop: &Laptop) -> Result<[f64; 4]> {
    let client = laptop.connect("default")?;
    let batches = || {
        anyhow::Ok(
            [client.count("/shaper/missed")?, client.count("/shaper/epochs")?].map(|count| count as f64),
        )
    };
    let (before, capture) = (batches()?, laptop.rig.capture()?);
    let (start, used_before) = (Instant::now(), cpu_time(client.process.id())?);
    thread::sleep(WINDOW);
    let share = cpu_time(client.process.id())?.saturating_sub(used_before).div_duration_f64(start.elapsed());
    let (cells, after) = (Shape::of_cells(&capture.finish()?).up, batches()?);

    let mut errors: Vec<_> =
        cells.windows(2).map(|pair| pair[1].at.saturating_sub(pair[0].at).abs_diff(SPACING)).collect();
    ensure!(!errors.is_empty(), "the client sent no cells");
    errors.sort();
    let percentile = |percent: usize| errors[errors.len() * percent / 100].as_secs_f64() * 1e6;
    Ok([
        percentile(50),
        percentile(99),
        100.0 * (after[0] - before[0]) / (after[1] - before[1]),
        100.0 * share,
    ])
}
