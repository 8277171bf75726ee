//! The format of payloads and memos, which only the two guests read. `docs/internals/protocol.md` draws it.
//!
//! A payload is a [`Preamble`] and frames, padded with zeros. Integers are little-endian.

use pacer_abi::{Entry, Leak};

use crate::Reason;
use crate::buffer::copy;

/// The bytes of a [`Preamble`].
pub(crate) const PREAMBLE: usize = 8;
/// The bytes of a [`Data`] frame before its data.
pub(crate) const DATA_HEADER: usize = 16;
/// The bytes of a [`State`] frame.
pub(crate) const STATE: usize = 22;

const DATA_KIND: u8 = 1;
const STATE_KIND: u8 = 2;
const GONE_KIND: u8 = 3;
/// These come last, because a reader that does not know them stops there.
const LEAK_KIND: u8 = 4;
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

    /// The totals of a client's ledger that follow the frames. Call it once those have been read.
    pub fn leaks(mut self) -> impl Iterator<Item = (Leak, Entry)> {
        core::iter::from_fn(move || {
            let [LEAK_KIND, leak] = Self::take(&mut self)? else { return None };
            let total = Entry { count: self.u32()?.into(), bits: self.u32()?.into() };
            Some((*Leak::ALL.get(usize::from(leak))?, total))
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
        if self.0.first() == Some(&LEAK_KIND) {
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
        self.begin(GONE_KIND, 0, flow, 6)
    }

    /// Adds a total of a client's ledger. No frame may follow it.
    pub fn leak(&mut self, leak: Leak, total: Entry) -> Option<()> {
        let [count, bits] = [total.count, total.bits].map(|number| u32::try_from(number).unwrap_or(u32::MAX));
        self.begin(LEAK_KIND, leak as u8, count, 10)?;
        self.put(&bits.to_le_bytes());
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
