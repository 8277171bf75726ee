//! How many bytes may be in a flow at once: enough to fill the path, and few more.
//!
//! On a path that is slower than the class, a flow takes bytes faster than they leave, and does not say so. The queue
//! shows only as delay. As in LEDBAT (RFC 6817), that is each packet's one-way delay less the least that has been seen,
//! which cancels the difference between the two clocks, and ignores any queue in the other direction.
//!
//! Times here count from the start of the flow.

use std::time::Duration;

use super::slots::{Slots, scale};
use super::wire::{MAX_FRAME, MTU, Malformed, Report};

const MIN_SIZE: usize = 2 * MTU;
/// A flow buffers no more.
const MAX_SIZE: usize = 4 << 20;
/// The first window is for a path that has the class's rate, and at most this round trip.
const INITIAL_ROUND_TRIP: Duration = Duration::from_millis(200);
/// The queueing delay that is allowed, unless slots are far apart.
const MIN_TARGET: Duration = Duration::from_millis(10);
/// A delay is a standing queue once it has lasted this long, and [`PATIENCE_ROUND_TRIPS`].
const MIN_PATIENCE: Duration = Duration::from_millis(100);
/// Longer than the repair of a lost cell, and of its replacement.
const PATIENCE_ROUND_TRIPS: u32 = 3;
/// If the queue never seems empty for this long, it is drained to measure the path anew.
const BASE_LIFETIME: Duration = Duration::from_secs(10);
const STALL_LIFETIME: Duration = Duration::from_secs(1);

/// A time as frames carry it.
#[expect(clippy::cast_possible_truncation, reason = "it wraps")]
pub(super) fn timestamp(time: Duration) -> u32 {
    time.as_millis() as u32
}

/// From one timestamp to another, or zero if that one is earlier.
fn between(earlier: u32, later: u32) -> Duration {
    Duration::from_millis(later.wrapping_sub(earlier).cast_signed().try_into().unwrap_or(0))
}

/// The receiver's half: what it has yet to report.
#[derive(Default)]
pub(super) struct Reporter {
    received: u32,
    pending: Option<Report>,
}

impl Reporter {
    pub(super) fn on_packet(&mut self, bytes: usize, sent_at: u32, now: Duration) {
        self.received = self.received.wrapping_add(bytes.try_into().unwrap_or(0));
        let received_at = timestamp(now);
        // Packets that were held up together arrive together, so each has less delay than the one before.
        let stall = self.pending.map_or(0, |last| {
            let (last_delay, delay) =
                (last.received_at.wrapping_sub(last.sent_at), received_at.wrapping_sub(sent_at));
            last.stall.saturating_add_signed(last_delay.wrapping_sub(delay).cast_signed())
        });
        self.pending = Some(Report { received: self.received, sent_at, received_at, stall });
    }

    pub(super) fn has_report(&self) -> bool {
        self.pending.is_some()
    }

    pub(super) fn take_report(&mut self) -> Option<Report> {
        self.pending.take()
    }
}

/// The sender's half.
pub(super) struct Window {
    size: usize,
    in_flight: usize,
    target: Duration,
    /// As last reported.
    received: u32,
    /// The least one-way delay, which includes the difference between the clocks.
    base_delay: Option<u32>,
    /// When the queue last seemed empty.
    empty_at: Duration,
    /// The longest recent wait for a lost cell. So much delay is no sign of a queue, and the window has to cover it.
    stall: Duration,
    stalled_at: Duration,
    /// Packets that were sent before this say nothing of the present size.
    resized_at: Duration,
    was_full: bool,
    /// The last increase. It doubles in each round trip, until there is a queue.
    growth: usize,
    /// Set while every report shows more delay than the target.
    excess: Option<Excess>,
    /// Whether the delay has stayed above the target since the last cut.
    was_cut: bool,
}

struct Excess {
    since: Duration,
    /// The bytes received since.
    received: usize,
}

