//! Each client's share of a server's tunnels and lanes, and the flow control that keeps a client within it.
//!
//! A cell that needs a lane beyond the share is not acknowledged. So that this is rare, each of a server's notes has a
//! [`Credit`], and a client holds back the exchanges that are beyond it.

use core::net::SocketAddr;

use pacer_vocabulary::{Limit, Schedule, share_left};

use super::active;
use crate::exchange::Queue;
use crate::{Credit, Instant, KeyId, LaneId, Planner, Role, Tunnel, TunnelId};

/// Refused tunnels that are considered when a lane becomes free.
const CANDIDATES: usize = 8;

/// Which limits a client's next tunnel would meet.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// For a tunnel of any class.
    pub tunnel: Result<(), Limit>,
    /// For one that needs a lane from its start.
    pub lane: Result<(), Limit>,
    /// Whether a tunnel with a lease needs one from its start. Any other steady one does.
    pub leases_need_lane: bool,
    /// How many exchanges it may run at once.
    pub exchanges: u32,
}

/// How often one limit was met, and by whom last.
#[derive(Clone, Copy, Debug)]
pub struct Refused {
    /// Refusals.
    pub count: u64,
    /// The other end of the tunnel.
    pub peer: SocketAddr,
    /// The tunnel, which may have ended since.
    pub tunnel: TunnelId,
    /// Its key, if it is inward.
    pub key: Option<KeyId>,
}

impl Planner {
    /// The room for another tunnel of the client whose first key this is.
    pub fn room(&self, client: KeyId) -> Room {
        let (tunnels, lanes) =
            self.clients.find(client).map_or((0, 0), |client| (client.tunnels, client.lanes));
        let (policy, free) = (&self.sharing.policy, self.limits.tunnels.saturating_sub(self.tunnel_count));
        let tunnel = match self.share_left(policy.tunnels, tunnels, free) {
            _ if free == 0 => Err(Limit::Tunnels),
            0 => Err(Limit::ClientTunnels),
            _ => Ok(()),
        };
        Room {
            tunnel,
            lane: self.lanes_left(lanes).map(drop),
            leases_need_lane: !self.guest.sheds_lanes,
            exchanges: self.limits.exchanges_per_tunnel().min(policy.lanes.unwrap_or(u32::MAX)),
        }
    }

    fn share_left(&self, share: Option<u32>, held: u32, free: u32) -> u64 {
        share_left(share.map(u64::from), held.into(), free.into(), self.sharing.has_one_client)
    }

    /// How many more lanes a client may take that has `held`.
    pub(super) fn lanes_left(&self, held: u32) -> Result<u64, Limit> {
        let free = self.limits.lanes - u32::try_from(self.exchanges.len()).unwrap_or(self.limits.lanes);
        match self.share_left(self.sharing.policy.lanes, held, free) {
            _ if free == 0 => Err(Limit::Lanes),
            0 => Err(Limit::ClientLanes),
            left => Ok(left),
        }
    }

    /// The lanes that a tunnel's client holds.
    pub(super) fn lanes_held(&self, tunnel: &Tunnel) -> u32 {
        tunnel.client.map_or(0, |client| self.clients[client].lanes)
    }

    /// Whether an inward tunnel may have a lane for the exchange with this number. If not, its client is told.
    pub(super) fn grants_lane(&mut self, id: TunnelId, number: u32, now: Instant) -> bool {
        let Some(tunnel) = self.tunnel(id) else { return false };
        // An exchange that a later one has overtaken is within the credit, whatever that has become since.
        let was_overtaken = u64::from(number) < tunnel.first_without_lane();
        let Err(limit) = self.lanes_left(self.lanes_held(tunnel) >> u8::from(was_overtaken)) else {
            return true;
        };
        if let Some(tunnel) = active(&mut self.tunnels, id)
            && !core::mem::replace(&mut tunnel.awaits_lane, true)
        {
            tunnel.reply_by(now + self.settings.ack_delay);
            self.refused_tunnels.push_back(id);
            self.refuse_tunnel(limit, id);
            self.arm_tunnel(id);
        }
        false
    }

    /// Has a note offer a lane that has become free to the tunnel that has waited longest for one.
    pub(super) fn offer_lane(&mut self, now: Instant) {
        for _ in 0..CANDIDATES.min(self.refused_tunnels.len()) {
            let id = self.refused_tunnels[0];
            if self.tunnel(id).is_some_and(|tunnel| self.lanes_left(self.lanes_held(tunnel)).is_ok())
                && let Some(tunnel) = active(&mut self.tunnels, id)
            {
                tunnel.awaits_lane = false;
                tunnel.reply_by(now);
                self.refused_tunnels.pop_front();
                return self.arm_tunnel(id);
            }
            self.refused_tunnels.rotate_left(1);
        }
    }

    /// The credit for an inward tunnel's next note: half of what its client may still take, since others hear theirs
    /// at the same time. An idle tunnel may always try one exchange, until that has been refused.
    pub(super) fn credit(&self, tunnel: &Tunnel) -> Option<Credit> {
        let runs_exchanges =
            !tunnel.is_client() && matches!(tunnel.terms.class.schedule, Schedule::Exchange(_));
        if runs_exchanges && (self.is_draining() || tunnel.ending.is_some()) {
            return Some(Credit::final_at(tunnel.opened_end));
        }
        tunnel.client?;
        let left = self.lanes_left(self.lanes_held(tunnel)).unwrap_or(0).div_ceil(2);
        let may_try = tunnel.lanes.is_empty() && !tunnel.awaits_lane;
        Some(Credit::new(tunnel.first_without_lane() + left.max(may_try.into())))
    }

    /// Acts on the credit in a server's new note. Call it before [`on_note`](Self::on_note).
    pub fn on_credit(&mut self, id: TunnelId, credit: Credit, now: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id).filter(|tunnel| tunnel.is_client()) else { return };
        let limit = credit.limit(tunnel.opened.floor());
        let before = core::mem::replace(&mut tunnel.credit, limit);
        tunnel.is_credit_final = credit.is_final();
        if limit > before && tunnel.parked_since.take().is_some() {
            for lane in tunnel.lanes.iter() {
                let exchange = &mut self.exchanges[lane.index()];
                if exchange.queue == Queue::Parked {
                    exchange.resume(now);
                    exchange.queue = Queue::Timers;
                    self.exchange_timers.set(lane, exchange.deadline());
                }
            }
        }
        if limit < tunnel.opened.floor() {
            // The server has dropped these cells, or will. That is no sign of congestion.
            let is_beyond = |lane: LaneId| u64::from(self.exchanges[lane.index()].id) >= limit;
            tunnel.recovery.abandon(is_beyond, |delivery| self.deliveries.push(delivery));
            self.apply_deliveries(id, now);
        }
        self.queue_for_lane(id);
        self.start_waiting(now);
    }

    /// Counts a refusal, for the guest's log.
    pub(super) fn refuse_tunnel(&mut self, limit: Limit, tunnel: TunnelId) {
        let Some(&Tunnel { role, peer, .. }) = self.tunnel(tunnel) else { return };
        let key = if let Role::Server { key } = role { Some(key) } else { None };
        let entry = &mut self.refusals[limit as usize];
        *entry = Some(Refused { count: entry.map_or(0, |entry| entry.count) + 1, peer, tunnel, key });
    }

    /// The refusals for one limit, since they were last taken.
    pub fn take_refusal(&mut self) -> Option<(Limit, Refused)> {
        Limit::ALL.iter().zip(&mut self.refusals).find_map(|(&limit, entry)| Some((limit, entry.take()?)))
    }
}
