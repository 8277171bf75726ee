//! Buffers that pass from one exchange to the next, so that a shaper under a steady load does not allocate.
//!
//! An allocator may wait for a lock or for the kernel, which costs a deadline. Giving every tunnel and lane its largest
//! buffers at the start would take gigabytes. So buffers grow on demand, and an ended exchange leaves its own to the next.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use pacer_vocabulary::Schedule;

use crate::exchange::Buffers;
use crate::footprint::vector;
use crate::recovery::SentCell;
use crate::{LaneId, Limits, Tunnel};

/// For each of its lanes, a tenant keeps room for so many records of cells beyond what its exchanges may have in flight.
const RECORDS_PER_LANE: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct Spares {
    /// By lane.
    buffers: Vec<Buffers>,
    /// Room for records, from tunnels that have no lane now.
    records: Vec<VecDeque<SentCell>>,
    /// The size of that, and of the tunnels' surpluses.
    kept: usize,
}

impl Spares {
    /// A lane's buffers count as its exchange's, whether or not it has one.
    pub(crate) fn footprint(lanes: usize) -> usize {
        vector::<Buffers>(lanes)
            + vector::<VecDeque<SentCell>>(lanes)
            + lanes * RECORDS_PER_LANE * size_of::<SentCell>()
    }

    /// What the last exchange in a lane left behind.
    pub(super) fn of_lane(&mut self, lane: LaneId) -> &mut Buffers {
        if self.buffers.len() <= lane.index() {
            self.buffers.resize_with(lane.index() + 1, Buffers::default);
        }
        &mut self.buffers[lane.index()]
    }

    /// Fits a tunnel's room for records to the lanes that it has now, after it had `before`.
    pub(super) fn fit_records(&mut self, tunnel: &mut Tunnel, before: usize, limits: &Limits) {
        let Tunnel { lanes, recovery, terms, .. } = tunnel;
        let budget = limits.lanes as usize * RECORDS_PER_LANE;
        self.kept -= recovery.surplus();
        if lanes.is_empty() {
            let records = recovery.replace_records(VecDeque::new());
            if self.kept + records.capacity() <= budget && self.records.len() < limits.lanes as usize {
                self.kept += records.capacity();
                self.records.push(records);
            }
        } else if let Some(records) = self.records.pop_if(|_| before == 0) {
            self.kept -= records.capacity();
            recovery.replace_records(records);
        }
        let each = limits.max_unsettled(matches!(terms.class.schedule, Schedule::Steady(_)));
        recovery.limit_records(lanes.len().saturating_mul(each), budget - self.kept);
        self.kept += recovery.surplus();
    }

    /// Takes back the surplus of a tunnel that is being removed.
    pub(super) fn forget(&mut self, tunnel: &Tunnel) {
        self.kept -= tunnel.recovery.surplus();
    }
}
