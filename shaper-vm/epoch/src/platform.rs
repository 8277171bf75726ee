//! What the loop needs from the machine that it runs on.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_engine::{Batch, Engine, TenantId};
use pacer_timing::{Clock, Nanos};

use crate::control::Control;
use crate::release::Staged;

/// A shaper's network, clock and control plane. No method may block.
pub trait Platform {
    /// A guest's shared memory.
    type Region: Deref<Target = [AtomicU64]>;
    /// A handle on the clock.
    type Clock: Clock;

    /// The clock.
    fn clock(&self) -> Self::Clock;

    /// Random bits, as [`Engine::prepare`] requires them.
    fn entropy(&mut self) -> u64;

    /// Hands the engine up to `limit` datagrams, and returns whether there was any input.
    fn receive(&mut self, engine: &mut Engine<Self::Region>, limit: usize) -> bool;

    /// Exchanges key agreement jobs with whoever runs them, and handles at most one request from the supervisor.
    /// Returns whether that calls for a batch.
    fn control(&mut self, engine: &mut Engine<Self::Region>, control: &mut Control) -> bool;

    /// Does all the work of sending a batch, short of letting the device see it. `None` if there is nothing to send.
    fn stage<'a>(&'a mut self, batch: &'a Batch, boundary: Nanos) -> Option<impl Staged + 'a>;

    /// Tells a guest that its region has news.
    fn wake_guest(&mut self, tenant: TenantId);

    /// Frees what a tenant held, now that [`Control::remove_tenant`] has taken it out of the engine.
    fn tenant_removed(&mut self, tenant: TenantId);
}
