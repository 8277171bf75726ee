//! Where everything lies in a region.
//!
//! The structs here are never overlaid on memory. They name the words and fix their offsets, which the
//! assertions at the end of the file pin. No cache line has two writers.

use core::fmt;
use core::mem::offset_of;

use crate::mailbox::Mailbox;
use crate::queue::Queue;
use crate::ring::Ring;

/// The first word of a region.
pub const MAGIC: u64 = u64::from_le_bytes(*b"PACERSHM");
/// The size of a memo.
pub const MEMO_BYTES: usize = 96;
/// A repair entry that says the lost cell was a dummy.
pub const NO_CELL: u64 = u64::MAX;

/// The first page.
#[repr(C, align(4096))]
#[derive(Debug)]
pub struct Header {
    /// Written by the shaper. Its first three words keep their place in every version.
    pub identity: Identity,
    /// Written by the shaper.
    pub status: Status,
    /// Written by the guest.
    pub greeting: Greeting,
    /// Written by the shaper.
    pub shaper: Indices,
    /// Written by the guest.
    pub guest: Indices,
    /// Written by the shaper: [`Traffic`](crate::Traffic) and then [`Baseline`](crate::Baseline), in the order of
    /// their fields.
    pub traffic: [u64; 16],
    /// Written by the shaper: the count and the bits of each [`Leak`](crate::Leak).
    pub ledger: [u64; 32],
}

/// Identifies the region and its layout.
#[repr(C, align(64))]
#[derive(Debug)]
pub struct Identity {
    /// [`MAGIC`].
    pub magic: u64,
    /// The newest version served in the high half, the oldest in the low half.
    pub versions: u64,
    /// Random, and new each time the shaper starts; 0 while it formats the region.
    pub generation: u64,
    /// [`Geometry`], in the order of its fields.
    pub geometry: [u64; 7],
}

/// The shaper's heartbeat, and the state of the guest's session.
#[repr(C, align(64))]
#[derive(Debug)]
pub struct Status {
    /// Changes at least ten times a second while the shaper is alive.
    pub heartbeat: u64,
    /// The last session that the shaper answered.
    pub session: u64,
    /// The number that the shaper gave that session: one more than the last.
    pub incarnation: u64,
    /// 0, or the [`Fault`](crate::Fault) that ended the session.
    pub fault: u64,
}

/// A guest's request to attach.
#[repr(C, align(64))]
#[derive(Debug)]
pub struct Greeting {
    /// The version that the guest speaks.
    pub version: u64,
    /// A number that differs from the last session's.
    pub session: u64,
    /// The session XOR the generation, so that neither stale words nor garbage look like a request.
    pub proof: u64,
}

/// One side's ring indices.
#[repr(C, align(64))]
#[derive(Debug)]
pub struct Indices {
    /// Words of events: written (the shaper's) or read (the guest's).
    pub events: u64,
    /// Words of commands: read (the shaper's) or written (the guest's).
    pub commands: u64,
}

/// The control words of a lane, which carries one exchange's outgoing cells.
#[repr(C)]
#[derive(Debug)]
pub struct Lane {
    /// Written by the guest: the head of the queue of cells.
    pub queued: u64,
    /// Written by the guest: the head of the queue of repairs.
    pub repairs: u64,
    /// Written by the guest: the serial, and the class that it names.
    pub indicator: u64,
    /// Written by the guest: the serial, and 1 if data waits for another lease, or for more slots.
    pub more: u64,
    /// Written by the guest, from version 2: the serial, and the standby cell's position and edition, 16 bits each.
    pub standby: u64,
    /// Written by the guest, from version 2: the serial, and the standby cell's buffer.
    pub standby_cell: u64,
    guest_reserved: [u64; 2],
    /// Written by the shaper: the head of the queue of receipts, one for each cell taken.
    pub taken: u64,
    /// Written by the shaper: every slot below this one has been acknowledged.
    pub settled: u64,
    shaper_reserved: [u64; 6],
}

/// A tunnel's mailbox.
#[repr(C)]
#[derive(Debug)]
pub struct Memo {
    /// Written by the guest: the serial and the edition.
    pub edition: u64,
    /// Written by the guest.
    pub text: [u8; MEMO_BYTES],
    /// Written by the guest, from version 2: the serial, and 1 if data waits in a tunnel that has no lane.
    pub more: u64,
    guest_reserved: [u64; 2],
    /// Written by the shaper: the serial, and the last edition that left.
    pub sent: u64,
    shaper_reserved: [u64; 7],
}

