//! Which of the machine's addresses each peer used, for a socket bound to all of them. Or which of several sockets.
//!
//! Left alone, the kernel answers from the address that its routes prefer, and the peer's firewall
//! or NAT drops the answer. Entries are made before anything is authenticated, so the table has a
//! fixed size and a keyed hash, and a stranger cannot push out a peer that is being sent to.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};

use pacer_abi::Nanos;

const WAYS: usize = 8;

/// How long being sent to protects an entry. A live tunnel renews it with each heartbeat, and an
/// entry that lapses is made again by the peer's next datagram.
const PROTECTION: Nanos = 10_000_000_000;

#[derive(Clone, Copy)]
struct Entry<L> {
    peer: SocketAddr,
    /// `None` for a peer that this side dialled. The kernel then chooses, so that a client follows
    /// its machine from one network to the next.
    local: Option<L>,
    heard: Nanos,
    protected_until: Nanos,
}

type Set<L> = [Option<Entry<L>>; WAYS];

pub(super) struct SourceAddresses<L = IpAddr> {
    sets: Box<[Set<L>]>,
    hasher: RandomState,
    /// The last peer that was looked up, and its set. Datagrams come in runs from one peer, and need one hash for each run.
    last: Option<(SocketAddr, usize)>,
}

impl<L: Copy> SourceAddresses<L> {
    /// A table that `peers` peers fill to an eighth, so that a full set is a one-in-a-million event.
    pub(super) fn new(peers: usize) -> Self {
        Self {
            sets: vec![[None; WAYS]; peers.max(64).next_power_of_two()].into(),
            hasher: RandomState::new(),
            last: None,
        }
    }

    /// A datagram from `peer` has arrived at `local`. Only an authentic one changes how a live peer is answered.
    pub(super) fn heard(&mut self, peer: SocketAddr, local: L, authentic: bool, now: Nanos) {
        if let Some(entry) = self.entry(peer, Some(local), now) {
            if authentic && entry.local.is_some() || entry.protected_until <= now {
                entry.local = Some(local);
            }
            entry.heard = now;
        }
    }

    /// The address from which to send to `peer`.
    pub(super) fn choose(&mut self, peer: SocketAddr, dials: bool, now: Nanos) -> Option<L> {
        let entry = if dials {
            self.entry(peer, None, now)?
        } else {
            self.set(peer).iter_mut().flatten().find(|entry| entry.peer == peer)?
        };
        entry.protected_until = now.saturating_add(PROTECTION);
        entry.local
    }

    /// The entry for `peer`, made in place of the stalest unprotected one if need be.
    fn entry(&mut self, peer: SocketAddr, local: Option<L>, now: Nanos) -> Option<&mut Entry<L>> {
        let set = self.set(peer);
        if let Some(way) = set.iter().position(|way| way.is_some_and(|entry| entry.peer == peer)) {
            return set[way].as_mut();
        }
        let free = set.iter_mut().filter(|way| way.is_none_or(|entry| entry.protected_until <= now));
        let way = free.min_by_key(|way| way.map(|entry| entry.heard))?;
        Some(way.insert(Entry { peer, local, heard: now, protected_until: 0 }))
    }

    fn set(&mut self, peer: SocketAddr) -> &mut Set<L> {
        #[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
        let hash = || self.hasher.hash_one(peer) as usize & (self.sets.len() - 1);
        let index = self.last.filter(|&(last, _)| last == peer).map_or_else(hash, |(_, index)| index);
        self.last = Some((peer, index));
        &mut self.sets[index]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    fn local(last: u8) -> IpAddr {
        [198, 51, 100, last].into()
    }

    #[test]
    fn strangers_displace_one_another_but_not_a_live_peer() {
        let mut sources = SourceAddresses::new(1);
        sources.heard(peer(0), local(1), true, 0);
        assert_eq!(sources.choose(peer(0), false, 0), Some(local(1)));
        for port in 1..=u16::MAX {
            sources.heard(peer(port), local(2), true, port.into());
        }
        assert_eq!(sources.choose(peer(0), false, 70_000), Some(local(1)));
        assert_eq!(sources.choose(peer(1), false, 70_000), None);
        assert_eq!(sources.choose(peer(u16::MAX), false, 70_000), Some(local(2)));
    }

    #[test]
    fn a_forged_datagram_does_not_change_how_a_live_peer_is_answered() {
        let mut sources = SourceAddresses::new(1);
        sources.heard(peer(0), local(1), false, 0);
        assert_eq!(sources.choose(peer(0), false, 0), Some(local(1)));
        sources.heard(peer(0), local(2), false, 1);
        assert_eq!(sources.choose(peer(0), false, 1), Some(local(1)));
        sources.heard(peer(0), local(2), true, 2);
        assert_eq!(sources.choose(peer(0), false, 2), Some(local(2)));
    }

    #[test]
    fn a_peer_that_was_dialled_is_not_tied_to_one_address() {
        let mut sources = SourceAddresses::new(1);
        assert_eq!(sources.choose(peer(1), true, 0), None);
        sources.heard(peer(1), local(1), true, 1);
        assert_eq!(sources.choose(peer(1), true, 2), None);
        sources.heard(peer(2), local(1), true, 3);
        assert_eq!(sources.choose(peer(2), true, 4), Some(local(1)));
    }
}
