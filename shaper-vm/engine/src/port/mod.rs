//! A tenant's port: the engine's way to a guest's region, and the only code that reads secrets from it.
//!
//! The port fills packets that the planner has already fixed, and passes payloads and the planner's notices
//! to the guest. If anything goes wrong in filling a cell, the cell leaves as a dummy.

mod interval;
mod notify;

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Handle, Ledger, MEMO_BYTES, Nanos, Offer, ShaperEnd};
use pacer_cpu::{claim_word, prefetch, prefetch_word};
use pacer_plan::{Declassified, Instant, Label, LaneId, MoreQuery, Source, Subject, TunnelId};

use self::interval::Interval;
pub(crate) use self::notify::PublicState;
use crate::wire::Content;
use crate::{Mask, mask};

/// Whether the guest knows of a lane or a mailbox, and under which serial.
#[derive(Clone, Copy, Debug, Default)]
struct Binding {
    serial: u32,
    /// The guest's incarnation that was told, or 0.
    told: u32,
}

impl Binding {
    fn next(self, incarnation: u32) -> Self {
        Self { serial: self.serial.wrapping_add(1).max(1), told: incarnation }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    binding: Binding,
    /// How many of its cells have been sent.
    taken: u32,
    /// The number of the first loss that this guest was told of. Earlier ones were its predecessor's.
    first_repair: Option<u32>,
    /// When a payload last passed, in either direction.
    last_payload: Option<Instant>,
    /// The edition of the standby cell, if the last slot carried that.
    standby: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mailbox {
    binding: Binding,
    /// The edition of the memo that was last sent.
    sent: Option<u32>,
}

#[derive(Debug)]
pub(crate) struct Port<M> {
    pub(crate) end: ShaperEnd<M>,
    /// The boundary being prepared, or the arrival time of the packet being read.
    pub(crate) now: Instant,
    guest_delay: Nanos,
    lanes: Vec<Lane>,
    mailboxes: Vec<Mailbox>,
    /// The next tunnel to announce since the guest attached.
    announced: usize,
    interval: Option<Interval>,
}

impl<M: Deref<Target = [AtomicU64]>> Port<M> {
    pub(crate) fn new(end: ShaperEnd<M>, guest_delay: Nanos, interval: Option<Nanos>) -> Self {
        let geometry = end.geometry();
        Self {
            end,
            now: Instant(0),
            guest_delay,
            lanes: vec![Lane::default(); geometry.lanes as usize],
            mailboxes: vec![Mailbox::default(); geometry.tunnels as usize],
            announced: 0,
            interval: interval.map(|period| Interval::new(period, &geometry)),
        }
    }

    /// The next boundary of the tenant's interval, if it has one.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.interval.as_ref().map(Interval::next_due)
    }

    /// What the interval's boundaries have been charged.
    pub(crate) fn ledger(&self) -> Ledger {
        self.interval.as_ref().map(|interval| interval.ledger).unwrap_or_default()
    }

    /// Whether data may cross between the guest and its tunnels in this epoch.
    pub(crate) fn is_crossing(&self) -> bool {
        self.interval.as_ref().is_none_or(|interval| interval.is_boundary)
    }

    /// Moves to the epoch at `now`. At a boundary of the interval, it takes a snapshot of what the guest has queued.
    pub(crate) fn advance(&mut self, now: Instant, mask: Mask<'_>) {
        self.now = now;
        let Some(mut interval) = self.interval.take() else { return };
        interval.advance(now);
        if interval.is_boundary {
            for (lane, offer) in (0..).map(LaneId).zip(&mut interval.offers) {
                let read = |lane| mask.hide(mask::WORDS, || self.end.offer(lane));
                *offer = self.lane(lane).map(read).unwrap_or_default();
            }
            for (tunnel, memo) in (0..).map(TunnelId).zip(&mut interval.memos) {
                let mut text = [0; MEMO_BYTES];
                let read = |tunnel| mask.hide(mask::WORDS, || self.end.read_memo(tunnel, None, &mut text));
                *memo = self.mailbox(tunnel).and_then(read).map(|edition| (edition, text));
            }
        }
        self.interval = Some(interval);
    }

    /// What a lane had on offer at the last boundary, if the tenant has an interval.
    #[inline]
    fn offer(&self, lane: LaneId) -> Option<Offer> {
        Some(self.interval.as_ref()?.offers[lane.index()])
    }

    /// Prefetches the queue's words that point to a lane's next cell.
    #[inline]
    pub(crate) fn prefetch_queue(&self, lane: LaneId) {
        if let Some([read, written]) = self.end.words_ahead(lane.0, self.lanes[lane.index()].taken) {
            read.into_iter().for_each(prefetch_word);
            written.into_iter().for_each(claim_word);
        }
    }

    /// Prefetches the cell that a lane has after its next `skip`.
    #[inline]
    pub(crate) fn prefetch_cell(&self, lane: LaneId, skip: u32) {
        let position = self.lanes[lane.index()].taken.wrapping_add(skip);
        if let Some(cell) = self.lane(lane).and_then(|handle| self.end.cell_ahead(handle, position)) {
            prefetch(cell);
        }
    }

    /// Fills a cell's payload, which follows its label.
    #[inline]
    pub(crate) fn fill_cell(
        &mut self,
        tunnel: TunnelId,
        lane: LaneId,
        label: &Label,
        source: Source,
        payload: &mut [u8],
    ) -> Content {
        if let Some(handle) = self.lane(lane) {
            let offer = self.offer(lane);
            let state = &mut self.lanes[lane.index()];
            match source {
                Source::Fresh
                    if offer.is_none_or(|offer| includes(offer.queued, state.taken))
                        && self.end.take(handle, state.taken, label.slot, payload) =>
                {
                    (state.taken, state.last_payload) = (state.taken.wrapping_add(1), Some(self.now));
                    return Content::Payload;
                }
                Source::Fresh if label.last && offer.is_none() => {
                    state.standby = self.end.take_standby(handle, state.taken, payload);
                    if state.standby.is_some() {
                        return Content::Payload;
                    }
                }
                Source::Repair(number)
                    if state.first_repair.is_some_and(|first| !includes(Some(first), number))
                        && offer.is_none_or(|offer| includes(offer.repairs, number))
                        && self.end.take_repair(handle, number, payload) =>
                {
                    return Content::Payload;
                }
                // A guest that is late with its answer should not cost the flow.
                Source::Repair(_) if offer.is_none() => {
                    let was_standby = label.last && state.standby.is_some();
                    if was_standby && self.end.take_standby(handle, state.taken, payload) == state.standby
                        || self.end.retake(handle, state.taken, label.slot, payload)
                    {
                        return Content::Payload;
                    }
                }
                _ => {}
            }
        }
        // Only one dummy carries each edition of a memo, since dummies are frequent. Every note repeats it.
        self.fill_memo(tunnel, self.mailboxes[tunnel.index()].sent, payload)
    }

    /// Writes the tunnel's memo to `space`, unless there is none or it is the edition `except`. It zeroes the rest.
    #[inline]
    pub(crate) fn fill_memo(&mut self, tunnel: TunnelId, except: Option<u32>, space: &mut [u8]) -> Content {
        if let Some(handle) = self.mailbox(tunnel)
            && let Some((text, rest)) = space.split_first_chunk_mut::<MEMO_BYTES>()
            && let Some(edition) = self.read_memo(handle, except, text)
        {
            self.end.memo_left(handle, edition);
            self.mailboxes[tunnel.index()].sent = Some(edition);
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

    /// A tunnel's mailbox, if the attached guest knows of it.
    #[inline]
    pub(crate) fn mailbox(&self, tunnel: TunnelId) -> Option<Handle> {
        self.handle(tunnel.0, self.mailboxes.get(tunnel.index())?.binding)
    }

    #[inline]
    fn lane(&self, lane: LaneId) -> Option<Handle> {
        self.handle(lane.0, self.lanes.get(lane.index())?.binding)
    }

    #[inline]
    fn handle(&self, index: u32, binding: Binding) -> Option<Handle> {
        (self.end.incarnation() == Some(binding.told)).then_some(Handle { index, serial: binding.serial })
    }
}

/// A port as the planner sees it.
pub(crate) struct MaskedPort<'a, M>(pub(crate) &'a Port<M>, pub(crate) Mask<'a>);

impl<M: Deref<Target = [AtomicU64]>> Declassified for MaskedPort<'_, M> {
    fn indicator(&self, lane: LaneId) -> Option<u32> {
        let Self(port, mask) = self;
        let handle = port.lane(lane)?;
        let read = || mask.hide(mask::WORDS, || port.end.indicator(handle));
        port.offer(lane).map_or_else(read, |offer| offer.indicator)
    }

    fn more(&self, &MoreQuery { subject, linger, .. }: &MoreQuery) -> bool {
        let Self(port, mask) = self;
        let lane = match subject {
            Subject::Lane(lane) => lane,
            Subject::Tunnel(tunnel) => {
                return mask
                    .hide(mask::WORDS, || port.mailbox(tunnel).is_some_and(|t| port.end.tunnel_more(t)));
            }
        };
        let Lane { taken, last_payload, .. } = port.lanes[lane.index()];
        let lingers =
            || linger > 0 && last_payload.is_some_and(|last_payload| port.now < last_payload + linger);
        let waits = |handle| match port.offer(lane) {
            Some(offer) => offer.more || includes(offer.queued, taken),
            None => port.end.more(handle, taken),
        };
        mask.hide(mask::WORDS, || port.lane(lane).is_some_and(|handle| lingers() || waits(handle)))
    }
}

/// Whether a count, which wraps, includes the entry at `position`.
#[inline]
fn includes(count: Option<u32>, position: u32) -> bool {
    count.is_some_and(|count| count.wrapping_sub(position).cast_signed() > 0)
}
