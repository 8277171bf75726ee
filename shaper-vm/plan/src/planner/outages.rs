//! Tunnels whose peer has fallen silent: how long they are kept, and what ends them sooner.

use pacer_vocabulary::{Ending, Nanos};

use super::active;
use crate::{Health, Instant, Notice, Planner, Tunnel, TunnelId};

impl Planner {
    /// Acts on any change in what is known of a tunnel's peer.
    #[inline]
    pub(super) fn review_health(&mut self, id: TunnelId, time: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        let now = tunnel.liveness.health_at(time);
        let before = core::mem::replace(&mut tunnel.liveness.health, now);
        if now == before {
            return;
        }
        self.notices.push_back(Notice::Health { tunnel: id, role: tunnel.role, before, now });
        if before == Health::Silent {
            tunnel.recovery.on_path_restored();
        } else if now == Health::Silent {
            // The guest has long since done its part of these responses, so they should postpone no others.
            let lanes = core::mem::take(&mut tunnel.lanes);
            lanes.iter().for_each(|lane| self.set_work(lane, 0));
            active(&mut self.tunnels, id).expect("it was active a moment ago").lanes = lanes;
        }
    }

    /// Whether a silent tunnel may be kept. At a server, it is not if others need what it holds.
    pub(super) fn may_wait(&self, tunnel: &Tunnel) -> bool {
        let is_in_the_way = |client| {
            let room = self.room(self.clients[client].key);
            let lacks_buffers = || self.queue.lacks_buffers() || !self.clients[client].waiting.is_empty();
            self.is_draining()
                || room.tunnel.is_err()
                || !tunnel.lanes.is_empty() && (room.lane.is_err() || lacks_buffers())
        };
        self.guest.outlasts_outages && !tunnel.client.is_some_and(is_in_the_way)
    }

    /// The server of a tunnel that is not known to be alive has answered a hello. If it says that it has started since the
    /// tunnel did, `restarted` is how long ago.
    pub fn on_welcome(&mut self, id: TunnelId, restarted: Option<Nanos>, now: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        if let Some(ago) = restarted.filter(|_| tunnel.liveness.health != Health::Alive) {
            self.notices.push_back(Notice::Restarted { tunnel: id, ago });
            return self.close_tunnel(id, Ending::Silence, now);
        }
        tunnel.liveness.on_welcome(now);
        self.arm_tunnel(id);
    }
}
