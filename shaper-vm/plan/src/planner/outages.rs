//! Tunnels whose peer has fallen silent: how long they are kept, and what ends them sooner.

use pacer_vocabulary::{Ending, Nanos};

use super::active;
use crate::{Health, Instant, Notice, Planner, Tunnel, TunnelId};

/// What a server says of itself when it refuses a probe.
#[derive(Clone, Copy, Debug)]
pub struct ProbeAnswer {
    /// Where it runs, or 0 if it does not say. Two servers never have one site at the same time, so replicas differ in
    /// theirs, and a server that restarts in place keeps it.
    pub site: u64,
    /// If it has started since the tunnel did, it did at least so long ago.
    pub started: Option<Nanos>,
    /// Whether the probe left from the port on which the tunnel last worked.
    pub is_by_own_port: bool,
}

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

    /// A server has answered the probe of a tunnel. Returns whether it is a stranger to the tunnel, whose own server may
    /// yet be reached by the old port.
    pub fn on_probe_answer(&mut self, id: TunnelId, answer: ProbeAnswer, now: Instant) -> bool {
        let is_in_doubt = |tunnel: &&mut Tunnel| tunnel.liveness.health != Health::Alive;
        let Some(tunnel) = active(&mut self.tunnels, id).filter(is_in_doubt) else { return false };
        let is_stranger = answer.site != tunnel.terms.site && tunnel.terms.site != 0;
        // A replica's uptime says nothing of what the tunnel's server has read.
        let restarted = answer.started.filter(|_| answer.site == tunnel.terms.site && answer.site != 0);
        if let Some(ago) = restarted.or((is_stranger && answer.is_by_own_port).then_some(0)) {
            self.abandon_tunnel(id, ago, now);
            return false;
        }
        tunnel.liveness.on_probe_answer(is_stranger, now);
        self.arm_tunnel(id);
        is_stranger
    }

    /// Ends a tunnel that its server has lost. Nothing that was sent within `ago` can have been read.
    pub(super) fn abandon_tunnel(&mut self, id: TunnelId, ago: Nanos, now: Instant) {
        self.notices.push_back(Notice::Restarted { tunnel: id, ago });
        self.close_tunnel(id, Ending::Silence, now);
    }
}