/// The word index of a field.
#[doc(hidden)]
#[macro_export]
macro_rules! at {
    ($type:ty, $($field:tt)+) => {
        const { core::mem::offset_of!($type, $($field)+) / 8 }
    };
}
pub(crate) use crate::at;

/// The word index of the [`Baseline`](crate::Baseline).
pub(crate) const BASELINE: usize = at!(Header, traffic) + 8;
/// The word index of the shaper's clock, from version 2. It follows the fields of [`Status`].
pub const CLOCK: usize = at!(Header, status.fault) + 1;

const HEADER_WORDS: usize = size_of::<Header>() / 8;
const LANE_WORDS: usize = size_of::<Lane>() / 8;
const MEMO_WORDS: usize = size_of::<Memo>() / 8;
const CACHE_LINE_WORDS: usize = 8;

/// The sizes of a region's parts. The shaper chooses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Bytes in a cell buffer: a multiple of 8, from 256 to 16,384.
    pub payload: u32,
    /// Tunnels at once, up to 2^20.
    pub tunnels: u32,
    /// Exchanges at once, up to 2^20.
    pub lanes: u32,
    /// Cells that one lane can have queued or in flight: a power of two from 4 to 65,536.
    pub depth: u32,
    /// Cell buffers, from 16 to 2^22.
    pub cells: u32,
    /// Words in the ring of events, which also carries received payloads: a power of two from 2^13 to 2^26.
    pub event_words: u32,
    /// Words in the ring of commands: a power of two from 2^6 to 2^20.
    pub command_words: u32,
}

/// A [`Geometry`] outside its limits; it holds the rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeometryError(pub &'static str);

impl fmt::Display for GeometryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl core::error::Error for GeometryError {}

impl Geometry {
    /// The default for a hosted shaper: about 50 MB with the default cell.
    pub const fn hosted(payload: u32) -> Self {
        Self {
            payload,
            tunnels: 1024,
            lanes: 512,
            depth: 2048,
            cells: 16_384,
            event_words: 1 << 20,
            command_words: 1 << 13,
        }
    }

    /// The hosted default, scaled down until it fits in `words`.
    pub fn fitting(words: usize, payload: u32) -> Option<Self> {
        let mut geometry = Self::hosted(payload);
        while geometry.words().ok()? > words {
            geometry.cells >>= 1;
            geometry.event_words >>= 1;
            if geometry.depth > 64 {
                geometry.depth >>= 1;
            } else {
                geometry.lanes >>= 1;
                geometry.tunnels >>= 1;
                geometry.command_words >>= 1;
            }
        }
        Some(geometry)
    }

    /// The cell buffers that a shaper of version 2 never promises to responses. They are for steady tunnels, requests
    /// and extensions.
    pub const fn unreserved_cells(&self) -> u32 {
        self.cells >> 2
    }

    /// The size of the region in words.
    pub fn words(&self) -> Result<usize, GeometryError> {
        Layout::new(*self).map(|layout| layout.end)
    }

