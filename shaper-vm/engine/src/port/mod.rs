//! A tenant's port: the engine's way to a guest's region, and the only code that reads secrets from it.
//!
//! The port fills packets that the planner has already fixed, and passes payloads and the planner's notices
//! to the guest. If anything goes wrong in filling a cell, the cell leaves as a dummy.

mod fill;
mod interval;
mod notify;

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use pacer_abi::{Fault, Geometry, Handle, Ledger, MEMO_BYTES, Nanos, Offer, ShaperEnd};
use pacer_plan::{Declassified, Instant, LaneId, MoreQuery, Subject, TunnelId};
use spin::mutex::SpinMutex;

pub(crate) use self::fill::Cell;
use self::interval::Interval;
pub(crate) use self::notify::PublicState;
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

/// While batches are filled, only the core of a lane's tunnel uses it. So plain loads and stores will do, and no lock is
/// contended. The same holds for a mailbox.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Lane {
    binding: Binding,
    /// How many of its cells have been sent.
    taken: AtomicU32,
    /// The number of the first loss that this guest was told of. Earlier ones were its predecessor's.
    first_repair: Option<u32>,
    /// When a payload last passed, in either direction, or 0.
    last_payload: AtomicU64,
    /// The edition of the standby cell, if the last slot carried that.
    standby: SpinMutex<Option<u16>>,
    /// Whether a gate has been shown that it is not in use.
    is_marked_unused: bool,
}

#[derive(Debug, Default)]
struct Mailbox {
    binding: Binding,
    /// The edition of the memo that was last sent.
    sent: SpinMutex<Option<u32>>,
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
    /// What filling found wrong with the guest, which is cut off once all cores have finished.
    fault: SpinMutex<Option<Fault>>,
}

impl<M: Deref<Target = [AtomicU64]>> Port<M> {
    pub(crate) fn new(end: ShaperEnd<M>, guest_delay: Nanos, interval: Option<Nanos>) -> Self {
        let geometry = end.geometry();
        Self {
            end,
            now: Instant(0),
            guest_delay,
            lanes: (0..geometry.lanes).map(|_| Lane::default()).collect(),
            mailboxes: (0..geometry.tunnels).map(|_| Mailbox::default()).collect(),
            announced: 0,
            interval: interval.map(|period| Interval::new(period, &geometry)),
            fault: None.into(),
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
        self.interval.as_ref().is_none_or(|interval| interval.is_crossing)
    }

    /// Whether the guest is in a mitigation domain.
    #[inline]
    pub(crate) fn is_gated(&self) -> bool {
        self.interval.as_ref().is_some_and(|interval| interval.is_gated)
    }

    /// Ends a crossing, once all else has been published. A gate reads the region later, at a time that depends on its host, and
    /// must find it as it is now.
    pub(crate) fn end_crossing(&mut self, mask: Mask<'_>) {
        let Some(&Interval { period, crossed, is_gated, .. }) = self.interval.as_ref() else { return };
        let Geometry { lanes, tunnels, .. } = self.end.geometry();
        if is_gated {
            for lane in 0..lanes {
                let is_in_use = self.lane(LaneId(lane)).is_some();
                // An unused lane is marked once, so that the work follows the number of exchanges.
                if !core::mem::replace(&mut self.lanes[lane as usize].is_marked_unused, !is_in_use)
                    || is_in_use
                {
                    mask.hide(mask::WORDS, || self.end.mark_lane(lane, is_in_use));
                }
            }
            for tunnel in 0..tunnels {
                if self.mailbox(TunnelId(tunnel)).is_some() {
                    mask.hide(mask::WORDS, || self.end.mark_memo(tunnel));
                }
            }
        }
        mask.hide(mask::WORDS, || self.end.end_crossing(period, crossed));
    }

    /// Moves to the epoch at `now`. At a boundary of the interval, it takes a snapshot of what the guest has queued.
    pub(crate) fn advance(&mut self, now: Instant, mask: Mask<'_>) {
        self.now = now;
        let Some(mut interval) = self.interval.take() else { return };
        interval.advance(now, || mask.hide(mask::WORDS, || self.end.answered()));
        if interval.is_crossing {
            if interval.is_gated {
                mask.hide(mask::WORDS, || self.end.take_read_events());
            }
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

    /// Lets the guest see this epoch's events.
    pub(crate) fn publish(&mut self) {
        if let Some(fault) = self.fault.get_mut().take() {
            self.end.cut_off(fault);
        }
        self.end.set_clock(self.now.0);
        self.end.publish();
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
        let state = &port.lanes[lane.index()];
        let (taken, last_payload) = (state.taken.load(Relaxed), state.last_payload.load(Relaxed));
        let lingers = || linger > 0 && last_payload > 0 && port.now < Instant(last_payload) + linger;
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
