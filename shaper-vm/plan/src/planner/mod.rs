//! The planner's state, and the opening and closing of its tunnels and exchanges.

mod anchored;
mod commands;
mod drain;
mod receive;
mod send;

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use pacer_vocabulary::{Ending, Ledger, Schedule, Traffic};
use slab::Slab;

use self::anchored::Anchored;
pub(crate) use self::commands::MAX_WAITING;
pub use self::commands::TooManyRequests;
pub use self::receive::Admission;
use crate::exchange::{Exchange, Phase, Queue};
use crate::guest::LeakMeter;
use crate::rate_limit::RateLimiter;
use crate::timer_heap::TimerHeap;
use crate::timer_wheel::TimerWheel;
use crate::{Instant, LaneId, Limits, Notice, Settings, Tunnel, TunnelId, recovery};

/// Decides the cells and notes of one tenant.
#[derive(Debug)]
pub struct Planner {
    settings: Settings,
    limits: Limits,
    tunnels: Vec<Option<Tunnel>>,
    tunnel_timers: TimerHeap,
    /// Tunnels whose note is due.
    notes_due: VecDeque<TunnelId>,
    /// By lane.
    exchanges: Slab<Exchange>,
    exchange_timers: TimerWheel,
    /// Scratch: the lanes whose timers have fired.
    fired: Vec<LaneId>,
    /// Lanes that have a slot due.
    ready: VecDeque<LaneId>,
    /// Client tunnels that wait for a free lane: each has a request waiting, and is below its own limit.
    lane_queue: VecDeque<TunnelId>,
    /// The requests that wait, in all tunnels.
    waiting_requests: usize,
    meter: LeakMeter,
    rate_limiter: RateLimiter,
    anchored: Anchored,
    drain: Option<drain::Drain>,
    /// When requests became complete, since the last batch.
    pub anchors: Vec<Instant>,
    /// Scratch: what one acknowledgement or timeout showed.
    deliveries: Vec<recovery::Delivery>,
    notices: VecDeque<Notice>,
    /// The public counters. The engine adds its handshakes and key renewals.
    pub traffic: Traffic,
}

impl Planner {
    /// Makes a planner with no tunnel.
    pub fn new(settings: Settings, limits: Limits) -> Self {
        Self {
            settings,
            limits,
            tunnels: Vec::new(),
            tunnel_timers: TimerHeap::default(),
            notes_due: VecDeque::new(),
            exchanges: Slab::new(),
            exchange_timers: TimerWheel::new(settings.epoch, limits.lanes),
            fired: Vec::new(),
            ready: VecDeque::new(),
            lane_queue: VecDeque::new(),
            waiting_requests: 0,
            meter: LeakMeter::default(),
            rate_limiter: RateLimiter::new(limits.max_rate, settings.epoch),
            anchored: Anchored::default(),
            drain: None,
            anchors: Vec::new(),
            deliveries: Vec::new(),
            notices: VecDeque::new(),
            traffic: Traffic::default(),
        }
    }

    /// A tunnel that is up and not closing.
    #[inline]
    pub fn tunnel(&self, id: TunnelId) -> Option<&Tunnel> {
        self.tunnels.get(id.index())?.as_ref().filter(|tunnel| tunnel.ending.is_none())
    }

    /// The indices of all tunnels, and the unused ones between them.
    pub fn tunnel_indices(&self) -> core::ops::Range<u32> {
        0..u32::try_from(self.tunnels.len()).unwrap_or(u32::MAX)
    }

    /// A steady tunnel's lane, and whether its slots are running.
    pub fn steady_lane(&self, id: TunnelId) -> Option<(LaneId, bool)> {
        let tunnel = self.tunnel(id).filter(|t| matches!(t.terms.class.schedule, Schedule::Steady(_)))?;
        let lane = *tunnel.lanes.get(&0)?;
        Some((lane, self.exchanges[lane.index()].phase == Phase::Running))
    }

    /// What leases and extensions have been charged.
    pub fn ledger(&self) -> Ledger {
        self.meter.ledger()
    }

    /// What the guest's answers since the last yes have told.
    pub fn absence_bits(&self) -> u64 {
        self.meter.absence_bits()
    }

    /// Whether another exchange could start.
    pub fn has_free_lane(&self) -> bool {
        self.exchanges.len() < self.limits.lanes as usize
    }

    /// The earliest time at which [`advance`](Self::advance) or [`plan`](Self::plan) has work.
    pub fn next_due(&self) -> Option<Instant> {
        if !(self.notes_due.is_empty() && self.ready.is_empty()) {
            return Some(Instant(0));
        }
        let timers = [self.tunnel_timers.next(), self.exchange_timers.next(), self.anchored.next()];
        timers.into_iter().flatten().min()
    }

