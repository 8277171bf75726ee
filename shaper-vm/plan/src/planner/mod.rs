//! The planner's state, and the opening and closing of its tunnels and exchanges.

mod anchored;
mod commands;
mod drain;
mod leases;
mod outages;
mod queue;
mod receive;
mod send;
mod shares;
mod spares;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

use pacer_vocabulary::{Ending, Ledger, Limit, Nanos, Schedule, Traffic};
use slab::Slab;

use self::anchored::Anchored;
pub use self::commands::TooManyRequests;
pub(crate) use self::commands::{MAX_EXPIRIES, MAX_WAITING};
pub use self::outages::ProbeAnswer;
use self::queue::ResponseQueue;
pub(crate) use self::queue::SPARE_PLACES;
pub use self::receive::Admission;
use self::send::Backlog;
pub use self::shares::{Refused, Room};
pub(crate) use self::spares::Spares;
use crate::clients::Clients;
use crate::exchange::{Exchange, Phase, Queue};
use crate::guest::LeakMeter;
use crate::rate_limit::RateLimiter;
use crate::timer_heap::TimerHeap;
use crate::timer_wheel::TimerWheel;
use crate::{
    Established, GuestAbilities, Instant, LaneId, Limits, Notice, PublicDirectory, Role, Settings, Sharing,
    Tunnel, TunnelId, recovery,
};

