//! Step 1 of an epoch: the effects of the authentic packets that arrived.

use core::net::SocketAddr;

use pacer_vocabulary::{Ending, Exchange as Class, Release, Schedule};

use super::active;
use crate::exchange::{Exchange, Phase, Queue};
use crate::recovery::{Delivery, Slot};
use crate::{Ack, ControlFrame, Instant, Label, LaneId, Notice, Planner, TunnelId};

/// What the planner makes of a cell that arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// A replay, a cell that fits no schedule, or the start of an exchange for which there is no room. It is
    /// not acknowledged, so its sender backs off and tries again.
    Refused,
    /// A cell of a new exchange, while the shaper drains. It is acknowledged, so that it holds up none of the
    /// tunnel's other exchanges, and dropped. The final credit tells the client so.
    Declined,
    /// Another copy of a slot that is already here.
    Duplicate,
    /// A new slot of the exchange in this lane.
    Slot(LaneId),
}

impl Planner {
    /// Finds a cell's exchange, or opens it. Unless the cell is refused, [`on_cell`](Self::on_cell) follows,
    /// once the guest has its payload.
    #[inline]
    pub fn admit(&mut self, id: TunnelId, number: u64, label: &Label, stamp: Instant) -> Admission {
        let Some(tunnel) = self.tunnel(id).filter(|tunnel| tunnel.received.is_new(number)) else {
            return Admission::Refused;
        };
        if let Some(lane) = tunnel.lanes.get(label.exchange) {
            return match &self.exchanges[lane.index()] {
                exchange if exchange.has(label.slot) => Admission::Duplicate,
                exchange if exchange.accepts(label) => Admission::Slot(lane),
                _ => Admission::Refused,
            };
        }
        match tunnel.dormant.as_deref().filter(|exchange| exchange.id == label.exchange) {
            Some(exchange) if exchange.has(label.slot) => return Admission::Duplicate,
            Some(exchange) => {
                let granted = exchange.accepts(label) && self.grants_lane(id, label.exchange, stamp);
                return granted.then(|| self.wake(id)).flatten().map_or(Admission::Refused, Admission::Slot);
            }
            None => {}
        }
        if tunnel.opened.contains(label.exchange.into()) {
            return Admission::Duplicate;
        }
        let Schedule::Exchange(class) = tunnel.terms.class.schedule else { return Admission::Refused };
        if self.is_draining() && u64::from(label.exchange) >= tunnel.opened_end {
            return Admission::Declined;
        }
        let exchange = Exchange::response(id, label.exchange, &class);
        let Some(client) = tunnel.client else { return Admission::Refused };
        // Twice the client's limit, because an exchange ends later here than there.
        let admissible = tunnel.lanes.len() < 2 * tunnel.terms.exchanges as usize
            && tunnel.opened.is_in_window(label.exchange.into())
            && exchange.accepts(label)
            && self.grants_lane(id, label.exchange, stamp);
        let Some(lane) = admissible.then(|| self.open_exchange(exchange)).flatten() else {
            return Admission::Refused;
        };
        self.notices.push_back(Notice::Opened { lane, tunnel: id, token: 0 });
        self.enqueue_response(lane, client, stamp);
        Admission::Slot(lane)
    }

    /// Processes a cell that was not refused.
    #[inline]
    pub fn on_cell(
        &mut self,
        id: TunnelId,
        number: u64,
        label: &Label,
        admission: Admission,
        stamp: Instant,
    ) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        tunnel.on_cell(number, label, stamp, &self.settings);
        self.traffic.cells_received += 1;
        let Admission::Slot(lane) = admission else { return };

