//! Upper bounds on heap use.

use pacer_vocabulary::LeakBudget;

use crate::clients::Client;
use crate::congestion::{self, MAXIMUM_WINDOW};
use crate::exchange::Exchange;
use crate::guest::MAX_BUDGETS;
use crate::number_set::NumberSet;
use crate::planner::{MAX_EXPIRIES, MAX_WAITING};
use crate::received::ReceivedCells;
use crate::recovery::{Delivery, SentCell};
use crate::reordering::MAX_LOSSES;
use crate::timer_wheel::TimerWheel;
use crate::{Instant, KeyId, LaneId, Limits, MAX_CORES, Notice, Planner, Tunnel, TunnelId};

/// Records of cells in flight, and of waiting requests, that a tunnel keeps room for when it has none.
const SPARE_RECORDS: usize = 64;
/// A timer's entry in its heap, and places in the planner's queues.
const BOOKKEEPING: usize = 128;
/// Notices that one tunnel or one lane can cause in an epoch, beside those of an acknowledgement.
const NOTICES: usize = 8;

impl Planner {
    /// The most heap that a planner with these limits holds, whatever its guest and its peers do.
    pub fn footprint(limits: &Limits) -> usize {
        let (tunnels, lanes) = (limits.tunnels as usize, limits.lanes as usize);
        let max_unsettled = limits.max_unsettled(true);
        // An outward tunnel's limit is its server's to set.
        let tunnel_lanes =
            if limits.outward { lanes } else { lanes.min(2 * limits.exchanges_per_tunnel() as usize) };
        let window = (tunnel_lanes * max_unsettled).min(MAXIMUM_WINDOW as usize + 1);

        let lane = NumberSet::footprint(NumberSet::SPAN)
            + NumberSet::footprint(max_unsettled as u64)
            + vector::<(Instant, u64)>(max_unsettled)
            + 2 * max_unsettled * size_of::<SentCell>()
            + BOOKKEEPING;
        let tunnel = NumberSet::footprint(NumberSet::SPAN)
            + ReceivedCells::footprint()
            + congestion::FOOTPRINT
            + vector::<(u64, Instant)>(MAX_LOSSES)
            + 2 * SPARE_RECORDS * size_of::<SentCell>()
            + vector::<LaneId>(tunnel_lanes)
            + tree::<(u32, LaneId)>(0)
            + size_of::<Exchange>()
            + BOOKKEEPING;
        let tables = vector::<Option<Tunnel>>(tunnels)
            + vector::<(Exchange, usize)>(lanes)
            + tree::<(u32, LaneId)>(lanes)
            + vector::<(Client, usize)>(tunnels)
            + tree::<(KeyId, u32)>(tunnels)
            + tree::<(KeyId, LeakBudget)>(MAX_BUDGETS);
        // One acknowledgement can settle a whole window, with two notices for each cell.
        let reports =
            vector::<Delivery>(window) + vector::<Notice>((2 * window).max(NOTICES * (tunnels + lanes)));
        let requests = (4 * MAX_WAITING + tunnels * SPARE_RECORDS) * size_of::<(u64, Instant)>()
            + vector::<Notice>((MAX_EXPIRIES * tunnels).min(MAX_WAITING))
            + vector::<(Instant, TunnelId)>(MAX_WAITING)
            + tree::<(TunnelId, pacer_vocabulary::Calls)>(tunnels);
        lanes * lane
            + tunnels * tunnel
            + tables
            + reports
            + MAX_CORES * vector::<LaneId>(2 * lanes)
            + TimerWheel::footprint(limits.lanes)
            + if limits.outward { requests } else { 0 }
    }
}

impl Tunnel {
    /// Frees the memory that an ended exchange needed. Otherwise every tunnel could come to hold enough for all lanes.
    pub(crate) fn trim(&mut self, max_unsettled: u64) {
        let max_unsettled = usize::try_from(max_unsettled).unwrap_or(usize::MAX);
        self.recovery.shrink_to(self.lanes.len().saturating_mul(max_unsettled).saturating_add(SPARE_RECORDS));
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
