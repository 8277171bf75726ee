//! What a finished handshake gives a tunnel.

use alloc::boxed::Box;
use core::mem::offset_of;

use pacer_abi::{Claims, Ending, Holder, Nanos, SECONDS};
use pacer_cpu::prefetch_part;
use pacer_plan::{Instant, KeyId};
use spin::mutex::SpinMutex;

use super::message::Tag;
use crate::header_key::HeaderKey;
use crate::keys::{Chains, Keys, Secret};
use crate::wire::Header;

/// How long a renewal may be overdue. Each end keeps to this by itself, since its peer may be someone who has stolen the keys.
const RENEWAL_GRACE: Nanos = 180 * SECONDS;
/// How long after an agreement a packet under the keys before it may still arrive.
const STRAGGLERS: Nanos = 3 * SECONDS;

/// A session is made away from the epoch thread. That thread reaches it without locking. Only the tunnel's own core seals
/// with it, so the lock is never contended.
pub(super) type BoxedSession = Box<SpinMutex<Session>>;

/// What a seal needs comes first.
#[repr(C)]
pub(crate) struct Session {
    pub(crate) cell_size: usize,
    /// The peer's wire ID for the tunnel.
    pub(crate) peer_wire_id: u32,
    /// `None` under a shared key.
    pub(super) protection: Option<Box<Protection>>,
    pub(crate) keys: Keys,
    /// The seed of path challenges. The peer does not know it.
    challenges: Secret,
}

/// What only a tunnel with a credential has.
pub(super) struct Protection {
    pub(super) peer_header_key: HeaderKey,
    /// Only the tunnel's two ends know it, and a renewal names it.
    pub(super) token: Tag,
    /// The number of the last renewal that was begun.
    pub(super) renewals: u64,
    /// The client, at the server.
    pub(super) bearer: Option<Bearer>,
    /// The time between renewals, as the client has set it.
    period: Nanos,
    /// When the last agreement was seen to have settled.
    agreed: Instant,
    has_old_keys: bool,
}

impl Protection {
    pub(super) fn new(peer_header_key: u128, token: Tag, period: Nanos) -> Box<Self> {
        let (peer_header_key, agreed) = (HeaderKey::new(peer_header_key), Instant(0));
        Box::new(Self {
            peer_header_key,
            token,
            renewals: 0,
            bearer: None,
            period,
            agreed,
            has_old_keys: false,
        })
    }
}

/// A client that has proved its credential.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bearer {
    pub(crate) id: KeyId,
    pub(crate) claims: Claims,
    pub(crate) service: u8,
    /// The public key of the server key that issued it.
    pub(crate) issuer: [u8; 32],
    /// When it expires, on the shaper's clock.
    pub(crate) expiry: Instant,
}

impl Bearer {
    pub(crate) fn holder(&self) -> Holder {
        Holder::Credential { name: self.claims.name, service: self.service }
    }
}

impl Session {
    pub(super) fn new(chains: Chains, cell_size: usize, peer_wire_id: u32, entropy: &Secret) -> BoxedSession {
        let challenges = entropy.derive(b"pacer challenges");
        Box::new(
            Self { keys: Keys::new(chains), cell_size, peer_wire_id, protection: None, challenges }.into(),
        )
    }

    /// Prefetches what a seal needs, with the lock, which is at one end or the other.
    #[inline]
    pub(crate) fn prefetch(session: &SpinMutex<Self>) {
        prefetch_part(session, 0..offset_of!(Self, keys) + Keys::SENDING);
        prefetch_part(session, size_of::<Self>()..size_of::<Self>());
    }

    pub(crate) fn next_challenge(&mut self) -> u64 {
        self.challenges = self.challenges.derive(b"state");
        self.challenges.derive(b"output").word()
    }

    pub(crate) fn bearer(&self) -> Option<Bearer> {
        self.protection.as_ref()?.bearer
    }

    /// Retires old keys, and says why the tunnel must end if it must. Call it for each packet that leaves.
    #[inline]
    pub(crate) fn review(&mut self, now: Instant) -> Option<Ending> {
        if self.keys.is_exhausted() {
            return Some(Ending::Exhausted);
        }
        let protection = self.protection.as_mut()?;
        if self.keys.take_settled() {
            (protection.agreed, protection.has_old_keys) = (now, protection.renewals > 0);
        }
        let age = now.since(protection.agreed);
        if age >= STRAGGLERS && core::mem::take(&mut protection.has_old_keys) {
            self.keys.forget_previous();
        }
        if protection.bearer.as_ref().is_some_and(|bearer| bearer.expiry <= now) {
            return Some(Ending::Revoked);
        }
        (age >= protection.period + RENEWAL_GRACE).then_some(Ending::Exhausted)
    }

    /// Writes a packet's header, seals its body, and masks the header if the tunnel has a credential.
    #[inline]
    pub(crate) fn seal(&mut self, is_cell: bool, number: u64, salt: u64, packet: &mut [u8]) {
        let (generation, tunnel) = (self.keys.sending_generation(), self.peer_wire_id);
        self.keys.seal(&Header { is_cell, generation, number, tunnel, salt }, packet);
        if let Some(protection) = &self.protection {
            protection.peer_header_key.toggle(packet);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chains(sending: u8, receiving: u8) -> Chains {
        Chains { sending: Secret([sending; 32]), receiving: Secret([receiving; 32]) }
    }

    #[test]
    fn the_keys_before_an_agreement_are_refused_a_few_seconds_after_it() {
        let mut server = Session::new(chains(1, 2), 0, 0, &Secret([0; 32])).into_inner();
        server.protection = Some(Protection::new(0, 0, SECONDS));
        let [mut client, mut thief] = [(); 2].map(|()| Keys::new(chains(2, 1)));
        let is_heard = |from: &mut Keys, to: &mut Session| {
            let header = Header {
                is_cell: true,
                generation: from.sending_generation(),
                number: 0,
                tunnel: 0,
                salt: 0,
            };
            let mut packet = [0; 64];
            from.seal(&header, &mut packet);
            to.keys.open(&header, &mut packet).is_some()
        };
        server.protection.as_mut().unwrap().renewals = 1;
        client.adopt(&chains(4, 3), server.keys.offer(&chains(3, 4)));
        assert!(is_heard(&mut client, &mut server));
        for (now, is_old_key_good) in [(0, true), (STRAGGLERS - 1, true), (STRAGGLERS, false)] {
            assert_eq!(server.review(Instant(now)), None);
            assert_eq!(is_heard(&mut thief, &mut server), is_old_key_good);
        }
    }
}
