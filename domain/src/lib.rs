//! A *mitigation domain*, after Deterland (Wu and Ford): a guest that has no real clock.
//!
//! QEMU gives it a time that follows its instruction count, and stops it after each interval of that time. The [`Gate`] then passes
//! on what it has written, waits for a boundary of the tenant's real interval, and shows it what has arrived. So all that real
//! time can add to its output is whether it was late for each boundary. `docs/operate/domains.md` is the manual.

mod gate;
mod lane;
mod lockstep;
mod machine;
mod meter;
mod regions;
mod run;
mod session;

pub use gate::{Gate, GateError};
pub use lockstep::Lockstep;
pub use machine::Guest;
pub use run::run;
