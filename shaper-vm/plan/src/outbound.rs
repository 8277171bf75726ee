//! What leaves in an epoch: step 2.

use pacer_cpu::prefetch;
use pacer_vocabulary::{Ending, Nanos, Schedule};

use crate::exchange::{Phase, Turn};
use crate::planner::live;
use crate::recovery::Slot;
use crate::{Declassified, Form, NOTE_SIZE, Notice, Planned, Planner, PublicDirectory, Role};

/// The most cells that one exchange sends before another has its turn. Runs suit segmentation offload.
const RUN: usize = 64;

impl Planner {
    /// Runs the timers that are due at the boundary `now`.
    pub fn advance(&mut self, now: Nanos, directory: &impl PublicDirectory, guest: &impl Declassified) {
        while let Some(index) = self.tunnel_timers.pop(now) {
            self.advance_tunnel(index, now, directory);
        }
        self.open_calls(now);
        let mut fired = core::mem::take(&mut self.fired);
        self.exchange_timers.expire(now, &mut fired);
        fired
            .iter()
            .take(self.settings.batch_limit)
            .for_each(|&lane| prefetch(&self.exchanges[lane as usize]));
        for lane in fired.drain(..) {
            let exchange = &mut self.exchanges[lane as usize];
            exchange.turn = Turn::Ready;
            self.ready.push_back(lane);
            if exchange.phase == Phase::Anchored {
                self.read_indicator(lane, directory, guest);
            }
        }
        self.fired = fired;
    }

    /// Lists up to `quota` packets that leave at the boundary `now`, and returns how many. The rest wait.
    pub fn plan(
        &mut self,
        now: Nanos,
        quota: usize,
        guest: &impl Declassified,
        mut emit: impl FnMut(Planned),
    ) -> usize {
        let mut planned = 0;
        while planned < quota
            && let Some(index) = self.notes.pop_front()
        {
            if let Some(note) = self.plan_note(index, now) {
                emit(note);
                planned += 1;
            }
        }
        let (quota, mut cells) = (self.allowance.available(now).min(quota - planned), 0);
        while cells < quota
            && let Some(lane) = self.ready.pop_front()
        {
            // By the next turn but one, that exchange's tunnel is in the cache.
            if let Some(ahead) = self.ready.get(1).and_then(|&lane| self.exchanges.get(lane as usize)) {
                prefetch(&self.tunnels[ahead.tunnel as usize]);
            }
            let share = ((quota - cells) / (self.ready.len() + 1)).clamp(1, RUN);
            cells += self.plan_cells(lane, now, share, guest, &mut emit);
        }
        self.allowance.spend(cells);
        planned + cells
    }

    fn advance_tunnel(&mut self, index: u32, now: Nanos, directory: &impl PublicDirectory) {
        let Some(tunnel) = live(&mut self.tunnels, index) else { return };
        let revoked = matches!(tunnel.role, Role::Server { key } if !directory.has_key(key));
        if let Some(ending) = tunnel.failure(now).or(revoked.then_some(Ending::Revoked)) {
            return self.close_tunnel(index, ending, now);
        }
        if !tunnel.queued && tunnel.note_due(&self.settings) <= now {
            tunnel.queued = true;
            self.notes.push_back(index);
        }
        tunnel.recovery.on_timeout(now, |delivery| self.deliveries.push(delivery));
        self.apply_deliveries(index, now);
        self.arm_tunnel(index);
    }

    /// Fixes a response's class: the one that the guest names, if it may, and otherwise the client's.
    fn read_indicator(&mut self, lane: u32, directory: &impl PublicDirectory, guest: &impl Declassified) {
        let exchange = &mut self.exchanges[lane as usize];
        let Some(own) = live(&mut self.tunnels, exchange.tunnel).map(|tunnel| tunnel.terms.class) else {
            return;
        };
        let Schedule::Exchange(default) = own.schedule else { return };
        let named = guest.indicator(lane).and_then(|number| directory.class(number));
        let (class, timetable) = match named.map(|class| (class, class.schedule)) {
            Some((class, Schedule::Exchange(timetable))) if default.may_name(&timetable) => {
                (*class, timetable)
            }
            _ => (own, default),
        };
        let anchor = exchange.next - default.indicator_at.unwrap_or(0);
        exchange.respond(anchor, &timetable);
        self.notices.push_back(Notice::Scheduled { lane, class });
    }

    fn plan_note(&mut self, index: u32, now: Nanos) -> Option<Planned> {
        let tunnel = self.tunnels.get_mut(index as usize)?.as_mut().filter(|tunnel| tunnel.queued)?;
        tunnel.queued = false;
        let (to, number, form) = tunnel.take_note(now);
        if tunnel.ending.is_some() {
            self.remove_tunnel(index);
        }
        self.arm_tunnel(index);
        self.traffic.notes_sent += 1;
        self.traffic.bytes_sent += NOTE_SIZE as u64;
        Some(Planned { tunnel: index, to, size: NOTE_SIZE, number, form })
    }

    /// Gives one exchange its turn.
    #[inline]
    fn plan_cells(
        &mut self,
        lane: u32,
        now: Nanos,
        share: usize,
        guest: &impl Declassified,
        emit: &mut impl FnMut(Planned),
    ) -> usize {
        let Some(exchange) = self.exchanges.get_mut(lane as usize).filter(|e| e.turn == Turn::Ready) else {
            return 0;
        };
        let index = exchange.tunnel;
        if exchange.lease_is_up(now) {
            self.review_lease(lane, now, guest);
        }
        let exchange = &mut self.exchanges[lane as usize];
        let Some(tunnel) = live(&mut self.tunnels, index) else { return 0 };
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
            emit(Planned { tunnel: index, to: tunnel.peer, size, number, form });
            planned += 1;
        }
        self.traffic.cells_sent += planned as u64;
        self.traffic.bytes_sent += (planned * size) as u64;
        if exchange.phase == Phase::Spent && phase != Phase::Spent {
            self.notices.push_back(Notice::Spent { lane });
        }

        if exchange.is_due(now) && tunnel.recovery.room() == 0 {
            exchange.turn = Turn::Blocked;
            tunnel.blocked.push_back(lane);
        } else if exchange.is_due(now) {
            self.ready.push_back(lane);
        } else {
            exchange.turn = Turn::Waiting;
            self.exchange_timers.set(lane, exchange.deadline());
        }
        // Later cells only move the probe timeout back, and a timer that is early does no harm.
        if was_idle {
            self.arm_tunnel(index);
        }
        planned
    }

    /// Renews a lease if data waits, and otherwise lets it lapse.
    fn review_lease(&mut self, lane: u32, now: Nanos, guest: &impl Declassified) {
        let exchange = &mut self.exchanges[lane as usize];
        let is_client = live(&mut self.tunnels, exchange.tunnel).is_some_and(|tunnel| tunnel.is_client());
        let was_running = exchange.phase == Phase::Running;
        let Some(lease) = &exchange.lease else { return };
        let running = self.meter.ask_renewal(guest, lane, lease.linger);
        if running {
            exchange.begin_lease(now);
        } else {
            exchange.next = if is_client { Nanos::MAX } else { now + lease.length };
            exchange.phase = Phase::Dozing;
        }
        if running != was_running {
            self.notices.push_back(Notice::Lease { lane, running });
        }
    }
}
