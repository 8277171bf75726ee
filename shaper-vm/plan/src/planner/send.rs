//! Step 2 of an epoch: running the timers, and choosing the packets that leave.

use alloc::collections::VecDeque;

use pacer_cpu::{prefetch, prefetch_part};
use pacer_vocabulary::{Class, Ending, Schedule};

use super::active;
use crate::exchange::{Exchange, Phase, Queue};
use crate::recovery::Slot;
use crate::{
    Declassified, Form, Instant, LaneId, NOTE_SIZE, Notice, Planned, Planner, PublicDirectory, Terms, Tunnel,
    TunnelId,
};

/// The most cells that one exchange sends before another has its turn. Runs suit segmentation offload.
const MAX_RUN: usize = 64;
/// So many turns' state fits the nearest cache with room to spare.
const PREFETCH_GROUP: usize = 16;

/// What is due on one core, in the order of its turns.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// Tunnels whose note is due.
    pub(super) notes: VecDeque<TunnelId>,
    /// Lanes that have a slot due, and some that have ended since.
    pub(super) lanes: VecDeque<LaneId>,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.notes.is_empty() && self.lanes.is_empty()
    }
}

impl Planner {
    /// Runs the timers that are due at the boundary `now`.
    pub fn advance(&mut self, now: Instant, directory: &impl PublicDirectory, guest: &impl Declassified) {
        while let Some(id) = self.tunnel_timers.pop(now).map(TunnelId) {
            self.advance_tunnel(id, now, directory, guest);
        }
        if self.queue.next.is_some_and(|due| due <= now) {
            self.give_turns(now);
        }
        self.start_anchored(now);
        let mut fired = core::mem::take(&mut self.fired);
        self.exchange_timers.expire(now, &mut fired);
        for lane in fired.drain(..) {
            let exchange = &mut self.exchanges[lane.index()];
            if exchange.release_at.take_if(|release| *release <= now).is_some() {
                self.notices.push_back(Notice::Arrived { lane });
                if exchange.is_over() {
                    self.end_or_arm_exchange(lane, now);
                    continue;
                }
            }
            exchange.queue = Queue::Ready;
            self.backlogs[self.settings.core(exchange.tunnel)].lanes.push_back(lane);
            if exchange.phase == Phase::AwaitingIndicator {
                self.read_indicator(lane, directory, guest);
            }
        }
        self.fired = fired;
    }

    /// Lists up to `quota` packets that leave from `core` at the boundary `now`, and returns how many. The rest wait.
    pub fn plan(
        &mut self,
        now: Instant,
        core: usize,
        quota: usize,
        guest: &impl Declassified,
        mut emit: impl FnMut(Planned),
    ) -> usize {
        let mut planned = 0;
        while planned < quota
            && let Some(id) = self.backlogs[core].notes.pop_front()
        {
            if let Some(note) = self.plan_note(id, now) {
                emit(note);
                planned += 1;
            }
        }
        let (quota, mut cells) = (self.rate_limiter.available(now).min(quota - planned), 0);
        for turn in 0usize.. {
            if turn.is_multiple_of(PREFETCH_GROUP) {
                self.prefetch(core, PREFETCH_GROUP.min(quota - cells));
            }
            let waiting = &mut self.backlogs[core].lanes;
            let Some(lane) = waiting.pop_front_if(|_| cells < quota) else { break };
            let (left, turns) = (quota - cells, waiting.len() + 1);
            let share = if left < 2 * turns { 1 } else { (left / turns).min(MAX_RUN) };
            cells += self.plan_cells(lane, core, now, share, guest, &mut emit);
        }
        self.rate_limiter.spend(cells);
        planned + cells
    }

    /// Prefetches what the next turns on a core will use. In a loop this tight, their misses overlap.
    #[inline]
    fn prefetch(&self, core: usize, turns: usize) {
        let lanes = self.backlogs[core].lanes.iter().take(turns);
        for exchange in lanes.filter_map(|lane| self.exchanges.get(lane.index())) {
            prefetch(exchange);
            prefetch_part(&self.tunnels[exchange.tunnel.index()], Tunnel::SENDING);
        }
    }

    fn advance_tunnel(
        &mut self,
        id: TunnelId,
        now: Instant,
        directory: &impl PublicDirectory,
        guest: &impl Declassified,
    ) {
        let Some(tunnel) = self.tunnel(id) else { return };
        let ending = tunnel.failure(|| self.may_wait(tunnel), now);
        if tunnel.liveness.is_disowned(now) {
            return self.abandon_tunnel(id, 0, now);
        }
        if let Some(ending) = ending.or_else(|| tunnel.is_outdated(directory).then_some(Ending::Closed)) {
            return self.close_tunnel(id, ending, now);
        }
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        if !tunnel.note_queued && tunnel.note_due(&self.settings) <= now {
            tunnel.note_queued = true;
            self.backlogs[self.settings.core(id)].notes.push_back(id);
        }
        if tunnel.recovery.on_timeout(now, |delivery| self.deliveries.push(delivery)) {
            tunnel.liveness.on_probe_timeout(tunnel.recovery.pto_count(), tunnel.recovery.rtt.pto(), now);
        }
        self.review_health(id, now);
        self.apply_deliveries(id, now);
        self.poll_dormant(id, now, guest);
        self.expire_responses(id, now);
        self.expire_requests(id, now);
        self.arm_tunnel(id);
    }

