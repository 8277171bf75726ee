//! One socket's launch times, and the watch on whether they are still honoured.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::SOL_SOCKET;
use pacer_abi::{Nanos, SECONDS};
use rustix::net::TxTimeFlags;
use rustix::net::sockopt::set_txtime;
use rustix::time::ClockId;

use super::faults::Faults;
use super::offset::Offset;
use super::probe::STAMP_ERROR;
use super::qdisc::{Discipline, Kind, PRIORITY};
use super::support::LaunchSupport;
use crate::linux::net::outbox::send_time;
use crate::linux::net::sys::{Report, set_option};
use crate::settings::Settings;

/// A sample that has been due for this long with no timestamp was dropped.
const SAMPLE_TIMEOUT: Nanos = SECONDS;

/// Lets a socket send with launch times, and returns the clock that they are on.
pub(super) fn enable(socket: BorrowedFd<'_>, discipline: Discipline) -> io::Result<Offset> {
    let clock = match discipline.kind {
        Kind::Etf => ClockId::Tai,
        Kind::Fq => ClockId::Monotonic,
    };
    set_txtime(socket, clock, TxTimeFlags::REPORT_ERRORS)?;
    set_option(socket, SOL_SOCKET, libc::SO_PRIORITY, PRIORITY.into())?;
    // Transmit timestamps then come in the same form as receive stamps, and only for messages that ask.
    set_option(socket, SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
    set_option(socket, SOL_SOCKET, libc::SO_TIMESTAMPING, libc::SOF_TIMESTAMPING_OPT_TSONLY.cast_signed())?;
    Ok(Offset::new(clock))
}

/// The time from a batch's boundary until it is due at the driver.
///
/// It covers the slowest hand-over that the epoch loop counts as punctual, so any that is too slow is in the ledger. It
/// ends a quarter of an epoch after a boundary: the kernel dequeues on the core that handed over, and must not find it
/// spinning.
fn hold(epoch: Nanos, tolerance: Nanos, batch_limit: usize) -> Nanos {
    let least = tolerance + send_time(batch_limit, batch_limit);
    least.saturating_sub(epoch / 4).next_multiple_of(epoch) + epoch / 4
}

/// The one message whose transmit timestamp is awaited. Any transmitter core may send it.
#[derive(Default)]
struct Sample {
    is_taken: AtomicBool,
    /// When its batch was handed over.
    boundary: AtomicU64,
    /// What that batch may take to pass through the driver.
    send_time: AtomicU64,
    /// Whether a clock has been set since. It keeps its place, or its timestamp would be taken for the next one's.
    is_void: bool,
}

pub(crate) struct Launcher {
    discipline: Discipline,
    epoch: Nanos,
    hold: Nanos,
    cell_size: usize,
    is_on_loopback: bool,
    /// The clock of the launch times, and that of the timestamps.
    clock: Offset,
    wall: Offset,
    /// The boundary for which those were last refreshed.
    refreshed: Nanos,
    sample: Sample,
    /// The launch time of the last packet that was dropped.
    last_dropped: Nanos,
    faults: Faults,
}

impl Launcher {
    /// Has `socket` send with launch times, or fails unless the interfaces of its address honour them.
    pub(crate) fn attach(
        socket: BorrowedFd<'_>,
        address: SocketAddr,
        settings: &Settings,
    ) -> io::Result<Self> {
        let support = LaunchSupport::check(address.ip()).map_err(io::Error::other)?;
        if support.is_offloaded() {
            tracing::info!(%address, "using launch time: {support}");
        } else {
            tracing::warn!(
                %address,
                "using launch time: {support}, but a timer's jitter can show more than the shaper's spin: turn on \
                 the offload, or remove `launch_time`"
            );
        }
        let launcher = Self::new(support.discipline, address, settings)?;
        Ok(Self { clock: enable(socket, support.discipline)?, ..launcher })
    }

    fn new(discipline: Discipline, address: SocketAddr, settings: &Settings) -> io::Result<Self> {
        let (engine, tolerance) = (&settings.engine, settings.random_barrier()?.tolerance());
        Ok(Self {
            discipline,
            epoch: engine.epoch,
            hold: hold(engine.epoch, tolerance, engine.batch_limit),
            cell_size: engine.cell_size,
            is_on_loopback: address.ip().to_canonical().is_loopback(),
            clock: Offset::new(ClockId::Monotonic),
            wall: Offset::new(ClockId::Realtime),
            refreshed: 0,
            sample: Sample::default(),
            last_dropped: 0,
            faults: Faults::default(),
        })
    }

    /// Gets ready for the batch of this boundary.
    pub(crate) fn prepare(&mut self, boundary: Nanos) {
        if std::mem::replace(&mut self.refreshed, boundary) != boundary {
            self.follow_clocks();
            // A full receive buffer loses the kernel's reports, so silence counts as a miss.
            if boundary > *self.sample.boundary.get_mut() + self.hold + SAMPLE_TIMEOUT
                && let Sample { is_taken, is_void: false, .. } = std::mem::take(&mut self.sample)
                && is_taken.into_inner()
            {
                self.faults.miss(1);
            }
        }
    }

    fn follow_clocks(&mut self) {
        let (clock, wall) = (self.clock.refresh(), self.wall.refresh());
        self.sample.is_void |= (clock || wall) && *self.sample.is_taken.get_mut();
        // Whatever was in the queue now has another time.
        if clock {
            self.faults.clock_was_set = true;
            self.faults.miss(1);
        }
    }

    /// The launch time of a batch that is handed over at `boundary`.
    #[inline]
    pub(crate) fn launch_time(&self, boundary: Nanos) -> Nanos {
        self.clock.convert(boundary + self.hold + self.discipline.delta)
    }

    /// Whether a message for `peer` is to ask for a timestamp. If so, [`Self::sample_sent`] must follow.
    pub(crate) fn take_sample(&self, peer: SocketAddr) -> bool {
        // Nobody watches the wire to a peer on loopback, such as `pacer doctor`.
        (self.is_on_loopback || !peer.ip().to_canonical().is_loopback())
            && !self.sample.is_taken.swap(true, Relaxed)
    }

    /// The sample is being handed over at `boundary`, in a batch that may take `send_time`.
    pub(crate) fn sample_sent(&self, boundary: Nanos, send_time: Nanos) {
        self.sample.boundary.store(boundary, Relaxed);
        self.sample.send_time.store(send_time, Relaxed);
    }

    /// Takes in what the socket's error queue had.
    pub(crate) fn read(&mut self, reports: impl Iterator<Item = Report>) {
        self.follow_clocks();
        for report in reports {
            match report {
                Report::Sent { at } => self.judge_sample(self.wall.to_monotonic(at)),
                Report::Dropped { launch_time, bytes, was_queued } => {
                    // Otherwise the send failed, and has been counted. A run of cells is reported as one.
                    if was_queued {
                        self.faults.dropped += (bytes / self.cell_size).max(1) as u64;
                    }
                    self.faults.expired = true;
                    if std::mem::replace(&mut self.last_dropped, launch_time) != launch_time {
                        self.faults.miss(1);
                    }
                }
            }
        }
    }

    fn judge_sample(&mut self, sent: Nanos) {
        let (boundary, send_time) = (*self.sample.boundary.get_mut(), *self.sample.send_time.get_mut());
        // A timestamp from before the hand-over belongs to a sample that was given up.
        if !*self.sample.is_taken.get_mut() || sent + STAMP_ERROR < boundary {
            return;
        }
        if std::mem::take(&mut self.sample).is_void {
            return;
        }
        let due = boundary + self.hold;
        let deadline = if self.discipline.offload { due + self.discipline.delta } else { due };
        if sent + STAMP_ERROR < due {
            self.faults.left_early = true;
        } else if sent > deadline + self.epoch / 2 + send_time {
            self.faults.miss(((sent - deadline) / self.epoch).max(1));
        }
    }

    /// What has gone wrong since this was last called.
    pub(crate) fn take_faults(&mut self) -> Faults {
        std::mem::take(&mut self.faults)
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::{MICROS, MILLIS};

    use super::*;

    const BOUNDARY: Nanos = 5 * SECONDS;
    const PEER: ([u8; 4], u16) = ([192, 0, 2, 9], 1);

    fn launcher(offload: bool) -> Launcher {
        let discipline = Discipline { kind: Kind::Etf, delta: MILLIS, offload };
        Launcher::new(discipline, ([0; 4], 1).into(), &Settings::server()).unwrap()
    }

    /// The faults of a sample that reaches the driver so long after it is due.
    fn sampled(mut launcher: Launcher, after: i64) -> Faults {
        assert!(launcher.take_sample(PEER.into()) && !launcher.take_sample(PEER.into()));
        launcher.sample_sent(BOUNDARY, 100 * MICROS);
        launcher.judge_sample((BOUNDARY + launcher.hold).strict_add_signed(after));
        assert!(launcher.take_sample(PEER.into()));
        launcher.take_faults()
    }

    #[test]
    fn the_hold_covers_any_punctual_hand_over_and_ends_between_boundaries() {
        assert_eq!(launcher(false).hold, 1_812_500);
        for (epoch, tolerance, limit) in
            [(10_000, 10_000, 1), (250_000, 125_000, 4096), (SECONDS, 10_000, 128)]
        {
            let (hold, least) = (hold(epoch, tolerance, limit), tolerance + send_time(limit, limit));
            assert!((least..least + epoch).contains(&hold) && hold % epoch == epoch / 4, "{hold}");
        }
    }

    #[test]
    fn a_sample_that_is_early_or_late_is_a_fault() {
        assert_eq!(sampled(launcher(false), 50_000), Faults::default());
        assert_eq!(sampled(launcher(false), -1_000_000), Faults { left_early: true, ..Faults::default() });
        assert_eq!(
            sampled(launcher(false), 900_000),
            Faults { missed: 1, epochs_late: 3, ..Faults::default() }
        );
        assert_eq!(sampled(launcher(true), 900_000), Faults::default());
    }

    #[test]
    fn a_sample_that_never_returns_counts_as_one_miss_and_its_timestamp_is_ignored() {
        let mut launcher = launcher(false);
        assert!(!launcher.take_sample(([127, 0, 0, 1], 1).into()));
        for boundary in [BOUNDARY, BOUNDARY + 2 * SAMPLE_TIMEOUT] {
            launcher.prepare(boundary);
            assert!(launcher.take_sample(PEER.into()));
            launcher.sample_sent(boundary, 0);
        }
        launcher.judge_sample(BOUNDARY + launcher.hold);
        assert_eq!(launcher.take_faults(), Faults { missed: 1, epochs_late: 1, ..Faults::default() });
    }

    #[test]
    fn a_sample_from_before_a_clock_was_set_is_awaited_and_not_judged() {
        let mut launcher = launcher(false);
        assert!(launcher.take_sample(PEER.into()));
        launcher.sample_sent(BOUNDARY, 0);
        launcher.sample.is_void = true;
        assert!(!launcher.take_sample(PEER.into()));
        launcher.judge_sample(BOUNDARY);
        assert!(launcher.take_faults() == Faults::default() && launcher.take_sample(PEER.into()));
    }

    #[test]
    fn drops_are_counted_once_each_and_their_batches_as_missed() {
        let mut launcher = launcher(false);
        let reports = [(1, 42 + 3 * 1232, true), (1, 242, true), (2, 1274, false)]
            .map(|(launch_time, bytes, was_queued)| Report::Dropped { launch_time, bytes, was_queued });
        launcher.read(reports.into_iter());
        let expected = Faults { dropped: 4, expired: true, missed: 2, epochs_late: 1, ..Faults::default() };
        assert_eq!(launcher.take_faults(), expected);
    }
}
