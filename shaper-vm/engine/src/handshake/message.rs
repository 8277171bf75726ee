//! The two messages of a handshake, as they are kept: without most of the zeros that pad them on the wire.

use super::credential;
use crate::wire::HANDSHAKE_SIZE;

/// A client's first message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hello(pub(super) [u8; credential::HELLO]);

/// The server's reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Welcome(pub(super) [u8; credential::WELCOME]);

/// The start of a MAC or a digest. As one integer, it is compared in constant time.
pub(super) type Tag = u128;

pub(super) fn tag(key: &[u8], parts: &[&[u8]]) -> Tag {
    Tag::from_le_bytes(pacer_credential::mac(key, parts).as_chunks().0[0])
}

/// The first `N` bytes of a handshake packet of this kind and version, whose message has `len`.
pub(super) fn unpad<const N: usize>(packet: &[u8], kind: u8, version: u8, len: usize) -> Option<[u8; N]> {
    // Noise does not cover the padding, so only one value of it is valid.
    let valid = packet.len() == HANDSHAKE_SIZE
        && packet.starts_with(&[kind, version, 0, 0])
        && packet[len..] == [0; HANDSHAKE_SIZE][len..];
    packet.first_chunk().copied().filter(|_| valid)
}
