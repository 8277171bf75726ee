//! What the loop needs from the machine that it runs on.

use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_engine::{Batch, Engine, TenantId};
use pacer_timing::{Clock, Nanos};

use crate::control::Control;
use crate::release::Release;

/// A shaper's network, clock, cores and control plane. No method may block, but to wait for the other cores.
pub trait Platform {
    /// A guest's shared memory.
    type Region: Deref<Target = [AtomicU64]> + Sync;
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

    /// Has each transmitter core call `job` with its item, its clock and its [`entropy`](Self::entropy), and waits for all.
    /// A core whose item is `None` is left alone. The default is for a platform with one core.
    fn fork<T: Send>(
        &mut self,
        items: impl Iterator<Item = Option<T>>,
        job: impl Fn(T, Self::Clock, &mut dyn FnMut() -> u64) + Sync,
    ) {
        items.flatten().for_each(|item| job(item, self.clock(), &mut || self.entropy()));
    }

    /// Has each core that has something to send stage its batch on its own queue, and pass that to its
    /// [`Release::run`]. Waits for all.
    fn send(&mut self, batches: &[Batch], releases: &mut [Release], boundary: Nanos);

    /// Tells guests that their regions have news.
    fn wake_guests(&mut self, tenants: impl Iterator<Item = TenantId>);

    /// Frees what a tenant held, now that [`Control::remove_tenant`] has taken it out of the engine.
    fn tenant_removed(&mut self, tenant: TenantId);
}
