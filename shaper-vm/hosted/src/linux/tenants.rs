//! The epoch thread's list of tenants, and the numbers of their sockets.

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use pacer_abi::Nanos;
use pacer_engine::TenantId;

use super::net::{Route, Socket};
use super::tenant::Resources;
use crate::bind::MAX_ADDRESSES;

pub(crate) struct Tenant {
    pub(crate) id: TenantId,
    pub(crate) resources: Box<Resources>,
    pub(crate) logged_gso: bool,
    pub(crate) logged_fault: bool,
}

impl Tenant {
    /// Whether all of its sockets have an offload.
    pub(crate) fn has(&self, offload: fn(&Socket) -> bool) -> bool {
        self.resources.group.sockets.iter().all(offload)
    }
}

/// In the order of their ids. Indexing gives a socket by its number, which is also its token in the poller.
#[derive(Default)]
pub(crate) struct Tenants {
    pub(crate) list: Vec<Tenant>,
}

impl Tenants {
    /// A tenant's place in the list.
    pub(crate) fn find(&self, id: TenantId) -> Option<usize> {
        self.list.binary_search_by_key(&id, |tenant| tenant.id).ok()
    }

    /// The number of the socket from which a tenant sends to a peer, and the route from there.
    pub(crate) fn route(&mut self, id: TenantId, peer: SocketAddr, now: Nanos) -> Option<(usize, Route)> {
        let place = self.find(id)?;
        let group = &mut self.list[place].resources.group;
        let socket = group.choose(peer, now);
        Some((Self::first_socket(place) + socket, group.sockets[socket].route(peer, now)))
    }

    /// The number of the first socket of the tenant at this place.
    pub(crate) fn first_socket(place: usize) -> usize {
        place * MAX_ADDRESSES
    }

    /// The place of a socket's tenant, and the socket's place among that tenant's.
    pub(crate) fn locate(socket: usize) -> (usize, usize) {
        (socket / MAX_ADDRESSES, socket % MAX_ADDRESSES)
    }
}

impl Index<usize> for Tenants {
    type Output = Socket;

    fn index(&self, number: usize) -> &Socket {
        let (tenant, socket) = Self::locate(number);
        &self.list[tenant].resources.group.sockets[socket]
    }
}

impl IndexMut<usize> for Tenants {
    fn index_mut(&mut self, number: usize) -> &mut Socket {
        let (tenant, socket) = Self::locate(number);
        &mut self.list[tenant].resources.group.sockets[socket]
    }
}
