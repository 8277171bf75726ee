//! Upper bounds on heap use.

use pacer_vocabulary::Nanos;

use crate::congestion::MAXIMUM_WINDOW;
use crate::exchange::Exchange;
use crate::planner::MOST_WAITING;
use crate::recovery::{Delivery, SentCell};
use crate::sets::{Received, Window};
use crate::wheel::Wheel;
use crate::{Limits, Notice, Planner, Tunnel};

/// Records of cells in flight, and of waiting requests, that a tunnel keeps room for when it has none.
const SPARE_RECORDS: usize = 64;
/// A timer in its calendar, and places in the queues of what is due.
const BOOKKEEPING: usize = 128;
/// Notices that one tunnel or one lane can cause in an epoch, beside those of an acknowledgement.
const NOTICES: usize = 8;

impl Planner {
    /// The most heap that a planner with these limits holds, whatever its guest and its peers do.
    pub fn footprint(limits: &Limits) -> usize {
        let (tunnels, lanes) = (limits.tunnels as usize, limits.lanes as usize);
        let span = limits.max_unsettled();
        // An outward tunnel's limit is its server's to set.
        let tunnel_lanes =
            if limits.outward { lanes } else { lanes.min(2 * limits.exchanges_per_tunnel() as usize) };
        let window = (tunnel_lanes * span).min(MAXIMUM_WINDOW as usize + 1);

        let lane = Window::footprint(Window::SPAN)
            + Window::footprint(span as u64)
            + vector::<(Nanos, u64)>(span)
            + 2 * span * size_of::<SentCell>()
            + BOOKKEEPING;
        let tunnel = Window::footprint(Window::SPAN)
            + Received::footprint()
            + 2 * SPARE_RECORDS * size_of::<SentCell>()
            + vector::<u32>(tunnel_lanes)
            + tree::<(u32, u32)>(0)
            + BOOKKEEPING;
        let tables = vector::<Option<Tunnel>>(tunnels)
            + vector::<(Exchange, usize)>(lanes)
            + tree::<(u32, u32)>(lanes);
        // One acknowledgement can settle a whole window, with two notices for each cell.
        let news =
            vector::<Delivery>(window) + vector::<Notice>((2 * window).max(NOTICES * (tunnels + lanes)));
        let requests = (4 * MOST_WAITING + tunnels * SPARE_RECORDS) * size_of::<u64>()
            + vector::<(Nanos, u32)>(MOST_WAITING)
            + tree::<(u32, pacer_vocabulary::Calls)>(tunnels);
        lanes * lane
            + tunnels * tunnel
            + tables
            + news
            + Wheel::footprint(limits.lanes)
            + if limits.outward { requests } else { 0 }
    }
}

impl Tunnel {
    /// Frees the room that an ended exchange needed, or each tunnel in turn could keep that of all lanes.
    pub(crate) fn trim(&mut self, span: u64) {
        let span = usize::try_from(span).unwrap_or(usize::MAX);
        self.recovery.shrink_to(self.lanes.len().saturating_mul(span).saturating_add(SPARE_RECORDS));
        if self.requests.capacity() > 4 * self.requests.len() + SPARE_RECORDS {
            self.requests.shrink_to(2 * self.requests.len());
        }
    }
}

/// A vector or a queue that doubles until it holds `count` items.
pub fn vector<T>(count: usize) -> usize {
    count.next_power_of_two().max(4) * size_of::<T>()
}

/// A B-tree of `count` items. A node has room for 11 and, but for the root, holds at least 5.
pub fn tree<T>(count: usize) -> usize {
    (count / 5 + 1) * (11 * size_of::<T>() + 32)
}