    /// Chooses a response's class: the one that the guest names, if it may, and otherwise the client's.
    fn read_indicator(&mut self, lane: LaneId, directory: &impl PublicDirectory, guest: &impl Declassified) {
        let tunnel = self.exchanges[lane.index()].tunnel;
        let Some(&Terms { class: own, options, .. }) = self.tunnel(tunnel).map(|it| &it.terms) else {
            return;
        };
        let Schedule::Exchange(default) = own.schedule else { return };
        let number = guest.indicator(lane);
        let (named, schedule, phases) = match number.and_then(|number| directory.class(number)) {
            Some((Class { schedule: Schedule::Exchange(schedule), .. }, options))
                if default.may_name(schedule) =>
            {
                (number, *schedule, options.phases)
            }
            _ => (None, default, options.phases),
        };
        self.respond_as(lane, &default, &schedule, phases);
        self.queue.look_again();
        self.notices.push_back(Notice::Scheduled { lane, tunnel, named });
    }

    fn plan_note(&mut self, id: TunnelId, now: Instant) -> Option<Planned> {
        let credit = self.credit(self.tunnels.get(id.index())?.as_ref()?);
        let tunnel = self.tunnels.get_mut(id.index())?.as_mut().filter(|tunnel| tunnel.note_queued)?;
        tunnel.note_queued = false;
        let (to, number, form) = tunnel.take_note(credit, self.settings.ack_delay, now);
        if tunnel.ending.is_some() {
            self.remove_tunnel(id);
        }
        self.arm_tunnel(id);
        self.traffic.notes_sent += 1;
        self.traffic.bytes_sent += NOTE_SIZE as u64;
        Some(Planned { tunnel: id, to, size: NOTE_SIZE, number, form })
    }

    /// Gives one exchange its turn.
    #[inline]
    fn plan_cells(
        &mut self,
        lane: LaneId,
        core: usize,
        now: Instant,
        share: usize,
        guest: &impl Declassified,
        emit: &mut impl FnMut(Planned),
    ) -> usize {
        // The lane may have ended since it was queued, and may even serve another core's tunnel by now.
        let is_ready = |it: &&mut Exchange| it.queue == Queue::Ready && self.settings.core(it.tunnel) == core;
        let Some(exchange) = self.exchanges.get_mut(lane.index()).filter(is_ready) else { return 0 };
        let id = exchange.tunnel;
        if exchange.lease_is_up(now) && !self.renew_or_lapse(lane, now, guest) {
            return 0;
        }
        let exchange = &mut self.exchanges[lane.index()];
        let Some(tunnel) = active(&mut self.tunnels, id) else { return 0 };
        if u64::from(exchange.id) >= tunnel.credit && exchange.is_due(now) {
            exchange.queue = Queue::Parked;
            tunnel.parked_since.get_or_insert(now);
            return 0;
        }
        let (phase, size) = (exchange.phase, tunnel.terms.cell_size);
        // Only the first cell in flight sets the timer. Later ones only postpone the probe timeout, and a timer that
        // fires early is harmless.
        let mut needs_timer = tunnel.recovery.is_idle();
        let mut planned = 0;
        while planned < share && exchange.is_due(now) && tunnel.recovery.may_send(now) {
            if let Some((due, client)) = exchange.extension_due(now).zip(exchange.client) {
                if !exchange.may_ask(now) {
                    exchange.next = now + 1;
                    break;
                }
                exchange.extend(self.meter.ask_extension(guest, (lane, self.clients[client].key), due, now));
            }
            let (label, source) = exchange.take_slot(now);
            let number = tunnel.recovery.on_sent(Slot { lane, slot: label.slot }, now);
            let form = Form::Cell { lane, label, source };
            emit(Planned { tunnel: id, to: tunnel.peer, size, number, form });
            planned += 1;
        }
        self.traffic.cells_sent += planned as u64;
        self.traffic.bytes_sent += (planned * size) as u64;
        self.notices.extend(exchange.take_new_spacing().map(|spacing| Notice::Spacing { lane, spacing }));
        let is_newly_spent = exchange.phase == Phase::Spent && phase != Phase::Spent;
        if is_newly_spent {
            self.notices.push_back(Notice::Spent { lane, slot: exchange.last_slot() });
        }

        if exchange.is_due(now) && !tunnel.recovery.may_send(now) {
            exchange.queue = Queue::Blocked;
            tunnel.blocked.push_back(lane);
            tunnel.unblock_at = tunnel.recovery.on_blocked();
            needs_timer |= tunnel.unblock_at.is_some();
        } else if exchange.is_due(now) {
            self.backlogs[core].lanes.push_back(lane);
        } else {
            exchange.queue = Queue::Timers;
            self.exchange_timers.set(lane, exchange.deadline());
        }
        if needs_timer {
            self.arm_tunnel(id);
        }
        if is_newly_spent {
            self.release_turn(lane);
            self.queue.look_again();
        }
        planned
    }
}
