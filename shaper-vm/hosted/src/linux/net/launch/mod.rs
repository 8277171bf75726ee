//! Launch time: the kernel gets each batch early, with the time at which it is to leave (`SO_TXTIME`).
//!
//! ```text
//!   prepare, stage | spin | hand over |        in the queue        | in the NIC |
//!                         ^ boundary                               ^ due        ^ launch time
//!                         |<-------------- hold ------------------>|<- delta -->|
//! ```
//!
//! The hand-over is an ordinary release, through the barrier. So if the queue stops honouring launch times, packets
//! leave as they would without them. To the engine, the hold is part of the path.
//!
//! Any kernel accepts the option, and most queues ignore it. So [`LaunchSupport::check`] reads the queueing disciplines
//! and times a probe, and a socket's [`Launcher`] goes on timing real packets.

mod faults;
mod launcher;
mod offset;
mod probe;
mod qdisc;
mod support;

pub(crate) use faults::{FaultLog, Faults};
pub(crate) use launcher::Launcher;
pub use support::{LaunchError, LaunchSupport};
