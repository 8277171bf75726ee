//! What the loop needs from the machine that it runs on.

use core::net::SocketAddr;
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

    /// What [`wake_guests`](Self::wake_guests) may take on a shared shaper, with room to spare.
    const WAKE_TIME: Nanos = 0;

    /// The clock.
    fn clock(&self) -> Self::Clock;

    /// Random bits, as [`Engine::prepare`] requires them.
    fn entropy(&mut self) -> u64;

    /// Passes up to `limit` datagrams to `deliver`, which is [`Engine::receive`]. If there was any input, returns when
    /// a punctual shaper would first have seen it.
    fn receive(
        &mut self,
        limit: usize,
        deliver: impl FnMut(TenantId, SocketAddr, &mut [u8], Nanos) -> bool,
    ) -> Option<Nanos>;

    /// Exchanges key agreement jobs with whoever runs them, and handles at most one request from the supervisor.
    /// Returns whether that calls for a batch.
    fn control(&mut self, engine: &mut Engine<Self::Region>, control: &mut Control) -> bool;

    /// Does all the work of sending a batch, short of letting the device see it. `None` if there is nothing to send.
    fn stage<'a>(&'a mut self, batch: &'a Batch, boundary: Nanos) -> Option<impl Staged + 'a>;

    /// Tells guests that their regions have news.
    fn wake_guests(&mut self, tenants: impl Iterator<Item = TenantId>);

    /// Frees what a tenant held, now that [`Control::remove_tenant`] has taken it out of the engine.
    fn tenant_removed(&mut self, tenant: TenantId);
}
