//! What each client holds, in all of its tunnels together.

use alloc::collections::{BTreeMap, VecDeque};
use core::ops::{Index, IndexMut};

use pacer_vocabulary::Nanos;
use slab::Slab;

use crate::{ClientId, KeyId, LaneId};

#[derive(Debug)]
pub(crate) struct Client {
    /// Its first key.
    pub(crate) key: KeyId,
    pub(crate) tunnels: u32,
    pub(crate) lanes: u32,
    /// The cell buffers that are reserved for its responses.
    pub(crate) cells: u32,
    /// The queue's time for its responses that are in progress.
    pub(crate) work: Nanos,
    /// Its requests that wait for their turn, oldest first.
    pub(crate) waiting: VecDeque<LaneId>,
    /// Whether it is in the queue's rotation.
    pub(crate) in_rotation: bool,
}

/// The clients that have a tunnel up.
#[derive(Debug, Default)]
pub(crate) struct Clients {
    table: Slab<Client>,
    by_key: BTreeMap<KeyId, ClientId>,
}

impl Clients {
    pub(crate) fn find(&self, key: KeyId) -> Option<&Client> {
        self.by_key.get(&key).map(|&id| &self[id])
    }

    /// Counts a new tunnel of the client whose first key this is.
    pub(crate) fn add_tunnel(&mut self, key: KeyId) -> ClientId {
        let id = *self.by_key.entry(key).or_insert_with(|| {
            let (tunnels, lanes, cells, work, waiting, in_rotation) = Default::default();
            let client = Client { key, tunnels, lanes, cells, work, waiting, in_rotation };
            ClientId(self.table.insert(client).try_into().expect("there are no more clients than tunnels"))
        });
        self[id].tunnels += 1;
        id
    }

    /// Forgets the client with its last tunnel. It must not be in the rotation then.
    pub(crate) fn remove_tunnel(&mut self, id: ClientId) {
        self[id].tunnels -= 1;
        if self[id].tunnels == 0 {
            self.by_key.remove(&self.table.remove(id.index()).key);
        }
    }
}

impl Index<ClientId> for Clients {
    type Output = Client;

    fn index(&self, id: ClientId) -> &Client {
        &self.table[id.index()]
    }
}

impl IndexMut<ClientId> for Clients {
    fn index_mut(&mut self, id: ClientId) -> &mut Client {
        &mut self.table[id.index()]
    }
}