    fn check(&self) -> Result<(), GeometryError> {
        let power = |n: u32, min: u32, max: u32| n.is_power_of_two() && (min..=max).contains(&n);
        let rules = [
            (
                self.payload.is_multiple_of(8) && (256..=16_384).contains(&self.payload),
                "payload must be a multiple of 8 from 256 to 16384",
            ),
            ((1..=1 << 20).contains(&self.tunnels), "tunnels must be from 1 to 1048576"),
            ((1..=1 << 20).contains(&self.lanes), "lanes must be from 1 to 1048576"),
            (power(self.depth, 4, 1 << 16), "depth must be a power of two from 4 to 65536"),
            ((16..=1 << 22).contains(&self.cells), "cells must be from 16 to 4194304"),
            (
                power(self.event_words, 1 << 13, 1 << 26),
                "event_words must be a power of two from 8192 to 67108864",
            ),
            (
                power(self.command_words, 1 << 6, 1 << 20),
                "command_words must be a power of two from 64 to 1048576",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |&(_, rule)| Err(GeometryError(rule)))
    }

    pub(crate) fn encode(&self) -> [u64; 7] {
        let Self { payload, tunnels, lanes, depth, cells, event_words, command_words } = *self;
        [payload, tunnels, lanes, depth, cells, event_words, command_words].map(u64::from)
    }

    /// The geometry in a header's words, unchecked.
    pub fn decode(words: [u64; 7]) -> Self {
        let [payload, tunnels, lanes, depth, cells, event_words, command_words] =
            words.map(|word| u32::try_from(word).unwrap_or(0));
        Self { payload, tunnels, lanes, depth, cells, event_words, command_words }
    }
}

/// An array of equal items in the region.
#[derive(Clone, Copy, Debug)]
struct Array {
    start: usize,
    count: usize,
    stride: usize,
}

impl Array {
    /// Places an array at `*next`, and moves that to the cache line after it.
    fn place(next: &mut usize, count: u32, stride: usize) -> Option<Self> {
        let array = Self { start: *next, count: count as usize, stride };
        *next = array
            .count
            .checked_mul(stride)?
            .checked_add(*next)?
            .checked_next_multiple_of(CACHE_LINE_WORDS)?;
        Some(array)
    }

    #[inline]
    fn item<'a, W>(&self, region: &'a [W], index: u32) -> Option<&'a [W]> {
        let index = index as usize;
        if index >= self.count {
            return None;
        }
        region.get(self.start.wrapping_add(index.wrapping_mul(self.stride))..)?.get(..self.stride)
    }
}

/// A checked [`Geometry`] turned into offsets. Each side keeps its own copy.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub(crate) geometry: Geometry,
    commands: Array,
    events: Array,
    memos: Array,
    lanes: Array,
    queues: Array,
    receipts: Array,
    repairs: Array,
    cells: Array,
    pub(crate) end: usize,
}

impl Layout {
    /// Fails if the geometry is outside its limits.
    pub fn new(geometry: Geometry) -> Result<Self, GeometryError> {
        geometry.check()?;
        Self::place(geometry).ok_or(GeometryError("the region is larger than the address space"))
    }

    fn place(geometry: Geometry) -> Option<Self> {
        let next = &mut { HEADER_WORDS };
        let depth = geometry.depth as usize;
        Some(Self {
            geometry,
            commands: Array::place(next, 1, geometry.command_words as usize)?,
            events: Array::place(next, 1, geometry.event_words as usize)?,
            memos: Array::place(next, geometry.tunnels, MEMO_WORDS)?,
            lanes: Array::place(next, geometry.lanes, LANE_WORDS)?,
            queues: Array::place(next, geometry.lanes, depth)?,
            receipts: Array::place(next, geometry.lanes, depth)?,
            repairs: Array::place(next, geometry.lanes, depth)?,
            cells: Array::place(next, geometry.cells, geometry.payload as usize / 8)?,
            end: *next,
        })
    }

    /// The sizes of the region's parts.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// The size of the region in words.
    pub fn words(&self) -> usize {
        self.end
    }

