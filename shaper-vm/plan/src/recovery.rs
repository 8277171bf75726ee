//! Loss detection (RFC 9002, section 6). It cannot tell a dummy from a payload.
//!
//! It deviates from the RFC in these ways:
//!
//! - A probe timeout declares the oldest cell in flight lost. Only a schedule or a loss may cause a cell, so the
//!   probe has to be a replacement slot.
//! - Persistent congestion is three probe timeouts in a row, not a span of losses, since each timeout is a loss.
//! - The backoff is capped, so that a path that comes back is noticed soon.

use alloc::collections::VecDeque;

use pacer_vocabulary::{MICROS, Nanos, SECONDS};

use crate::congestion::{Controller, Cubic};
use crate::rtt::RttEstimator;
use crate::{Ack, Instant, LaneId};

/// Section 6.1.1.
const PACKET_THRESHOLD: u64 = 3;
/// Section 7.6.1.
const PERSISTENT_CONGESTION_THRESHOLD: u32 = 3;
const MAX_BACKOFF: Nanos = 2 * SECONDS;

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
    /// `None` once it is acknowledged or lost.
    slot: Option<Slot>,
}

/// One tunnel's cells in flight.
#[derive(Debug)]
pub(crate) struct Recovery<C = Cubic> {
    sent: VecDeque<SentCell>,
    /// The number of the first cell in `sent`.
    first: u64,
    /// One more than the largest number acknowledged.
    acked_end: u64,
    in_flight: u32,
    pub(crate) rtt: RttEstimator,
    /// The last time that a cell left or a probe timeout expired. The next probe timeout counts from it.
    pto_start: Instant,
    /// Probe timeouts since a cell was last acknowledged.
    pto_count: u32,
    /// Whether one cell may leave although the window is closed.
    probe: bool,
    controller: C,
}

impl<C: Controller> Recovery<C> {
    pub(crate) fn new(rtt: RttEstimator, controller: C) -> Self {
        let (sent, first, acked_end, in_flight, pto_start, pto_count, probe) = Default::default();
        Self { sent, first, acked_end, in_flight, rtt, pto_start, pto_count, probe, controller }
    }

    /// Keeps room for no more than this many cells in flight.
    pub(crate) fn shrink_to(&mut self, cells: usize) {
        self.sent.shrink_to(cells);
    }

    /// How many cells may leave now.
    #[inline]
    pub(crate) fn room(&self) -> u32 {
        self.controller.window().saturating_sub(self.in_flight).max(self.probe.into())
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
    pub(crate) fn on_sent(&mut self, slot: Slot, now: Instant) -> u64 {
        let number = self.next_number();
        self.controller.on_sent(number, self.in_flight, now);
        self.sent.push_back(SentCell { time: now, slot: Some(slot) });
        self.in_flight += 1;
        (self.pto_start, self.probe) = (now, false);
        number
    }

    pub(crate) fn on_ack(&mut self, ack: &Ack, now: Instant, mut report: impl FnMut(Delivery)) {
        if ack.end > self.next_number() {
            return;
        }
        self.controller.begin_ack(self.in_flight, &self.rtt, now);
        for range in ack.ranges() {
            for number in range.start.max(self.first)..range.end {
                let offset = usize::try_from(number - self.first).ok();
                let Some(sent) = offset.and_then(|at| self.sent.get_mut(at)) else { break };
                let Some(slot) = sent.slot.take() else { continue };
                if number + 1 == ack.end {
                    self.rtt.update(now.since(sent.time), Nanos::from(ack.delay) * MICROS);
                }
                self.in_flight -= 1;
                self.pto_count = 0;
                self.controller.on_acked(number);
                report(Delivery::Acked(slot));
            }
        }
        self.acked_end = self.acked_end.max(ack.end);
        self.detect_losses(now, &mut report);
        self.controller.end_ack(self.in_flight, &self.rtt, now);
    }

    /// When [`on_timeout`](Self::on_timeout) has work: the loss time, or else the probe timeout.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let oldest = self.sent.front()?;
        if self.first < self.acked_end {
            return Some(oldest.time + self.rtt.loss_delay());
        }
        let pto = self.rtt.pto();
        Some(self.pto_start + pto.saturating_mul(1 << self.pto_count.min(16)).min(MAX_BACKOFF).max(pto))
    }

    pub(crate) fn on_timeout(&mut self, now: Instant, mut report: impl FnMut(Delivery)) {
        if self.deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        if self.first >= self.acked_end
            && let Some(slot) = self.sent.front_mut().and_then(|oldest| oldest.slot.take())
        {
            self.in_flight -= 1;
            self.pto_count += 1;
            (self.pto_start, self.probe) = (now, true);
            if self.pto_count == PERSISTENT_CONGESTION_THRESHOLD {
                self.controller.on_congestion_event(self.first, self.next_number(), now);
                self.controller.on_persistent_congestion();
            }
            report(Delivery::Lost(slot));
        }
        self.detect_losses(now, &mut report);
    }

