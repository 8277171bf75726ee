//! Loss detection (RFC 9002, section 6), and the limits that congestion control puts on sending. Neither can tell a dummy
//! from a payload.
//!
//! It deviates from the RFC in these ways:
//!
//! - A probe timeout declares the oldest cell in flight lost, and the first declares all of a short tail lost. Only a
//!   schedule or a loss may cause a cell, so a probe has to be a replacement slot.
//! - Persistent congestion is three probe timeouts in a row, not a span of losses, since each timeout is a loss.
//! - The backoff is capped, so that a path that comes back is noticed soon.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use pacer_vocabulary::{Congestion, MICROS, Nanos, SECONDS};

use crate::ack_frequency::CELLS_PER_NOTE;
use crate::congestion::{
    Acknowledged, Controller, DeliveryState, MAXIMUM_WINDOW, Pacer, RateSampler, controller,
};
use crate::reordering::Reordering;
use crate::rtt::RttEstimator;
use crate::{Ack, Instant, LaneId};

/// Section 6.1.1.
const PACKET_THRESHOLD: u64 = 3;
/// Section 7.6.1.
const PERSISTENT_CONGESTION_THRESHOLD: u32 = 3;
const MAX_BACKOFF: Nanos = 2 * SECONDS;
/// The most cells that one probe timeout replaces. To find their loss by a probe would cost another round trip.
const SHORT_TAIL: u32 = 8;
/// The records of cells that a tunnel may keep, however few lanes it has.
pub(crate) const MIN_RECORDS: usize = 64;

/// Which slot a cell was sent in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) lane: LaneId,
    pub(crate) slot: u64,
}

/// What became of a cell in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Acked(Slot),
    Lost(Slot),
}

impl Delivery {
    pub(crate) fn lane(self) -> LaneId {
        let (Self::Acked(slot) | Self::Lost(slot)) = self;
        slot.lane
    }
}

#[derive(Debug)]
pub(crate) struct SentCell {
    time: Instant,
    lane: LaneId,
    /// [`RESOLVED`](Self::RESOLVED) once it is acknowledged or lost. An `Option` would make the record a quarter larger.
    slot: u64,
    state: DeliveryState,
}

impl SentCell {
    const RESOLVED: u64 = u64::MAX;

    /// Takes it out of flight, and returns its slot unless it was out already.
    #[inline]
    fn resolve(&mut self) -> Option<Slot> {
        let slot = core::mem::replace(&mut self.slot, Self::RESOLVED);
        (slot != Self::RESOLVED).then_some(Slot { lane: self.lane, slot })
    }
}

/// One tunnel's cells in flight.
#[derive(Debug)]
pub(crate) struct Recovery {
    sent: VecDeque<SentCell>,
    /// The most that it may hold: a power of two. It also holds the cells that have overtaken its first, and a peer
    /// could make those many more than are in flight.
    max_records: usize,
    surplus: usize,
    /// The number of the first cell in `sent`.
    first: u64,
    /// One more than the largest number acknowledged.
    acked_end: u64,
    in_flight: u32,
    /// The controller's, and room for the cells whose acknowledgement the peer may be holding.
    window: u32,
    /// The number of the next cell, when the window last held one back.
    window_limited: Option<u64>,
    pacer: Pacer,
    sampler: RateSampler,
    /// The last time that a cell left or a probe timeout expired. The next probe timeout counts from it.
    pto_start: Instant,
    /// Probe timeouts since a cell was last acknowledged.
    pto_count: u32,
    /// Whether one cell may leave although the window is closed.
    probe: bool,
    pub(crate) rtt: RttEstimator,
    reordering: Reordering,
    congestion: Congestion,
    controller: Box<dyn Controller>,
}

