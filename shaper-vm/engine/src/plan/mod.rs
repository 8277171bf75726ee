//! The planner: it decides the time, size and destination of every cell and note of one tenant.
//!
//! Nothing in this module can name a region, a payload or a [`Content`](crate::wire::Content). Its inputs
//! are the configuration, the public parts of packets with their arrival times, a client's requests to open
//! an exchange, and the two answers of [`Declassified`]. That is why no packet depends on a secret.

mod allowance;
mod calendar;
mod calls;
mod drain;
mod exchange;
mod footprint;
mod inbound;
mod outbound;
mod recovery;
mod sets;
mod tunnel;
mod wheel;

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::SocketAddr;

use pacer_abi::{Class, Ending, Geometry, Ledger, Nanos, Schedule, Traffic};
use slab::Slab;

use self::allowance::Allowance;
use self::calendar::Calendar;
use self::calls::Calls;
pub(crate) use self::exchange::Source;
use self::exchange::{Exchange, Phase, Turn};
pub(crate) use self::inbound::Admission;
pub(crate) use self::tunnel::{Role, Tunnel};
use self::wheel::Wheel;
use crate::wire::{Label, Note};
use crate::{Config, TenantConfig};

/// Requests that may wait for a lane.
const MOST_WAITING: usize = 1 << 16;

/// All that the planner may learn from a guest. It asks at public times only.
pub(crate) trait Declassified {
    /// The number of the class that the guest names for a response. The tenant declares that public by
    /// allowing indicators.
    fn indicator(&self, lane: u32) -> Option<u32>;

    /// Whether data waits for another lease or for an extension, or passed within the last `linger`. This is
    /// the one secret input, and the ledger is charged for it.
    fn more(&self, lane: u32, linger: Nanos) -> bool;
}

/// A packet that will leave in this epoch's batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Planned {
    pub(crate) tunnel: u32,
    pub(crate) to: SocketAddr,
    pub(crate) size: usize,
    pub(crate) number: u64,
    pub(crate) form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Cell { lane: u32, label: Label, source: Source },
    Note(Note),
}

/// What the planner tells the guest, through the port. All of it is public.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    Up { tunnel: u32 },
    Down { tunnel: u32, role: Role, ending: Ending },
    Opened { lane: u32, tunnel: u32, token: u64 },
    Anchored { lane: u32 },
    Scheduled { lane: u32, class: Class },
    Lost { lane: u32, repair: u32, slot: u64 },
    Settled { lane: u32, slot: u64 },
    Spent { lane: u32 },
    Arrived { lane: u32 },
    Ended { lane: u32 },
    Lease { lane: u32, running: bool },
}

/// The guest has asked for more exchanges than can wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flood;

#[derive(Debug)]
pub(crate) struct Planner {
    config: Config,
    geometry: Geometry,
    tunnels: Vec<Option<Tunnel>>,
    tunnel_timers: Calendar,
    /// Tunnels whose note is due.
    notes: VecDeque<u32>,
    /// By lane.
    exchanges: Slab<Exchange>,
    exchange_timers: Wheel,
    /// Scratch: the lanes whose timers have fired.
    fired: Vec<u32>,
    /// Lanes that have a slot due.
    ready: VecDeque<u32>,
    /// Client tunnels with requests that wait, and may have room for one.
    starved: VecDeque<u32>,
    /// The requests that wait, in all tunnels.
    waiting: usize,
    /// Responses that came to their first chance of an extension, since one last took it.
    extensions_offered: u64,
    /// Leases that came up for renewal, since one was last renewed. Both counts run across all tunnels, so that a
    /// charge also pays for saying in which one it happened.
    renewals_offered: u64,
    allowance: Allowance,
    calls: Calls,
    drain: Option<drain::Drain>,
    /// When requests became complete, since the last batch.
    pub(crate) anchors: Vec<Nanos>,
    fates: Vec<recovery::Fate>,
    notices: VecDeque<Notice>,
    pub(crate) traffic: Traffic,
    pub(crate) ledger: Ledger,
}

