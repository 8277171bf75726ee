//! Congestion control, counted in cells. Dummies count like any other cell.

mod bbr;
mod cubic;
mod delivery_rate;
mod pacer;

use alloc::boxed::Box;
use core::fmt::Debug;

use pacer_vocabulary::{Congestion, Nanos};

use self::bbr::Bbr;
use self::cubic::Cubic;
pub(crate) use self::delivery_rate::{DeliveryState, RateSample, RateSampler};
pub(crate) use self::pacer::Pacer;
use crate::Instant;
use crate::rtt::RttEstimator;

/// No controller's window is larger. It keeps the cells in flight within one run of an acknowledgement, and bounds
/// the memory for their records.
pub(crate) const MAXIMUM_WINDOW: u32 = 1 << 15;
/// RFC 9002, section 7.2.
const MINIMUM_WINDOW: u32 = 2;
/// The heap of the largest controller.
pub(crate) const FOOTPRINT: usize = size_of::<Bbr>();

/// A congestion controller. Loss detection tells it of each event, and it answers with a window and a pace.
pub(crate) trait Controller: Debug + Send + Sync {
    /// The most cells that may be in flight.
    fn window(&self) -> u32;

    /// The least time between two cells, on average.
    fn pacing_interval(&self) -> Nanos {
        0
    }

    /// An acknowledgement has shown that cells arrived. Its losses have been reported already.
    fn on_ack(&mut self, ack: &Acknowledged, rtt: &RttEstimator, now: Instant);

    /// A cell is lost. `next_number` is that of the next cell to leave.
    fn on_loss(&mut self, number: u64, next_number: u64, now: Instant);

    /// Every cell that was taken for lost in the last round trip with losses has arrived after all.
    fn on_spurious_losses(&mut self);

    /// The last loss was persistent congestion (RFC 9002, section 7.6).
    fn on_persistent_congestion(&mut self);
}

/// What one acknowledgement showed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Acknowledged {
    /// The cells that no earlier one had acknowledged.
    pub(crate) cells: u32,
    /// The number of the newest of them.
    pub(crate) newest: u64,
    /// The cells in flight before it came.
    pub(crate) prior_in_flight: u32,
    /// The cells in flight now.
    pub(crate) in_flight: u32,
    /// A round trip, less the time for which the peer held the acknowledgement.
    pub(crate) rtt: Option<Nanos>,
    pub(crate) sample: RateSample,
}

/// A controller for a new path, which the cells from `next_number` on take.
pub(crate) fn controller(kind: Congestion, cell_size: usize, next_number: u64) -> Box<dyn Controller> {
    // RFC 9002, section 7.2.
    let window = u32::try_from(14_720 / cell_size).unwrap_or(0).clamp(MINIMUM_WINDOW, 10);
    match kind {
        Congestion::Cubic => Box::new(Cubic::new(window, next_number)),
        _ => Box::new(Bbr::new(window)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_window_holds_about_fourteen_kilobytes() {
        for kind in [Congestion::Bbr, Congestion::Cubic] {
            assert_eq!(
                [1232, 1472, 4000, 8972].map(|size| controller(kind, size, 0).window()),
                [10, 10, 3, 2]
            );
        }
    }
}
