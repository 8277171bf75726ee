//! The Pacer shaper's logic: tenants, handshakes, the port to each guest's region, and sealing.
//!
//! The engine does no I/O and reads no clock. Its caller, the epoch loop of the hosted shaper, the unikernel or the
//! simulator, feeds it datagrams and asks it for one batch per epoch:
//!
//! 1. [`Engine::receive`] authenticates each datagram and updates the windows.
//! 2. [`Engine::prepare`] *plans* the slots that are due, *fills* each with the guest's next cell or a dummy,
//!    and *seals* them.
//! 3. The caller releases the [`Batch`] at the epoch's boundary, however long step 2 took.
//!
//! With several tenants or several cores, the caller takes step 2 in parts: [`Engine::plan`], then
//! [`Engine::fill_and_seal`] on every core at once, then [`Engine::publish`]. A [`Mask`] hides tenants from each other.
//!
//! The security argument rests on one split. The crate `pacer-plan` decides the time, size and destination of every
//! cell and note, and cannot name a region. The `port` module reads the regions, and decides only what goes inside
//! packets that are already planned. The only other packets are handshakes, which the `handshake` module decides
//! from the configuration, the network and the guest's commands.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod allowance;
mod batch;
mod config;
mod deadlines;
mod directory;
mod engine;
mod footprint;
mod handshake;
mod header_key;
mod keys;
mod mask;
#[cfg(test)]
mod model;
mod pipeline;
mod port;
mod tenant;
pub mod wire;

pub use batch::{Batch, Packet};
pub use config::{Config, ConfigError, TenantConfig};
pub use deadlines::Miss;
pub use engine::{Engine, KEY_STACK, TenantId};
#[cfg(feature = "hostile")]
pub use handshake::hostile::run as run_hostile_peer;
pub use handshake::{Job, Outcome, PortChange};
pub use mask::{Mask, Stopwatch};
pub use pacer_plan::MAX_CORES;
pub use wire::{DEFAULT_CELL_SIZE, HANDSHAKE_SIZE, MAX_CELL_SIZE, MIN_CELL_SIZE, NOTE_SIZE, payload_size};
