//! What each of a server's clients holds of the guest, in all of its tunnels together.

use pacer_abi::{Key, LeakBudget, MAX_KEYS};

use crate::{ClientIndex, Instant, Storage, Table};

/// The entry of outward tunnels, and of those whose key is gone. It has no share.
pub(crate) const NO_CLIENT: ClientIndex = ClientIndex(0);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Client {
    /// A digest of its first key, or of the name in its credential.
    tag: u64,
    tunnels: u32,
    pub(crate) flows: u32,
    /// The bytes of its flows' buffers.
    pub(crate) memory: u64,
    /// For the responses that go on in another exchange.
    pub(crate) budget: LeakBudget,
    /// When all of its new flows in steady tunnels would have had their turn, at the policy's pace.
    pub(crate) accepted_until: Instant,
}

pub(crate) struct Clients<S: Storage>(Table<ClientIndex, Client, S>);

impl<S: Storage> Clients<S> {
    pub(crate) fn new(storage: &S) -> Option<Self> {
        Table::new(storage, u32::try_from(MAX_KEYS).ok()?.checked_add(1)?).map(Self)
    }

    pub(crate) fn get(&self, index: ClientIndex) -> Client {
        self.0.get(index).copied().unwrap_or_default()
    }

    pub(crate) fn update(&mut self, index: ClientIndex, change: impl FnOnce(&mut Client)) {
        self.0.get_mut(index).map(change);
    }

    /// Counts a new tunnel of the client with this tag.
    pub(crate) fn add_tunnel(&mut self, tag: Option<u64>, now: Instant) -> ClientIndex {
        let index = tag.map_or(NO_CLIENT, |tag| self.find_or_add(tag, now).unwrap_or_else(|| overflow(tag)));
        self.update(index, |client| client.tunnels = client.tunnels.wrapping_add(1));
        index
    }

    pub(crate) fn remove_tunnel(&mut self, index: ClientIndex) {
        self.update(index, |client| client.tunnels = client.tunnels.wrapping_sub(1));
    }

    fn find_or_add(&mut self, tag: u64, now: Instant) -> Option<ClientIndex> {
        let clients = || self.0.indices().zip(self.0.iter()).skip(1);
        let is_free =
            |client: &Client| client.tunnels == 0 && client.flows == 0 && client.budget.is_unused(now.0);
        let known = clients().find(|(_, client)| client.tag == tag);
        let (index, _) = known.or_else(|| clients().find(|(_, client)| is_free(client)))?;
        self.update(index, |client| client.tag = tag);
        Some(index)
    }
}

/// The entry for a client that finds the table full. It shares another's limits, and so still has some.
fn overflow(tag: u64) -> ClientIndex {
    ClientIndex(u32::try_from(tag.checked_rem(MAX_KEYS as u64).unwrap_or(0)).unwrap_or(0).wrapping_add(1))
}

/// FNV-1a. Keys are random and the tenant's own, so nobody can aim for a collision.
pub(crate) fn digest(key: &Key) -> u64 {
    key.0
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
