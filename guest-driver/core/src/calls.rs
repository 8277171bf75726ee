//! Tunnels of an anchored class. The shaper starts their exchanges, and a flow with bytes takes the oldest that
//! has not begun to send. The guest asks for nothing, so neither the time nor the number of its calls shows.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Exchange, Release};

use crate::buffer::Storage;
use crate::flow::Turn;
use crate::{Error, Guest, Reason};

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    pub(crate) fn offer(&mut self, lane: u32) -> Option<()> {
        let tunnel = self.tables.lane(lane)?.tunnel;
        self.tables.tunnels.get_mut(tunnel as usize)?.offered.push(&mut self.tables.lanes, lane);
        Some(())
    }

    pub(crate) fn withdraw(&mut self, lane: u32) -> Option<()> {
        let tunnel = self.tables.lane(lane)?.tunnel;
        self.tables.tunnels.get_mut(tunnel as usize)?.offered.remove(&mut self.tables.lanes, lane);
        Some(())
    }

    /// Gives a flow a lane if one is on offer, and fails it once the next call of its request would have come.
    pub(crate) fn await_call(&mut self, index: u32, class: &Exchange) -> Option<()> {
        let flow = self.flows.get_mut(index as usize)?;
        if let Some(failure) = flow.failure.filter(|_| !flow.introduced) {
            return self.fail(index, failure);
        }
        let tunnel = self.tables.tunnels.get_mut(flow.tunnel as usize)?;
        while flow.failure.is_none()
            && let Some(lane) = tunnel.offered.pop(&mut self.tables.lanes)
        {
            if self.now <= self.tables.lanes.get(lane as usize)?.since.saturating_add(class.request_delay) {
                (flow.holding, flow.patience) = (class.release == Release::End, None);
                return self.give_lane(index, lane);
            }
        }
        let wait =
            class.anchored?.spacing.saturating_add(class.request_delay).saturating_add(tunnel.guest_delay());
        let patience = *flow.patience.get_or_insert(self.now.saturating_add(wait));
        if self.now < patience && flow.failure.is_none() {
            self.wake_by(patience);
            Some(())
        } else if flow.introduced {
            flow.turn = Turn::Idle;
            self.reset(index, Reason::Uncalled).or_else(|| self.review(index))
        } else {
            self.fail(index, Error::Reset(Reason::Uncalled))
        }
    }
}
