//! The planner's state, and the opening and closing of its tunnels and exchanges.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use pacer_vocabulary::{Ending, Ledger, Nanos, Schedule, Traffic};
use slab::Slab;

use crate::allowance::Allowance;
use crate::calendar::Calendar;
use crate::calls::Calls;
use crate::exchange::{Exchange, Phase, Turn};
use crate::guest::LeakMeter;
use crate::wheel::Wheel;
use crate::{Limits, Notice, PublicCommand, Settings, Tunnel, drain, recovery};

/// Requests that may wait for a lane.
pub(crate) const MOST_WAITING: usize = 1 << 16;

/// The guest has asked for more exchanges than can wait.
#[derive(Clone, Copy, Debug)]
pub struct TooManyRequests;

/// Decides the cells and notes of one tenant.
#[derive(Debug)]
pub struct Planner {
    pub(crate) settings: Settings,
    pub(crate) limits: Limits,
    pub(crate) tunnels: Vec<Option<Tunnel>>,
    pub(crate) tunnel_timers: Calendar,
    /// Tunnels whose note is due.
    pub(crate) notes: VecDeque<u32>,
    /// By lane.
    pub(crate) exchanges: Slab<Exchange>,
    pub(crate) exchange_timers: Wheel,
    /// Scratch: the lanes whose timers have fired.
    pub(crate) fired: Vec<u32>,
    /// Lanes that have a slot due.
    pub(crate) ready: VecDeque<u32>,
    /// Client tunnels with requests that wait, and may have room for one.
    pub(crate) starved: VecDeque<u32>,
    /// The requests that wait, in all tunnels.
    pub(crate) waiting: usize,
    pub(crate) meter: LeakMeter,
    pub(crate) allowance: Allowance,
    pub(crate) calls: Calls,
    pub(crate) drain: Option<drain::Drain>,
    /// When requests became complete, since the last batch.
    pub anchors: Vec<Nanos>,
    pub(crate) deliveries: Vec<recovery::Delivery>,
    pub(crate) notices: VecDeque<Notice>,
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
            tunnel_timers: Calendar::default(),
            notes: VecDeque::new(),
            exchanges: Slab::new(),
            exchange_timers: Wheel::new(settings.epoch, limits.lanes),
            fired: Vec::new(),
            ready: VecDeque::new(),
            starved: VecDeque::new(),
            waiting: 0,
            meter: LeakMeter::default(),
            allowance: Allowance::new(limits.max_rate, settings.epoch),
            calls: Calls::default(),
            drain: None,
            anchors: Vec::new(),
            deliveries: Vec::new(),
            notices: VecDeque::new(),
            traffic: Traffic::default(),
        }
    }

    /// A tunnel that is up and not closing.
    #[inline]
    pub fn tunnel(&self, index: u32) -> Option<&Tunnel> {
        self.tunnels.get(index as usize)?.as_ref().filter(|tunnel| tunnel.ending.is_none())
    }

    /// A bound on the indices of the tunnels.
    pub fn tunnel_indices(&self) -> core::ops::Range<u32> {
        0..u32::try_from(self.tunnels.len()).unwrap_or(u32::MAX)
    }

    /// A steady tunnel's lane, and whether its slots are running.
    pub fn steady_lane(&self, index: u32) -> Option<(u32, bool)> {
        let tunnel = self.tunnel(index).filter(|t| matches!(t.terms.class.schedule, Schedule::Steady(_)))?;
        let lane = *tunnel.lanes.get(&0)?;
        Some((lane, self.exchanges[lane as usize].phase == Phase::Running))
    }

    /// What leases and extensions have been charged.
    pub fn ledger(&self) -> Ledger {
        self.meter.ledger()
    }

    /// Whether another exchange could start.
    pub fn has_free_lane(&self) -> bool {
        self.exchanges.len() < self.limits.lanes as usize
    }

    /// The earliest time at which [`advance`](Self::advance) or [`plan`](Self::plan) has work.
    pub fn next_due(&self) -> Option<Nanos> {
        if !(self.notes.is_empty() && self.ready.is_empty()) {
            return Some(0);
        }
        [self.tunnel_timers.next(), self.exchange_timers.next(), self.calls.next()]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next thing to tell the guest.
    #[inline]
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Starts a tunnel at a free index.
    pub fn open_tunnel(&mut self, index: u32, tunnel: Tunnel, now: Nanos) {
        let (schedule, is_client) = (tunnel.terms.class.schedule, tunnel.is_client());
        if self.tunnels.len() <= index as usize {
            // Tunnels are large, so their table grows by an eighth and does not double.
            let wanted = (index + index / 8 + 1).min(self.limits.tunnels).max(index + 1) as usize;
            if self.tunnels.capacity() <= index as usize {
                self.tunnels.reserve_exact(wanted - self.tunnels.len());
            }
            self.tunnels.resize_with(index as usize + 1, || None);
        }
        self.calls.enrol(index, &tunnel);
        self.tunnels[index as usize] = Some(tunnel);
        self.traffic.tunnels += 1;
        self.arm_tunnel(index);
        if let Schedule::Steady(class) = schedule
            && self.open_exchange(Exchange::steady(index, &class, is_client, now)).is_none()
        {
            self.close_tunnel(index, Ending::Closed, now);
        }
        self.notices.push_back(Notice::TunnelUp { tunnel: index });
    }

    /// Ends a tunnel's exchanges now, and the tunnel once it has told its peer.
    pub fn close_tunnel(&mut self, index: u32, ending: Ending, now: Nanos) {
        let Some(tunnel) = live(&mut self.tunnels, index) else { return };
        tunnel.ending = Some(ending);
        self.calls.dismiss(index);
        self.waiting -= core::mem::take(&mut tunnel.requests).len();
        if tunnel.starved {
            self.starved.retain(|&starved| starved != index);
        }
        for lane in core::mem::take(&mut tunnel.lanes).into_values() {
            self.exchanges.remove(lane as usize);
            self.exchange_timers.set(lane, None);
            self.notices.push_back(Notice::Ended { lane });
        }
        // Ended lanes stay in the queue until their turn, which a low rate can put off for ever.
        if self.ready.len() > 2 * self.limits.lanes as usize {
            let ready = self.exchanges.iter().filter(|(_, exchange)| exchange.turn == Turn::Ready);
            self.ready = ready.filter_map(|(lane, _)| u32::try_from(lane).ok()).collect();
        }
        if ending == Ending::PeerClosed {
            self.remove_tunnel(index);
        } else if !core::mem::replace(&mut tunnel.queued, true) {
            self.notes.push_back(index);
        }
        self.tunnel_timers.set(index, None);
        self.admit_waiting(now);
    }

    /// Acts on a guest's command.
    pub fn handle_command(&mut self, command: PublicCommand, now: Nanos) -> Result<(), TooManyRequests> {
        match command {
            PublicCommand::Open { tunnel, token } => self.request(tunnel, token, now)?,
            PublicCommand::HangUp { tunnel } => self.close_tunnel(tunnel, Ending::Closed, now),
        }
        Ok(())
    }

    /// A client's application has written: start an exchange, or a lease if none is running.
    fn request(&mut self, index: u32, token: u64, now: Nanos) -> Result<(), TooManyRequests> {
        if !self.tunnel(index).is_some_and(Tunnel::is_client) || self.calls.has(index) {
            return Ok(());
        }
        match self.steady_lane(index) {
            Some((_, true)) => {}
            Some((lane, false)) => {
                self.exchanges[lane as usize].begin_lease(now);
                self.notices.push_back(Notice::Lease { lane, running: true });
                self.arm_exchange(lane);
            }
            None if self.waiting == MOST_WAITING => return Err(TooManyRequests),
            None => self.enqueue(index, token, now),
        }
        Ok(())
    }

    pub(crate) fn enqueue(&mut self, index: u32, token: u64, now: Nanos) {
        let Some(tunnel) = live(&mut self.tunnels, index) else { return };
        tunnel.requests.push_back(token);
        self.waiting += 1;
        self.list_starved(index);
        self.admit_waiting(now);
    }

    /// Has a tunnel take its turn at the free lanes, if a request waits and its own limit allows one more.
    fn list_starved(&mut self, index: u32) {
        if let Some(tunnel) = live(&mut self.tunnels, index)
            && !tunnel.requests.is_empty()
            && tunnel.lanes.len() < tunnel.terms.exchanges as usize
            && !core::mem::replace(&mut tunnel.starved, true)
        {
            self.starved.push_back(index);
        }
    }

    /// Starts waiting requests while there are lanes.
    fn admit_waiting(&mut self, now: Nanos) {
        while self.has_free_lane()
            && let Some(index) = self.starved.pop_front()
        {
            self.admit_request(index, now);
            self.list_starved(index);
        }
    }

    fn admit_request(&mut self, index: u32, now: Nanos) -> Option<()> {
        let tunnel = live(&mut self.tunnels, index)?;
        tunnel.starved = false;
        let token = tunnel.requests.pop_front()?;
        self.waiting -= 1;
        let Schedule::Exchange(class) = tunnel.terms.class.schedule else { return None };
        let exchange = Exchange::request(index, tunnel.opened.floor().try_into().ok()?, &class, now);
        let lane = self.open_exchange(exchange)?;
        self.notices.push_back(Notice::Opened { lane, tunnel: index, token });
        Some(())
    }

    /// Gives an exchange a lane, if there is one.
    pub(crate) fn open_exchange(&mut self, mut exchange: Exchange) -> Option<u32> {
        exchange.span = self.limits.max_unsettled() as u64;
        let lane = u32::try_from(self.exchanges.vacant_key()).ok().filter(|_| self.has_free_lane())?;
        let tunnel = live(&mut self.tunnels, exchange.tunnel)?;
        tunnel.lanes.insert(exchange.id, lane);
        tunnel.opened.insert(exchange.id.into());
        self.exchanges.insert(exchange);
        self.traffic.exchanges += 1;
        self.arm_exchange(lane);
        Some(lane)
    }

    /// Ends an exchange if it is over, and otherwise sets its timer.
    pub(crate) fn review_exchange(&mut self, lane: u32, now: Nanos) {
        if !self.exchanges.get(lane as usize).is_some_and(Exchange::is_over) {
            return self.arm_exchange(lane);
        }
        let exchange = self.exchanges.remove(lane as usize);
        if let Some(tunnel) = live(&mut self.tunnels, exchange.tunnel) {
            tunnel.lanes.remove(&exchange.id);
            tunnel.add_afterwords();
            tunnel.trim(exchange.span);
        }
        self.exchange_timers.set(lane, None);
        self.notices.push_back(Notice::Ended { lane });
        self.list_starved(exchange.tunnel);
        self.admit_waiting(now);
    }

    fn arm_exchange(&mut self, lane: u32) {
        if let Some(exchange) = self.exchanges.get(lane as usize).filter(|e| e.turn == Turn::Waiting) {
            self.exchange_timers.set(lane, exchange.deadline());
        }
    }

    pub(crate) fn arm_tunnel(&mut self, index: u32) {
        self.tunnel_timers.set(index, self.tunnel(index).map(|tunnel| tunnel.deadline(&self.settings)));
    }

    pub(crate) fn remove_tunnel(&mut self, index: u32) {
        if let Some(Tunnel { role, ending: Some(ending), .. }) = self.tunnels[index as usize].take() {
            self.notices.push_back(Notice::TunnelDown { tunnel: index, role, ending });
        }
    }
}

/// A tunnel that is up and not closing.
#[inline]
pub(crate) fn live(tunnels: &mut [Option<Tunnel>], index: u32) -> Option<&mut Tunnel> {
    tunnels.get_mut(index as usize)?.as_mut().filter(|tunnel| tunnel.ending.is_none())
}
