//! The tenant's queue of responses.
//!
//! A schedule cannot wait for a busy guest, since that would show how busy it is. It waits instead for a model of the
//! guest that has only public inputs: one that needs the policy's time for each response and each cell, and has the
//! region's buffers. A request gets its *turn* when the model has time and buffers for it. Only then does the
//! application see the request, and its class's `delay` begins. Clients take turns.

use alloc::collections::VecDeque;

use pacer_vocabulary::{Exchange as Class, Limit, Nanos, Phases, Schedule, share_left};

use super::active;
use crate::exchange::{Exchange, Phase, Turn, length, patience};
use crate::{ClientId, Instant, LaneId, Notice, Planner, Terms, TunnelId};

/// The room that a client's queue keeps beyond four times its length.
pub(crate) const SPARE_PLACES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct ResponseQueue {
    /// The clients that have a request waiting, and are not known to be at their share of buffers.
    rotation: VecDeque<ClientId>,
    /// When the model will have done all that has had its turn.
    busy_until: Instant,
    /// The model's time for all responses that have had their turn, and not yet their last slot.
    work: Nanos,
    /// The buffers that are reserved.
    cells: u32,
    /// A moving average of the cells of the classes that indicators have chosen.
    typical_cells: Option<u32>,
    /// When the next turn is due, if nothing but the pace holds it up.
    pub(super) next: Option<Instant>,
}

impl ResponseQueue {
    /// Whether the first in line waits for buffers, and not for the pace.
    pub(super) fn lacks_buffers(&self) -> bool {
        !self.rotation.is_empty() && self.next.is_none()
    }

    /// Has the next epoch give turns, since buffers or time may have become free.
    pub(super) fn look_again(&mut self) {
        self.next = (!self.rotation.is_empty()).then_some(Instant(0));
    }
}

impl Planner {
    /// Queues an exchange that a client has just opened, and says so if it has to wait.
    pub(super) fn enqueue_response(&mut self, lane: LaneId, client: ClientId, now: Instant) {
        self.exchanges[lane.index()].turn = Turn::Waiting { since: now };
        self.clients[client].waiting.push_back(lane);
        self.join_rotation(client);
        self.give_turns(now);
        // A lost request cell puts off the anchor. A front end that saw the request before then would call too soon.
        if self.starts_calls || matches!(self.exchanges[lane.index()].turn, Turn::Waiting { .. }) {
            self.notices.push_back(Notice::Waiting { lane });
        }
    }

    fn join_rotation(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        if !client.waiting.is_empty() && !core::mem::replace(&mut client.in_rotation, true) {
            self.queue.rotation.push_back(id);
        }
    }

    /// Gives their turn to as many requests as the model has time and buffers for.
    pub(super) fn give_turns(&mut self, now: Instant) {
        self.queue.next = None;
        while let Some(&id) = self.queue.rotation.front() {
            let client = &self.clients[id];
            let (lane, held, free) = (client.waiting[0], client.cells, self.limits.cells - self.queue.cells);
            let class = self.class_of(lane);
            let largest = if class.indicator_at.is_some() { self.sharing.largest_nameable } else { 0 };
            let cells = self.buffers_for(class.cells.max(largest));
            let left = share_left(None, held.into(), free.into(), self.sharing.has_one_client);
            let is_within_share = held == 0 || u64::from(cells) <= left;
            if is_within_share {
                // The first in line is not passed over, or a large response could wait for ever.
                if cells > free {
                    return;
                }
                // The model may be a little behind, so that a light load never waits.
                let due = self.queue.busy_until.saturating_sub(class.delay / 4);
                if now < due {
                    self.queue.next = Some(due);
                    return;
                }
            }
            // A client that is at its share joins again when it frees buffers.
            self.queue.rotation.pop_front();
            self.clients[id].in_rotation = false;
            if is_within_share {
                self.clients[id].waiting.pop_front();
                self.join_rotation(id);
                self.take_turn(lane, id, &class, cells, now);
            }
        }
    }

    fn take_turn(&mut self, lane: LaneId, id: ClientId, class: &Class, cells: u32, now: Instant) {
        let expected = self.queue.typical_cells.filter(|_| class.indicator_at.is_some());
        let work = self.work_for(expected.unwrap_or(class.cells));
        // A real server interleaves its work, so this response may be done only after all that are in progress. Other
        // clients' work counts for no more than half of its schedule, so that they cannot double its latency.
        let ahead = self.queue.work.min(self.clients[id].work + class.delay + length(class) / 2);
        // Requests that wait show that the server is busy with their connections, before much is in progress.
        let waiting = (self.clients[id].waiting.len() + self.queue.rotation.len()) as Nanos;
        let ahead = ahead.max((waiting * work).min(class.delay + length(class) / 2));
        self.queue.busy_until = self.queue.busy_until.max(now) + work;
        self.queue.work += work;
        self.clients[id].work += work;
        self.queue.cells += cells;
        self.clients[id].cells += cells;
        let postponed = ahead.saturating_sub(class.delay);
        self.exchanges[lane.index()].turn = Turn::Taken { work, cells, postponed };
        self.anchor(lane, now);
    }