impl Planner {
    pub(crate) fn new(config: Config, limits: &TenantConfig) -> Self {
        Self {
            config,
            geometry: limits.geometry,
            tunnels: Vec::new(),
            tunnel_timers: Calendar::default(),
            notes: VecDeque::new(),
            exchanges: Slab::new(),
            exchange_timers: Wheel::new(config.epoch, limits.geometry.lanes),
            fired: Vec::new(),
            ready: VecDeque::new(),
            starved: VecDeque::new(),
            waiting: 0,
            extensions_offered: 0,
            renewals_offered: 0,
            allowance: Allowance::new(limits.max_rate, config.epoch),
            calls: Calls::default(),
            drain: None,
            anchors: Vec::new(),
            fates: Vec::new(),
            notices: VecDeque::new(),
            traffic: Traffic::default(),
            ledger: Ledger::default(),
        }
    }

    /// A tunnel that is up and not closing.
    pub(crate) fn tunnel(&self, index: u32) -> Option<&Tunnel> {
        self.tunnels.get(index as usize)?.as_ref().filter(|tunnel| tunnel.ending.is_none())
    }

    /// A bound on the indices of the tunnels.
    pub(crate) fn tunnel_indices(&self) -> core::ops::Range<u32> {
        0..u32::try_from(self.tunnels.len()).unwrap_or(u32::MAX)
    }

    /// A steady tunnel's lane, and whether its slots are running.
    pub(crate) fn steady_lane(&self, index: u32) -> Option<(u32, bool)> {
        let tunnel = self.tunnel(index).filter(|t| matches!(t.terms.class.schedule, Schedule::Steady(_)))?;
        let lane = *tunnel.lanes.get(&0)?;
        Some((lane, self.exchanges[lane as usize].phase == Phase::Running))
    }

    pub(crate) fn has_free_lane(&self) -> bool {
        self.exchanges.len() < self.geometry.lanes as usize
    }

    /// The earliest time at which [`advance`](Self::advance) or [`plan`](Self::plan) has work.
    pub(crate) fn next_due(&self) -> Option<Nanos> {
        if !(self.notes.is_empty() && self.ready.is_empty()) {
            return Some(0);
        }
        [self.tunnel_timers.next(), self.exchange_timers.next(), self.calls.next()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Starts a tunnel at a free index.
    pub(crate) fn open_tunnel(&mut self, index: u32, tunnel: Tunnel, now: Nanos) {
        let (schedule, is_client) = (tunnel.terms.class.schedule, tunnel.is_client());
        if self.tunnels.len() <= index as usize {
            // Tunnels are large, so their table grows by an eighth and does not double.
            let wanted = (index + index / 8 + 1).min(self.geometry.tunnels).max(index + 1) as usize;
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
        self.notices.push_back(Notice::Up { tunnel: index });
    }

    /// Ends a tunnel's exchanges now, and the tunnel once it has told its peer.
    pub(crate) fn close_tunnel(&mut self, index: u32, ending: Ending, now: Nanos) {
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
        if self.ready.len() > 2 * self.geometry.lanes as usize {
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

    /// A client's application has written: start an exchange, or a lease if none is running.
    pub(crate) fn request(&mut self, index: u32, token: u64, now: Nanos) -> Result<(), Flood> {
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
            None if self.waiting == MOST_WAITING => return Err(Flood),
            None => self.enqueue(index, token, now),
        }
        Ok(())
    }

    fn enqueue(&mut self, index: u32, token: u64, now: Nanos) {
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
    fn open_exchange(&mut self, mut exchange: Exchange) -> Option<u32> {
        // The rest of the lane holds the cells that wait for their slots.
        exchange.span = u64::from(self.geometry.depth) * 3 / 4;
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
    fn review_exchange(&mut self, lane: u32, now: Nanos) {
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

    fn arm_tunnel(&mut self, index: u32) {
        self.tunnel_timers.set(index, self.tunnel(index).map(|tunnel| tunnel.deadline(&self.config)));
    }

    fn remove_tunnel(&mut self, index: u32) {
        if let Some(Tunnel { role, ending: Some(ending), .. }) = self.tunnels[index as usize].take() {
            self.notices.push_back(Notice::Down { tunnel: index, role, ending });
        }
    }
}

/// A tunnel that is up and not closing.
fn live(tunnels: &mut [Option<Tunnel>], index: u32) -> Option<&mut Tunnel> {
    tunnels.get_mut(index as usize)?.as_mut().filter(|tunnel| tunnel.ending.is_none())
}
