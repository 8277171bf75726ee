//! The format of payloads and memos, which only the two guests read. `docs/internals/protocol.md` draws it.
//!
//! A payload is a [`Preamble`] and frames, padded with zeros. Integers are little-endian.

use pacer_abi::{Entry, Leak};

use crate::Reason;
use crate::buffer::copy;
use crate::closes::Closes;

/// The bytes of a [`Preamble`].
pub(crate) const PREAMBLE: usize = 8;
/// The bytes of a [`Data`] frame before its data.
pub(crate) const DATA_HEADER: usize = 16;
/// The bytes of a [`State`] frame.
pub(crate) const STATE: usize = 22;
/// The bytes of a [`Frame::Gone`].
pub(crate) const GONE: usize = 6;

const DATA_KIND: u8 = 1;
const STATE_KIND: u8 = 2;
const GONE_KIND: u8 = 3;
// The kinds of a `Trailer` come last, because a reader of version 1 stops there.
const LEAK_KIND: u8 = 4;
const VERSION_KIND: u8 = 5;
const CLOSES_KIND: u8 = 6;
/// The version of this format.
pub(crate) const VERSION: u8 = 2;
/// The high half of [`State::room`] in a request for a continuation. A server of version 1 never has so much room.
const CONTINUATION: u32 = 0xffff << 16;
/// Stream offsets are below this, which keeps their sums far from overflow.
const OFFSET_LIMIT: u64 = 1 << 62;

/// The bytes of a stream that one cell with this payload size carries.
pub const fn cell_capacity(payload: usize) -> usize {
    payload.saturating_sub(const { PREAMBLE + DATA_HEADER })
}

/// Who wrote a payload, and for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// The writer's incarnation: never 0, and new each time that it attaches.
    pub from: u16,
    /// The reader's incarnation as the writer knows it, or 0.
    pub to: u16,
    /// A counter that advances while the writer is alive.
    pub pulse: u32,
}

/// Part of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data<'a> {
    /// The flow's number, which the client assigns.
    pub flow: u32,
    /// Where the bytes lie in the stream.
    pub offset: u64,
    /// Whether the stream ends after them.
    pub fin: bool,
    /// The bytes.
    pub bytes: &'a [u8],
}

/// A flow's state at the writer. Every field only moves forward, so a stale copy does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// The flow.
    pub flow: u32,
    /// The bytes received without a gap, and one more for the end of the stream.
    pub received: u64,
    /// How far beyond that the reader may send.
    pub room: u32,
    /// The sequence number of the writer's last change of state that needs confirming.
    pub change: u16,
    /// The highest `change` that the writer has received from the reader.
    pub echo: u16,
    /// Whether the writer wants a state frame in reply.
    pub ask: bool,
    /// Set if the writer has reset the flow.
    pub reset: Option<Reason>,
}

impl State {
    /// This state as a server's request that its client start another exchange, for the rest of a late response.
    /// `number` counts those requests. A client of version 1 would read it as the reset that an overrun otherwise is.
    pub(crate) fn with_continuation(self, number: u16) -> Self {
        Self { room: CONTINUATION | u32::from(number), reset: Some(Reason::Overrun), ..self }
    }

    /// The inverse of [`with_continuation`](Self::with_continuation).
    pub(crate) fn continuation(&self) -> Option<u16> {
        (self.room ^ CONTINUATION).try_into().ok().filter(|_| self.reset == Some(Reason::Overrun))
    }
}

/// What may follow the frames, from version 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailer<'a> {
    /// A total of a client's ledger.
    Leak(Leak, Entry),
    /// The newest version of this format that the writer reads.
    Version(u8),
    /// The entries of a dense list of flows that are ending.
    Closes(&'a [u8]),
}

/// One frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Part of a stream.
    Data(Data<'a>),
    /// A flow's state.
    State(State),
    /// The writer has no state for this flow, and will never open it.
    Gone(u32),
}

/// The frames of a payload. It ends at the padding, or at the first frame that is malformed.
#[derive(Debug)]
pub struct Frames<'a>(&'a [u8]);

/// Splits a payload into its preamble and its frames.
pub fn parse(payload: &[u8]) -> Option<(Preamble, Frames<'_>)> {
    let mut frames = Frames(payload);
    let preamble = Preamble { from: frames.u16()?, to: frames.u16()?, pulse: frames.u32()? };
    (preamble.from != 0).then_some((preamble, frames))
}

