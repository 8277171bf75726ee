//! Steps 3 and 4 of an epoch, interleaved.
//!
//! A cell comes from another core's cache or from memory, which takes nearly as long as sealing it. So while one
//! packet is sealed, a later one is filled, and the data of still later ones is prefetched.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_plan::Instant;
use slab::Slab;

use crate::Batch;
use crate::tenant::Tenant;

/// Packets that share a salt, which is drawn once all of them are filled. A VM that is restored from a snapshot
/// of before that draws a new salt, and one from after it can only seal the same bytes again.
const SALT_GROUP: usize = 16;
/// A cell is prefetched this many packets before it is filled, and its queue's words as many before that.
const PREFETCH_DISTANCE: u8 = 2;

pub(crate) fn fill_and_seal<M: Deref<Target = [AtomicU64]>>(
    tenants: &mut Slab<Tenant<M>>,
    batch: &mut Batch,
    boundary: Instant,
    mut entropy: impl FnMut() -> u64,
) {
    let (count, lead) = (batch.planned_count(), usize::from(PREFETCH_DISTANCE));
    let (mut salt, mut last, mut run) = (0, None, 0);
    for step in 0..count + 2 * lead + SALT_GROUP {
        let behind = |steps| step.checked_sub(steps).filter(|&at| at < count);
        if let Some((id, lane)) = batch.lane(step) {
            tenants[id.index()].port.prefetch_queue(lane);
        }
        if let Some(next @ (id, lane)) = behind(lead).and_then(|at| batch.lane(at)) {
            // Cells of the same lane that are not yet filled come before this one.
            run =
                if last.replace(next) == Some(next) { u32::from(PREFETCH_DISTANCE).min(run + 1) } else { 0 };
            tenants[id.index()].port.prefetch_cell(lane, run);
        }
        if let Some((id, planned, _)) = behind(2 * lead + SALT_GROUP - 1).map(|at| batch.planned(at)) {
            tenants[id.index()].prefetch_key(planned.tunnel);
        }
        if let Some(at) = behind(2 * lead + SALT_GROUP) {
            if at % SALT_GROUP == 0 {
                salt = entropy();
            }
            let (id, planned, packet) = batch.planned(at);
            tenants[id.index()].seal(planned, packet, salt, boundary);
        }
        if let Some((id, planned, packet)) = behind(2 * lead).map(|at| batch.planned(at)) {
            tenants[id.index()].fill(planned, packet);
        }
    }
}
