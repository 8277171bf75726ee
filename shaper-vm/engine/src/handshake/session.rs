//! What a finished handshake gives a tunnel.

use alloc::boxed::Box;

use pacer_abi::{Claims, Holder};
use pacer_plan::{Instant, KeyId};

use super::message::Tag;
use crate::header_key::HeaderKey;
use crate::keys::{Chains, Keys, Secret};
use crate::wire::Header;

pub(crate) struct Session {
    pub(crate) keys: Keys,
    pub(crate) cell_size: usize,
    /// The peer's wire ID for the tunnel.
    pub(crate) peer_wire_id: u32,
    /// `None` under a shared key.
    pub(super) protection: Option<Box<Protection>>,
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
    pub(super) fn new(chains: Chains, cell_size: usize, peer_wire_id: u32, entropy: &Secret) -> Box<Self> {
        let challenges = entropy.derive(b"pacer challenges");
        Box::new(Self { keys: Keys::new(chains), cell_size, peer_wire_id, protection: None, challenges })
    }

    pub(crate) fn next_challenge(&mut self) -> u64 {
        self.challenges = self.challenges.derive(b"state");
        self.challenges.derive(b"output").word()
    }

    #[inline]
    pub(crate) fn bearer(&self) -> Option<&Bearer> {
        self.protection.as_ref()?.bearer.as_ref()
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
