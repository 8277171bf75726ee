//! From the guest to the shaper: what goes inside each planned packet. Every transmitter core runs this at once.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use pacer_abi::{Fault, Handle, MEMO_BYTES};
use pacer_cpu::{claim_word, copy_shared, prefetch_word};
use pacer_plan::{LaneId, Source, TunnelId};

use super::{Port, includes};
use crate::batch::Slot;
use crate::wire::Content;

/// A cell buffer in the region.
pub(crate) type Cell<'a> = &'a [AtomicU64];

impl<M: Deref<Target = [AtomicU64]>> Port<M> {
    /// Prefetches the words that [`claim`](Self::claim) will use.
    #[inline]
    pub(crate) fn prefetch_queue(&self, lane: LaneId) {
        if let Some([read, written]) =
            self.end.words_ahead(lane.0, self.lanes[lane.index()].taken.load(Relaxed))
        {
            read.into_iter().for_each(prefetch_word);
            written.into_iter().for_each(claim_word);
        }
    }

    /// Takes the next cell from the lane of a fresh slot, if the guest has queued one.
    #[inline]
    pub(crate) fn claim(&self, slot: &Slot) -> Option<Cell<'_>> {
        let Slot { lane, label, source: Source::Fresh } = *slot else { return None };
        let (handle, state) = (self.lane(lane)?, &self.lanes[lane.index()]);
        let position = state.taken.load(Relaxed);
        if self.offer(lane).is_some_and(|offer| !includes(offer.queued, position)) {
            return None;
        }
        let cell = self.unless_faulty(self.end.queued_cell(handle, position))?;
        self.end.write_receipt(handle, position, label.slot);
        state.taken.store(position.wrapping_add(1), Relaxed);
        state.last_payload.store(self.now.0, Relaxed);
        Some(cell)
    }

    /// Fills a cell's payload, which follows its label, with what was claimed for it or else with what there is.
    #[inline]
    pub(crate) fn fill_cell(
        &self,
        tunnel: TunnelId,
        slot: &Slot,
        claimed: Option<Cell<'_>>,
        payload: &mut [u8],
    ) -> Content {
        if let Some(cell) = claimed {
            copy_shared(cell, payload);
            return Content::Payload;
        }
        if self.fill_unclaimed(slot, payload).is_some() {
            return Content::Payload;
        }
        // Only one dummy carries each edition of a memo, since dummies are frequent. Every note repeats it.
        self.fill_memo(tunnel, false, payload)
    }

    /// Copies the standby cell into a last slot, or a lost cell into its replacement.
    fn fill_unclaimed(&self, &Slot { lane, label, source }: &Slot, payload: &mut [u8]) -> Option<()> {
        let (handle, state, offer) = (self.lane(lane)?, &self.lanes[lane.index()], self.offer(lane));
        let taken = state.taken.load(Relaxed);
        let Source::Repair(number) = source else {
            let standby =
                (label.last && offer.is_none()).then(|| self.end.take_standby(handle, taken, payload))?;
            *state.standby.lock() = standby;
            return standby.map(drop);
        };
        if state.first_repair.is_some_and(|first| !includes(Some(first), number))
            && offer.is_none_or(|offer| includes(offer.repairs, number))
            && let Some(cell) = self.unless_faulty(self.end.repair_cell(handle, number))
        {
            copy_shared(cell, payload);
            return Some(());
        }
        // Only a gate keeps a queued cell from changing, and it passes on no repairs.
        if offer.is_some() && !self.is_gated() {
            return None;
        }
        // A guest that is late with its answer should not cost the flow.
        let standby = state.standby.lock().filter(|_| label.last);
        if standby.is_none() || self.end.take_standby(handle, taken, payload) != standby {
            copy_shared(self.unless_faulty(self.end.sent_cell(handle, taken, label.slot))?, payload);
        }
        Some(())
    }

    /// Writes the tunnel's memo to `space`, unless there is none, or it has left already and is not to be repeated. It
    /// zeroes the rest.
    #[inline]
    pub(crate) fn fill_memo(&self, tunnel: TunnelId, repeats: bool, space: &mut [u8]) -> Content {
        let mut sent = self.mailboxes[tunnel.index()].sent.lock();
        if let Some(handle) = self.mailbox(tunnel)
            && let Some((text, rest)) = space.split_first_chunk_mut::<MEMO_BYTES>()
            && let Some(edition) = self.read_memo(handle, sent.filter(|_| !repeats), text)
        {
            self.end.write_memo_receipt(handle, edition);
            *sent = Some(edition);
            rest.fill(0);
            return Content::Memo;
        }
        space.fill(0);
        Content::Empty
    }

    #[inline]
    fn read_memo(&self, tunnel: Handle, except: Option<u32>, text: &mut [u8; MEMO_BYTES]) -> Option<u32> {
        let Some(interval) = &self.interval else { return self.end.read_memo(tunnel, except, text) };
        let (edition, snapshot) = interval.memos[tunnel.index as usize].as_ref()?;
        *text = *snapshot;
        Some(*edition).filter(|&edition| except != Some(edition))
    }

    #[inline]
    fn unless_faulty<'a>(&self, found: Result<Option<Cell<'a>>, Fault>) -> Option<Cell<'a>> {
        found.inspect_err(|&fault| _ = self.fault.lock().get_or_insert(fault)).ok()?
    }
}
