//! A tunnel's packet keys: sealing, opening and renewal.

use pacer_plan::Instant;
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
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
        Self(pacer_credential::mac(&self.0, &[label]))
    }

    /// The first eight bytes.
    pub(crate) fn word(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    /// The first sixteen.
    pub(crate) fn half(&self) -> u128 {
        u128::from_le_bytes(self.0.as_chunks().0[0])
    }
}

/// What a key agreement gives: the secret from which each direction's keys follow.
pub(crate) struct Chains {
    pub(crate) sending: Secret,
    pub(crate) receiving: Secret,
}

/// The generations with which a fresh agreement's keys begin, in the server's sending and receiving directions.
pub(crate) type Generations = [u8; 2];

/// A key that seals one message.
pub(crate) struct OneTimeKey(PacketKey);

impl OneTimeKey {
    pub(crate) fn new(mut secret: Secret) -> Self {
        Self(PacketKey::next(&mut secret, 0))
    }

    /// The message ends with room for the tag.
    pub(crate) fn seal(&self, message: &mut [u8]) {
        self.0.seal(self.0.masked(0), &[], message);
    }

    pub(crate) fn open<'a>(&self, message: &'a mut [u8]) -> Option<&'a [u8]> {
        Some(self.0.cipher.open_in_place(self.0.masked(0), Aad::empty(), message).ok()?)
    }
}

/// One generation's key in one direction.
struct PacketKey {
    cipher: LessSafeKey,
    /// Of the nonce, in its low 96 bits.
    mask: u128,
    generation: u8,
}

impl PacketKey {
    /// Makes a generation's key, and turns `chain` into the next generation's secret.
    fn next(chain: &mut Secret, generation: u8) -> Self {
        let material = chain.derive(b"pacer packet key");
        *chain = chain.derive(b"pacer next key");
        Self {
            cipher: cipher(&material.0[..16]),
            mask: u128::from_le_bytes(material.0.as_chunks().0[1]),
            generation,
        }
    }

    #[inline]
    fn seal(&self, nonce: Nonce, associated: &[u8], message: &mut [u8]) {
        let (body, tag) = message.split_at_mut(message.len() - TAG);
        let sealed = self.cipher.seal_in_place_separate_tag(nonce, Aad::from(associated), body);
        tag.copy_from_slice(sealed.expect("a packet is far below AES-GCM's length limit").as_ref());
    }

    /// The salt, the kind and 31 bits of the number. A key seals far fewer than 2^31 packets, so nonces differ
    /// even if the salt does not; the salt keeps them apart when a restored snapshot repeats the numbers.
    #[inline]
    fn nonce(&self, header: &Header) -> Nonce {
        let fields =
            u128::from(header.number << 1 | u64::from(header.is_cell)) << 64 | u128::from(header.salt);
        self.masked(fields)
    }

    #[inline]
    fn masked(&self, fields: u128) -> Nonce {
        Nonce::assume_unique_for_key((fields ^ self.mask).to_le_bytes().as_chunks().0[0])
    }
}

impl Drop for PacketKey {
    /// `ring` cannot wipe a key, so another is written over it.
    fn drop(&mut self) {
        (self.cipher, self.mask) = (cipher(&[0; 16]), 0);
        zeroize::optimization_barrier(self);
    }
}

fn cipher(key: &[u8]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_128_GCM, key).expect("AES-128 takes 16 bytes"))
}

/// How far a fresh key agreement has come.
enum Agreement {
    /// Both ends use its keys.
    Settled,
    /// A server has answered it, and will send under this chain once the client uses the new keys.
    Offered(Secret),
    /// A client sends under it, and has yet to hear the server do so.
    Adopted,
}

/// The keys of both directions. What a seal needs comes first.
#[repr(C)]
pub(crate) struct Keys {
    /// Whether the peer has seen the sending key in use. It can open packets at most one generation ahead.
    confirmed: bool,
    /// Whether an agreement has settled since [`take_settled`](Self::take_settled), the first one included.
    has_settled: bool,
    sealed: u64,
    /// When the sending key was first used.
    first_used: Option<Instant>,
    sending: PacketKey,
    sending_chain: Secret,
    /// The key before `current`. During an agreement, the one that would have followed it.
    other: Option<PacketKey>,
    current: PacketKey,
    next: PacketKey,
    receiving_chain: Secret,
    agreement: Agreement,
}

impl Keys {
    /// The bytes that a seal needs.
    pub(crate) const SENDING: usize = core::mem::offset_of!(Self, sending_chain);

    pub(crate) fn new(Chains { mut sending, mut receiving }: Chains) -> Self {
        Self {
            sending: PacketKey::next(&mut sending, 0),
            sending_chain: sending,
            confirmed: true,
            sealed: 0,
            first_used: None,
            other: None,
            current: PacketKey::next(&mut receiving, 0),
            next: PacketKey::next(&mut receiving, 1),
            receiving_chain: receiving,
            agreement: Agreement::Settled,
            has_settled: true,
        }
    }

    /// Renews the sending key if its age or its count, both public, call for that. Returns whether the next packet is the
    /// first under a new key, which may also be a fresh agreement's.
    #[inline]
    pub(crate) fn renew(&mut self, now: Instant, config: &Config) -> bool {
        let is_agreed = self.first_used.is_none() && !self.confirmed;
        let age = now.since(*self.first_used.get_or_insert(now));
        let due = self.confirmed
            && (self.sealed >= config.renew_packets || age >= config.renew_after)
            && self.is_settled();
        if due {
            self.send_under(self.sending.generation.wrapping_add(1));
            self.first_used = Some(now);
        }
        due || is_agreed
    }

