//! Keeps the NIC running, and counts and logs the frames that are lost at it.

use pacer_abi::{MILLIS, Nanos, SECONDS};
use pacer_epoch::RateLimit;
use pacer_nic::{Device, Nic, SendError};

use crate::queues::{LogEvent, Queues};

/// The time between checks of a link that is up, and of one that is down.
const UP_PERIOD: Nanos = SECONDS;
const DOWN_PERIOD: Nanos = 100 * MILLIS;

#[derive(Default)]
pub(crate) struct NicMonitor {
    link_up: bool,
    next_link_check: Nanos,
    /// Frames that could not be staged, or that a reset took back from the card.
    unsent: u64,
    send_error: Option<SendError>,
    send_warnings: RateLimit<{ 10 * SECONDS }>,
    /// Received frames that were dropped to keep room for other tenants', and how many of them the log knows of.
    shed: u64,
    shed_logged: u64,
    shed_warnings: RateLimit<{ 10 * SECONDS }>,
}

impl NicMonitor {
    pub(crate) fn new(nic: &mut Device) -> Self {
        Self { link_up: nic.link_up(), ..Self::default() }
    }

    pub(crate) fn link_up(&self) -> bool {
        self.link_up
    }

    pub(crate) fn count_unsent(&mut self, error: SendError) {
        self.unsent += 1;
        self.send_error = Some(error);
    }

    pub(crate) fn count_shed(&mut self, frames: usize) {
        self.shed += frames as u64;
    }

    /// Call it every epoch, with nothing staged. `now` is the last boundary, which is public.
    pub(crate) fn check(&mut self, nic: &mut Device, now: Nanos, queues: &Queues) {
        if let Some(reset) = nic.watch(now) {
            self.unsent += reset.dropped as u64;
            self.next_link_check = now;
            queues.log(LogEvent::NicReset { reset, total: self.unsent });
        }
        if now >= self.next_link_check {
            let up = nic.link_up();
            self.next_link_check = now + if up { UP_PERIOD } else { DOWN_PERIOD };
            if std::mem::replace(&mut self.link_up, up) != up {
                queues.log(LogEvent::Link { up });
            }
        }
        if let Some(error) = self.send_error.take_if(|_| self.send_warnings.allows(now)) {
            queues.log(LogEvent::SendFailed { error, total: self.unsent });
        }
        if self.shed != self.shed_logged && self.shed_warnings.allows(now) {
            self.shed_logged = self.shed;
            queues.log(LogEvent::Shed { total: self.shed });
        }
    }
}