impl<'a> Frames<'a> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn u16(&mut self) -> Option<u16> {
        self.take().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn offset(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes).filter(|&offset| offset < OFFSET_LIMIT)
    }

    /// What follows the frames. Call it once those have been read.
    pub fn trailers(mut self) -> impl Iterator<Item = Trailer<'a>> {
        core::iter::from_fn(move || match Self::take(&mut self)? {
            [LEAK_KIND, leak] => {
                let total = Entry { count: self.u32()?.into(), bits: self.u32()?.into() };
                Some(Trailer::Leak(*Leak::ALL.get(usize::from(leak))?, total))
            }
            [VERSION_KIND, version] => Some(Trailer::Version(version)),
            [CLOSES_KIND, len] => {
                let (entries, rest) = self.0.split_at_checked(len.into())?;
                self.0 = rest;
                Some(Trailer::Closes(entries))
            }
            _ => None,
        })
    }

    fn frame(&mut self) -> Option<Frame<'a>> {
        let ([kind, flags], flow) = (self.take()?, self.u32()?);
        match kind {
            DATA_KIND => {
                let (offset, len) = (self.offset()?, self.u16()?);
                let (bytes, rest) = self.0.split_at_checked(len.into())?;
                self.0 = rest;
                Some(Frame::Data(Data { flow, offset, fin: flags & 1 != 0, bytes }))
            }
            STATE_KIND => Some(Frame::State(State {
                flow,
                received: self.offset()?,
                room: self.u32()?,
                change: self.u16()?,
                echo: self.u16()?,
                ask: flags & 1 != 0,
                // A reason from a later version is still a reset.
                reset: (flags > 1)
                    .then(|| Reason::from_code((flags >> 1).into()).unwrap_or(Reason::Protocol)),
            })),
            GONE_KIND => Some(Frame::Gone(flow)),
            _ => None,
        }
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    fn next(&mut self) -> Option<Frame<'a>> {
        if matches!(self.0.first(), Some(LEAK_KIND..=CLOSES_KIND)) {
            return None;
        }
        let frame = self.frame();
        if frame.is_none() {
            self.0 = &[];
        }
        frame
    }
}

/// Writes a payload. A frame that does not fit is not written, and its method returns `None`.
#[derive(Debug)]
pub struct Builder<'a>(&'a mut [u8]);

impl<'a> Builder<'a> {
    /// Starts a payload that fills `buffer`.
    pub fn new(buffer: &'a mut [u8], preamble: Preamble) -> Self {
        let mut builder = Self(buffer);
        builder.put(&preamble.from.to_le_bytes());
        builder.put(&preamble.to.to_le_bytes());
        builder.put(&preamble.pulse.to_le_bytes());
        builder
    }

    /// The bytes left.
    pub fn room(&self) -> usize {
        self.0.len()
    }

    /// Adds a [`Data`] frame, and returns the space for its `len` bytes.
    pub fn data(&mut self, flow: u32, offset: u64, len: usize, fin: bool) -> Option<&'a mut [u8]> {
        let len_field = u16::try_from(len).ok()?;
        self.begin(DATA_KIND, fin.into(), flow, DATA_HEADER.saturating_add(len))?;
        self.put(&offset.to_le_bytes());
        self.put(&len_field.to_le_bytes());
        Some(self.advance(len))
    }

    /// Adds a [`State`] frame.
    pub fn state(&mut self, state: &State) -> Option<()> {
        let flags = state.reset.map_or(0, |reason| (reason as u8) << 1) | u8::from(state.ask);
        self.begin(STATE_KIND, flags, state.flow, STATE)?;
        self.put(&state.received.to_le_bytes());
        self.put(&state.room.to_le_bytes());
        self.put(&state.change.to_le_bytes());
        self.put(&state.echo.to_le_bytes());
        Some(())
    }

    /// Adds a [`Frame::Gone`].
    pub fn gone(&mut self, flow: u32) -> Option<()> {
        self.begin(GONE_KIND, 0, flow, GONE)
    }

    /// Adds a total of a client's ledger. No frame may follow it.
    pub fn leak(&mut self, leak: Leak, total: Entry) -> Option<()> {
        let [count, bits] = [total.count, total.bits].map(|number| u32::try_from(number).unwrap_or(u32::MAX));
        self.begin(LEAK_KIND, leak as u8, count, 10)?;
        self.put(&bits.to_le_bytes());
        Some(())
    }

    /// Adds this format's version, if there is room. No frame may follow it.
    pub(crate) fn version(&mut self) {
        if self.room() >= 2 {
            self.put(&[VERSION_KIND, VERSION]);
        }
    }

    /// Adds a list of closes, unless it is empty. No frame may follow it.
    pub(crate) fn closes(&mut self, closes: &Closes) -> Option<()> {
        let len = u8::try_from(closes.entries().len()).ok().filter(|_| closes.size() <= self.room())?;
        if len > 0 {
            self.put(&[CLOSES_KIND, len]);
            self.put(closes.entries());
        }
        Some(())
    }

    /// Pads the payload.
    pub fn finish(self) {
        self.0.fill(0);
    }

    fn begin(&mut self, kind: u8, flags: u8, flow: u32, size: usize) -> Option<()> {
        (size <= self.room()).then(|| {
            self.put(&[kind, flags]);
            self.put(&flow.to_le_bytes());
        })
    }

    fn put(&mut self, bytes: &[u8]) {
        copy(self.advance(bytes.len()), bytes);
    }

    fn advance(&mut self, len: usize) -> &'a mut [u8] {
        let (head, rest) = core::mem::take(&mut self.0).split_at_mut_checked(len).unwrap_or_default();
        self.0 = rest;
        head
    }
}