/// Decides the cells and notes of one tenant.
#[derive(Debug)]
pub struct Planner {
    settings: Settings,
    limits: Limits,
    sharing: Sharing,
    /// What its guest can do.
    pub guest: GuestAbilities,
    tunnels: Vec<Option<Tunnel>>,
    tunnel_count: u32,
    clients: Clients,
    queue: ResponseQueue,
    tunnel_timers: TimerHeap,
    /// By core.
    backlogs: Box<[Backlog]>,
    /// By lane.
    exchanges: Slab<Exchange>,
    exchange_timers: TimerWheel,
    spares: Spares,
    /// Scratch: the lanes whose timers have fired.
    fired: Vec<LaneId>,
    /// Client tunnels that wait for a free lane: each has a request waiting, and is below its own limit.
    lane_queue: VecDeque<TunnelId>,
    /// The requests that wait, in all tunnels.
    waiting_requests: usize,
    /// Inward tunnels that have refused an exchange for want of a lane, oldest first.
    refused_tunnels: VecDeque<TunnelId>,
    /// By limit, since the guest was last told.
    refusals: [Option<Refused>; Limit::ALL.len()],
    meter: LeakMeter,
    rate_limiter: RateLimiter,
    anchored: Anchored,
    drain: Option<drain::Drain>,
    /// When requests were anchored, since the last batch.
    pub anchors: Vec<Instant>,
    /// Whether those start anchored exchanges, here or in another tenant.
    pub starts_calls: bool,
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
            sharing: Sharing::default(),
            guest: GuestAbilities::default(),
            tunnels: Vec::new(),
            tunnel_count: 0,
            clients: Clients::default(),
            queue: ResponseQueue::default(),
            tunnel_timers: TimerHeap::default(),
            backlogs: (0..settings.cores).map(|_| Backlog::default()).collect(),
            exchanges: Slab::new(),
            exchange_timers: TimerWheel::new(settings.epoch, limits.lanes),
            spares: Spares::default(),
            fired: Vec::new(),
            lane_queue: VecDeque::new(),
            waiting_requests: 0,
            refused_tunnels: VecDeque::new(),
            refusals: Default::default(),
            meter: LeakMeter::default(),
            rate_limiter: RateLimiter::new(limits.max_rate, settings.epoch),
            anchored: Anchored::default(),
            drain: None,
            anchors: Vec::new(),
            starts_calls: false,
            deliveries: Vec::new(),
            notices: VecDeque::new(),
            traffic: Traffic::default(),
        }
    }

    /// Puts a guest's new configuration in force. A client keeps what it holds beyond a smaller share.
    pub fn configure(&mut self, sharing: Sharing, now: Instant) {
        self.sharing = sharing;
        self.follow_guests_drain(now);
        self.meter.forget_unused_budgets(now);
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
        let lane = tunnel.lanes.get(0)?;
        Some((lane, self.exchanges[lane.index()].phase == Phase::Running))
    }

    /// The spacing at which a steady lane runs or will start, if its class has phases.
    pub fn lease_spacing(&self, lane: LaneId) -> Option<Nanos> {
        self.exchanges.get(lane.index())?.lease_spacing()
    }

    /// What leases and extensions have been charged.
    pub fn ledger(&self) -> Ledger {
        self.meter.ledger()
    }

    /// What the guest's answers since the last yes have told.
    pub fn absence_bits(&self) -> u64 {
        self.meter.absence_bits()
    }

    /// How many exchanges have a lane.
    pub fn lanes_in_use(&self) -> usize {
        self.exchanges.len()
    }

    fn has_free_lane(&self) -> bool {
        self.exchanges.len() < self.limits.lanes as usize
    }

    /// The earliest time at which [`advance`](Self::advance) or [`plan`](Self::plan) has work.
    pub fn next_due(&self) -> Option<Instant> {
        if !self.backlogs.iter().all(Backlog::is_empty) {
            return Some(Instant(0));
        }
        let timers =
            [self.tunnel_timers.next(), self.exchange_timers.next(), self.anchored.next(), self.queue.next];
        timers.into_iter().flatten().min()
    }

    /// The next thing to tell the guest.
    #[inline]
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Starts a tunnel at a free index.
    pub fn open_tunnel(
        &mut self,
        id: TunnelId,
        established: Established,
        directory: &impl PublicDirectory,
        now: Instant,
    ) {
        let mut tunnel =
            Tunnel::new(id, established, self.sharing.policy.congestion, self.settings.epoch, now);
        let steady = match tunnel.terms.class.schedule {
            Schedule::Steady(class) => {
                Some(Exchange::steady(id, &class, &tunnel.terms.options, tunnel.is_client(), now))
            }
            Schedule::Exchange(_) => None,
        };
        self.traffic.exchanges += u64::from(steady.is_some());
        // Other handshakes may have used up the client's share since this one's welcome.
        let (mut steady, mut room) = (steady, Ok(()));
        if let Role::Server { key } = tunnel.role {
            let (key, sheds_lanes) = (directory.client(key), self.guest.sheds_lanes);
            tunnel.dormant = steady.take_if(|exchange| sheds_lanes && exchange.lease.is_some()).map(Box::new);
            let Room { tunnel: place, lane, .. } = self.room(key);
            room = place.and(if steady.is_some() { lane } else { Ok(()) });
            tunnel.client = Some(self.clients.add_tunnel(key));
        }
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
        self.tunnel_count += 1;
        self.traffic.tunnels += 1;
        self.arm_tunnel(id);
        let has_lane =
            |()| steady.map_or(Ok(()), |exchange| self.give_lane(exchange).map(drop).ok_or(Limit::Lanes));
        if let Err(limit) = room.and_then(has_lane) {
            self.refuse_tunnel(limit, id);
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
            let queue = if tunnel.is_client() { &mut self.lane_queue } else { &mut self.refused_tunnels };
            queue.retain(|&queued| queued != id);
        }
        let needs_note = ending != Ending::PeerClosed && !core::mem::replace(&mut tunnel.note_queued, true);
        let (client, lanes) = (tunnel.client.take(), core::mem::take(&mut tunnel.lanes));
        let unopened_from = tunnel.is_credit_final.then_some(tunnel.credit);
        self.notices.extend(unopened_from.map(|_| Notice::Restarted { tunnel: id, ago: 0 }));
        for lane in lanes.iter() {
            if unopened_from.is_some_and(|first| u64::from(self.exchanges[lane.index()].id) >= first) {
                self.notices.push_back(Notice::Unopened { lane });
            }
            self.free_lane(lane);
        }
        client.into_iter().for_each(|client| self.clients.remove_tunnel(client));
        // An ended lane leaves the queue only at its turn, which a low `max_rate` can put off for ever. So rebuild it.
        let core = self.settings.core(id);
        if self.backlogs[core].lanes.len() > 2 * self.limits.lanes as usize {
            let ready = (self.exchanges.iter())
                .filter(|(_, it)| it.queue == Queue::Ready && self.settings.core(it.tunnel) == core);
            self.backlogs[core].lanes =
                ready.filter_map(|(lane, _)| u32::try_from(lane).ok().map(LaneId)).collect();
        }
        if ending == Ending::PeerClosed {
            self.remove_tunnel(id);
        } else if needs_note {
            self.backlogs[core].notes.push_back(id);
        }
        self.tunnel_timers.set(id.0, None);
        self.on_lane_freed(now);
    }

    /// Starts a new exchange, if there is a lane for it.
    fn open_exchange(&mut self, exchange: Exchange) -> Option<LaneId> {
        self.give_lane(exchange).inspect(|_| self.traffic.exchanges += 1)
    }

    fn give_lane(&mut self, mut exchange: Exchange) -> Option<LaneId> {
        let lane =
            u32::try_from(self.exchanges.vacant_key()).ok().filter(|_| self.has_free_lane()).map(LaneId)?;
        let tunnel = active(&mut self.tunnels, exchange.tunnel)?;
        let is_steady = matches!(tunnel.terms.class.schedule, Schedule::Steady(_));
        // A steady exchange may be waking, and then has its own.
        let buffers = core::mem::take(self.spares.of_lane(lane));
        if !is_steady {
            exchange.reuse(buffers);
        }
        (exchange.max_unsettled, exchange.client) =
            (self.limits.max_unsettled(is_steady) as u64, tunnel.client);
        let before = tunnel.lanes.len();
        tunnel.lanes.insert(exchange.id, lane);
        self.spares.fit_records(tunnel, before, &self.limits);
        tunnel.opened.insert(exchange.id.into());
        tunnel.opened_end = tunnel.opened_end.max(u64::from(exchange.id) + 1);
        tunnel.client.into_iter().for_each(|client| self.clients[client].lanes += 1);
        self.exchanges.insert(exchange);
        self.arm_exchange(lane);
        Some(lane)
    }

    /// Takes an exchange out of its lane. [`on_lane_freed`](Self::on_lane_freed) follows.
    fn free_lane(&mut self, lane: LaneId) -> Exchange {
        self.leave_queue(lane);
        let exchange = self.exchanges.remove(lane.index());
        exchange.client.into_iter().for_each(|client| self.clients[client].lanes -= 1);
        if let Some(tunnel) = active(&mut self.tunnels, exchange.tunnel) {
            let before = tunnel.lanes.len();
            tunnel.lanes.remove(exchange.id);
            self.spares.fit_records(tunnel, before, &self.limits);
        }
        self.exchange_timers.set(lane, None);
        self.notices.push_back(Notice::Ended { lane });
        exchange
    }

    /// Passes on the lanes and the buffers that have become free.
    fn on_lane_freed(&mut self, now: Instant) {
        self.start_waiting(now);
        self.offer_lane(now);
        self.give_turns(now);
    }

    /// Ends an exchange if it is over, and otherwise sets its timer.
    fn end_or_arm_exchange(&mut self, lane: LaneId, now: Instant) {
        if !self.exchanges.get(lane.index()).is_some_and(Exchange::is_over) {
            return self.arm_exchange(lane);
        }
        let exchange = self.free_lane(lane);
        let id = exchange.tunnel;
        *self.spares.of_lane(lane) = exchange.into_buffers();
        active(&mut self.tunnels, id).into_iter().for_each(Tunnel::add_trailing_notes);
        self.queue_for_lane(id);
        self.on_lane_freed(now);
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
        if let Some(ref tunnel @ Tunnel { role, ending: Some(ending), .. }) = self.tunnels[id.index()].take()
        {
            self.spares.forget(tunnel);
            self.tunnel_count -= 1;
            self.notices.push_back(Notice::TunnelDown { tunnel: id, role, ending });
        }
    }
}

/// A tunnel that is up and not closing.
#[inline]
fn active(tunnels: &mut [Option<Tunnel>], id: TunnelId) -> Option<&mut Tunnel> {
    tunnels.get_mut(id.index())?.as_mut().filter(|tunnel| tunnel.ending.is_none())
}
