//! A tenant's handshakes, in both directions, and the keys of the tunnels that they lead to.
//!
//! Each attempt holds a *seat*, whose index becomes the tunnel's. Everything here follows from the network
//! and from the guest's commands, so it is public.

mod dial;
mod listen;
mod seats;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::net::SocketAddr;

use pacer_abi::{DialError, Nanos};
use pacer_plan::Tunnel;
use pacer_plan::footprint::vector;

pub(crate) use self::dial::Destination;
use self::seats::{Seats, Stage};
use crate::handshake::{Agreement, Done, Offer, Task, Ticket};
use crate::{Config, TenantConfig};

/// A Noise state with the primitives that it boxes, rounded up.
const NOISE_STATE: usize = size_of::<snow::HandshakeState>() + 2048;

/// What the gate has for its tenant.
pub(crate) enum News {
    /// Start this tunnel.
    Up(u32, Box<Tunnel>),
    /// Tell the guest of this dial.
    DialFailed(u32, DialError),
}

pub(crate) struct Gate {
    config: Config,
    tenant: TenantConfig,
    seats: Seats,
    tasks: VecDeque<(Ticket, Task)>,
    news: VecDeque<News>,
    inward: listen::Inward,
    outward: dial::Outward,
}

impl Gate {
    pub(crate) fn new(config: Config, tenant: TenantConfig) -> Self {
        let (seats, tasks, news, inward, outward) = Default::default();
        Self { config, tenant, seats, tasks, news, inward, outward }
    }

    /// The gate's part of [`TenantConfig::heap`].
    pub(crate) fn footprint(tenant: &TenantConfig) -> usize {
        // A seat past the tunnels is refused as soon as its message has been read.
        let tunnels = tenant.geometry.tunnels as usize;
        let seats = tunnels + listen::MOST_UNREAD;
        let outward = if tenant.outward { tunnels * NOISE_STATE + dial::footprint(tunnels) } else { 0 };
        seats * size_of::<Agreement>()
            + Seats::footprint(seats)
            + vector::<(Ticket, Task)>(if tenant.outward { seats } else { listen::MOST_UNREAD })
            + listen::footprint(seats)
            + outward
    }

    /// The seat that a cell or a note names, if it has keys.
    #[inline]
    pub(crate) fn named(&mut self, name: u32) -> Option<(u32, &mut Agreement)> {
        let (ticket, seat) = self.seats.named(name)?;
        Some((ticket.index, seat.agreement.as_deref_mut()?))
    }

    #[inline]
    pub(crate) fn agreement(&mut self, index: u32) -> Option<&mut Agreement> {
        self.seats.at(index)?.agreement.as_deref_mut()
    }

    pub(crate) fn poll_task(&mut self) -> Option<(Ticket, Task)> {
        self.tasks.pop_front()
    }

    pub(crate) fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// Takes back a job's result.
    pub(crate) fn finish(&mut self, ticket: Ticket, done: Done, now: Nanos) {
        match self.seats.get(ticket).map(|seat| &seat.stage) {
            Some(Stage::Answering(_)) => self.finish_answer(ticket, done),
            Some(Stage::Dialling(_)) => self.finish_dial(ticket, done, now),
            Some(Stage::Up) | None => {}
        }
    }

    /// Frees the seat of a tunnel that has ended, and dials again if the guest still wants it.
    pub(crate) fn on_down(&mut self, index: u32, dial: Option<u32>, now: Nanos) {
        self.seats.leave(index);
        if let Some(dial) = dial {
            self.redial(dial, index, now);
        }
    }

    pub(crate) fn next_due(&self) -> Option<Nanos> {
        self.inward.next_due().into_iter().chain(self.outward.next_due()).min()
    }

    /// Runs the timers, and passes up to `quota` messages that are due, without their padding, to `emit`.
    pub(crate) fn plan(
        &mut self,
        now: Nanos,
        quota: usize,
        mut emit: impl FnMut(SocketAddr, &[u8]),
    ) -> usize {
        let replies = self.plan_replies(now, quota, &mut emit);
        replies + self.plan_dials(now, quota - replies, &mut emit)
    }

    fn offer(&self, ticket: Ticket) -> Offer {
        Offer {
            tunnel: ticket.name(),
            cell_size: self.config.cell_size,
            ack_delay: self.config.ack_delay + self.config.epoch,
            heartbeat: self.config.heartbeat,
            exchanges: self.tenant.planner_limits().exchanges_per_tunnel(),
        }
    }
}