    /// The ring of events. This and the others give `None` for what the region does not have.
    #[inline]
    pub fn events<'a, W>(&self, region: &'a [W]) -> Option<Ring<'a, W>> {
        Some(Ring {
            produced: region.get(at!(Header, shaper.events))?,
            consumed: region.get(at!(Header, guest.events))?,
            data: self.events.item(region, 0)?,
        })
    }

    /// The ring of commands.
    #[inline]
    pub fn commands<'a, W>(&self, region: &'a [W]) -> Option<Ring<'a, W>> {
        Some(Ring {
            produced: region.get(at!(Header, guest.commands))?,
            consumed: region.get(at!(Header, shaper.commands))?,
            data: self.commands.item(region, 0)?,
        })
    }

    /// One of a [`Lane`]'s words.
    #[inline]
    pub fn lane_word<'a, W>(&self, region: &'a [W], lane: u32, at: usize) -> Option<&'a W> {
        self.lanes.item(region, lane)?.get(at)
    }

    /// A lane's cell queue.
    #[inline]
    pub fn queued<'a, W>(&self, region: &'a [W], lane: u32) -> Option<Queue<'a, W>> {
        self.queue(region, lane, at!(Lane, queued), &self.queues)
    }

    /// A lane's receipts.
    #[inline]
    pub fn receipts<'a, W>(&self, region: &'a [W], lane: u32) -> Option<Queue<'a, W>> {
        self.queue(region, lane, at!(Lane, taken), &self.receipts)
    }

    pub(crate) fn repairs<'a, W>(&self, region: &'a [W], lane: u32) -> Option<Queue<'a, W>> {
        self.queue(region, lane, at!(Lane, repairs), &self.repairs)
    }

    #[inline]
    fn queue<'a, W>(&self, region: &'a [W], lane: u32, head: usize, entries: &Array) -> Option<Queue<'a, W>> {
        Some(Queue { head: self.lane_word(region, lane, head)?, entries: entries.item(region, lane)? })
    }

    /// A tunnel's mailbox, and the word in which the shaper says what it sent.
    #[inline]
    pub(crate) fn mailbox<'a, W>(&self, region: &'a [W], tunnel: u32) -> Option<(Mailbox<'a, W>, &'a W)> {
        let words = self.memos.item(region, tunnel)?;
        let text = words.get(at!(Memo, text)..at!(Memo, more))?;
        Some((Mailbox { edition: words.get(at!(Memo, edition))?, text }, words.get(at!(Memo, sent))?))
    }

    /// All words of a tunnel's [`Memo`].
    pub fn memo<'a, W>(&self, region: &'a [W], tunnel: u32) -> Option<&'a [W]> {
        self.memos.item(region, tunnel)
    }

    pub(crate) fn tunnel_more<'a, W>(&self, region: &'a [W], tunnel: u32) -> Option<&'a W> {
        self.memos.item(region, tunnel)?.get(at!(Memo, more))
    }

    /// A lane's standby cell in this buffer. It has the sequence lock of a mailbox.
    pub(crate) fn standby<'a, W>(&self, region: &'a [W], lane: u32, cell: u32) -> Option<Mailbox<'a, W>> {
        let edition = self.lane_word(region, lane, at!(Lane, standby))?;
        Some(Mailbox { edition, text: self.cell(region, cell.into())? })
    }

    /// A cell buffer.
    #[inline]
    pub fn cell<'a, W>(&self, region: &'a [W], cell: u64) -> Option<&'a [W]> {
        self.cells.item(region, u32::try_from(cell).ok()?)
    }
}

// Moving any of these is a new version of the interface.
const _: () = {
    assert!(size_of::<Header>() == 4096);
    assert!(offset_of!(Header, identity.magic) == 0);
    assert!(offset_of!(Header, identity.versions) == 8);
    assert!(offset_of!(Header, identity.generation) == 16);
    assert!(offset_of!(Header, identity.geometry) == 24);
    assert!(offset_of!(Header, status.heartbeat) == 128);
    assert!(offset_of!(Header, status.session) == 136);
    assert!(offset_of!(Header, status.incarnation) == 144);
    assert!(offset_of!(Header, status.fault) == 152);
    assert!(offset_of!(Header, greeting.version) == 192);
    assert!(offset_of!(Header, greeting.session) == 200);
    assert!(offset_of!(Header, greeting.proof) == 208);
    assert!(offset_of!(Header, shaper.events) == 256);
    assert!(offset_of!(Header, shaper.commands) == 264);
    assert!(offset_of!(Header, guest.events) == 320);
    assert!(offset_of!(Header, guest.commands) == 328);
    assert!(offset_of!(Header, traffic) == 384);
    assert!(offset_of!(Header, ledger) == 512);

    assert!(size_of::<Lane>() == 128);
    assert!(offset_of!(Lane, queued) == 0);
    assert!(offset_of!(Lane, repairs) == 8);
    assert!(offset_of!(Lane, indicator) == 16);
    assert!(offset_of!(Lane, more) == 24);
    assert!(offset_of!(Lane, standby) == 32);
    assert!(offset_of!(Lane, standby_cell) == 40);
    assert!(offset_of!(Lane, taken) == 64);
    assert!(offset_of!(Lane, settled) == 72);

    assert!(size_of::<Memo>() == 192);
    assert!(offset_of!(Memo, edition) == 0);
    assert!(offset_of!(Memo, text) == 8);
    assert!(offset_of!(Memo, more) == 104);
    assert!(offset_of!(Memo, sent) == 128);
};
