//! A guest's commands, and the requests that wait for a lane.

use pacer_vocabulary::{Ending, Schedule};

use super::active;
use crate::exchange::Exchange;
use crate::{Instant, LaneId, Notice, Planner, PublicCommand, Tunnel, TunnelId};

/// Requests that may wait for a lane.
pub(crate) const MAX_WAITING: usize = 1 << 16;

/// The guest has asked for more exchanges than can wait.
#[derive(Clone, Copy, Debug)]
pub struct TooManyRequests;

impl Planner {
    /// Acts on a guest's command.
    pub fn handle_command(&mut self, command: PublicCommand, now: Instant) -> Result<(), TooManyRequests> {
        match command {
            PublicCommand::Open { tunnel, token } => self.request(tunnel, token, now)?,
            PublicCommand::HangUp { tunnel } => self.close_tunnel(tunnel, Ending::Closed, now),
        }
        Ok(())
    }

    /// A client's application has written: start an exchange, or a lease if none is running.
    fn request(&mut self, id: TunnelId, token: u64, now: Instant) -> Result<(), TooManyRequests> {
        if !self.tunnel(id).is_some_and(Tunnel::is_client) || self.anchored.has(id) {
            return Ok(());
        }
        match self.steady_lane(id) {
            Some((_, true)) => {}
            Some((lane, false)) => {
                self.exchanges[lane.index()].begin_lease(now);
                self.notices.push_back(Notice::Lease { lane, running: true });
                self.arm_exchange(lane);
            }
            None if self.waiting_requests == MAX_WAITING => return Err(TooManyRequests),
            None => self.enqueue(id, token, now),
        }
        Ok(())
    }

    pub(super) fn enqueue(&mut self, id: TunnelId, token: u64, now: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        tunnel.requests.push_back(token);
        self.waiting_requests += 1;
        self.queue_for_lane(id);
        self.start_waiting(now);
    }

    /// Queues a tunnel for a free lane, if a request waits and its own limit allows one more.
    pub(super) fn queue_for_lane(&mut self, id: TunnelId) {
        if let Some(tunnel) = active(&mut self.tunnels, id)
            && !tunnel.requests.is_empty()
            && tunnel.lanes.len() < tunnel.terms.exchanges as usize
            && !core::mem::replace(&mut tunnel.awaits_lane, true)
        {
            self.lane_queue.push_back(id);
        }
    }

    /// Starts waiting requests while there are lanes.
    pub(super) fn start_waiting(&mut self, now: Instant) {
        while self.has_free_lane()
            && let Some(id) = self.lane_queue.pop_front()
        {
            let lane = self.start_request(id, now);
            debug_assert!(lane.is_some(), "a queued tunnel is up, runs exchanges and has a request waiting");
            self.queue_for_lane(id);
        }
    }

    /// Starts a queued tunnel's oldest request in a free lane. `None` is a broken invariant.
    fn start_request(&mut self, id: TunnelId, now: Instant) -> Option<LaneId> {
        let tunnel = active(&mut self.tunnels, id)?;
        tunnel.awaits_lane = false;
        let token = tunnel.requests.pop_front()?;
        self.waiting_requests -= 1;
        let Schedule::Exchange(class) = tunnel.terms.class.schedule else { return None };
        let (number, start) = (tunnel.opened.floor().try_into().ok()?, tunnel.follow_up.start(now));
        let exchange = Exchange::request(id, number, &class, start);
        let lane = self.open_exchange(exchange)?;
        self.notices.push_back(Notice::Opened { lane, tunnel: id, token });
        Some(lane)
    }
}
