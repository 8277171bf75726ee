//! The parts of the guest that a change to a flow can affect.

use pacer_abi::Geometry;

use crate::config::Config;
use crate::lane::Lanes;
use crate::memo::Memos;
use crate::tunnel::Tunnels;
use crate::{Clock, Monitor, Record, Step, Storage};

/// What a flow's review reads and updates besides the flow. None of these parts can change a flow.
pub(crate) struct Context<S: Storage> {
    pub(crate) clock: Clock,
    pub(crate) config: Config<S>,
    pub(crate) monitor: Monitor<S>,
    pub(crate) tunnels: Tunnels<S>,
    pub(crate) lanes: Lanes<S>,
    pub(crate) memos: Memos<S>,
}

/// Makes the parts whose size follows from the region's geometry. They are made anew at each attach.
pub(crate) fn session_tables<S: Storage>(
    storage: &S,
    geometry: &Geometry,
    flows: u32,
) -> Option<(Tunnels<S>, Lanes<S>, Memos<S>)> {
    let tunnels = Tunnels::new(storage, geometry, flows)?;
    Some((tunnels, Lanes::new(storage, geometry)?, Memos::new(storage, geometry.tunnels, flows)?))
}

impl<S: Storage> Context<S> {
    pub(crate) fn new(storage: &S) -> Option<Self> {
        let empty = Geometry { tunnels: 0, lanes: 0, cells: 0, ..Geometry::hosted(0) };
        let ((tunnels, lanes, memos), monitor) =
            (session_tables(storage, &empty, 0)?, Monitor::new(storage)?);
        Some(Self { clock: Clock::default(), config: Config::EMPTY, monitor, tunnels, lanes, memos })
    }

    /// Adds a record about the flow with this `trace_id`, if tracing is on. Arrivals and writes of no bytes are
    /// left out.
    pub(crate) fn trace(&mut self, trace_id: u64, step: Step, value: u64) {
        if let Some(trace) = &mut self.monitor.trace
            && (value > 0 || !matches!(step, Step::Arrival | Step::Write))
        {
            trace.push(Record { time: self.clock.now.0, flow: trace_id, step, value });
        }
    }
}
