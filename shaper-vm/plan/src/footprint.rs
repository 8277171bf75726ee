//! Upper bounds on heap use.

use pacer_vocabulary::LeakBudget;

use crate::clients::Client;
use crate::congestion::{self, MAXIMUM_WINDOW};
use crate::exchange::Exchange;
use crate::guest::MAX_BUDGETS;
use crate::lane_table::LaneTable;
use crate::number_set::NumberSet;
use crate::planner::{MAX_EXPIRIES, MAX_WAITING, SPARE_PLACES, Spares};
use crate::received::ReceivedCells;
use crate::recovery::{Delivery, MIN_RECORDS, SentCell};
use crate::reordering::MAX_LOSSES;
use crate::requests::Requests;
use crate::timer_wheel::TimerWheel;
use crate::{Instant, KeyId, LaneId, Limits, MAX_CORES, Notice, Planner, Tunnel, TunnelId};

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

        // A steady lane has its tunnel to itself. Others share one queue, whose room can be twice what they need.
        let records =
            vector::<SentCell>(max_unsettled).max(2 * limits.max_unsettled(false) * size_of::<SentCell>());
        let lane = NumberSet::footprint(NumberSet::SPAN)
            + NumberSet::footprint(max_unsettled as u64)
            + vector::<(Instant, u64)>(max_unsettled)
            + records
            + BOOKKEEPING;
        let tunnel = NumberSet::footprint(NumberSet::SPAN)
            + ReceivedCells::footprint()
            + congestion::FOOTPRINT
            + vector::<(u64, Instant)>(MAX_LOSSES)
            + vector::<SentCell>(MIN_RECORDS)
            + vector::<LaneId>(tunnel_lanes)
            + size_of::<Exchange>()
            + BOOKKEEPING;
        let tables = vector::<Option<Tunnel>>(tunnels)
            + vector::<(Exchange, usize)>(lanes)
            + LaneTable::footprint(lanes, tunnels)
            + Spares::footprint(lanes)
            + (4 * lanes + tunnels * SPARE_PLACES) * size_of::<LaneId>()
            + vector::<(Client, usize)>(tunnels)
            + tree::<(KeyId, u32)>(tunnels)
            + vector::<(KeyId, LeakBudget)>(MAX_BUDGETS);
        // One acknowledgement can settle a whole window, with two notices for each cell.
        let expiries = if limits.outward { (MAX_EXPIRIES * tunnels).min(MAX_WAITING) } else { 0 };
        let notices = (2 * window).max(NOTICES * (tunnels + lanes)) + expiries;
        let reports = vector::<Delivery>(window) + vector::<Notice>(notices);
        let requests = Requests::footprint(MAX_WAITING, tunnels)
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

/// A vector or a queue that doubles until it holds `count` items.
pub fn vector<T>(count: usize) -> usize {
    count.next_power_of_two().max(4) * size_of::<T>()
}

/// A B-tree of `count` items. A node has room for 11 and, but for the root, holds at least 5.
pub fn tree<T>(count: usize) -> usize {
    (count / 5 + 1) * (11 * size_of::<T>() + 32)
}
