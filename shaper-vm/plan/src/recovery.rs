//! Loss detection and NewReno congestion control, after RFC 9002, counted in cells.
//!
//! Dummies and payloads are the same here. Three things differ from the RFC. A probe timeout gives up on the
//! oldest cell in flight, so that the probe is that cell's replacement slot. Persistent congestion is three
//! such timeouts in a row. And congestion avoidance has the pace of [`Regrowth`].

use alloc::collections::VecDeque;

use pacer_vocabulary::{MICROS, MILLIS, Nanos, SECONDS};

use crate::Ack;

/// Section 6.1.1.
const PACKET_THRESHOLD: u64 = 3;
/// Section 6.1.2.
const GRANULARITY: Nanos = MILLIS;
/// Section 7.2.
const INITIAL_WINDOW: u32 = 10;
/// Section 7.2.
const MINIMUM_WINDOW: u32 = 2;
/// Keeps the cells in flight within one run of an acknowledgement, and bounds their records.
pub(crate) const MAXIMUM_WINDOW: u32 = 1 << 15;
/// Section 7.6.1.
const PERSISTENT_CONGESTION: u32 = 3;
/// Added to the peer's delay, as QUIC's default `max_ack_delay` is, for a peer that the host has descheduled.
const ACK_SLACK: Nanos = 25 * MILLIS;
/// Backing off stops here, so that a path that comes back is noticed soon.
const LONGEST_BACKOFF: Nanos = 2 * SECONDS;

/// Which slot a cell was sent in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) lane: u32,
    pub(crate) slot: u64,
}

/// What became of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Arrived(Slot),
    Lost(Slot),
}

impl Fate {
    pub(crate) fn slot(self) -> Slot {
        let (Self::Arrived(slot) | Self::Lost(slot)) = self;
        slot
    }
}

#[derive(Debug)]
struct Sent {
    time: Nanos,
    /// `None` once its fate is known.
    slot: Option<Slot>,
}

/// Section 5.
#[derive(Debug)]
struct Rtt {
    latest: Nanos,
    smoothed: Nanos,
    variation: Nanos,
    /// `None` until the first sample.
    least: Option<Nanos>,
}

impl Rtt {
    fn guess(rtt: Nanos) -> Self {
        Self { latest: rtt, smoothed: rtt, variation: rtt / 2, least: None }
    }

    fn sample(&mut self, rtt: Nanos, ack_delay: Nanos, max_ack_delay: Nanos) {
        let Some(least) = self.least.map(|least| least.min(rtt)) else {
            // If a note was lost, this is a heartbeat's acknowledgement. Its wait would set the whole estimate.
            let rtt = rtt.saturating_sub(ack_delay.saturating_sub(max_ack_delay));
            *self = Self { least: Some(rtt), ..Self::guess(rtt) };
            return;
        };
        let ack_delay = ack_delay.min(max_ack_delay);
        let adjusted = if rtt >= least + ack_delay { rtt - ack_delay } else { rtt };
        self.variation = (3 * self.variation + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
        (self.latest, self.least) = (rtt, Some(least));
    }
}

/// How fast a halved window grows again.
///
/// Evenly spaced cells find a queue full less often than TCP's bursts of larger segments do, so at Reno's cell a
/// round trip a tunnel takes twice a TCP flow's share. It adds two thirds of a cell. On a long, fast path that would
/// lose to CUBIC, so it follows CUBIC's curve (RFC 9438, section 4.2) where that is the faster.
#[derive(Debug, Default)]
struct Regrowth {
    /// The window before the loss.
    peak: u32,
    /// Milliseconds until the curve is back there, or since then if negative.
    to_peak: i64,
    /// The time up to which that is counted.
    counted: Nanos,
}

impl Regrowth {
    /// The inverse of CUBIC's C, in cubic milliseconds for each cell.
    const SCALE: i64 = 2_500_000_000;
    /// The curve has passed the largest window by then, and its cube is far from overflow.
    const LONGEST: i64 = 60_000;

    fn new(peak: u32, now: Nanos) -> Self {
        let volume = i64::from(peak / 2) * Self::SCALE;
        let to_peak = (0..16).rev().fold(0, |root: i64, bit| {
            let larger = root | 1 << bit;
            if larger.pow(3) <= volume { larger } else { root }
        });
        Self { peak, to_peak, counted: now }
    }

