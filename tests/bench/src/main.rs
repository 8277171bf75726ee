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

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("cost") => cost::run(),
        Some("masking") => masking::run(std::env::args().skip(2)),
        Some("memory") => memory::run(),
        Some("transmitter") => transmitter::run(),
        _ => bail!("name a benchmark: cost, masking, memory or transmitter"),
    }
}
