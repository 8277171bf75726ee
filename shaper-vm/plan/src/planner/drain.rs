//! Graceful shutdown. A tunnel counts as idle by its schedules, never by what they carry.

use alloc::vec::Vec;

use pacer_vocabulary::{Ending, MILLIS, Nanos};

use crate::exchange::Phase;
use crate::{Instant, Planner, Tunnel, TunnelId};

/// An idle tunnel stays at least this long, for the closes and confirmations that follow its last response.
const MIN_GRACE: Nanos = 100 * MILLIS;

#[derive(Debug, Default)]
pub(super) struct Drain {
    /// Whether the whole shaper drains. If only the guest does, its next configuration can end that.
    is_for_good: bool,
    next_sweep: Instant,
    /// The inward tunnels that were idle at the last sweep, in order.
    idle: Vec<TunnelId>,
}

impl Planner {
    /// Opens no more exchanges for clients, and returns how many tunnels are left to wait for.
    ///
    /// Outward tunnels go on, since a running response may need its back end. They count only while busy.
    pub fn drain(&mut self) -> usize {
        self.drain.get_or_insert_default().is_for_good = true;
        self.tunnels.iter().flatten().filter(|tunnel| !tunnel.is_client() || !self.is_idle(tunnel)).count()
    }

    /// Begins or ends a drain, as the guest's new policy says.
    pub(super) fn follow_guests_drain(&mut self, now: Instant) {
        if self.sharing.policy.draining {
            self.drain.get_or_insert_default();
        } else if self.drain.take_if(|drain| !drain.is_for_good).is_some() {
            // They have been promised that no more of their exchanges will open.
            for id in self.tunnel_indices().map(TunnelId) {
                if self.tunnel(id).is_some_and(|tunnel| !tunnel.is_client()) {
                    self.close_tunnel(id, Ending::Closed, now);
                }
            }
        }
    }

    /// Whether [`drain`](Self::drain) has been called, or the guest drains.
    pub fn is_draining(&self) -> bool {
        self.drain.is_some()
    }

    /// While draining, closes the inward tunnels that two sweeps in a row find idle.
    pub fn sweep(&mut self, now: Instant) {
        let Some(last) = self.drain.take_if(|drain| drain.next_sweep <= now) else { return };
        let is_done = |tunnel: &Tunnel| !tunnel.is_client() && self.is_idle(tunnel);
        let idle: Vec<_> =
            self.tunnel_indices().map(TunnelId).filter(|&i| self.tunnel(i).is_some_and(is_done)).collect();
        for &id in idle.iter().filter(|id| last.idle.binary_search(id).is_ok()) {
            self.close_tunnel(id, Ending::Closed, now);
        }
        self.drain =
            Some(Drain { next_sweep: now + MIN_GRACE.max(8 * self.settings.guest_delay), idle, ..last });
    }

    /// An exchange that a later one has overtaken is within the final credit, so it is waited for.
    fn is_idle(&self, tunnel: &Tunnel) -> bool {
        tunnel.opened.floor() == tunnel.opened_end
            && tunnel.lanes.iter().all(|lane| self.exchanges[lane.index()].phase == Phase::Lapsed)
    }
}