    /// How many acknowledged cells widen `window` by one. A pause counts as one round trip at most.
    fn price(&mut self, window: u32, now: Nanos, rtt: Nanos) -> u32 {
        let passed = (now / MILLIS).saturating_sub(self.counted / MILLIS).min(rtt.div_ceil(MILLIS));
        self.to_peak = self.to_peak.saturating_sub_unsigned(passed).max(-Self::LONGEST);
        self.counted = self.counted.max(now);
        let gap = i64::from(self.peak) - self.to_peak.pow(3) / Self::SCALE - i64::from(window);
        let on_curve = u32::try_from(gap).ok().and_then(|gap| window.checked_div(gap));
        on_curve.map_or(window + window / 2, |price| price.max(2))
    }
}

/// One tunnel's cells in flight.
#[derive(Debug)]
pub(crate) struct Recovery {
    sent: VecDeque<Sent>,
    /// The number of the first cell in `sent`.
    first: u64,
    /// One more than the largest number acknowledged.
    acked_end: u64,
    in_flight: u32,
    rtt: Rtt,
    max_ack_delay: Nanos,
    /// The last time that a cell left or a probe timeout passed.
    last_effort: Nanos,
    timeouts: u32,
    /// Whether one cell may leave although the window is closed.
    probe: bool,
    window: u32,
    threshold: u32,
    /// Acknowledgements toward the next increase in congestion avoidance.
    credit: u32,
    regrowth: Regrowth,
    /// Cells below this number left before the last reduction.
    recovery_end: u64,
}

impl Recovery {
    /// The bytes that each cell in flight takes.
    pub(crate) const RECORD: usize = size_of::<Sent>();

    pub(crate) fn new(rtt: Nanos, peer_ack_delay: Nanos) -> Self {
        Self {
            sent: VecDeque::new(),
            first: 0,
            acked_end: 0,
            in_flight: 0,
            rtt: Rtt::guess(rtt),
            max_ack_delay: peer_ack_delay + ACK_SLACK,
            last_effort: 0,
            timeouts: 0,
            probe: false,
            window: INITIAL_WINDOW,
            threshold: MAXIMUM_WINDOW,
            credit: 0,
            regrowth: Regrowth::default(),
            recovery_end: 0,
        }
    }

    /// Keeps room for no more than this many cells in flight.
    pub(crate) fn shrink_to(&mut self, cells: usize) {
        self.sent.shrink_to(cells);
    }

    /// How many cells may leave now.
    pub(crate) fn room(&self) -> u32 {
        self.window.saturating_sub(self.in_flight).max(self.probe.into())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.first + self.sent.len() as u64
    }

    pub(crate) fn smoothed_rtt(&self) -> Nanos {
        self.rtt.smoothed
    }

    /// Probe timeouts since a cell was last acknowledged.
    pub(crate) fn timeouts(&self) -> u32 {
        self.timeouts
    }

    /// Records a cell that leaves at `now`, and returns its number.
    #[inline]
    pub(crate) fn on_sent(&mut self, slot: Slot, now: Nanos) -> u64 {
        self.sent.push_back(Sent { time: now, slot: Some(slot) });
        self.in_flight += 1;
        (self.last_effort, self.probe) = (now, false);
        self.next_number() - 1
    }

    pub(crate) fn on_ack(&mut self, ack: &Ack, now: Nanos, mut report: impl FnMut(Fate)) {
        if ack.end > self.next_number() {
            return;
        }
        // Section 7.8: a window that the schedule does not use does not grow.
        let used = 2 * self.in_flight >= self.window;
        let price = used.then(|| self.regrowth.price(self.window, now, self.rtt.smoothed));
        let before = self.in_flight;
        for range in ack.ranges() {
            for number in range.start.max(self.first)..range.end {
                let Some(sent) =
                    usize::try_from(number - self.first).ok().and_then(|at| self.sent.get_mut(at))
                else {
                    break;
                };
                let Some(slot) = sent.slot.take() else { continue };
                if number + 1 == ack.end {
                    let delay = Nanos::from(ack.delay) * MICROS;
                    self.rtt.sample(now.saturating_sub(sent.time), delay, self.max_ack_delay);
                }
                self.in_flight -= 1;
                if let Some(price) = price.filter(|_| number >= self.recovery_end) {
                    self.grow(price);
                }
                report(Fate::Arrived(slot));
            }
        }
        if self.in_flight < before {
            self.timeouts = 0;
        }
        self.acked_end = self.acked_end.max(ack.end);
        self.detect_losses(now, &mut report);
    }

    /// When [`on_timeout`](Self::on_timeout) has work.
    pub(crate) fn deadline(&self) -> Option<Nanos> {
        let oldest = self.sent.front()?;
        if self.first < self.acked_end {
            return Some(oldest.time + self.loss_delay());
        }
        let timeout = self.rtt.smoothed + (4 * self.rtt.variation).max(GRANULARITY) + self.max_ack_delay;
        let backed_off = timeout.saturating_mul(1 << self.timeouts.min(16)).min(LONGEST_BACKOFF);
        Some(self.last_effort + backed_off.max(timeout))
    }

    pub(crate) fn on_timeout(&mut self, now: Nanos, mut report: impl FnMut(Fate)) {
        if self.deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        if self.first >= self.acked_end
            && let Some(slot) = self.sent.front_mut().and_then(|oldest| oldest.slot.take())
        {
            self.in_flight -= 1;
            self.timeouts += 1;
            (self.last_effort, self.probe) = (now, true);
            if self.timeouts == PERSISTENT_CONGESTION {
                self.reduce(now);
                self.window = MINIMUM_WINDOW;
            }
            report(Fate::Lost(slot));
        }
        self.detect_losses(now, &mut report);
    }

