//! Sending a datagram, in two steps: routing, which needs the [`Link`], and staging, which runs on any core.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use super::frame::{self, MacPair};
use super::subnet::Subnet;
use super::{Link, SECOND, SendError};
use crate::tx_queue::FirstQueue;
use crate::{Mac, Nic, TxQueue};

// Datagrams that wait for a neighbour's address: how many, and for how long.
const MAX_PENDING: usize = 128;
const MAX_PENDING_PER_TENANT: usize = 32;
const PENDING_TIMEOUT: u64 = 3 * SECOND;

/// The addresses in a datagram's headers. It holds for the batch for which [`Link::route`] gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    macs: MacPair,
    from: (IpAddr, u16),
    to: (IpAddr, u16),
}

impl Route {
    /// Stages a datagram on `queue`.
    #[inline]
    pub fn stage(&self, queue: &mut impl TxQueue, payload: &[u8]) -> Result<(), SendError> {
        check_size(queue.mtu(), self.to.0, payload.len())?;
        self.frame(payload, |parts| queue.stage_parts(parts)).then_some(()).ok_or(SendError::Full)
    }

    #[inline]
    fn frame<R>(&self, payload: &[u8], send: impl FnOnce(&[&[u8]]) -> R) -> R {
        frame::datagram(self.macs, self.from, self.to, payload, send)
    }
}

/// The last route that was looked up. A tunnel's packets are neighbours in a batch, so they need one lookup. So do those
/// of all of a tenant's peers behind the gateway.
#[derive(Clone, Copy)]
pub(super) struct LastRoute<T> {
    token: T,
    now: u64,
    /// The tenant's subnet, if the route is through the gateway and no datagram waits.
    beyond: Option<Subnet>,
    route: Route,
}

/// A frame that waits for its next hop's Ethernet address.
pub(super) struct Pending<T> {
    pub(super) token: T,
    to: SocketAddr,
    pub(super) next_hop: IpAddr,
    pub(super) expires: u64,
    pub(super) frame: Vec<u8>,
}

impl<T> Pending<T> {
    fn stage(&self, queue: &mut impl TxQueue, next: Mac) -> bool {
        queue.stage_parts(&[&next, &self.frame[next.len()..]])
    }
}

impl<T: Copy + Eq> Link<T> {
    /// Refuses a UDP payload size that the card cannot carry in the family of `address`.
    pub fn check_size(nic: &impl Nic, address: IpAddr, payload: usize) -> Result<(), SendError> {
        check_size(nic.mtu(), address, payload)
    }

    /// Routes a datagram from a tenant's address, and stages it on the card's first queue.
    pub fn stage_datagram(
        &mut self,
        nic: &mut impl Nic,
        token: T,
        to: SocketAddr,
        payload: &[u8],
        now: u64,
    ) -> Result<(), SendError> {
        let queue = &mut FirstQueue(nic);
        self.route(queue, token, to, payload, now)?.map_or(Ok(()), |route| route.stage(queue, payload))
    }

    /// Finds the route for a datagram from a tenant's address, which the caller is to [stage](Route::stage) on `queue`.
    /// Earlier datagrams to the same peer that were waiting are staged there now, so that they go first.
    ///
    /// Returns `None` if the next hop is not known yet. Only then is `payload` read: the link keeps a copy for up to
    /// three seconds, which joins the first batch after the answer.
    #[inline]
    pub fn route(
        &mut self,
        queue: &mut impl TxQueue,
        token: T,
        to: SocketAddr,
        payload: &[u8],
        now: u64,
    ) -> Result<Option<Route>, SendError> {
        check_size(queue.mtu(), to.ip(), payload.len())?;
        if let Some(last) = self.last_route.as_ref().filter(|last| (last.token, last.now) == (token, now)) {
            let to = (to.ip(), to.port());
            if last.beyond.is_some_and(|subnet| subnet.is_remote(to.0)) || last.route.to == to {
                return Ok(Some(Route { to, ..last.route }));
            }
        }
        self.look_up(queue, token, to, payload, now)
    }

    fn look_up(
        &mut self,
        queue: &mut impl TxQueue,
        token: T,
        to: SocketAddr,
        payload: &[u8],
        now: u64,
    ) -> Result<Option<Route>, SendError> {
        let (from, subnet, next_hop) =
            self.addresses.route(token, to.ip()).ok_or(SendError::NoRoute(to.ip()))?;
        let next = self.neighbours.resolve(next_hop, now);
        let route = Route {
            macs: MacPair { from: self.mac, to: next.unwrap_or_default() },
            from: (from.ip(), from.port()),
            to: (to.ip(), to.port()),
        };
        if let Some(next) = next {
            // Older datagrams go first, or the peer would take them for lost.
            self.pending.retain(|pending| {
                !((pending.token, pending.to) == (token, to)
                    && now < pending.expires
                    && pending.stage(queue, next))
            });
            let beyond = Some(subnet).filter(|subnet| subnet.is_remote(to.ip()) && self.pending.is_empty());
            self.last_route = Some(LastRoute { token, now, beyond, route });
            return Ok(Some(route));
        }
        let of_tenant = self.pending.iter().filter(|pending| pending.token == token).count();
        if self.pending.len() == MAX_PENDING || of_tenant == MAX_PENDING_PER_TENANT {
            return Err(SendError::Unresolved(next_hop));
        }
        let frame = route.frame(payload, |parts| parts.concat());
        self.pending.push(Pending {
            token,
            to,
            next_hop,
            expires: now.saturating_add(PENDING_TIMEOUT),
            frame,
        });
        Ok(None)
    }
}

#[inline]
fn check_size(mtu: usize, address: IpAddr, payload: usize) -> Result<(), SendError> {
    let packet = frame::packet_len(address, payload);
    if packet <= mtu { Ok(()) } else { Err(SendError::TooLarge { packet, mtu }) }
}
