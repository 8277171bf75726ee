//! Header protection, after RFC 9001, section 5.4. It covers the tunnel's number too, so that nothing in a packet
//! follows a client from one address to the next.
//!
//! A receiver must find the tunnel before it has any of that tunnel's keys. So it has one header key for all of its
//! tunnels, and gives that to each peer in the handshake.

use aes::Aes128Enc;
use aes::cipher::{BlockCipherEncrypt, KeyInit};

use crate::wire::{HEADER, TAG, kind};

pub(crate) struct HeaderKey(Aes128Enc);

impl HeaderKey {
    pub(crate) fn new(key: u128) -> Self {
        Self(Aes128Enc::new(&key.to_le_bytes().into()))
    }

    /// Masks the header of a sealed packet, or unmasks it. The mask follows from the packet's tag.
    #[inline]
    pub(crate) fn toggle(&self, packet: &mut [u8]) {
        let Some(([first, fields @ ..], sealed)) = packet.split_first_chunk_mut::<HEADER>() else { return };
        let Some(tag) = sealed.last_chunk::<TAG>().copied().map(u128::from_le_bytes) else { return };
        let mut blocks = [tag, tag ^ 1].map(|block| block.to_le_bytes().into());
        self.0.encrypt_blocks(&mut blocks);
        let mask = blocks.map(<[u8; 16]>::from);
        *first ^= kind::CREDENTIAL;
        fields.iter_mut().zip(mask.as_flattened()).for_each(|(byte, mask)| *byte ^= mask);
    }
}
