//! Steps 3 and 4 of an epoch: filling and sealing one core's batch.
//!
//! A cell comes from another core's cache or from memory, which takes nearly as long as sealing it. So while one
//! packet is sealed, a later one is filled, and the data of still later ones is prefetched. Under a mask that would
//! mix one tenant's secret work with another's, so each tenant's packets are then filled in a turn of their own.

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_cpu::prefetch;
use pacer_plan::{Instant, Source};
use slab::Slab;

use crate::batch::{Entry, KeyEvent};
use crate::handshake::Session;
use crate::tenant::Tenant;
use crate::{Batch, Mask, mask};

/// Packets that share a salt, which is drawn once all of them are filled. A VM that is restored from a snapshot
/// of before that draws a new salt, and one from after it can only seal the same bytes again.
const SALT_GROUP: usize = 16;

// How many steps after its queue's words were prefetched a packet's cell is claimed, copied and sealed.
const CLAIM: usize = 3;
const COPY: usize = CLAIM + 2;
const SEAL: usize = COPY + SALT_GROUP - 1;

struct Pipeline<'a, M, E> {
    tenants: &'a Slab<Tenant<M>>,
    bytes: &'a mut [u8],
    key_events: &'a mut Vec<(usize, KeyEvent)>,
    boundary: Instant,
    entropy: E,
}

/// Not inlined, so that its caller can wipe the stack that it has used.
#[inline(never)]
pub(crate) fn fill_and_seal<M: Deref<Target = [AtomicU64]>>(
    tenants: &Slab<Tenant<M>>,
    batch: &mut Batch,
    entropy: impl FnMut() -> u64,
    mask: Mask<'_>,
) {
    let boundary = batch.boundary;
    let (entries, bytes, key_events) = batch.split();
    let mut pipeline = Pipeline { tenants, bytes, key_events, boundary, entropy };
    if mask.0.is_none() {
        return pipeline.run::<true, true>(entries);
    }
    for turn in entries.chunk_by(|a, b| a.tenant == b.tenant) {
        let allowance = |entry: &Entry| {
            let is_repair = entry.slot.is_some_and(|slot| slot.source != Source::Fresh);
            mask::copy(entry.len()) + if is_repair { mask::SEARCH } else { 0 }
        };
        mask.hide(turn.iter().map(allowance).sum(), || pipeline.run::<true, false>(turn));
        mask.end_turn();
    }
    pipeline.run::<false, true>(entries);
}

impl<M: Deref<Target = [AtomicU64]>, E: FnMut() -> u64> Pipeline<'_, M, E> {
    #[inline]
    fn run<const FILLS: bool, const SEALS: bool>(&mut self, entries: &[Entry]) {
        let Self { tenants, bytes, key_events, boundary, entropy } = self;
        let (mut salt, mut claimed) = (0, [None; COPY - CLAIM]);
        for step in 0..entries.len() + if SEALS { SEAL } else { COPY } {
            let behind = |steps, is_wanted: bool| {
                let entry = entries.get(step.wrapping_sub(steps)).filter(|_| is_wanted)?;
                Some((&tenants[entry.tenant], entry))
            };
            // Locking waits for all earlier stores. So it comes first, and this step's stores drain during the seal.
            let sealing = behind(SEAL, SEALS)
                .map(|(tenant, entry)| (tenant, entry, tenant.session(entry.tunnel).lock()));
            if let Some((tenant, Entry { slot: Some(slot), .. })) = behind(0, FILLS) {
                tenant.port.prefetch_queue(slot.lane);
            }
            let next =
                behind(CLAIM, FILLS).and_then(|(tenant, entry)| tenant.port.claim(entry.slot.as_ref()?));
            next.inspect(|cell| prefetch(*cell));
            let cell = core::mem::replace(&mut claimed[step % (COPY - CLAIM)], next);
            if let Some((tenant, entry)) = behind(COPY, FILLS) {
                tenant.fill(entry, cell, entry.of(bytes));
            }
            if let Some((tenant, entry)) = behind(SEAL - 1, SEALS) {
                Session::prefetch(tenant.session(entry.tunnel));
            }
            if let Some((tenant, entry, mut session)) = sealing {
                if (step - SEAL).is_multiple_of(SALT_GROUP) {
                    salt = entropy();
                }
                let report = |event| key_events.push((entry.tenant, event));
                tenant.seal(&mut session, entry, entry.of(bytes), (salt, *boundary), report);
            }
        }
    }
}
