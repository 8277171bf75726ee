//! Benchmarks that drive the engine directly. `cargo xtask bench` runs them.

mod cost;
mod feeder;
mod machine;
mod masking;
mod memory;
mod node;
mod script;
mod transmitter;

use anyhow::{Result, bail};
use pacer_rig::figure::Figure;

use crate::masking::caches::observer;

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("cache-check") => masking::caches::check(),
        Some(observer::COMMAND) => observer::run(std::env::args().skip(2)),
        Some("cost") => save(cost::run()?),
        Some("masking") => masking::run(std::env::args().skip(2)),
        Some("memory") => memory::run(),
        Some("transmitter") => save(transmitter::run()?),
        _ => bail!("name a benchmark: cache-check, cost, masking, memory or transmitter"),
    }
}

/// Writes the figures to the file that the second argument names, if there is one.
fn save(figures: Vec<Figure>) -> Result<()> {
    std::env::args_os().nth(2).map_or(Ok(()), |file| Figure::save(&figures, file.as_ref()))
}