impl Window {
    pub(super) fn new(slots: &Slots) -> Self {
        Self {
            size: slots
                .bytes_in(INITIAL_ROUND_TRIP + 2 * slots.peer_report_period())
                .clamp(MIN_SIZE, MAX_SIZE),
            in_flight: 0,
            target: MIN_TARGET.max(slots.time_for(2 * MAX_FRAME)),
            received: 0,
            base_delay: None,
            empty_at: Duration::ZERO,
            stall: Duration::ZERO,
            stalled_at: Duration::ZERO,
            resized_at: Duration::ZERO,
            was_full: false,
            growth: 0,
            excess: None,
            was_cut: false,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.in_flight < self.size
    }

    pub(super) fn on_sent(&mut self, bytes: usize) {
        self.in_flight += bytes;
        self.was_full |= !self.is_open();
    }

    /// Fails if the report is of bytes that were not sent, or of a time before the flow's start.
    pub(super) fn on_report(&mut self, report: Report, now: Duration) -> Result<(), Malformed> {
        let received =
            report.received.wrapping_sub(std::mem::replace(&mut self.received, report.received)) as usize;
        self.in_flight = self.in_flight.checked_sub(received).ok_or(Malformed)?;
        let round_trip = Duration::from_millis(timestamp(now).wrapping_sub(report.sent_at).into());
        let sent_at = now.checked_sub(round_trip).ok_or(Malformed)?;

        let delay = report.received_at.wrapping_sub(report.sent_at);
        let base = self.base_delay.filter(|&base| !between(base, delay).is_zero()).unwrap_or(delay);
        self.base_delay = Some(base);
        let queueing = between(base, delay);
        let stall = Duration::from_millis(report.stall.into());
        if stall >= self.stall || now.saturating_sub(self.stalled_at) > STALL_LIFETIME {
            (self.stall, self.stalled_at) = (stall, now);
        }

        if sent_at < self.resized_at {
            return Ok(());
        }
        let base_round_trip = round_trip.saturating_sub(queueing);
        if queueing > self.target + self.stall {
            self.on_excess(received, base_round_trip, now);
            return Ok(());
        }
        (self.excess, self.was_cut) = (None, false);
        // The bytes that it takes to change the queue by the target.
        let step = scale(self.size, self.target, round_trip.max(self.target));
        if queueing <= self.target / 2 {
            self.empty_at = now;
            if self.was_full {
                self.growth = (2 * self.growth).max(step / 2).min(self.size / 2);
                self.resize(self.size + self.growth, now);
            }
        } else if now.saturating_sub(self.empty_at) > BASE_LIFETIME {
            (self.base_delay, self.empty_at) = (None, now);
            self.resize(self.size - (2 * step).min(self.size / 2), now);
        } else if stall <= self.target {
            self.growth = 0;
        }
        Ok(())
    }

    /// Once the excess has lasted, cuts the window to what the path delivers in a round trip and the target.
    fn on_excess(&mut self, received: usize, base_round_trip: Duration, now: Duration) {
        let Some(excess) = &mut self.excess else {
            return self.excess = Some(Excess { since: now, received: 0 });
        };
        excess.received = excess.received.saturating_add(received);
        let lasted = now.saturating_sub(excess.since);
        if lasted < MIN_PATIENCE.max(PATIENCE_ROUND_TRIPS * base_round_trip) {
            return;
        }
        let mut size = scale(excess.received, base_round_trip + self.target + self.stall, lasted);
        // If a cut did not help, the delay may be no queue of ours: the path has changed, or other flows share it.
        if std::mem::replace(&mut self.was_cut, true) {
            (self.base_delay, size) = (None, size.max(self.size / 2));
        }
        self.growth = 0;
        self.resize(size.min(self.size), now);
    }

    fn resize(&mut self, size: usize, now: Duration) {
        (self.size, self.resized_at) = (size.clamp(MIN_SIZE, MAX_SIZE), now);
        (self.was_full, self.excess) = (false, None);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::ops::Range;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Ten packets of [`PACKET`] bytes in a millisecond.
    const CLASS: Duration = Duration::from_micros(116);
    const PACKET: usize = 1000;

    #[derive(Clone, Copy)]
    struct Path {
        packets_per_milli: usize,
        one_way_millis: u32,
        loss: f64,
    }

    /// Sends all that the window and the class allow, over a reliable stream on the path of each millisecond. Returns
    /// the share of the path's rate that was used during `measured`, and the mean queueing delay in milliseconds.
    fn saturate(path_at: impl Fn(u32) -> Path, measured: Range<u32>) -> (f64, f64) {
        let mut window = Window::new(&Slots::every(CLASS));
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut under_way, mut reports) = (VecDeque::new(), VecDeque::new(), VecDeque::new());
        let mut reporter = Reporter::default();
        let (mut offered, mut sent, mut waited) = (0, 0, 0);
        for now in 0..measured.end {
            let path = path_at(now);
            while let Some((_, report)) = reports.pop_front_if(|(due, _)| *due <= now) {
                window.on_report(report, Duration::from_millis(now.into())).unwrap();
            }
            for _ in 0..10 {
                if window.is_open() {
                    window.on_sent(PACKET);
                    queue.push_back(now);
                }
            }
            let weight = u32::from(measured.contains(&now));
            for _ in 0..path.packets_per_milli {
                offered += weight;
                if let Some(sent_at) = queue.pop_front() {
                    let trips = if random.f64() < path.loss { 3 } else { 1 };
                    under_way.push_back((now + trips * path.one_way_millis, sent_at));
                    (sent, waited) = (sent + weight, waited + weight * (now - sent_at));
                }
            }
            while let Some((_, sent_at)) = under_way.pop_front_if(|(due, _)| *due <= now) {
                // The receiver's clock wraps during the run.
                reporter.on_packet(PACKET, sent_at, Duration::from_millis(u64::from(now) + (1 << 32) - 5000));
            }
            if now % 4 == 0
                && let Some(report) = reporter.take_report()
            {
                reports.push_back((now + path.one_way_millis, report));
            }
        }
        (f64::from(sent) / f64::from(offered), f64::from(waited) / f64::from(sent))
    }

    #[test]
    fn a_path_of_any_rate_and_length_is_filled_with_a_short_queue() {
        for packets_per_milli in [1, 3, 10] {
            for one_way_millis in [1, 30, 150] {
                let path = Path { packets_per_milli, one_way_millis, loss: 0.0 };
                let (used, delay) = saturate(|_| path, 10_000..120_000);
                assert!(
                    used > 0.95 && delay < 20.0,
                    "{packets_per_milli}, {one_way_millis}: {used}, {delay}"
                );
            }
        }
    }

    #[test]
    fn repairs_are_not_taken_for_a_queue() {
        for (packets_per_milli, loss) in [(2, 0.01), (10, 0.001), (10, 0.01), (2, 0.05)] {
            let (used, delay) =
                saturate(|_| Path { packets_per_milli, one_way_millis: 30, loss }, 5000..60_000);
            assert!(used > 0.85 && delay < 70.0, "{packets_per_milli}, {loss}: {used}, {delay}");
        }
    }

    #[test]
    fn the_window_follows_a_path_that_changes() {
        let path = |packets_per_milli, one_way_millis| Path { packets_per_milli, one_way_millis, loss: 0.0 };
        for (first, second) in [(path(8, 10), path(1, 10)), (path(4, 10), path(4, 60))] {
            for (before, after) in [(first, second), (second, first)] {
                let (used, delay) = saturate(|now| if now < 5000 { before } else { after }, 9000..15_000);
                assert!(used > 0.95 && delay < 20.0, "{used}, {delay}");
            }
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_report_takes_the_window_past_its_limits(steps: Vec<(u16, u16, u32, u32)>) {
            let (mut window, mut now, mut received) = (Window::new(&Slots::every(CLASS)), Duration::ZERO, 0u32);
            for (elapsed, age, received_at, stall) in steps {
                let bytes = window.size;
                window.on_sent(bytes);
                now += Duration::from_millis(elapsed.into());
                received += u32::try_from(bytes).unwrap();
                let sent_at = timestamp(now).saturating_sub(age.into());
                prop_assert_eq!(window.on_report(Report { received, sent_at, received_at, stall }, now), Ok(()));
                prop_assert!((MIN_SIZE..=MAX_SIZE).contains(&window.size));
            }
            let unsent = Report { received: received + 1, ..Report::default() };
            prop_assert_eq!(window.on_report(unsent, now), Err(Malformed));
        }
    }
}