    fn send_under(&mut self, generation: u8) {
        self.sending = PacketKey::next(&mut self.sending_chain, generation);
        (self.confirmed, self.sealed, self.first_used) = (false, 0, None);
    }

    /// Whether no fresh agreement is under way.
    pub(crate) fn is_settled(&self) -> bool {
        matches!(self.agreement, Agreement::Settled)
    }

    #[inline]
    pub(crate) fn take_settled(&mut self) -> bool {
        core::mem::take(&mut self.has_settled)
    }

    /// Opens no more packets under the key before the current one.
    pub(crate) fn forget_previous(&mut self) {
        if self.is_settled() {
            self.other = None;
        }
    }

    /// A server's part of a fresh agreement, in place of any that its client has not taken up. Each direction skips a
    /// generation, which a packet under the old chain may be using.
    pub(crate) fn offer(&mut self, chains: &Chains) -> Generations {
        let generations = [&self.sending, &self.current].map(|key| key.generation.wrapping_add(2));
        self.expect(&chains.receiving, generations[1]);
        self.agreement = Agreement::Offered(chains.sending.clone());
        generations
    }

    /// A client's part, once it has the server's answer.
    pub(crate) fn adopt(&mut self, chains: &Chains, [receiving, sending]: Generations) {
        self.expect(&chains.receiving, receiving);
        (self.sending_chain, self.agreement) = (chains.sending.clone(), Agreement::Adopted);
        self.send_under(sending);
    }

    fn expect(&mut self, chain: &Secret, generation: u8) {
        self.receiving_chain = chain.clone();
        let displaced =
            core::mem::replace(&mut self.next, PacketKey::next(&mut self.receiving_chain, generation));
        if self.is_settled() {
            self.other = Some(displaced);
        }
    }

    /// Whether the key is near its limit, because the peer has confirmed no renewal.
    /// What is left covers a batch and a closing note.
    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.sealed >= CONFIDENTIALITY_LIMIT - (1 << 13)
    }

    pub(crate) fn sending_generation(&self) -> u8 {
        self.sending.generation
    }

    pub(crate) fn receiving_generation(&self) -> u8 {
        self.current.generation
    }

    /// Records which of our keys the peer has seen.
    pub(crate) fn confirm(&mut self, generation: u8) {
        self.confirmed |= generation == self.sending.generation;
    }

    /// Writes the header and seals the body of a whole packet.
    #[inline]
    pub(crate) fn seal(&mut self, header: &Header, packet: &mut [u8]) {
        let (clear, rest) = packet.split_at_mut(HEADER);
        clear.copy_from_slice(&header.emit());
        self.sending.seal(self.sending.nonce(header), clear, rest);
        self.sealed += 1;
    }

    /// Authenticates a packet and returns its body.
    #[inline]
    pub(crate) fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Option<&'a [u8]> {
        let is_current = header.generation == self.current.generation;
        let is_next = !is_current && header.generation == self.next.generation;
        let key = match (is_current, is_next) {
            (true, _) => &self.current,
            (_, true) => &self.next,
            _ => self.other.as_ref().filter(|key| key.generation == header.generation)?,
        };
        let (clear, sealed) = packet.split_at_mut_checked(HEADER)?;
        let body = key.cipher.open_in_place(key.nonce(header), Aad::from(&*clear), sealed).ok()?;
        if is_next {
            self.rotate();
        }
        Some(body)
    }

    #[cold]
    fn rotate(&mut self) {
        let following = PacketKey::next(&mut self.receiving_chain, self.next.generation.wrapping_add(1));
        let current = core::mem::replace(&mut self.next, following);
        self.other = Some(core::mem::replace(&mut self.current, current));
        if let Agreement::Offered(chain) = &self.agreement {
            self.sending_chain = chain.clone();
            self.send_under(self.sending.generation.wrapping_add(2));
        }
        self.has_settled |= !self.is_settled();
        self.agreement = Agreement::Settled;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chains(sending: u8, receiving: u8) -> Chains {
        Chains { sending: Secret([sending; 32]), receiving: Secret([receiving; 32]) }
    }

    fn pair() -> (Keys, Keys) {
        (Keys::new(chains(1, 2)), Keys::new(chains(2, 1)))
    }

    /// Whether a packet gets from one end to the other. It confirms what a note would.
    fn passes(from: &mut Keys, to: &mut Keys) -> bool {
        let (header, mut packet) = sealed(from, 0, 0);
        to.open(&header, &mut packet).inspect(|_| to.confirm(from.receiving_generation())).is_some()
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

    #[test]
    fn a_fresh_agreement_loses_no_packet_and_shuts_out_the_old_keys() {
        let config = Config { renew_after: 0, ..Config::default() };
        for (steps, lost_answers) in (0..4).flat_map(|steps| [(steps, 0), (steps, 2)]) {
            let ((mut client, mut server), (_, mut thief)) = (pair(), pair());
            // A hash step that the other end has not seen yet.
            assert!(steps & 1 == 0 || client.renew(Instant(0), &config));
            assert!(steps & 2 == 0 || server.renew(Instant(0), &config));
            (0..lost_answers).for_each(|lost| _ = server.offer(&chains(10 + lost, 20 + lost)));
            let generations = server.offer(&chains(3, 4));
            assert!(passes(&mut client, &mut server) && passes(&mut client, &mut thief));
            assert!(!server.renew(Instant(0), &config), "its next generation is promised");
            client.adopt(&chains(4, 3), generations);
            assert!(passes(&mut server, &mut client) && !client.is_settled());
            for _ in 0..3 {
                assert!(passes(&mut client, &mut server) && passes(&mut server, &mut client));
                assert!(!passes(&mut client, &mut thief));
                assert!(client.renew(Instant(0), &config));
            }
            assert!(server.is_settled() && server.renew(Instant(0), &config));
        }
    }
}
