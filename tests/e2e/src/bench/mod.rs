//! The benchmarks of real processes. Each prints its figures beside a peer's, from one run.

pub mod audit;
pub mod bottleneck;
pub mod goodput;
pub mod handshake;
pub mod hold;
pub mod idle;
pub mod latency;
pub mod profile;
pub mod tune;
