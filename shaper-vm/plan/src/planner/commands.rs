//! A guest's commands, and the requests that wait for a lane.

use pacer_vocabulary::{Ending, Limit, MICROS, Nanos, Schedule};

use super::active;
use crate::exchange::{Exchange, MIN_PATIENCE, patience};
use crate::{Instant, LaneId, Notice, Planner, PublicCommand, Tunnel, TunnelId};

/// Requests that may wait for a lane.
pub(crate) const MAX_WAITING: usize = 1 << 16;
/// Requests that expire at one time, which bounds the events for their guest.
pub(crate) const MAX_EXPIRIES: usize = 128;
/// What a client's guest is given for each exchange that it has running, before a new one's first slot.
const TIME_PER_EXCHANGE: Nanos = 200 * MICROS;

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
        tunnel.requests.push(token, now);
        self.waiting_requests += 1;
        self.queue_for_lane(id);
        self.start_waiting(now);
    }

    /// Queues a tunnel for a free lane, if a request waits and the server allows one more.
    pub(super) fn queue_for_lane(&mut self, id: TunnelId) {
        if let Some(tunnel) = active(&mut self.tunnels, id)
            && !tunnel.requests.is_empty()
            && tunnel.lanes.len() < tunnel.terms.exchanges as usize
            && tunnel.opened.floor() < tunnel.credit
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

    /// Gives up on a client's requests that have waited too long for a lane. An exchange that has a lane cannot be
    /// taken back, so if the server has had no room for one in all that time, the tunnel ends.
    pub(super) fn expire_requests(&mut self, id: TunnelId, now: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        let patience = match tunnel.terms.class.schedule {
            Schedule::Exchange(class) => patience(&class),
            Schedule::Steady(_) => MIN_PATIENCE,
        };
        // A server that drains ends the tunnel itself, once the exchanges that it has opened are over.
        if !tunnel.is_credit_final && tunnel.parked_since.is_some_and(|since| now >= since + patience) {
            self.refuse_tunnel(Limit::Wait, id);
            return self.close_tunnel(id, Ending::Closed, now);
        }
        let most = if self.guest.expires_requests { MAX_EXPIRIES } else { 0 };
        let tokens = core::iter::from_fn(|| tunnel.requests.pop_if(|made| now >= made + patience)).take(most);
        let expired =
            tokens.map(|token| self.notices.push_back(Notice::Expired { tunnel: id, token })).count();
        self.waiting_requests -= expired;
        if expired > 0 && tunnel.requests.is_empty() && core::mem::take(&mut tunnel.awaits_lane) {
            self.lane_queue.retain(|&queued| queued != id);
        }
        (0..expired).for_each(|_| self.refuse_tunnel(Limit::Wait, id));
    }

    /// Starts a queued tunnel's oldest request in a free lane. `None` is a broken invariant.
    fn start_request(&mut self, id: TunnelId, now: Instant) -> Option<LaneId> {
        let tunnel = active(&mut self.tunnels, id)?;
        tunnel.awaits_lane = false;
        let token = tunnel.requests.pop_if(|_| true)?;
        self.waiting_requests -= 1;
        let Schedule::Exchange(class) = tunnel.terms.class.schedule else { return None };
        let busy = if class.anchored.is_some() { 0 } else { TIME_PER_EXCHANGE * tunnel.lanes.len() as Nanos };
        let start = tunnel.follow_up.start(now) + class.request_delay.max(busy);
        let number = tunnel.opened.floor().try_into().ok()?;
        let exchange = Exchange::request(id, number, &class, tunnel.terms.options.up_phases, start);
        let lane = self.open_exchange(exchange)?;
        self.notices.push_back(Notice::Opened { lane, tunnel: id, token });
        Some(lane)
    }
}