    /// Declares the cells of some lanes lost, without taking that for congestion.
    pub(crate) fn abandon(&mut self, is_refused: impl Fn(LaneId) -> bool, mut report: impl FnMut(Delivery)) {
        for slot in self.sent.iter_mut().filter_map(|sent| sent.slot.take_if(|slot| is_refused(slot.lane))) {
            (self.in_flight, self.pto_count) = (self.in_flight - 1, 0);
            report(Delivery::Lost(slot));
        }
        while self.sent.pop_front_if(|oldest| oldest.slot.is_none()).is_some() {
            self.first += 1;
        }
    }

    /// Starts over on a new path (RFC 9000, section 9.4). A NAT that changed only the port is the same path.
    pub(crate) fn on_migration(&mut self, same_host: bool) {
        self.pto_count = 0;
        if !same_host {
            self.controller.on_path_change(self.next_number());
            self.rtt.on_path_change();
        }
    }

    /// Section 6.1. Afterwards the first cell in `sent`, if there is one, is still in flight.
    fn detect_losses(&mut self, now: Instant, report: &mut impl FnMut(Delivery)) {
        while let Some(oldest) = self.sent.front() {
            if let Some(slot) = oldest.slot {
                let overtaken = self.acked_end.saturating_sub(self.first + 1);
                let overdue = self.first < self.acked_end && oldest.time + self.rtt.loss_delay() <= now;
                if overtaken < PACKET_THRESHOLD && !overdue {
                    break;
                }
                self.in_flight -= 1;
                self.controller.on_congestion_event(self.first, self.next_number(), now);
                report(Delivery::Lost(slot));
            }
            self.sent.pop_front();
            self.first += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use pacer_vocabulary::MILLIS;

    use super::*;

    fn slot(slot: u64) -> Slot {
        Slot { lane: LaneId(0), slot }
    }

    fn full_window() -> Recovery {
        let mut recovery = Recovery::new(RttEstimator::new(100 * MILLIS, MILLIS), Cubic::INITIAL);
        for number in 0..10 {
            assert_eq!(recovery.on_sent(slot(number), Instant(0)), number);
        }
        assert_eq!(recovery.room(), 0);
        recovery
    }

    fn acknowledge(recovery: &mut Recovery, end: u64, arrived: u16) -> Vec<Delivery> {
        let mut ack = Ack { end, ..Ack::default() };
        ack.runs[0].0 = arrived;
        let mut deliveries = Vec::new();
        recovery.on_ack(&ack, Instant(100 * MILLIS), |delivery| deliveries.push(delivery));
        deliveries
    }

    #[test]
    fn slow_start_doubles_the_window() {
        let mut recovery = full_window();
        assert_eq!(acknowledge(&mut recovery, 10, 10).len(), 10);
        assert_eq!((recovery.room(), recovery.deadline()), (20, None));
    }

    #[test]
    fn two_losses_in_one_round_trip_halve_it_once() {
        let mut recovery = full_window();
        let deliveries = acknowledge(&mut recovery, 10, 8);
        assert_eq!(deliveries[8..], [Delivery::Lost(slot(0)), Delivery::Lost(slot(1))]);
        assert_eq!(recovery.room(), 9);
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
        let timeout = (100 + 4 * 50 + 1 + 25) * MILLIS;
        assert_eq!(recovery.deadline(), Some(Instant(timeout)));
        let mut deliveries = Vec::new();
        recovery.on_timeout(Instant(timeout), |delivery| deliveries.push(delivery));
        assert_eq!(deliveries, [Delivery::Lost(slot(0))]);
        assert_eq!((recovery.room(), recovery.deadline()), (1, Some(Instant(3 * timeout))));
    }

    #[test]
    fn a_first_sample_from_a_heartbeat_leaves_out_the_wait_for_it() {
        let (mut recovery, mut ack) = (full_window(), Ack { end: 10, delay: 990_000, ..Ack::default() });
        ack.runs[0].0 = 10;
        recovery.on_ack(&ack, Instant(SECONDS), |_| {});
        assert_eq!(recovery.rtt.smoothed(), (10 + 1 + 25) * MILLIS);
    }

    #[test]
    fn an_acknowledgement_of_cells_never_sent_is_ignored() {
        assert_eq!(acknowledge(&mut full_window(), 11, 11), []);
    }
}