impl Recovery {
    pub(crate) fn new(rtt: RttEstimator, congestion: Congestion, cell_size: usize, epoch: Nanos) -> Self {
        let controller = controller(congestion, cell_size, 0);
        Self {
            sent: VecDeque::new(),
            max_records: MIN_RECORDS,
            surplus: 0,
            first: 0,
            acked_end: 0,
            in_flight: 0,
            window: controller.window(),
            window_limited: None,
            pacer: Pacer::new(epoch),
            sampler: RateSampler::default(),
            pto_start: Instant(0),
            pto_count: 0,
            probe: false,
            rtt,
            reordering: Reordering::default(),
            congestion,
            controller,
        }
    }

    /// Allows records for this many cells in flight. Otherwise every tunnel could come to hold enough for all lanes.
    /// It keeps the room that it has beyond that, if this is no more than `spare`.
    pub(crate) fn limit_records(&mut self, cells: usize, spare: usize) {
        self.max_records = cells.max(MIN_RECORDS).next_power_of_two();
        let surplus = self.sent.capacity().saturating_sub(self.max_records);
        self.surplus = if surplus <= spare { surplus } else { 0 };
        self.shrink();
    }

    /// The room for records that it has kept beyond its limit.
    pub(crate) fn surplus(&self) -> usize {
        self.surplus
    }

    /// Swaps the memory for its records, while it has nothing in flight.
    pub(crate) fn replace_records(&mut self, records: VecDeque<SentCell>) -> VecDeque<SentCell> {
        debug_assert!(self.is_idle());
        self.first = self.next_number();
        self.sent.clear();
        core::mem::replace(&mut self.sent, records)
    }

    /// Whether one cell that is not acknowledged keeps the records of exchanges that have ended since.
    fn has_too_many_records(&self) -> bool {
        self.sent.len() > self.max_records + self.surplus
    }

    fn shrink(&mut self) {
        self.sent.shrink_to((self.max_records + self.surplus).max(self.sent.len().next_power_of_two()));
    }

    /// How many more cells may be in flight.
    #[inline]
    fn free(&self) -> usize {
        (self.window.saturating_sub(self.in_flight) as usize)
            .min(self.max_records.saturating_sub(self.sent.len()))
    }

    #[inline]
    pub(crate) fn may_send(&self, now: Instant) -> bool {
        self.free() > 0 && self.pacer.next <= now || self.probe
    }

    /// How many cells may leave at `now`.
    pub(crate) fn room(&self, now: Instant) -> u64 {
        let paced =
            now.0.checked_sub(self.pacer.next.0).map_or(0, |ahead| ahead / self.pacer.interval.max(1) + 1);
        paced.min(self.free() as u64).max(self.probe.into())
    }

    /// Records that a slot is held back. Returns when the pace will let it go, unless it has to wait for an acknowledgement.
    pub(crate) fn on_blocked(&mut self) -> Option<Instant> {
        if self.in_flight >= self.window {
            self.window_limited = Some(self.next_number());
        }
        (self.free() > 0).then_some(self.pacer.next)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.first + self.sent.len() as u64
    }

    pub(crate) fn pto_count(&self) -> u32 {
        self.pto_count
    }

    /// Records a cell that leaves at `now`, and returns its number.
    #[inline]
    pub(crate) fn on_sent(&mut self, Slot { lane, slot }: Slot, now: Instant) -> u64 {
        let number = self.next_number();
        // A schedule resumes at its own spacing, so it leaves gaps even while the window is the limit.
        let follows_idle = self.pacer.on_sent(now) && self.window_limited.is_none();
        let state = self.sampler.on_sent(number, self.in_flight, follows_idle, now);
        self.sent.push_back(SentCell { time: now, lane, slot, state });
        self.in_flight += 1;
        (self.pto_start, self.probe) = (now, false);
        number
    }

