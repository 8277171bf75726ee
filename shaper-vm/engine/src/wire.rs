//! The formats of cells and notes. `docs/internals/protocol.md` draws them.
//!
//! Integers are little-endian. A parser returns either nothing or a value whose fields are all valid.

use pacer_abi::{ClassOptions, MEMO_BYTES};
pub use pacer_plan::{Ack, ControlFrame, ControlFrame as Remark, NOTE_SIZE};

/// A cell's UDP payload by default: what the smallest IPv6 path carries.
pub const DEFAULT_CELL_SIZE: usize = 1232;
/// The smallest that a shaper's `cell_size` may be. A class may have smaller cells.
pub const MIN_CELL_SIZE: usize = 1232;
/// The largest cell: a 9,000-byte IPv4 packet.
pub const MAX_CELL_SIZE: usize = 8972;
/// The UDP payload of both handshake messages.
pub const HANDSHAKE_SIZE: usize = MIN_CELL_SIZE;

/// The clear header of a cell or a note.
pub(crate) const HEADER: usize = 20;
/// AES-GCM's tag.
pub(crate) const TAG: usize = 16;

/// The first byte of each packet.
pub(crate) mod kind {
    pub(crate) const HELLO: u8 = 1;
    pub(crate) const WELCOME: u8 = 2;
    pub(crate) const CELL: u8 = 3;
    pub(crate) const NOTE: u8 = 4;
    /// Is added to each of those if the client has a credential.
    pub(crate) const CREDENTIAL: u8 = 0x10;
    pub(crate) const CREDENTIAL_HELLO: u8 = CREDENTIAL | HELLO;
    pub(crate) const CREDENTIAL_WELCOME: u8 = CREDENTIAL | WELCOME;
    pub(crate) const COOKIE: u8 = CREDENTIAL | 5;
}

const _: () = assert!(NOTE_SIZE == HEADER + Note::SIZE + MEMO_BYTES + TAG);
const _: () = assert!(payload_size(DEFAULT_CELL_SIZE) == 1184);
const _: () = assert!(payload_size(ClassOptions::MIN_CELL_SIZE as usize) == 256);
const _: () = assert!(ClassOptions::MAX_CELL_SIZE as usize == MIN_CELL_SIZE);

/// The bytes of a cell that the guest fills.
pub const fn payload_size(cell_size: usize) -> usize {
    cell_size.saturating_sub(HEADER + Label::SIZE + TAG) / 8 * 8
}

/// A cursor over received bytes.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl Reader<'_> {
    pub(crate) fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.bytes().map(u8::from_le_bytes)
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.bytes().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u48(&mut self) -> Option<u64> {
        self.bytes().map(|[a, b, c, d, e, f]| u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    pub(crate) fn u128(&mut self) -> Option<u128> {
        self.bytes().map(u128::from_le_bytes)
    }

    pub(crate) fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut words = [0; N];
        for word in &mut words {
            *word = self.u64()?;
        }
        Some(words)
    }
}

/// A cursor over a buffer that the caller has sized for what it writes.
pub(crate) struct Writer<'a>(pub(crate) &'a mut [u8]);

impl Writer<'_> {
    #[inline]
    pub(crate) fn put(mut self, bytes: &[u8]) -> Self {
        let (head, rest) = self.0.split_at_mut(bytes.len());
        head.copy_from_slice(bytes);
        self.0 = rest;
        self
    }
}

/// The start of a cell or a note. It is authenticated, and an observer can read it unless the client has a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whether the packet is a cell. Cells and notes are numbered apart.
    pub is_cell: bool,
    /// The low byte of the number of renewals of the sender's key.
    pub generation: u8,
    /// The packet's number, of 48 bits.
    pub number: u64,
    /// The receiver's wire ID for the tunnel.
    pub tunnel: u32,
    /// Fresh randomness for the nonce, drawn once for every 16 packets of a batch.
    pub salt: u64,
}

impl Header {
    /// Reads the start of a packet.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let mut r = Reader(packet);
        let kind = r.u8().filter(|first| [kind::CELL, kind::NOTE].contains(first))?;
        Some(Self {
            is_cell: kind == kind::CELL,
            generation: r.u8()?,
            number: r.u48()?,
            tunnel: r.u32()?,
            salt: r.u64()?,
        })
    }

    /// The header's bytes.
    #[inline]
    pub fn emit(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        Writer(&mut bytes)
            .put(&[if self.is_cell { kind::CELL } else { kind::NOTE }, self.generation])
            .put(&self.number.to_le_bytes()[..6])
            .put(&self.tunnel.to_le_bytes())
            .put(&self.salt.to_le_bytes());
        bytes
    }
}

