//! What goes wrong with launch times while a shaper runs, on its way to the ledger and the log.

use std::net::SocketAddr;

use pacer_abi::{Nanos, SECONDS};
use pacer_engine::Miss;
use pacer_epoch::RateLimit;

use crate::worker::{LogEvent, Worker};

const LEFT_EARLY: &str = "launch times are no longer honoured, so packets leave when they are handed over: \
                          restore the queueing discipline, or the route through it";
const EXPIRED: &str =
    "etf drops packets whose launch time has passed: raise its `delta`, and restart the shaper";
const CLOCK_WAS_SET: &str = "the clock was set, which moves or drops the packets that wait for their launch \
                             time: have it slewed instead";

/// One socket's faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Faults {
    /// Datagrams that the queue took, and then dropped.
    pub(crate) dropped: u64,
    /// Batches that did not leave at their launch time, and the most epochs by which one was late.
    pub(super) missed: u64,
    pub(super) epochs_late: u64,
    pub(super) left_early: bool,
    pub(super) expired: bool,
    pub(super) clock_was_set: bool,
}

impl Faults {
    pub(super) fn miss(&mut self, epochs_late: u64) {
        self.missed += 1;
        self.epochs_late = self.epochs_late.max(epochs_late);
    }
}

/// The faults of all sockets.
#[derive(Default)]
pub(crate) struct FaultLog {
    /// Only its misses.
    unrecorded: Faults,
    lines: [RateLimit<{ 10 * SECONDS }>; 3],
}

impl FaultLog {
    /// Logs the faults of the socket at `tenant`, and keeps its misses for the ledger.
    pub(crate) fn add(&mut self, tenant: SocketAddr, faults: Faults, worker: &mut Worker, now: Nanos) {
        (0..faults.missed).for_each(|_| self.unrecorded.miss(faults.epochs_late));
        let problems = [
            (faults.left_early, LEFT_EARLY),
            (faults.expired, EXPIRED),
            (faults.clock_was_set, CLOCK_WAS_SET),
        ];
        for ((happened, problem), limit) in problems.into_iter().zip(&mut self.lines) {
            if happened && limit.allows(now) {
                worker.log(LogEvent::LaunchTime { tenant, problem });
            }
        }
    }

    /// The misses since this was last called. The batches had been handed over, so all are the host's doing.
    pub(crate) fn take_misses(&mut self) -> impl Iterator<Item = Miss> + use<> {
        let Faults { missed, epochs_late, .. } = std::mem::take(&mut self.unrecorded);
        (0..missed).map(move |_| Miss { epochs_late, turn_bits: 0, by_host: true })
    }
}