    pub(crate) fn on_ack(&mut self, ack: &Ack, now: Instant, mut report: impl FnMut(Delivery)) {
        if ack.end > self.next_number() {
            return;
        }
        let (prior_in_flight, mut newest, mut rtt) = (self.in_flight, None, None);
        for range in ack.ranges() {
            for number in range.start.max(self.first)..range.end {
                let offset = usize::try_from(number - self.first).ok();
                let Some(sent) = offset.and_then(|at| self.sent.get_mut(at)) else { break };
                let Some(slot) = sent.resolve() else { continue };
                let age = now.since(sent.time);
                if number + 1 == ack.end {
                    let delay = Nanos::from(ack.delay) * MICROS;
                    self.rtt.update(age, delay);
                    rtt = Some(age.saturating_sub(delay).max(MICROS));
                } else if number < self.acked_end {
                    self.reordering.on_overtaken(age, &self.rtt);
                }
                if newest.is_none_or(|(newest, _, _)| number > newest) {
                    newest = Some((number, sent.time, sent.state));
                }
                self.in_flight -= 1;
                report(Delivery::Acked(slot));
            }
        }
        let cells = prior_in_flight - self.in_flight;
        self.acked_end = self.acked_end.max(ack.end);
        self.window_limited.take_if(|number| *number < ack.end);
        if self.reordering.on_ack(ack, &self.rtt, now) {
            self.controller.on_spurious_losses();
        }
        self.detect_losses(now, &mut report);
        if let Some(cell @ (newest, ..)) = newest {
            let (sample, in_flight) = (self.sampler.on_ack(cells, cell, now), self.in_flight);
            let ack = Acknowledged { cells, newest, prior_in_flight, in_flight, rtt, sample };
            self.controller.on_ack(&ack, &self.rtt, now);
            self.pto_count = 0;
        }
        self.read_controller();
    }

    fn read_controller(&mut self) {
        let held = if self.rtt.peer_holds_acks() { CELLS_PER_NOTE - 1 } else { 0 };
        self.window = (self.controller.window() + u32::from(held)).min(MAXIMUM_WINDOW);
        self.pacer.interval = self.controller.pacing_interval();
    }

