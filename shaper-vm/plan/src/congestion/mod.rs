//! Congestion control, counted in cells. Dummies count like any other cell.

mod cubic;

pub(crate) use self::cubic::Cubic;
use crate::Instant;
use crate::rtt::RttEstimator;

/// No controller's window is larger. It keeps the cells in flight within one run of an acknowledgement, and bounds
/// the memory for their records.
pub(crate) const MAXIMUM_WINDOW: u32 = 1 << 15;

/// A congestion controller. Loss detection tells it of each event, and it answers with a window.
///
/// One that models the path, as BBR does, records the delivery state in `on_sent`, and takes its rate sample in
/// `end_ack`. A loss-based one needs neither.
pub(crate) trait Controller {
    /// The most cells that may be in flight.
    fn window(&self) -> u32;

    /// A cell leaves, after the `in_flight` that already have.
    fn on_sent(&mut self, _number: u64, _in_flight: u32, _now: Instant) {}

    /// An acknowledgement arrives. `in_flight` and `rtt` do not reflect it yet.
    fn begin_ack(&mut self, in_flight: u32, rtt: &RttEstimator, now: Instant);

    /// It is the first to acknowledge this cell.
    fn on_acked(&mut self, number: u64);

    /// All the arrivals and losses that it shows have been reported.
    fn end_ack(&mut self, _in_flight: u32, _rtt: &RttEstimator, _now: Instant) {}

    /// A cell is lost. `next_number` is that of the next cell to leave.
    fn on_congestion_event(&mut self, number: u64, next_number: u64, now: Instant);

    /// The last congestion event was persistent congestion (RFC 9002, section 7.6).
    fn on_persistent_congestion(&mut self);

    /// The cells from `next_number` on take a new path (RFC 9000, section 9.4).
    fn on_path_change(&mut self, next_number: u64);
}