    /// Starts over on a new path (RFC 9000, section 9.4). A NAT that changed only the port is the same path.
    pub(crate) fn on_moved(&mut self, same_host: bool) {
        self.timeouts = 0;
        if !same_host {
            (self.window, self.threshold) = (INITIAL_WINDOW, MAXIMUM_WINDOW);
            self.recovery_end = self.next_number();
            self.rtt.least = None;
        }
    }

    /// Section 6.1. It leaves a cell whose fate is open, or none, at the front.
    fn detect_losses(&mut self, now: Nanos, report: &mut impl FnMut(Fate)) {
        while let Some(oldest) = self.sent.front() {
            if let Some(slot) = oldest.slot {
                let overtaken = self.acked_end.saturating_sub(self.first + 1);
                let overdue = self.first < self.acked_end && oldest.time + self.loss_delay() <= now;
                if overtaken < PACKET_THRESHOLD && !overdue {
                    break;
                }
                self.in_flight -= 1;
                self.reduce(now);
                report(Fate::Lost(slot));
            }
            self.sent.pop_front();
            self.first += 1;
        }
    }

    fn loss_delay(&self) -> Nanos {
        (self.rtt.smoothed.max(self.rtt.latest) * 9 / 8).max(GRANULARITY)
    }

    fn grow(&mut self, price: u32) {
        self.credit += 1;
        if self.window < self.threshold || self.credit >= price {
            self.window = (self.window + 1).min(MAXIMUM_WINDOW);
            self.credit = 0;
        }
    }

    /// Halves the window for the loss of the oldest cell, once a round trip (section 7.3.2).
    fn reduce(&mut self, now: Nanos) {
        if self.first >= self.recovery_end {
            self.recovery_end = self.next_number();
            self.regrowth = Regrowth::new(self.window, now);
            self.window = (self.window / 2).max(MINIMUM_WINDOW);
            (self.threshold, self.credit) = (self.window, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn slot(slot: u64) -> Slot {
        Slot { lane: 0, slot }
    }

    fn full_window() -> Recovery {
        let mut recovery = Recovery::new(100 * MILLIS, MILLIS);
        for number in 0..10 {
            assert_eq!(recovery.on_sent(slot(number), 0), number);
        }
        assert_eq!(recovery.room(), 0);
        recovery
    }

    fn acknowledge(recovery: &mut Recovery, end: u64, arrived: u16) -> Vec<Fate> {
        let mut ack = Ack { end, ..Ack::default() };
        ack.runs[0].0 = arrived;
        let mut fates = Vec::new();
        recovery.on_ack(&ack, 100 * MILLIS, |fate| fates.push(fate));
        fates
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
        let fates = acknowledge(&mut recovery, 10, 8);
        assert_eq!(fates[8..], [Fate::Lost(slot(0)), Fate::Lost(slot(1))]);
        assert_eq!(recovery.room(), 9);
    }

    #[test]
    fn a_halved_window_regrows_at_the_faster_pace_and_not_while_idle() {
        let rtt = 100 * MILLIS;
        assert_eq!(Regrowth::new(20, 0).price(16, rtt, rtt), 24);
        let mut regrowth = Regrowth::new(800, 0);
        assert_eq!(regrowth.to_peak, 10_000);
        assert_eq!(regrowth.price(400, 3600 * SECONDS, rtt), 400 / 12);
        assert_eq!(Regrowth::new(MAXIMUM_WINDOW, 0).price(MAXIMUM_WINDOW, Nanos::MAX, Nanos::MAX), 2);
    }

    #[test]
    fn a_cell_overtaken_by_one_is_lost_after_nine_eighths_of_a_round_trip() {
        let mut recovery = full_window();
        assert_eq!(acknowledge(&mut recovery, 2, 1), [Fate::Arrived(slot(1))]);
        assert_eq!(recovery.deadline(), Some(112_500 * MICROS));
    }

    #[test]
    fn a_probe_timeout_replaces_the_oldest_cell_and_backs_off() {
        let mut recovery = full_window();
        let timeout = (100 + 4 * 50 + 1 + 25) * MILLIS;
        assert_eq!(recovery.deadline(), Some(timeout));
        let mut fates = Vec::new();
        recovery.on_timeout(timeout, |fate| fates.push(fate));
        assert_eq!(fates, [Fate::Lost(slot(0))]);
        assert_eq!((recovery.room(), recovery.deadline()), (1, Some(3 * timeout)));
    }

    #[test]
    fn a_first_sample_from_a_heartbeat_leaves_out_the_wait_for_it() {
        let (mut recovery, mut ack) = (full_window(), Ack { end: 10, delay: 990_000, ..Ack::default() });
        ack.runs[0].0 = 10;
        recovery.on_ack(&ack, SECONDS, |_| {});
        assert_eq!(recovery.smoothed_rtt(), (10 + 1 + 25) * MILLIS);
    }

    #[test]
    fn an_acknowledgement_of_cells_never_sent_is_ignored() {
        assert_eq!(acknowledge(&mut full_window(), 11, 11), []);
    }
}