/// What a packet holds for the peer's guest. This is a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Nothing.
    Empty = 0,
    /// A memo.
    Memo = 1,
    /// A guest's cell.
    Payload = 2,
}

impl Content {
    fn from_bits(bits: u8) -> Option<Self> {
        [Self::Empty, Self::Memo, Self::Payload].get(usize::from(bits)).copied()
    }
}

/// The wire form of the planner's label. It shares a byte with the secret [`Content`], which the planner cannot name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The exchange, counted by the client from 0.
    pub exchange: u32,
    /// The slot, of 48 bits. A replacement names the slot that it replaces.
    pub slot: u64,
    /// Whether no slot follows.
    pub last: bool,
    /// The low byte of the number of leases begun.
    pub term: u8,
}

impl Label {
    /// The bytes before the payload.
    pub const SIZE: usize = 12;

    /// Reads the start of a cell's body.
    pub fn parse(body: &[u8]) -> Option<(Self, Content)> {
        let mut r = Reader(body);
        let (exchange, slot, flags, term) = (r.u32()?, r.u48()?, r.u8()?, r.u8()?);
        Some((Self { exchange, slot, last: flags & 1 != 0, term }, Content::from_bits(flags >> 1)?))
    }

    /// The label's bytes.
    #[inline]
    pub fn emit(&self, content: Content) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        Writer(&mut bytes)
            .put(&self.exchange.to_le_bytes())
            .put(&self.slot.to_le_bytes()[..6])
            .put(&[u8::from(self.last) | (content as u8) << 1, self.term]);
        bytes
    }
}

impl From<pacer_plan::Label> for Label {
    #[inline]
    fn from(pacer_plan::Label { exchange, slot, last, term }: pacer_plan::Label) -> Self {
        Self { exchange, slot, last, term }
    }
}

/// The public part of a note's sealed body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// What has arrived.
    pub ack: Ack,
    /// The newest of the peer's keys that the sender has seen in use.
    pub generation: u8,
    /// The control frame.
    pub remark: ControlFrame,
}

impl Note {
    /// The bytes before the memo.
    pub const SIZE: usize = 24 + 4 * Ack::RUNS;
    /// Where it has its [`Content`].
    pub(crate) const CONTENT: usize = 0;
    /// Where a server's note has its three bytes of [`Credit`](pacer_plan::Credit).
    pub(crate) const CREDIT: usize = 3;

    /// Reads the start of a note's body.
    pub fn parse(body: &[u8]) -> Option<(Self, Content)> {
        let mut r = Reader(body);
        let [content, generation, remark, _, _, _] = r.bytes()?;
        let remark = match (remark, r.u64()?) {
            (0, _) => ControlFrame::None,
            (1, token) => ControlFrame::Challenge(token),
            (2, token) => ControlFrame::Response(token),
            (3, _) => ControlFrame::Close,
            _ => return None,
        };
        let mut ack = Ack { end: r.u48()?, delay: r.u32()?, ..Ack::default() };
        for run in &mut ack.runs {
            *run = (r.u16()?, r.u16()?);
        }
        let content = Content::from_bits(content).filter(|&content| content != Content::Payload)?;
        Some((Self { ack, generation, remark }, content))
    }

    /// The note's bytes.
    pub fn emit(&self, content: Content) -> [u8; Self::SIZE] {
        let (remark, token) = match self.remark {
            ControlFrame::None => (0, 0),
            ControlFrame::Challenge(token) => (1, token),
            ControlFrame::Response(token) => (2, token),
            ControlFrame::Close => (3, 0),
        };
        let mut bytes = [0; Self::SIZE];
        let mut w = Writer(&mut bytes)
            .put(&[content as u8, self.generation, remark, 0, 0, 0])
            .put(&token.to_le_bytes())
            .put(&self.ack.end.to_le_bytes()[..6])
            .put(&self.ack.delay.to_le_bytes());
        for (arrived, missing) in self.ack.runs {
            w = w.put(&arrived.to_le_bytes()).put(&missing.to_le_bytes());
        }
        bytes
    }
}