    /// Fixes a response's slots, if its request is complete and has had its turn or has lost it.
    pub(super) fn anchor(&mut self, lane: LaneId, now: Instant) {
        let class = self.class_of(lane);
        let phases = self.terms_of(lane).options.phases;
        let exchange = &mut self.exchanges[lane.index()];
        if exchange.phase != Phase::AwaitingRequest || !exchange.is_received() {
            return;
        }
        match exchange.turn {
            Turn::None | Turn::Waiting { .. } => return,
            // One slot ends the exchange.
            Turn::Missed => exchange.run(now, class.spacing, 1),
            Turn::Taken { postponed, .. } => {
                match class.indicator_at {
                    // The indicator is read early in the wait, since until then the largest class's buffers are held.
                    Some(offset) => {
                        (exchange.phase, exchange.next) =
                            (Phase::AwaitingIndicator, now + offset + postponed / 4);
                    }
                    None => exchange.respond(now + postponed, &class, phases),
                }
                self.anchors.push(now);
                self.notices.push_back(Notice::Anchored { lane, postponed });
            }
        }
        self.arm_exchange(lane);
    }

    /// Starts the slots of a response in the class that its indicator chose, and charges the model for that class.
    pub(super) fn respond_as(&mut self, lane: LaneId, own: &Class, named: &Class, phases: Phases) {
        let (new_work, new_cells) = (self.work_for(named.cells), self.buffers_for(named.cells));
        let (exchange, queue) = (&mut self.exchanges[lane.index()], &mut self.queue);
        let Turn::Taken { work: old_work, postponed, .. } = exchange.turn else { return };
        queue.busy_until = (queue.busy_until + new_work).saturating_sub(old_work);
        let cells = named.cells.min(self.limits.depth);
        queue.typical_cells = Some(queue.typical_cells.map_or(cells, |typical| (7 * typical + cells) / 8));
        let anchor = exchange.next.saturating_sub(own.indicator_at.unwrap_or(0) + postponed / 4);
        exchange.respond(anchor + postponed, named, phases);
        self.set_work(lane, new_work);
        self.keep_buffers(lane, new_cells);
    }

    /// Frees what a response no longer needs: buffers as its slots settle, and the model's time after its last slot.
    #[inline]
    pub(super) fn release_turn(&mut self, lane: LaneId) {
        if self.exchanges[lane.index()].phase == Phase::Spent {
            self.set_work(lane, 0);
        }
        if let Some(slots) = self.exchanges[lane.index()].slots_to_settle() {
            self.keep_buffers(lane, self.buffers_for(slots));
        }
    }

    /// Changes what a response counts for among those in progress.
    pub(super) fn set_work(&mut self, lane: LaneId, new: Nanos) {
        let exchange = &mut self.exchanges[lane.index()];
        let (Turn::Taken { work, .. }, Some(client)) = (&mut exchange.turn, exchange.client) else { return };
        let old = core::mem::replace(work, new);
        for total in [&mut self.queue.work, &mut self.clients[client].work] {
            *total = *total + new - old;
        }
    }

    /// Lowers a response's reservation to at most `most` buffers.
    fn keep_buffers(&mut self, lane: LaneId, most: u32) {
        let exchange = &mut self.exchanges[lane.index()];
        let (Turn::Taken { cells, .. }, Some(client)) = (&mut exchange.turn, exchange.client) else { return };
        let freed = cells.saturating_sub(most);
        *cells -= freed;
        self.queue.cells -= freed;
        self.clients[client].cells -= freed;
        self.join_rotation(client);
    }

    /// Takes an exchange that is ending out of the queue.
    pub(super) fn leave_queue(&mut self, lane: LaneId) {
        let Exchange { turn, client: Some(id), .. } = self.exchanges[lane.index()] else { return };
        match turn {
            Turn::Taken { .. } => {
                self.set_work(lane, 0);
                self.keep_buffers(lane, 0);
            }
            Turn::Waiting { .. } => {
                let client = &mut self.clients[id];
                client.waiting.retain(|&waiting| waiting != lane);
                if client.waiting.is_empty() && core::mem::take(&mut client.in_rotation) {
                    self.queue.rotation.retain(|&other| other != id);
                }
            }
            Turn::None | Turn::Missed => {}
        }
        let waiting = &mut self.clients[id].waiting;
        if waiting.capacity() > 4 * waiting.len() + SPARE_PLACES {
            waiting.shrink_to(2 * waiting.len() + SPARE_PLACES);
        }
    }

    /// Gives up on the requests of a tunnel's client that have waited too long.
    pub(super) fn expire_responses(&mut self, tunnel: TunnelId, now: Instant) {
        let Some(client) = active(&mut self.tunnels, tunnel).and_then(|tunnel| tunnel.client) else { return };
        while let Some(&lane) = self.clients[client].waiting.front()
            && let Exchange { turn: Turn::Waiting { since }, tunnel, .. } = self.exchanges[lane.index()]
            && now >= since + patience(&self.class_of(lane))
        {
            self.leave_queue(lane);
            self.exchanges[lane.index()].turn = Turn::Missed;
            self.refuse_tunnel(Limit::Wait, tunnel);
            self.anchor(lane, now);
        }
    }

    fn terms_of(&self, lane: LaneId) -> &Terms {
        let tunnel = self.tunnels[self.exchanges[lane.index()].tunnel.index()].as_ref();
        &tunnel.expect("an exchange ends before its tunnel").terms
    }

    /// The class that a response's client named.
    fn class_of(&self, lane: LaneId) -> Class {
        match self.terms_of(lane).class.schedule {
            Schedule::Exchange(class) => class,
            Schedule::Steady(_) => unreachable!("a response is in a tunnel of an exchange class"),
        }
    }

    /// The buffers that hold so many slots, with one for an extension's slot and one for a standby cell.
    fn buffers_for(&self, slots: u32) -> u32 {
        (slots.min(self.limits.depth) + 2).min(self.limits.cells)
    }

    /// The model's time for a response. A guest prepares no more cells ahead than a lane holds.
    fn work_for(&self, cells: u32) -> Nanos {
        let policy = &self.sharing.policy;
        policy.per_response + policy.per_cell * Nanos::from(cells.min(self.limits.depth))
    }
}
