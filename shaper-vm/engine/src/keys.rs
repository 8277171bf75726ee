//! A tunnel's packet keys: sealing, opening and renewal.

use pacer_plan::Instant;
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use zeroize::Zeroize;

use crate::Config;
use crate::wire::{HEADER, Header, TAG};

/// The most packets that AES-128-GCM may seal under one key (RFC 9001, section 6.6). The limit on forgeries,
/// 2^52, is out of any link's reach.
const CONFIDENTIALITY_LIMIT: u64 = 1 << 23;

/// A secret from which others are derived. Dropping it wipes it, so keep it where it will not be moved.
#[derive(Clone)]
pub(crate) struct Secret(pub(crate) [u8; 32]);

impl Drop for Secret {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl Secret {
    /// HMAC-SHA-256 of a label.
    pub(crate) fn derive(&self, label: &[u8]) -> Self {
        let mut derived = [0; 32];
        derived.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), label).as_ref());
        Self(derived)
    }

    /// The first eight bytes.
    pub(crate) fn word(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }
}

/// One generation's key in one direction.
struct PacketKey {
    cipher: LessSafeKey,
    mask: [u8; 12],
}

impl PacketKey {
    /// Makes a generation's key, and turns `chain` into the next generation's secret.
    fn next(chain: &mut Secret) -> Self {
        let material = chain.derive(b"pacer packet key");
        *chain = chain.derive(b"pacer next key");
        Self { cipher: cipher(&material.0[..16]), mask: core::array::from_fn(|i| material.0[16 + i]) }
    }

    /// The salt, the kind and 31 bits of the number. A key seals far fewer than 2^31 packets, so nonces differ
    /// even if the salt does not; the salt keeps them apart when a restored snapshot repeats the numbers.
    #[inline]
    fn nonce(&self, header: &Header) -> Nonce {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&header.salt.to_le_bytes());
        nonce[8..].copy_from_slice(&(header.number << 1 | u64::from(header.is_cell)).to_le_bytes()[..4]);
        Nonce::assume_unique_for_key(core::array::from_fn(|i| nonce[i] ^ self.mask[i]))
    }
}

impl Drop for PacketKey {
    /// `ring` cannot wipe a key, so another is written over it.
    fn drop(&mut self) {
        (self.cipher, self.mask) = (cipher(&[0; 16]), [0; 12]);
        zeroize::optimization_barrier(self);
    }
}

fn cipher(key: &[u8]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_128_GCM, key).expect("AES-128 takes 16 bytes"))
}

/// The keys of both directions.
pub(crate) struct Keys {
    sending: PacketKey,
    sending_chain: Secret,
    sending_generation: u8,
    /// Whether the peer has seen the sending key in use. It can open packets at most one generation ahead.
    confirmed: bool,
    sealed: u64,
    /// When the sending key was first used.
    first_used: Option<Instant>,
    previous: Option<PacketKey>,
    current: PacketKey,
    next: PacketKey,
    receiving_chain: Secret,
    receiving_generation: u8,
}

impl Keys {
    pub(crate) fn new(mut sending_chain: Secret, mut receiving_chain: Secret) -> Self {
        Self {
            sending: PacketKey::next(&mut sending_chain),
            sending_chain,
            sending_generation: 0,
            confirmed: true,
            sealed: 0,
            first_used: None,
            previous: None,
            current: PacketKey::next(&mut receiving_chain),
            next: PacketKey::next(&mut receiving_chain),
            receiving_chain,
            receiving_generation: 0,
        }
    }

    /// Renews the sending key if its age or its count, both public, call for that.
    #[inline]
    pub(crate) fn renew(&mut self, now: Instant, config: &Config) -> bool {
        let age = now.since(*self.first_used.get_or_insert(now));
        let due = self.confirmed && (self.sealed >= config.renew_packets || age >= config.renew_after);
        if due {
            self.sending = PacketKey::next(&mut self.sending_chain);
            self.sending_generation = self.sending_generation.wrapping_add(1);
            (self.confirmed, self.sealed, self.first_used) = (false, 0, Some(now));
        }
        due
    }

