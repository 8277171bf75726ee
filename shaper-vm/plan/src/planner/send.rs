//! Step 2 of an epoch: running the timers, and choosing the packets that leave.

use pacer_cpu::prefetch;
use pacer_vocabulary::{Ending, Schedule};

use super::active;
use crate::exchange::{Phase, Queue};
use crate::recovery::Slot;
use crate::{
    Declassified, Form, Instant, LaneId, NOTE_SIZE, Notice, Planned, Planner, PublicDirectory, Role, TunnelId,
};

/// The most cells that one exchange sends before another has its turn. Runs suit segmentation offload.
const MAX_RUN: usize = 64;

impl Planner {
    /// Runs the timers that are due at the boundary `now`.
    pub fn advance(&mut self, now: Instant, directory: &impl PublicDirectory, guest: &impl Declassified) {
        while let Some(id) = self.tunnel_timers.pop(now).map(TunnelId) {
            self.advance_tunnel(id, now, directory);
        }
        self.start_anchored(now);
        let mut fired = core::mem::take(&mut self.fired);
        self.exchange_timers.expire(now, &mut fired);
        for lane in fired.iter().take(self.settings.batch_limit) {
            prefetch(&self.exchanges[lane.index()]);
        }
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
            self.ready.push_back(lane);
            if exchange.phase == Phase::AwaitingIndicator {
                self.read_indicator(lane, directory, guest);
            }
        }
        self.fired = fired;
    }

    /// Lists up to `quota` packets that leave at the boundary `now`, and returns how many. The rest wait.
    pub fn plan(
        &mut self,
        now: Instant,
        quota: usize,
        guest: &impl Declassified,
        mut emit: impl FnMut(Planned),
    ) -> usize {
        let mut planned = 0;
        while planned < quota
            && let Some(id) = self.notes_due.pop_front()
        {
            if let Some(note) = self.plan_note(id, now) {
                emit(note);
                planned += 1;
            }
        }
        let (quota, mut cells) = (self.rate_limiter.available(now).min(quota - planned), 0);
        while cells < quota
            && let Some(lane) = self.ready.pop_front()
        {
            // Prefetch the tunnel of the exchange that is two turns ahead.
            if let Some(ahead) = self.ready.get(1).and_then(|&lane| self.exchanges.get(lane.index())) {
                prefetch(&self.tunnels[ahead.tunnel.index()]);
            }
            let share = ((quota - cells) / (self.ready.len() + 1)).clamp(1, MAX_RUN);
            cells += self.plan_cells(lane, now, share, guest, &mut emit);
        }
        self.rate_limiter.spend(cells);
        planned + cells
    }

    fn advance_tunnel(&mut self, id: TunnelId, now: Instant, directory: &impl PublicDirectory) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        let revoked = matches!(tunnel.role, Role::Server { key } if !directory.has_key(key));
        if let Some(ending) = tunnel.failure(now).or(revoked.then_some(Ending::Revoked)) {
            return self.close_tunnel(id, ending, now);
        }
        if !tunnel.note_queued && tunnel.note_due(&self.settings) <= now {
            tunnel.note_queued = true;
            self.notes_due.push_back(id);
        }
        tunnel.recovery.on_timeout(now, |delivery| self.deliveries.push(delivery));
        self.apply_deliveries(id, now);
        self.arm_tunnel(id);
    }

    /// Chooses a response's class: the one that the guest names, if it may, and otherwise the client's.
    fn read_indicator(&mut self, lane: LaneId, directory: &impl PublicDirectory, guest: &impl Declassified) {
        let exchange = &mut self.exchanges[lane.index()];
        let Some(own) = active(&mut self.tunnels, exchange.tunnel).map(|tunnel| tunnel.terms.class) else {
            return;
        };
        let Schedule::Exchange(default) = own.schedule else { return };
        let named = guest.indicator(lane).and_then(|number| directory.class(number));
        let (class, schedule) = match named.map(|class| (class, class.schedule)) {
            Some((class, Schedule::Exchange(schedule))) if default.may_name(&schedule) => (*class, schedule),
            _ => (own, default),
        };
        let anchor = exchange.next.saturating_sub(default.indicator_at.unwrap_or(0));
        exchange.respond(anchor, &schedule);
        self.notices.push_back(Notice::Scheduled { lane, class });
    }

    fn plan_note(&mut self, id: TunnelId, now: Instant) -> Option<Planned> {
        let tunnel = self.tunnels.get_mut(id.index())?.as_mut().filter(|tunnel| tunnel.note_queued)?;
        tunnel.note_queued = false;
        let (to, number, form) = tunnel.take_note(now);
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
        now: Instant,
        share: usize,
        guest: &impl Declassified,
        emit: &mut impl FnMut(Planned),
    ) -> usize {
        let Some(exchange) = self.exchanges.get_mut(lane.index()).filter(|e| e.queue == Queue::Ready) else {
            return 0;
        };
        let id = exchange.tunnel;
        if exchange.lease_is_up(now) {
            self.renew_or_lapse(lane, now, guest);
        }
        let exchange = &mut self.exchanges[lane.index()];
        let Some(tunnel) = active(&mut self.tunnels, id) else { return 0 };
        let (phase, size) = (exchange.phase, tunnel.terms.cell_size);
        let was_idle = tunnel.recovery.is_idle();
        let mut planned = 0;
        while planned < share && exchange.is_due(now) && tunnel.recovery.room() > 0 {
            if let Some((budget, is_first)) = exchange.extension_due(now) {
                if !exchange.may_ask(now) {
                    exchange.next = now + 1;
                    break;
                }
                exchange.extend(self.meter.ask_extension(guest, lane, budget, is_first));
            }
            let (label, source) = exchange.take_slot(now);
            let number = tunnel.recovery.on_sent(Slot { lane, slot: label.slot }, now);
            let form = Form::Cell { lane, label, source };
            emit(Planned { tunnel: id, to: tunnel.peer, size, number, form });
            planned += 1;
        }
        self.traffic.cells_sent += planned as u64;
        self.traffic.bytes_sent += (planned * size) as u64;
        if exchange.phase == Phase::Spent && phase != Phase::Spent {
            self.notices.push_back(Notice::Spent { lane });
        }

        if exchange.is_due(now) && tunnel.recovery.room() == 0 {
            exchange.queue = Queue::Blocked;
            tunnel.blocked.push_back(lane);
        } else if exchange.is_due(now) {
            self.ready.push_back(lane);
        } else {
            exchange.queue = Queue::Timers;
            self.exchange_timers.set(lane, exchange.deadline());
        }
        // Only the first cell in flight sets the timer. Later ones only postpone the probe timeout, and a timer that
        // fires early is harmless.
        if was_idle {
            self.arm_tunnel(id);
        }
        planned
    }

    /// Renews a lease if data waits, and otherwise lets it lapse.
    fn renew_or_lapse(&mut self, lane: LaneId, now: Instant, guest: &impl Declassified) {
        let exchange = &mut self.exchanges[lane.index()];
        let is_client = active(&mut self.tunnels, exchange.tunnel).is_some_and(|tunnel| tunnel.is_client());
        let was_running = exchange.phase == Phase::Running;
        let Some(lease) = &exchange.lease else { return };
        let running = self.meter.ask_renewal(guest, lane, lease.linger);
        if running {
            exchange.begin_lease(now);
        } else {
            exchange.next = if is_client { Instant::NEVER } else { now + lease.length };
            exchange.phase = Phase::Lapsed;
        }
        if running != was_running {
            self.notices.push_back(Notice::Lease { lane, running });
        }
    }
}
