//! Notices a transmit ring that has stopped. A card that started again by itself would send all that it held at once,
//! at a time that is no boundary, so its driver resets it first.

use alloc::vec::Vec;
use core::fmt;

/// A ring that stands still for this many nanoseconds is worth a read of the card's registers, to ask why. No link
/// comes back so soon.
const SUSPECT_AFTER: u64 = 1_000_000;
/// With no reason given, it may stand still for this long. The longest pause frame holds 100 Mbit/s for a third of it.
const HUNG_AFTER: u64 = 1_000_000_000;
/// And for this many checks, since one long gap may mean that the host stopped the VM and its device together.
const HUNG_AFTER_CHECKS: u32 = 4;

/// A reset of the card by its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reset {
    /// Why.
    pub cause: ResetCause,
    /// The frames in the transmit rings that the card had not reported as sent. They are dropped.
    pub dropped: usize,
}

/// Why a driver reset its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetCause {
    /// The link went down with frames queued.
    LinkLost,
    /// The link was up, but the card sent nothing for a second.
    Hung,
    /// The host reset the physical function, or a virtio device asked for a reset.
    Host,
}

impl fmt::Display for ResetCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LinkLost => "the link went down with frames queued",
            Self::Hung => "the transmit ring hung",
            Self::Host => "the host called for it",
        })
    }
}

/// What a transmit ring is doing, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// It is empty, or sends.
    Moving,
    /// It has stopped, perhaps for a reason that the card can tell.
    Suspect,
    /// It has stopped for too long.
    Hung,
}

impl Progress {
    /// Whether the ring has hung with its link up. `check_link` runs for any stall, since it deals with the other causes.
    pub(crate) fn is_hang(self, check_link: impl FnOnce() -> bool) -> bool {
        self != Self::Moving && check_link() && self == Self::Hung
    }
}

pub(crate) struct Watchdog {
    /// By ring.
    stalls: Vec<Option<Stall>>,
    unreported: Option<Reset>,
}

#[derive(Clone, Copy)]
struct Stall {
    oldest: u16,
    since: u64,
    checks: u32,
}

impl Watchdog {
    pub(crate) fn new(rings: usize) -> Self {
        Self { stalls: alloc::vec![None; rings], unreported: None }
    }

    /// Returns the progress of the worst ring. `oldest` gives for each the position of the oldest frame that the card
    /// holds, if it holds any.
    pub(crate) fn check(&mut self, oldest: impl Iterator<Item = Option<u16>>, now: u64) -> Progress {
        let rings = self.stalls.iter_mut().zip(oldest);
        rings.map(|(stall, oldest)| check_ring(stall, oldest, now)).fold(Progress::Moving, Progress::max)
    }

    pub(crate) fn record_reset(&mut self, cause: ResetCause, dropped: usize) {
        let earlier = self.unreported.map_or(0, |reset| reset.dropped);
        self.stalls.fill(None);
        self.unreported = Some(Reset { cause, dropped: earlier + dropped });
    }

    pub(crate) fn take_reset(&mut self) -> Option<Reset> {
        self.unreported.take()
    }
}

fn check_ring(last: &mut Option<Stall>, oldest: Option<u16>, now: u64) -> Progress {
    let Some(stall) = last.as_mut().filter(|stall| Some(stall.oldest) == oldest) else {
        *last = oldest.map(|oldest| Stall { oldest, since: now, checks: 0 });
        return Progress::Moving;
    };
    stall.checks = stall.checks.saturating_add(1);
    match now.saturating_sub(stall.since) {
        HUNG_AFTER.. if stall.checks >= HUNG_AFTER_CHECKS => Progress::Hung,
        SUSPECT_AFTER.. => Progress::Suspect,
        _ => Progress::Moving,
    }
}
