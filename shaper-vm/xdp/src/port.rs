//! The epoch thread's half: the link layer over the sockets.

use std::cell::Cell;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use pacer_nic::{AddressError, Gateways, Link, Mac, Route, SendError, TxQueue};
use rustix::time::{ClockId, clock_gettime};

use crate::queues::Queues;
use crate::socket::{Receiver, Transmitter};
use crate::steering::Endpoint;
use crate::tap::Tap;

/// The link layer's own frames in one batch.
pub(crate) const CONTROL_LIMIT: usize = 8;

/// An interface's queues, for tenants that are each known by a token `T`. No method blocks.
///
/// Times are in nanoseconds on `CLOCK_MONOTONIC`. Each `now` must be public, as [`Link`] requires.
pub struct Port<T> {
    link: Link<T>,
    mac: Mac,
    tap: Tap,
    receivers: Vec<Receiver>,
    /// One for each core.
    transmitters: Vec<Transmitter>,
    shed: usize,
}

impl<T: Copy + Eq> Port<T> {
    pub(crate) fn new(
        mac: Mac,
        gateways: Gateways,
        tap: Tap,
        queues: Vec<(Receiver, Option<Transmitter>)>,
    ) -> Self {
        let (receivers, transmitters): (_, Vec<_>) = queues.into_iter().unzip();
        let transmitters = transmitters.into_iter().flatten().collect();
        Self { link: Link::new(mac, gateways), mac, tap, receivers, transmitters, shed: 0 }
    }

    /// The descriptors that become readable when there is input. Polling them sends nothing.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.receivers.iter().map(|receiver| receiver.socket.as_fd()).chain([self.tap.as_fd()])
    }

    /// Gives a tenant its endpoints, at most one in each family, or else none of them.
    pub fn add(&mut self, token: T, endpoints: &[Endpoint]) -> Result<(), AddressError> {
        let add = |it: &Endpoint| self.link.add_address(it.address.ip(), it.prefix, it.address.port(), token);
        endpoints.iter().try_for_each(add).inspect_err(|_| self.remove(token))
    }

    /// Forgets a tenant's endpoints.
    pub fn remove(&mut self, token: T) {
        self.link.remove_address(token);
    }

    /// Sends through other routers from now on.
    pub fn set_gateways(&mut self, gateways: Gateways) {
        self.link.set_gateways(gateways);
    }

    /// Reads up to `limit` frames, and passes each datagram to `deliver`, with its tenant, its sender and the time at
    /// which it reached the interface. Returns whether there was any input.
    pub fn receive(
        &mut self,
        limit: usize,
        now: u64,
        mut deliver: impl FnMut(T, SocketAddr, &mut [u8], u64),
    ) -> bool {
        let any = self.tap.drain(|frame| _ = self.link.receive(frame, now));
        self.receivers.iter_mut().for_each(|receiver| receiver.rings.refresh());
        let busy = self.receivers.iter().filter(|receiver| receiver.rings.ready() > 0).count();
        let (arrival, refreshed, mut left, mut sharing) = (Cell::new(0), monotonic(), limit, busy);
        for queue in 0..self.receivers.len() {
            let ready @ 1.. = self.receivers[queue].rings.ready() else { continue };
            // Each queue that has frames gets an equal share of what those before it have left of the limit.
            let share = ready.min(left / sharing);
            (left, sharing) = (left - share, sharing - 1);
            let (link, mut queues) = self.split(queue, refreshed, &arrival);
            self.shed += link.receive_from(&mut queues, share, now, |token, from, datagram| {
                deliver(token, from, datagram, arrival.get());
            });
        }
        any || busy > 0
    }

    /// How many frames have been dropped unread since the last call, to keep room for other tenants'.
    pub fn take_shed(&mut self) -> usize {
        std::mem::take(&mut self.shed)
    }

    /// Stages the link layer's own frames on the first queue. Returns whether any queue now waits for a release.
    pub fn stage_control(&mut self, now: u64) -> bool {
        self.transmitters[0].room();
        let arrival = Cell::new(0);
        let (link, mut queues) = self.split(0, now, &arrival);
        link.stage_control(&mut queues, now, CONTROL_LIMIT);
        self.transmitters.iter().any(Transmitter::has_output)
    }

    /// As [`Link::route`], for a datagram that `core` is to stage.
    #[inline]
    pub fn route(
        &mut self,
        core: usize,
        token: T,
        to: SocketAddr,
        payload: &[u8],
        now: u64,
    ) -> Result<Option<Route>, SendError> {
        self.link.route(&mut self.transmitters[core], token, to, payload, now)
    }

    /// Each core's transmit queue.
    pub fn transmitters(&mut self) -> &mut [Transmitter] {
        &mut self.transmitters
    }

    fn split<'a>(
        &'a mut self,
        queue: usize,
        now: u64,
        arrival: &'a Cell<u64>,
    ) -> (&'a mut Link<T>, Queues<'a>) {
        let Self { link, mac, receivers, transmitters, .. } = self;
        (
            link,
            Queues { mac: *mac, receiver: &mut receivers[queue], first: &mut transmitters[0], now, arrival },
        )
    }
}

fn monotonic() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}
