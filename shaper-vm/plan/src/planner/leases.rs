//! Renewing a steady tunnel's lease, and letting it lapse.
//!
//! At a server, a tunnel whose lease has lapsed and whose next poll finds no data becomes *dormant*: its exchange gives up its
//! lane, and takes one again when either end begins a lease.

use super::active;
use crate::exchange::{Phase, Queue};
use crate::{Declassified, Instant, LaneId, Notice, Planner, Subject, TunnelId};

impl Planner {
    /// Renews a lease if data waits, and otherwise lets it lapse. Returns whether the exchange still has its lane.
    pub(super) fn renew_or_lapse(&mut self, lane: LaneId, now: Instant, guest: &impl Declassified) -> bool {
        let exchange = &mut self.exchanges[lane.index()];
        let (id, was_running) = (exchange.tunnel, exchange.phase == Phase::Running);
        let is_client = exchange.client.is_none();
        let Some(lease) = &exchange.lease else { return true };
        let running = self.meter.ask_renewal(guest, Subject::Lane(lane), lease.linger);
        if running {
            exchange.begin_lease(now);
        } else {
            exchange.next = if is_client { Instant::NEVER } else { now + lease.poll };
            exchange.phase = Phase::Lapsed;
        }
        if running != was_running {
            self.notices.push_back(Notice::Lease { lane, running });
        }
        if running || was_running || is_client || !self.guest.sheds_lanes || !exchange.is_settled() {
            return true;
        }
        let mut exchange = self.free_lane(lane);
        exchange.queue = Queue::Timers;
        if let Some(tunnel) = active(&mut self.tunnels, id) {
            **tunnel.dormant.insert(tunnel.vacant.take().unwrap_or_default()) = exchange;
        }
        self.arm_tunnel(id);
        self.on_lane_freed(now);
        false
    }

    /// Asks a dormant tunnel's guest for data at each poll, if the tunnel could have a lane.
    pub(super) fn poll_dormant(&mut self, id: TunnelId, now: Instant, guest: &impl Declassified) {
        let dormant = active(&mut self.tunnels, id).and_then(|tunnel| tunnel.dormant.as_deref_mut());
        let Some(exchange) = dormant.filter(|exchange| exchange.next <= now) else { return };
        exchange.next = now + exchange.lease.as_ref().map_or(0, |lease| lease.poll);
        if self.tunnel(id).is_some_and(|tunnel| self.lanes_left(self.lanes_held(tunnel)).is_ok())
            && self.meter.ask_renewal(guest, Subject::Tunnel(id), 0)
            && let Some(lane) = self.wake(id)
        {
            self.exchanges[lane.index()].begin_lease(now);
            self.notices.push_back(Notice::Lease { lane, running: true });
            self.arm_exchange(lane);
        }
    }

    /// Gives a dormant tunnel's exchange a lane. One must be free.
    pub(super) fn wake(&mut self, id: TunnelId) -> Option<LaneId> {
        let tunnel = active(&mut self.tunnels, id)?;
        let exchange = core::mem::take(&mut **tunnel.vacant.insert(tunnel.dormant.take()?));
        let lane = self.give_lane(exchange)?;
        self.notices.push_back(Notice::Opened { lane, tunnel: id, token: 0 });
        Some(lane)
    }
}