    /// The next thing to tell the guest.
    #[inline]
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Starts a tunnel at a free index.
    pub fn open_tunnel(&mut self, id: TunnelId, tunnel: Tunnel, now: Instant) {
        let (schedule, is_client) = (tunnel.terms.class.schedule, tunnel.is_client());
        if self.tunnels.len() <= id.index() {
            // Tunnels are large, so their table grows by an eighth and does not double.
            let wanted = (id.0 + id.0 / 8 + 1).min(self.limits.tunnels).max(id.0 + 1) as usize;
            if self.tunnels.capacity() <= id.index() {
                self.tunnels.reserve_exact(wanted - self.tunnels.len());
            }
            self.tunnels.resize_with(id.index() + 1, || None);
        }
        self.anchored.add(id, &tunnel);
        self.tunnels[id.index()] = Some(tunnel);
        self.traffic.tunnels += 1;
        self.arm_tunnel(id);
        if let Schedule::Steady(class) = schedule
            && self.open_exchange(Exchange::steady(id, &class, is_client, now)).is_none()
        {
            self.close_tunnel(id, Ending::Closed, now);
        }
        self.notices.push_back(Notice::TunnelUp { tunnel: id });
    }

    /// Ends a tunnel's exchanges now, and the tunnel once it has told its peer.
    pub fn close_tunnel(&mut self, id: TunnelId, ending: Ending, now: Instant) {
        let Some(tunnel) = active(&mut self.tunnels, id) else { return };
        tunnel.ending = Some(ending);
        self.anchored.remove(id);
        self.waiting_requests -= core::mem::take(&mut tunnel.requests).len();
        if tunnel.awaits_lane {
            self.lane_queue.retain(|&queued| queued != id);
        }
        for lane in core::mem::take(&mut tunnel.lanes).into_values() {
            self.exchanges.remove(lane.index());
            self.exchange_timers.set(lane, None);
            self.notices.push_back(Notice::Ended { lane });
        }
        // An ended lane leaves the queue only at its turn, which a low `max_rate` can put off for ever. So rebuild it.
        if self.ready.len() > 2 * self.limits.lanes as usize {
            let ready = self.exchanges.iter().filter(|(_, exchange)| exchange.queue == Queue::Ready);
            self.ready = ready.filter_map(|(lane, _)| u32::try_from(lane).ok().map(LaneId)).collect();
        }
        if ending == Ending::PeerClosed {
            self.remove_tunnel(id);
        } else if !core::mem::replace(&mut tunnel.note_queued, true) {
            self.notes_due.push_back(id);
        }
        self.tunnel_timers.set(id.0, None);
        self.start_waiting(now);
    }

    /// Gives an exchange a lane, if there is one.
    fn open_exchange(&mut self, mut exchange: Exchange) -> Option<LaneId> {
        exchange.max_unsettled = self.limits.max_unsettled() as u64;
        let lane =
            u32::try_from(self.exchanges.vacant_key()).ok().filter(|_| self.has_free_lane()).map(LaneId)?;
        let tunnel = active(&mut self.tunnels, exchange.tunnel)?;
        tunnel.lanes.insert(exchange.id, lane);
        tunnel.opened.insert(exchange.id.into());
        self.exchanges.insert(exchange);
        self.traffic.exchanges += 1;
        self.arm_exchange(lane);
        Some(lane)
    }

    /// Ends an exchange if it is over, and otherwise sets its timer.
    fn end_or_arm_exchange(&mut self, lane: LaneId, now: Instant) {
        if !self.exchanges.get(lane.index()).is_some_and(Exchange::is_over) {
            return self.arm_exchange(lane);
        }
        let exchange = self.exchanges.remove(lane.index());
        if let Some(tunnel) = active(&mut self.tunnels, exchange.tunnel) {
            tunnel.lanes.remove(&exchange.id);
            tunnel.add_trailing_notes();
            tunnel.trim(exchange.max_unsettled);
        }
        self.exchange_timers.set(lane, None);
        self.notices.push_back(Notice::Ended { lane });
        self.queue_for_lane(exchange.tunnel);
        self.start_waiting(now);
    }

    fn arm_exchange(&mut self, lane: LaneId) {
        if let Some(exchange) = self.exchanges.get(lane.index()).filter(|e| e.queue == Queue::Timers) {
            self.exchange_timers.set(lane, exchange.deadline());
        }
    }

    fn arm_tunnel(&mut self, id: TunnelId) {
        self.tunnel_timers.set(id.0, self.tunnel(id).map(|tunnel| tunnel.deadline(&self.settings)));
    }

    fn remove_tunnel(&mut self, id: TunnelId) {
        if let Some(Tunnel { role, ending: Some(ending), .. }) = self.tunnels[id.index()].take() {
            self.notices.push_back(Notice::TunnelDown { tunnel: id, role, ending });
        }
    }
}

/// A tunnel that is up and not closing.
#[inline]
fn active(tunnels: &mut [Option<Tunnel>], id: TunnelId) -> Option<&mut Tunnel> {
    tunnels.get_mut(id.index())?.as_mut().filter(|tunnel| tunnel.ending.is_none())
}
