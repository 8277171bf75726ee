//! Steps 3 and 4 of an epoch: filling and sealing.
//!
//! A cell comes from another core's cache or from memory, which takes nearly as long as sealing it. So while one
//! packet is sealed, a later one is filled, and the data of still later ones is prefetched. Under a mask that would
//! mix one tenant's secret work with another's, so each tenant's packets are then filled in a turn of their own.

use core::ops::{Deref, Range};
use core::sync::atomic::AtomicU64;

use pacer_plan::{Form, Instant, Source};
use slab::Slab;

use crate::tenant::Tenant;
use crate::{Batch, Mask, mask};

/// Packets that share a salt, which is drawn once all of them are filled. A VM that is restored from a snapshot
/// of before that draws a new salt, and one from after it can only seal the same bytes again.
const SALT_GROUP: usize = 16;
/// A cell is prefetched this many packets before it is filled, and its queue's words as many before that.
const PREFETCH_DISTANCE: u8 = 2;

pub(crate) struct Pipeline<'a, M, E> {
    pub(crate) tenants: &'a mut Slab<Tenant<M>>,
    pub(crate) batch: &'a mut Batch,
    pub(crate) boundary: Instant,
    pub(crate) entropy: E,
}

impl<M: Deref<Target = [AtomicU64]>, E: FnMut() -> u64> Pipeline<'_, M, E> {
    pub(crate) fn fill_and_seal(mut self, mask: Mask<'_>) {
        let count = self.batch.planned_count();
        if mask.0.is_none() {
            return self.run::<true, true>(0..count);
        }
        let mut turn = 0..0;
        while turn.end < count {
            let (owner, mut allowance) = (self.batch.planned(turn.end).0, 0);
            turn.start = turn.end;
            while turn.end < count
                && let (id, planned, _) = self.batch.planned(turn.end)
                && id == owner
            {
                let is_repair = matches!(planned.form, Form::Cell { source: Source::Repair(_), .. });
                allowance += mask::copy(planned.size) + if is_repair { mask::SEARCH } else { 0 };
                turn.end += 1;
            }
            mask.hide(allowance, || self.run::<true, false>(turn.clone()));
            mask.end_turn();
        }
        self.run::<false, true>(0..count);
    }

    #[inline]
    fn run<const FILL: bool, const SEAL: bool>(&mut self, packets: Range<usize>) {
        let Self { tenants, batch, boundary, entropy } = self;
        let lead = usize::from(PREFETCH_DISTANCE);
        let (mut salt, mut last, mut run) = (0, None, 0);
        for step in packets.start..packets.end + 2 * lead + SALT_GROUP {
            let behind = |steps| step.checked_sub(steps).filter(|at| packets.contains(at));
            if FILL && let Some((id, lane)) = behind(0).and_then(|at| batch.lane(at)) {
                tenants[id.index()].port.prefetch_queue(lane);
            }
            if FILL && let Some(next @ (id, lane)) = behind(lead).and_then(|at| batch.lane(at)) {
                // Cells of the same lane that are not yet filled come before this one.
                run = if last.replace(next) == Some(next) {
                    u32::from(PREFETCH_DISTANCE).min(run + 1)
                } else {
                    0
                };
                tenants[id.index()].port.prefetch_cell(lane, run);
            }
            if SEAL
                && let Some((id, planned, _)) = behind(2 * lead + SALT_GROUP - 1).map(|at| batch.planned(at))
            {
                tenants[id.index()].prefetch_key(planned.tunnel);
            }
            if SEAL && let Some(at) = behind(2 * lead + SALT_GROUP) {
                if at % SALT_GROUP == 0 {
                    salt = entropy();
                }
                let (id, planned, packet) = batch.planned(at);
                tenants[id.index()].seal(planned, packet, salt, *boundary);
            }
            if FILL && let Some((id, planned, packet)) = behind(2 * lead).map(|at| batch.planned(at)) {
                tenants[id.index()].fill(planned, packet);
            }
        }
    }
}
