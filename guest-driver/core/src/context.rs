//! The parts of the guest that a change to a flow can affect.

use pacer_abi::{Geometry, Leak, Limit, Refusal, Trouble, share_left};

use crate::clients::{Clients, NO_CLIENT};
use crate::config::Config;
use crate::lane::Lanes;
use crate::memo::Memos;
use crate::tunnel::Tunnels;
use crate::{ClientIndex, Clock, Monitor, Record, Step, Storage, TunnelIndex};

/// What a flow's review reads and updates besides the flow. None of these parts can change a flow.
pub(crate) struct Context<S: Storage> {
    pub(crate) clock: Clock,
    pub(crate) config: Config<S>,
    pub(crate) monitor: Monitor<S>,
    pub(crate) clients: Clients<S>,
    pub(crate) tunnels: Tunnels<S>,
    pub(crate) lanes: Lanes<S>,
    pub(crate) memos: Memos<S>,
}

impl<S: Storage> Context<S> {
    /// Replaces the parts whose size follows from the region's geometry: all of them, or on failure none.
    #[inline(never)] // Keeps its locals out of the frame of `poll`, for the kernel's small stack.
    pub(crate) fn start_session(
        &mut self,
        storage: &S,
        geometry: &Geometry,
        flows: u32,
    ) -> Result<(), Trouble> {
        let tunnels = Tunnels::new(storage, geometry, flows).ok_or(Trouble::NoMemory)?;
        let memos = Memos::new(storage, geometry.tunnels, flows).ok_or(Trouble::NoMemory)?;
        self.lanes = Lanes::new(storage, geometry).ok_or(Trouble::NoMemory)?;
        (self.tunnels, self.memos) = (tunnels, memos);
        Ok(())
    }

    /// How much more of a resource a client may take, if its `share` is as given and it has `held`.
    pub(crate) fn share_left(&self, client: ClientIndex, share: Option<u64>, held: u64, free: u64) -> u64 {
        if client == NO_CLIENT { free } else { share_left(share, held, free, self.config.has_one_client()) }
    }

    /// Counts a refusal in a tunnel, for the log.
    pub(crate) fn refuse(&mut self, limit: Limit, index: TunnelIndex) {
        if let Some(tunnel) = self.tunnels.get(index) {
            let holder = tunnel.holder(self.config.keys());
            self.monitor.refuse(limit, Refusal { count: 1, peer: tunnel.up.peer, holder });
        }
    }

    /// Charges a leak at a client, as [`Monitor::charge`] does, and tells the tunnel's server.
    pub(crate) fn charge_client(&mut self, index: TunnelIndex, leak: Leak, extra_bits: u64) {
        let bits = self.monitor.charge(leak, extra_bits);
        if let Some(tunnel) = self.tunnels.get_mut(index) {
            tunnel.client_leaks.charge(leak, bits);
            self.memos.mark_dirty(index);
        }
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