        let exchange = &mut self.exchanges[lane.index()];
        let (phase, was_received) = (exchange.phase, exchange.is_received());
        exchange.arrive(label, stamp);
        if phase == Phase::Lapsed && exchange.phase == Phase::Running {
            self.notices.push_back(Notice::Lease { lane, running: true });
        } else if was_received || !exchange.is_received() {
            return;
        } else if phase == Phase::AwaitingRequest {
            self.anchor(lane, stamp);
        } else {
            // Anchored exchanges follow no response, and an immediate release has shown its size already.
            if let Schedule::Exchange(Class { release: Release::End, anchored: None, .. }) =
                tunnel.terms.class.schedule
            {
                let bytes = exchange.expected.unwrap_or(0).saturating_mul(tunnel.terms.cell_size as u64);
                let release = tunnel.follow_up.release(stamp, bytes, self.settings.guest_delay);
                exchange.release_at = Some(release).filter(|&release| release > stamp);
            }
            if exchange.release_at.is_none() {
                self.notices.push_back(Notice::Arrived { lane });
            }
        }
        self.end_or_arm_exchange(lane, stamp);
    }

    /// Whether a note is newer than all before it. Notes are cumulative, so any other is dropped.
    #[inline]
    pub fn is_new_note(&self, id: TunnelId, number: u64) -> bool {
        self.tunnel(id).is_some_and(|tunnel| number >= tunnel.next_peer_note)
    }

    /// Processes a new note.
    pub fn on_note(
        &mut self,
        id: TunnelId,
        number: u64,
        ack: &Ack,
        frame: ControlFrame,
        from: SocketAddr,
        stamp: Instant,
    ) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        tunnel.on_note(number, frame, from, stamp, &self.settings);
        tunnel.recovery.on_ack(ack, stamp, |delivery| self.deliveries.push(delivery));
        self.apply_deliveries(id, stamp);
        if frame == ControlFrame::Close {
            self.close_tunnel(id, Ending::PeerClosed, stamp);
        }
    }

    /// Follows each new cell or note, with the address that it came from. `token` makes a challenge that the
    /// peer cannot guess.
    pub fn on_packet(&mut self, id: TunnelId, from: SocketAddr, stamp: Instant, token: impl FnOnce() -> u64) {
        if let Some(tunnel) = active(&mut self.tunnels, id) {
            tunnel.on_packet(from, stamp, &self.settings, token);
            self.review_health(id, stamp);
            self.arm_tunnel(id);
        }
    }

    /// Settles or replaces the slots whose cells a tunnel has just found acknowledged or lost, and resumes the
    /// exchanges that congestion control held back.
    pub(super) fn apply_deliveries(&mut self, id: TunnelId, now: Instant) {
        let mut deliveries = core::mem::take(&mut self.deliveries);
        for run in deliveries.chunk_by(|a, b| a.lane() == b.lane()) {
            let lane = run[0].lane();
            // An exchange outlives its cells in flight.
            let exchange = &mut self.exchanges[lane.index()];
            for delivery in run {
                match *delivery {
                    Delivery::Acked(Slot { slot, .. }) => exchange.settle(slot, now),
                    Delivery::Lost(Slot { slot, .. }) => {
                        let repair = exchange.replace(slot, now + self.settings.guest_delay);
                        self.traffic.cells_lost += 1;
                        self.notices.push_back(Notice::Lost { lane, repair, slot });
                    }
                }
            }
            self.notices.push_back(Notice::Settled { lane, slot: exchange.settled() });
            self.release_turn(lane);
            self.end_or_arm_exchange(lane, now);
        }
        if !deliveries.is_empty() {
            self.give_turns(now);
        }
        deliveries.clear();
        self.deliveries = deliveries;

        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        if tunnel.blocked.is_empty() {
            return;
        }
        let resumed = tunnel.blocked.len().min(tunnel.recovery.room(now).try_into().unwrap_or(usize::MAX));
        let others_wait = resumed < tunnel.blocked.len();
        tunnel.unblock_at =
            others_wait.then(|| tunnel.recovery.on_blocked()).flatten().map(|time| time.max(now + 1));
        for lane in tunnel.blocked.drain(..resumed) {
            // An exchange with a slot due cannot have ended.
            let exchange = &mut self.exchanges[lane.index()];
            exchange.resume(now);
            exchange.queue = Queue::Timers;
            self.exchange_timers.set(lane, exchange.deadline());
        }
    }
}
