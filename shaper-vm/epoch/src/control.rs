//! What a platform's control plane may see and ask of the loop.

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_engine::{Engine, TenantId};
use pacer_timing::Nanos;

/// The longest that a departing tenant waits for its closing notes to find room in a batch.
const LINGER: Nanos = 200_000_000;

/// The loop's public counters, and the tenants that it is removing.
#[derive(Debug, Default)]
pub struct Control {
    /// Batches prepared, empty ones included.
    pub epochs: u64,
    /// Those of them that were late or in which a tenant's turn overran, each of which is in the leak ledger.
    pub missed: u64,
    /// The margin now.
    pub margin: Nanos,
    /// Each with the time by which it goes, whether or not its peers have been told.
    pub(crate) departing: Vec<(TenantId, Nanos)>,
}

impl Control {
    /// Closes a tenant's tunnels, and removes it once its closing notes have left.
    pub fn remove_tenant<M: Deref<Target = [AtomicU64]>>(
        &mut self,
        engine: &mut Engine<M>,
        tenant: TenantId,
        now: Nanos,
    ) {
        engine.close_tunnels(tenant);
        self.departing.push((tenant, now + LINGER));
    }
}

/// Allows a periodic check or a log line at most once in `PERIOD` nanoseconds.
#[derive(Debug, Default)]
pub struct RateLimit<const PERIOD: Nanos>(Nanos);

impl<const PERIOD: Nanos> RateLimit<PERIOD> {
    /// Whether it is allowed now. If so, the next period starts.
    pub fn allows(&mut self, now: Nanos) -> bool {
        let allowed = now >= self.0;
        if allowed {
            self.0 = now + PERIOD;
        }
        allowed
    }
}
