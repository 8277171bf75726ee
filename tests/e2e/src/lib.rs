//! The tests that see Pacer from outside: the suites of `cargo xtask test`, the soak, and the benchmarks of real
//! processes.
//!
//! Most need root and outside tools, so they run on [`pacer_rig::runner`] and not under `cargo test`, which runs only
//! the unit tests of their helpers.

pub mod bench;
pub mod build_ahead;
pub mod c;
pub mod domains;
pub mod fleet;
pub mod leaks;
pub mod lint;
pub mod load;
pub mod net;
mod parts;
pub mod paths;
pub mod portable;
pub mod provider;
pub mod reach;
pub mod services;
pub mod soak;
pub mod system;
pub mod tun;
pub mod unit;
pub mod vf;
mod visitors;
pub mod vm;
