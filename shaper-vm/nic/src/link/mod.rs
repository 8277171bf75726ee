//! Ethernet, ARP, neighbour discovery, ICMP echo and UDP over IPv4 and IPv6.

mod addresses;
pub(crate) mod frame;
mod inbound;
mod neighbours;
mod replies;
mod route;
mod shedding;
mod subnet;

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

pub use addresses::{AddressError, Gateways};
pub use route::Route;

use crate::{ETHERNET_HEADER, Mac, Nic};
use addresses::{Address, Addresses};
use neighbours::Neighbours;
use replies::ReplyQueue;
use route::{LastRoute, Pending};
use shedding::Shares;

const SECOND: u64 = 1_000_000_000;

/// The least time from an ARP request, a neighbour solicitation or an echo request until its reply is staged.
const REPLY_DELAY: u64 = SECOND / 1000;
const NEIGHBOUR_REPLIES_PER_SECOND: u64 = 1000;
const ECHO_REPLIES_PER_SECOND: u64 = 100;

/// Why a datagram will not leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// It does not fit a frame.
    #[error(
        "a cell makes a packet of {packet} bytes, above the NIC's MTU of {mtu}: lower cell_size or raise the MTU \
         (host_mtu for virtio-net, at most 9000)"
    )]
    TooLarge {
        /// The size of the IP packet.
        packet: usize,
        /// The most that the card carries.
        mtu: usize,
    },
    /// The tenant has no address of the peer's family, or no way to the peer.
    #[error("no route to {0}: the tenant needs an address of that family, and a gateway")]
    NoRoute(IpAddr),
    /// The next hop has not answered, and no more datagrams can wait for it.
    #[error("the neighbour {0} does not answer")]
    Unresolved(IpAddr),
    /// The card has no room, or has been stopped.
    #[error("the NIC's transmit ring is full or stopped")]
    Full,
}

/// The link and network layers for all tenants, each known by a token `T`.
///
/// It does no I/O, never releases, and bounds every table. `now` is in nanoseconds on a monotonic
/// clock. Pass a public time, such as the epoch's start: a reading taken after work that depends on
/// a secret would let that secret choose the batch in which a reply leaves.
pub struct Link<T> {
    mac: Mac,
    addresses: Addresses<T>,
    groups_changed: bool,
    neighbours: Neighbours,
    /// Forgotten whenever an address or a neighbour may change.
    last_route: Option<LastRoute<T>>,
    pending: Vec<Pending<T>>,
    /// A separate queue from `echo_replies`, so that a flood of pings cannot silence ARP and neighbour discovery.
    neighbour_replies: ReplyQueue,
    echo_replies: ReplyQueue,
    shares: Shares,
}

impl<T: Copy + Eq> Link<T> {
    /// A link with no addresses yet.
    pub fn new(mac: Mac, gateways: Gateways) -> Self {
        Self {
            mac,
            addresses: Addresses::new(gateways),
            groups_changed: false,
            neighbours: Neighbours::default(),
            last_route: None,
            pending: Vec::new(),
            neighbour_replies: ReplyQueue::new(NEIGHBOUR_REPLIES_PER_SECOND),
            echo_replies: ReplyQueue::new(ECHO_REPLIES_PER_SECOND),
            shares: Shares::default(),
        }
    }

    /// Sends through other routers from now on.
    pub fn set_gateways(&mut self, gateways: Gateways) {
        self.addresses.gateways = gateways;
        self.last_route = None;
    }

    /// Gives a tenant its IPv4 or its IPv6 address. Tenants may share an address on different ports.
    pub fn add_address(
        &mut self,
        address: IpAddr,
        prefix: u8,
        port: u16,
        token: T,
    ) -> Result<(), AddressError> {
        self.addresses.add(address, prefix, port, token)?;
        self.last_route = None;
        self.groups_changed |= address.is_ipv6();
        Ok(())
    }

    /// Removes a tenant's addresses, and its datagrams that still wait for a neighbour.
    pub fn remove_address(&mut self, token: T) {
        self.addresses.list.retain(|address| address.token != token);
        self.pending.retain(|pending| pending.token != token);
        self.last_route = None;
        self.groups_changed = true;
    }

    /// Returns the tenant, sender and payload of a UDP datagram. Any reply to another kind of frame
    /// waits for [`Self::stage_control`].
    pub fn receive<'a>(&mut self, frame: &'a mut [u8], now: u64) -> Option<(T, SocketAddr, &'a mut [u8])> {
        let (token, peer, payload) = self.parse(frame, now)?;
        Some((token, peer, frame.get_mut(payload)?))
    }

    /// Stages up to `limit` frames that are due, and returns how many: ARP and neighbour discovery replies,
    /// solicitations, announcements, datagrams that waited, then echo replies. Call it every epoch, idle or not. It
    /// also keeps the gateways resolved and the card's multicast filter current.
    pub fn stage_control(&mut self, nic: &mut impl Nic, now: u64, limit: usize) -> usize {
        self.last_route = None;
        self.sync_with_nic(nic);
        let Self { mac, addresses, neighbours, .. } = self;
        let mut batch = ControlBatch { nic, left: limit };

        self.neighbour_replies.drain(now, |frame| batch.try_stage(frame));
        for gateway in
            addresses.gateways.iter().filter(|&gateway| addresses.solicitation_source(gateway).is_some())
        {
            neighbours.resolve(gateway, now);
        }
        neighbours.solicit(now, |ip| {
            let solicitation =
                addresses.solicitation_source(ip).and_then(|source| frame::solicitation(*mac, source, ip));
            solicitation.is_none_or(|frame| batch.try_stage(&frame))
        });
        for address in &mut addresses.list {
            let due = address.announcements > 0 && now >= address.announce_at;
            if due && batch.try_stage(&frame::announcement(*mac, address.socket.ip())) {
                address.announcements -= 1;
                address.announce_at = now.saturating_add(2 * SECOND);
            }
        }
        self.pending.retain_mut(|pending| {
            let mut staged = || {
                let Some(next) = neighbours.resolve(pending.next_hop, now) else { return false };
                pending.frame[..next.len()].copy_from_slice(&next);
                batch.try_stage(&pending.frame)
            };
            now < pending.expires && !staged()
        });
        self.echo_replies.drain(now, |frame| batch.try_stage(frame));
        limit - batch.left
    }

    /// Updates the card's multicast filter, and announces every address again if the host has changed the card's MAC.
    fn sync_with_nic(&mut self, nic: &mut impl Nic) {
        if core::mem::take(&mut self.groups_changed) {
            nic.set_multicast(&self.addresses.groups());
        }
        if self.mac != nic.mac() {
            self.mac = nic.mac();
            for address in &mut self.addresses.list {
                address.announcements = Address::<T>::ANNOUNCE_NUM;
            }
        }
    }
}

/// The part of a batch that [`Link::stage_control`] may fill.
struct ControlBatch<'a, N> {
    nic: &'a mut N,
    left: usize,
}

impl<N: Nic> ControlBatch<'_, N> {
    /// Returns whether the frame is dealt with: staged, or too large ever to be.
    fn try_stage(&mut self, frame: &[u8]) -> bool {
        let staged = self.left > 0 && self.nic.stage(frame.len(), |buffer| buffer.copy_from_slice(frame));
        self.left -= usize::from(staged);
        staged || frame.len() > ETHERNET_HEADER + self.nic.mtu()
    }
}