    /// Whether the key is near its limit, because the peer has confirmed no renewal.
    /// What is left covers a batch and a closing note.
    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.sealed >= CONFIDENTIALITY_LIMIT - (1 << 13)
    }

    pub(crate) fn sending_generation(&self) -> u8 {
        self.sending_generation
    }

    pub(crate) fn receiving_generation(&self) -> u8 {
        self.receiving_generation
    }

    /// Records which of our keys the peer has seen.
    pub(crate) fn confirm(&mut self, generation: u8) {
        self.confirmed |= generation == self.sending_generation;
    }

    /// Prefetches what a seal needs.
    #[inline]
    pub(crate) fn prefetch(&self) {
        pacer_cpu::prefetch(&self.sending);
        pacer_cpu::prefetch(&self.sealed);
    }

    /// Writes the header and seals the body of a whole packet.
    #[inline]
    pub(crate) fn seal(&mut self, header: &Header, packet: &mut [u8]) {
        let clear = header.emit();
        let (head, rest) = packet.split_at_mut(HEADER);
        let (body, tag) = rest.split_at_mut(rest.len() - TAG);
        let sealed = self.sending.cipher.seal_in_place_separate_tag(
            self.sending.nonce(header),
            Aad::from(clear),
            body,
        );
        head.copy_from_slice(&clear);
        tag.copy_from_slice(sealed.expect("a packet is far below AES-GCM's length limit").as_ref());
        self.sealed += 1;
    }

    /// Authenticates a packet and returns its body.
    #[inline]
    pub(crate) fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Option<&'a [u8]> {
        let ahead = header.generation.wrapping_sub(self.receiving_generation);
        let key = match ahead {
            0 => &self.current,
            1 => &self.next,
            u8::MAX => self.previous.as_ref()?,
            _ => return None,
        };
        let (clear, sealed) = packet.split_at_mut_checked(HEADER)?;
        let body = key.cipher.open_in_place(key.nonce(header), Aad::from(&*clear), sealed).ok()?;
        if ahead == 1 {
            let current = core::mem::replace(&mut self.next, PacketKey::next(&mut self.receiving_chain));
            self.previous = Some(core::mem::replace(&mut self.current, current));
            self.receiving_generation = header.generation;
        }
        Some(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Keys, Keys) {
        (Keys::new(Secret([1; 32]), Secret([2; 32])), Keys::new(Secret([2; 32]), Secret([1; 32])))
    }

    fn sealed(keys: &mut Keys, number: u64, salt: u64) -> (Header, [u8; 64]) {
        let header = Header { is_cell: true, generation: keys.sending_generation(), number, tunnel: 9, salt };
        let mut packet = [7; 64];
        keys.seal(&header, &mut packet);
        (header, packet)
    }

    #[test]
    fn any_changed_byte_is_refused() {
        let (mut ours, mut theirs) = pair();
        let (header, packet) = sealed(&mut ours, 5, 6);
        for at in 0..packet.len() {
            let mut changed = packet;
            changed[at] ^= 4;
            assert!(Header::parse(&changed).and_then(|header| theirs.open(&header, &mut changed)).is_none());
        }
        assert_eq!(theirs.open(&header, &mut { packet }), Some(&[7; 28][..]));
    }

    #[test]
    fn a_restored_snapshot_does_not_repeat_a_key_stream() {
        let (first, second) = (sealed(&mut pair().0, 5, 100).1, sealed(&mut pair().0, 5, 101).1);
        assert_ne!(first[HEADER..HEADER + 16], second[HEADER..HEADER + 16]);
    }

    #[test]
    fn renewal_waits_for_the_peer_and_keeps_one_old_key() {
        let config = Config { renew_after: 10, ..Config::default() };
        let (mut ours, mut theirs) = pair();
        assert!(!ours.renew(Instant(0), &config));
        let (old_header, old) = sealed(&mut ours, 0, 0);
        for generation in 1..=2u8 {
            let now = Instant(u64::from(generation) * 100);
            assert!(ours.renew(now, &config));
            assert!(!ours.renew(now + 50, &config), "the peer has not seen this key yet");
            let (header, mut packet) = sealed(&mut ours, generation.into(), 0);
            assert!(theirs.open(&header, &mut packet).is_some());
            assert_eq!(theirs.open(&old_header, &mut { old }).is_some(), generation == 1);
            ours.confirm(theirs.receiving_generation());
        }
    }
}
