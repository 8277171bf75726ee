//! What both handshakes take from the Noise library.

use alloc::boxed::Box;

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, HandshakeState};

use crate::keys::{Chains, Secret};

/// What Noise adds to a message: an ephemeral key and a tag.
pub(super) const OVERHEAD: usize = 32 + 16;

pub(super) fn builder<'a>(pattern: &str, prologue: &'a [u8], entropy: &Secret) -> Option<Builder<'a>> {
    let resolver = Box::new(SeededResolver(entropy.derive(b"pacer ephemeral")));
    Builder::with_resolver(pattern.parse().ok()?, resolver).prologue(prologue).ok()
}

/// The result of a finished handshake.
pub(super) fn split(state: &mut HandshakeState) -> Chains {
    let (up, down) = state.dangerously_get_raw_split();
    let (sending, receiving) = if state.is_initiator() { (up, down) } else { (down, up) };
    Chains { sending: Secret(sending), receiving: Secret(receiving) }
}

/// The library's own primitives, with randomness from the job's caller.
struct SeededResolver(Secret);

impl Random for SeededResolver {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        for chunk in bytes.chunks_mut(32) {
            chunk.copy_from_slice(&self.0.derive(b"output").0[..chunk.len()]);
            self.0 = self.0.derive(b"state");
        }
        Ok(())
    }
}

impl CryptoResolver for SeededResolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0.clone())))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}