    /// When [`on_timeout`](Self::on_timeout) has work: the loss time, or else the probe timeout.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let oldest = self.sent.front()?;
        if self.first < self.acked_end {
            let delay = if self.has_too_many_records() { 0 } else { self.reordering.loss_delay(&self.rtt) };
            return Some(oldest.time + delay);
        }
        let pto = self.rtt.pto();
        Some(self.pto_start + pto.saturating_mul(1 << self.pto_count.min(16)).min(MAX_BACKOFF).max(pto))
    }

    /// Returns whether a probe timeout has expired.
    pub(crate) fn on_timeout(&mut self, now: Instant, mut report: impl FnMut(Delivery)) -> bool {
        if self.deadline().is_none_or(|deadline| deadline > now) {
            return false;
        }
        let is_probe_timeout = self.first >= self.acked_end;
        if is_probe_timeout {
            let count = if self.pto_count == 0 && self.in_flight <= SHORT_TAIL { self.in_flight } else { 1 };
            self.sent
                .iter_mut()
                .filter_map(SentCell::resolve)
                .take(count as usize)
                .for_each(|slot| report(Delivery::Lost(slot)));
            self.in_flight -= count;
            self.pto_count += 1;
            (self.pto_start, self.probe) = (now, true);
            if self.pto_count == PERSISTENT_CONGESTION_THRESHOLD {
                self.controller.on_loss(self.first, self.next_number(), now);
                self.controller.on_persistent_congestion();
            }
        }
        self.detect_losses(now, &mut report);
        self.read_controller();
        is_probe_timeout
    }

    /// Declares the cells of some lanes lost, without taking that for congestion.
    pub(crate) fn abandon(&mut self, is_refused: impl Fn(LaneId) -> bool, mut report: impl FnMut(Delivery)) {
        let refused =
            self.sent.iter_mut().filter(|sent| sent.slot != SentCell::RESOLVED && is_refused(sent.lane));
        for slot in refused.filter_map(SentCell::resolve) {
            (self.in_flight, self.pto_count) = (self.in_flight - 1, 0);
            report(Delivery::Lost(slot));
        }
        while self.sent.pop_front_if(|oldest| oldest.slot == SentCell::RESOLVED).is_some() {
            self.first += 1;
        }
    }

    /// Ends the backoff, since there is news that the path works.
    pub(crate) fn on_path_restored(&mut self) {
        self.pto_count = 0;
    }

    /// Starts over on a new path (RFC 9000, section 9.4).
    pub(crate) fn on_path_change(&mut self, cell_size: usize) {
        self.controller = controller(self.congestion, cell_size, self.next_number());
        self.rtt.on_path_change();
        self.read_controller();
    }

    /// Section 6.1. Afterwards the first cell in `sent`, if there is one, is still in flight.
    fn detect_losses(&mut self, now: Instant, report: &mut impl FnMut(Delivery)) {
        let (next_number, loss_delay) = (self.next_number(), self.reordering.loss_delay(&self.rtt));
        while let (must_go, Some(oldest)) = (self.has_too_many_records(), self.sent.front_mut()) {
            let overtaken = self.acked_end.saturating_sub(self.first);
            let is_lost = overtaken > 0 && (must_go || oldest.time + loss_delay <= now)
                || overtaken > PACKET_THRESHOLD && self.reordering.path_keeps_order();
            if oldest.slot != SentCell::RESOLVED && !is_lost {
                break;
            }
            if let Some(slot) = oldest.resolve() {
                self.in_flight -= 1;
                self.reordering.on_loss(self.first, oldest.time, next_number);
                self.controller.on_loss(self.first, next_number, now);
                report(Delivery::Lost(slot));
            }
            self.sent.pop_front();
            self.first += 1;
        }
        self.shrink();
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use pacer_vocabulary::MILLIS;

    use super::*;

    const NOW: Instant = Instant(100 * MILLIS);

    fn slot(slot: u64) -> Slot {
        Slot { lane: LaneId(0), slot }
    }

    /// With CUBIC, whose window is simple to predict.
    fn after_sending(cells: u64) -> Recovery {
        let mut recovery =
            Recovery::new(RttEstimator::new(100 * MILLIS, MILLIS), Congestion::Cubic, 1232, MILLIS);
        for number in 0..cells {
            assert_eq!(recovery.on_sent(slot(number), Instant(0)), number);
        }
        recovery
    }

    fn full_window() -> Recovery {
        let recovery = after_sending(10);
        assert_eq!(recovery.room(NOW), 0);
        recovery
    }

    fn acknowledge(recovery: &mut Recovery, end: u64, arrived: u16) -> Vec<Delivery> {
        let mut ack = Ack { end, ..Ack::default() };
        ack.runs[0].0 = arrived;
        let mut deliveries = Vec::new();
        recovery.on_ack(&ack, NOW, |delivery| deliveries.push(delivery));
        deliveries
    }

    #[test]
    fn slow_start_doubles_the_window() {
        let mut recovery = full_window();
        assert_eq!(acknowledge(&mut recovery, 10, 10).len(), 10);
        assert_eq!((recovery.room(NOW), recovery.deadline()), (20, None));
    }

    #[test]
    fn two_losses_in_one_round_trip_halve_it_once() {
        let mut recovery = full_window();
        let deliveries = acknowledge(&mut recovery, 10, 8);
        assert_eq!(deliveries[8..], [Delivery::Lost(slot(0)), Delivery::Lost(slot(1))]);
        assert_eq!(recovery.room(NOW), 5);
    }

    #[test]
    fn a_spurious_loss_is_undone_and_the_next_overtaken_cell_is_waited_for() {
        let (mut recovery, mut ack) = (full_window(), Ack { end: 10, ..Ack::default() });
        assert_eq!(acknowledge(&mut recovery, 10, 9)[9], Delivery::Lost(slot(0)));
        ack.runs[0].0 = 10;
        recovery.on_ack(&ack, Instant(140 * MILLIS), |delivery| panic!("{delivery:?}"));
        assert_eq!(recovery.room(NOW), 10);

        (10..20).for_each(|number| _ = recovery.on_sent(slot(number), Instant(SECONDS)));
        (ack.end, ack.runs[0].0) = (20, 9);
        recovery
            .on_ack(&ack, Instant(1100 * MILLIS), |delivery| assert!(matches!(delivery, Delivery::Acked(_))));
        assert_eq!(recovery.deadline(), Some(Instant(1150 * MILLIS)));
    }

    #[test]
    fn the_first_probe_timeout_replaces_all_of_a_short_tail() {
        let (mut recovery, mut lost) = (after_sending(8), 0);
        assert!(recovery.on_timeout(Instant(SECONDS), |_| lost += 1));
        assert_eq!((lost, recovery.deadline()), (8, None));
    }

    #[test]
    fn a_cell_overtaken_by_one_is_lost_after_nine_eighths_of_a_round_trip() {
        let mut recovery = full_window();
        assert_eq!(acknowledge(&mut recovery, 2, 1), [Delivery::Acked(slot(1))]);
        assert_eq!(recovery.deadline(), Some(Instant(112_500 * MICROS)));
    }

    #[test]
    fn a_probe_timeout_replaces_the_oldest_cell_and_backs_off() {
        let mut recovery = full_window();
        let timeout = (2 * 100 + 1 + 25) * MILLIS;
        assert_eq!(recovery.deadline(), Some(Instant(timeout)));
        let mut deliveries = Vec::new();
        recovery.on_timeout(Instant(timeout), |delivery| deliveries.push(delivery));
        assert_eq!(deliveries, [Delivery::Lost(slot(0))]);
        assert_eq!((recovery.room(NOW), recovery.deadline()), (1, Some(Instant(3 * timeout))));
    }

    #[test]
    fn a_first_sample_from_a_heartbeat_leaves_out_the_wait_for_it() {
        let (mut recovery, mut ack) = (full_window(), Ack { end: 10, delay: 990_000, ..Ack::default() });
        ack.runs[0].0 = 10;
        recovery.on_ack(&ack, Instant(SECONDS), |_| {});
        assert_eq!(recovery.rtt.smoothed(), (10 + 1 + 25) * MILLIS);
    }

    #[test]
    fn a_peer_that_leaves_one_cell_unacknowledged_cannot_make_the_records_grow() {
        let (mut recovery, mut ack) = (after_sending(2), Ack { end: 2, ..Ack::default() });
        recovery.reordering.on_overtaken(SECONDS, &recovery.rtt);
        ack.runs[0].0 = 1;
        for now in [Instant(0); 2 * MIN_RECORDS] {
            recovery.on_ack(&ack, now, |delivery| assert!(matches!(delivery, Delivery::Acked(_))));
            if recovery.free() > 0 {
                ack.end = recovery.on_sent(slot(ack.end), now) + 1;
            }
        }
        assert_eq!((recovery.in_flight, recovery.sent.capacity()), (1, MIN_RECORDS));
    }

    #[test]
    fn a_hole_does_not_keep_the_records_of_lanes_that_have_ended() {
        let (mut recovery, mut ack) = (after_sending(1000), Ack { end: 1000, ..Ack::default() });
        recovery.limit_records(1000, 0);
        recovery.reordering.on_overtaken(SECONDS, &recovery.rtt);
        ack.runs[0].0 = 999;
        recovery.on_ack(&ack, Instant(0), |delivery| assert!(matches!(delivery, Delivery::Acked(_))));
        recovery.limit_records(1, 0);
        let mut deliveries = Vec::new();
        recovery.on_timeout(Instant(0), |delivery| deliveries.push(delivery));
        assert_eq!(
            (&deliveries[..], recovery.sent.capacity()),
            (&[Delivery::Lost(slot(0))][..], MIN_RECORDS)
        );
    }

    #[test]
    fn an_acknowledgement_of_cells_never_sent_is_ignored() {
        assert_eq!(acknowledge(&mut full_window(), 11, 11), []);
    }
}
